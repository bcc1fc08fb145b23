"""Short digests of the things that a drill compares. Equal digests mean equal bits."""

import random
import sys
from collections.abc import Iterator, Mapping

import numpy as np
import torch
import xxhash


def of(value: object) -> str:
    digest = xxhash.xxh3_64()
    for part in _parts(value):
        digest.update(part)
    return digest.hexdigest()


def of_parameters(optimizer: torch.optim.Optimizer) -> str:
    return of(parameters(optimizer))


def of_state(optimizer: torch.optim.Optimizer) -> str:
    return of([optimizer.state.get(each, {}) for each in parameters(optimizer)])


def of_streams() -> dict[str, str]:
    streams = {"Python": of(str(random.getstate())), "torch": of(torch.get_rng_state())}
    if numpy := sys.modules.get("numpy.random"):
        streams["NumPy"] = of(numpy.get_state(legacy=False))
    if torch.cuda.is_initialized():
        streams["CUDA"] = of(torch.cuda.get_rng_state())
    return streams


def is_zero(tensor: torch.Tensor) -> bool:
    return not bytes(_bytes_of(tensor)).strip(b"\0")


def parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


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
