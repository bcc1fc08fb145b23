"""Spares a buffer the copy of each frozen piece that it holds already.

A write through `.data` leaves no mark on a tensor, so every snapshot takes a digest of all bytes of such a piece. A GPU
does that in its own memory, which it reads many times faster than it copies to the host.
"""

import ctypes
import functools
import os
from collections.abc import Sequence

import torch
import xxhash

from ft_worker.snapshot.device import Device
from ft_worker.state.state import dim_order_of

_LEAST_BYTES = 1 << 20  # a smaller piece is copied in the time that it takes to start a digest
_PAUSE = 8  # writes for which a piece that has changed is copied without a look, since it will probably change again
_ROW, _ROWS_AT_ONCE = 1 << 14, 256  # words of 4 bytes. The products of so many rows take 32 MB of the device's memory


class Copier:
    """Copies the pieces of one layout into one buffer, again and again."""

    def __init__(self, targets: list[torch.Tensor], frozen: Sequence[int]) -> None:
        """`frozen` has the numbers of the pieces that will probably not change."""
        self._targets, self._writes = targets, 0
        self._next_look = {number: 0 for number in frozen if targets[number].nbytes >= _LEAST_BYTES}
        self._held: dict[int, int] = {}  # the digests of what the targets hold

    def copy(self, sources: list[torch.Tensor], device: Device, is_intact: bool) -> None:
        """`is_intact` says whether the buffer still holds what the last call has left in it."""
        targets, held, self._held = self._targets, self._held if is_intact else {}, {}
        self._writes += 1
        digests: dict[int, int] = {}
        if due := {number: sources[number] for number, at in self._next_look.items() if at <= self._writes}:
            with device.side_stream():
                digests = _digests_of(due)
            same = {number for number, digest in digests.items() if held.get(number) == digest}
            for number in (digests.keys() & held.keys()) - same:
                self._next_look[number] = self._writes + _PAUSE
                del digests[number]
            targets, sources = ([each for at, each in enumerate(some) if at not in same] for some in (targets, sources))
        if targets:
            device.copy(targets, sources)
        self._held = digests


def row_sums(words: torch.Tensor) -> torch.Tensor:
    """Return a universal hash of each row of a flat int32 tensor: the sum of its words times random 64-bit factors.

    A row that has changed keeps its sum with a chance of at most 2^-32, whatever the change. A plain sum would miss
    values that have changed places, and any even number of flipped signs.
    """
    factors, whole = _factors(words.device), len(words) - len(words) % _ROW
    blocks = *words[:whole].view(-1, _ROW).split(_ROWS_AT_ONCE), words[whole:].unsqueeze(0)
    return torch.cat([(each * factors[: each.shape[1]]).sum(1) for each in blocks])


def _digests_of(pieces: dict[int, torch.Tensor]) -> dict[int, int]:
    """A piece that has no digest is left out."""
    digests, sums = {}, {}
    for number, piece in pieces.items():
        block = piece.detach().permute(dim_order_of(piece))
        if not block.is_contiguous() or block.is_conj() or block.is_neg():
            continue
        if block.is_cpu:
            digests[number] = _digest(piece, block)
        elif block.is_cuda and not (block.nbytes % 4 or block.storage_offset() * block.itemsize % 4):
            try:
                sums[number] = row_sums(block.flatten().view(torch.int32))
            except torch.OutOfMemoryError:
                break
    return digests | {number: _digest(pieces[number], each.cpu()) for number, each in sums.items()}


def _digest(piece: torch.Tensor, on_host: torch.Tensor) -> int:
    """Not by `numpy`, after which the tensor could not be resized. The same bytes may be a transposed matrix's."""
    digest = xxhash.xxh3_128(str(piece.stride()).encode())
    digest.update(memoryview((ctypes.c_char * on_host.nbytes).from_address(on_host.data_ptr())))
    return digest.intdigest()


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    """They are not drawn from a generator, which would be the script's."""
    return (torch.frombuffer(bytearray(os.urandom(8 * _ROW)), dtype=torch.int64) | 1).to(device)
