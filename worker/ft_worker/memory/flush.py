"""Writes the newest whole state in memory to disk after the ranks are gone. The launcher calls it as it exits."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch.distributed as dist

from ft_worker.checkpoint import folder, writer
from ft_worker.memory.bank import Bank
from ft_worker.memory.image import Whole
from ft_worker.peers import Peers


def flush(root: Path, files: Sequence[Sequence[int]]) -> list[tuple[int, Path]]:
    """`files` has each rank's buffers. Return the steps that were saved, with their paths, or raise SaveFailed."""
    bank = Bank(len(files), lambda rank: list(map(os.dup, files[rank])))
    on_disk = max((entry.step for entry in folder.entries(root)), default=0)
    # Besides the newest, one whose save was cut off: it may be the best so far, or one to keep for good.
    chosen = [
        (found, whole)
        for age, (found, whole) in enumerate(bank.wholes())
        if (age == 0 and found.header.step > on_disk) or (found.header.is_for_disk and found.header.step >= on_disk)
    ]
    folder.clear_scratch(root)
    return [(found.header.step, _write(root, whole)) for found, whole in reversed(chosen)]


def _write(root: Path, whole: Whole) -> Path:
    store, size = dist.HashStore(), len(whole.images)
    with ThreadPoolExecutor(size) as threads:  # one in the place of each rank
        paths = threads.map(
            lambda rank: writer.write(Peers(store, rank, size, ""), root, whole.images[rank]), range(size)
        )
        return list(paths)[0]  # noqa: RUF015
