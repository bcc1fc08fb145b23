"""Tells batches and samples apart, in microseconds and with no wait for a GPU."""

from collections.abc import Mapping

import numpy as np
import torch
import xxhash

_ELEMENTS = 4096  # of an array or a text that are looked at
_MEMBERS = 64  # of a list
_DEPTH = 6
_SCALARS = {type(None), bool, int, float}


def digest_of(value: object, seed: int = 0) -> int:
    digest = xxhash.xxh3_64(seed=seed)

    def add(value: object, depth: int) -> None:
        if type(value) in _SCALARS or isinstance(value, np.generic):
            digest.update(repr(value).encode())
        elif isinstance(value, torch.Tensor):
            if value.is_cpu and value.layout is torch.strided and not value.is_nested:
                is_plain = value.dtype.itemsize > 2 or not value.is_floating_point()  # NumPy lacks the short floats
                add((value if is_plain else value.flatten()[:_ELEMENTS].float()).numpy(force=True), depth)
        elif isinstance(value, np.ndarray):
            head = value.reshape(-1)[:_ELEMENTS]
            add(head.tolist() if head.dtype.hasobject else head.tobytes(), depth)
        elif isinstance(value, str | bytes):
            digest.update(
                value[:_ELEMENTS].encode(errors="replace") if isinstance(value, str) else value[: 8 * _ELEMENTS]
            )
        elif isinstance(value, list | tuple) and _SCALARS.issuperset(map(type, value[:_MEMBERS])):
            digest.update(repr(value[:_MEMBERS]).encode())
        elif depth < _DEPTH:
            for each in _members(value)[:_MEMBERS]:
                add(each, depth + 1)

    add(value, 0)
    return digest.intdigest()


def _members(value: object) -> list[object] | tuple[object, ...]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return list(value.values())
    # An object's numbers and texts may be a time or an address, but its arrays and containers are data.
    kinds = torch.Tensor, np.ndarray, Mapping, list, tuple
    return [each for each in getattr(value, "__dict__", {}).values() if isinstance(each, kinds)]
