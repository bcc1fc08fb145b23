"""Digests of many tensors that every bit enters, for ranks to compare. They are never stored on disk."""

import ctypes
import time
from collections.abc import Sequence

import torch
import xxhash

from ft_worker.state.state import dim_order_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_SAMPLES = 256  # elements of a tensor on a device that are hashed as well, since changes can cancel in its sum


class Digester:
    """It is quickest if it is given the same tensors again and again."""

    def __init__(self) -> None:
        self.size, self.is_on_host = 0, True  # of the last tensors, in bytes
        self.seconds = 0.0  # that they took
        self._places: list[tuple[int, int]] | None = None
        self._views: list[memoryview] = []
        self._others: list[int] = []  # the indices of those that have no view

    def digest(self, tensors: Sequence[torch.Tensor]) -> int:
        if (places := [(each.data_ptr(), each.nbytes) for each in tensors]) != self._places:
            views = list(map(_memory_of, tensors))
            self._places, self._views = places, [each for each in views if each is not None]
            self._others = [at for at, each in enumerate(views) if each is None]
            self.size, self.is_on_host = sum(size for _, size in places), all(each.is_cpu for each in tensors)
        began, digest = time.perf_counter(), xxhash.xxh3_64()
        for view in self._views:
            digest.update(view)
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for at in self._others:
            by_device.setdefault(tensors[at].device, []).extend(_summary_of(tensors[at]))
        for summaries in by_device.values():
            digest.update(torch.cat(summaries).cpu().numpy().data)
        self.seconds = time.perf_counter() - began
        return digest.intdigest()


def _memory_of(tensor: torch.Tensor) -> memoryview | None:
    """Return the bytes of a tensor that is one block on the host. After `numpy`, it could not be resized."""
    if tensor.is_cpu and tensor.detach().permute(dim_order_of(tensor)).is_contiguous():
        return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
    return None


def _summary_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return a few bytes, on the tensor's device. A sum of the bits wraps round, so any one flipped bit changes it."""
    flat = tensor.detach().resolve_conj().resolve_neg().permute(dim_order_of(tensor)).contiguous().view(-1)
    bits = flat.view(_INTEGERS.get(flat.itemsize, torch.int64))
    sample = bits[:: len(bits) // _SAMPLES + 1].clone(memory_format=torch.contiguous_format)
    return [each.view(torch.uint8) for each in (bits.sum(dtype=bits.dtype).view(1), sample)]
