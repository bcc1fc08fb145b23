"""Gives `torch.save`'s bytes for a small tensor in a twentieth of its time, so that a stop can save 50,000 of them.

The archives of two tensors of one dtype and shape differ only in the values and their checksum.
"""

import functools
import io
import math
import random
import zlib

import torch

MOST_BYTES = 4096


def saved(tensor: torch.Tensor) -> bytes | None:
    """Take a contiguous tensor on the CPU. Return None if this release's archives are not as expected."""
    if (mould := _mould(tensor.dtype, tensor.shape)) is None:
        return None
    values = tensor.resolve_conj().resolve_neg().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().tobytes()
    return mould[0] + values + _checksum(values).join(mould[1:])


@functools.lru_cache(maxsize=256)
def _mould(dtype: torch.dtype, shape: torch.Size) -> list[bytes] | None:
    """Return the archive of such a tensor, cut at its values, and at their checksum in the entry and the directory."""
    values = random.Random(0).randbytes(math.prod(shape) * dtype.itemsize)
    if len(values) < 4 or dtype == torch.bool:  # too few bytes to be found again, or not any bytes will do
        return None
    torch.save(torch.frombuffer(bytearray(values), dtype=dtype).view(shape).clone(), file := io.BytesIO())
    head, *rest = file.getvalue().split(values)
    tails = rest[0].split(_checksum(values)) if len(rest) == 1 else []
    return [head, *tails] if len(tails) == 3 and _checksum(values) not in head else None


def _checksum(values: bytes) -> bytes:
    return zlib.crc32(values).to_bytes(4, "little")
