"""Short digests of the things that a drill compares. Equal digests mean equal bits."""

import random
import sys
from collections.abc import Iterator, Mapping

import numpy as np
import torch
import xxhash

from ft_worker.state.stateful import parameters_of


def of(value: object) -> str:
    digest = xxhash.xxh3_64()
    for part in _parts(value):
        digest.update(part)
    return digest.hexdigest()


def of_optimizer(optimizer: torch.optim.Optimizer) -> list[str]:
    """Return a digest of its parameters, and one of its state."""
    parameters = parameters_of(optimizer)
    return [of(parameters), of([optimizer.state.get(each, {}) for each in parameters])]


def of_generators() -> dict[str, str]:
    generators = {"Python": of(str(random.getstate())), "torch": of(torch.get_rng_state())}
    if numpy := sys.modules.get("numpy.random"):
        generators["NumPy"] = of(numpy.get_state(legacy=False))
    if torch.cuda.is_initialized():
        generators["CUDA"] = of(torch.cuda.get_rng_state())
    return generators


def of_shapes(optimizer: torch.optim.Optimizer) -> str:
    return of([[] if torch.nn.parameter.is_lazy(each) else list(each.shape) for each in parameters_of(optimizer)])


def has_only_zero_gradients(optimizer: torch.optim.Optimizer) -> bool:
    gradients = [each.grad for each in parameters_of(optimizer) if each.grad is not None]
    return bool(gradients) and not any(bytes(_bytes_of(each)).strip(b"\0") for each in gradients)


def _parts(value: object) -> Iterator[bytes | memoryview]:
    """Objects of other types are left out, since their text may hold an address."""
    if isinstance(value, torch.Tensor):
        yield _bytes_of(value)
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):  # a loaded state may have them in another order
            yield from _parts(value[key])
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _parts(each)
    elif isinstance(value, str | int | float):
        yield ascii(value).encode()
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield value.tobytes()


def _bytes_of(tensor: torch.Tensor) -> bytes | memoryview:
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor  # a DTensor
    try:
        tensor = tensor.cpu() if tensor.layout == torch.strided else tensor.cpu().to_dense()
        flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
        return flat.view(torch.uint8).numpy().data
    except (RuntimeError, TypeError):  # it has no plain bytes, as on the meta device or under vmap
        return b""
