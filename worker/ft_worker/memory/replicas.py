"""Which tensors are the same on all ranks, so that ranks can share the copying, and one can stand in for another.

DDP's parameters and their optimizer state should be, and nothing else is taken to be, however equal it looks. Digests
then check that they are: a script may step between all-reduces, and an optimizer may shard its state.
"""

from collections.abc import Iterator, Sequence

import torch
import xxhash

from ft_worker.memory.layout import is_plain

_GLANCE = 64  # elements of each parameter, at each step
_ALL_BELOW, _SAMPLE = 1 << 23, 4096  # elements in all that are hashed whole; else of each tensor, beside its sum


class Replicas:
    def __init__(self, parameters: Sequence[torch.Tensor], optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._parameters = [each for each in parameters if is_plain(each) and each.numel()]
        self.expected = {id(each) for each in parameters}  # whatever the digests go on to show
        self._optimizers = list(optimizers)
        self._addresses: list[int] = []
        self._on_host: list[memoryview] = []
        self._on_devices: dict[torch.device, list[torch.Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._parameters)

    def addresses(self) -> set[int]:
        return {each.data_ptr() for each in (*self._parameters, *self._optimizer_state())}

    def glance(self) -> int:
        """Return a digest of the start of each parameter. It is cheap enough for every snapshot."""
        if (addresses := [each.data_ptr() for each in self._parameters]) != self._addresses:
            heads = list(map(head_of, self._parameters))
            self._addresses, self._on_host = addresses, [each.numpy().data for each in heads if each.is_cpu]
            self._on_devices = {each.device: [] for each in heads if not each.is_cpu}
            for each in heads:
                self._on_devices.get(each.device, []).append(each)
        fetched = [torch.cat(heads).cpu().numpy().data for heads in self._on_devices.values()]
        return xxhash.xxh3_64_intdigest(b"".join(self._on_host + fetched))

    def digests(self) -> list[str]:
        """Return a closer look at the parameters, and one at the optimizer state."""
        return [_digest(self._parameters), _digest(list(self._optimizer_state()))]

    def trust_only(self, parameters: bool, optimizer_state: bool) -> bool:
        """Return whether this is less than before."""
        is_less = bool(self) and (not parameters or (bool(self._optimizers) and not optimizer_state))
        self._parameters = self._parameters if parameters else []
        self._optimizers = self._optimizers if parameters and optimizer_state else []
        return is_less

    def _optimizer_state(self) -> Iterator[torch.Tensor]:
        for optimizer in self._optimizers:
            for parameter in self._parameters:
                values = optimizer.state.get(parameter, {}).values()
                yield from (each for each in values if isinstance(each, torch.Tensor) and is_plain(each))


def head_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the first bytes of a tensor's memory, whatever its strides."""
    flat = tensor.detach().resolve_conj().resolve_neg().as_strided((min(tensor.numel(), _GLANCE),), (1,))
    return flat.view(torch.uint8)


def _digest(tensors: list[torch.Tensor]) -> str:
    digest, is_small = xxhash.xxh3_128(), sum(each.numel() for each in tensors) < _ALL_BELOW
    for tensor in tensors:
        flat = tensor.detach().reshape(-1)
        digest.update(str(tensor.shape).encode())
        if flat.stride() != (1,) or flat.is_conj() or flat.is_neg():
            flat = flat.clone(memory_format=torch.contiguous_format)
        if not is_small and len(flat) > 2 * _SAMPLE:
            # A sum of the bits, which wraps round, reads every element without taking it off its device.
            bits = flat.view({1: torch.int8, 2: torch.int16, 4: torch.int32}.get(flat.itemsize, torch.int64))
            digest.update(str(bits.sum(dtype=bits.dtype).item()).encode())
            flat = torch.cat([flat[:_SAMPLE], flat[:: len(flat) // 256]])
        digest.update(flat.cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()
