"""Finds the newest state that is whole on every rank, in memory or on disk, and loads it. All ranks call it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ft_worker.checkpoint import restore
from ft_worker.checkpoint.checkpoints import Checkpoints
from ft_worker.checkpoint.reader import OnDisk
from ft_worker.checkpoint.state import State
from ft_worker.memory.bank import Bank, Found
from ft_worker.memory.buffer import Header
from ft_worker.memory.image import Whole
from ft_worker.peers import Peers
from ft_worker.protocol.reports import report


@dataclass
class Start:
    first_stamp: int  # above all that any buffer has held
    source: restore.Source | None = None
    progress: dict[str, Any] | None = None
    path: Path | None = None  # of the source, if it is on disk
    unsaved: int = 0  # the stamp of a snapshot whose checkpoint was cut off


def resume(peers: Peers, checkpoints: Checkpoints, bank: Bank | None, state: State) -> Start:
    whole, choice = _choose(bank) if bank is not None and peers.rank == 0 else (None, [0, None, []])
    highest, chosen, for_disk = peers.broadcast(choice)
    found = Found(Header(*chosen[0]), chosen[1]) if chosen else None
    start, origin = Start(highest + 1), ""
    if on_disk := checkpoints.newest_valid(above=found.header.step if found else None):
        (start.path, manifest), found = on_disk, None
        start.source, origin = OnDisk(start.path, manifest.world_size), f"checkpoint {start.path}"
    elif found and bank:
        start.source, origin = whole or bank.read(found), found.origin
        start.unsaved = next((stamp for stamp, step in for_disk if step >= checkpoints.newest_step), 0)
    if start.source:
        with checkpoints.failing_together(f"cannot resume from {start.path or 'the state in memory'}: "):
            start.progress = restore.restore(start.source, peers.rank, peers.size, state)
    # What only some ranks had finished belongs to a past that will now be replaced.
    for buffer in bank.of(peers.rank).all if bank else ():
        if buffer.reread().stamp > (found.header.stamp if found else 0):
            buffer.clear()
    checkpoints.tidy()
    if peers.rank == 0 and start.progress:
        report("resumed", step=start.progress["step"], origin=origin, path=str(start.path or ""))
    elif peers.rank == 0:
        report("began", folder=str(checkpoints.root))
    return start


def _choose(bank: Bank) -> tuple[Whole | None, list[Any]]:
    found, whole = next(bank.wholes(), (None, None))
    for_disk = [
        each.header[:2]
        for each in bank.candidates()
        if found and each.header.is_for_disk and each.header.stamp <= found.header.stamp
    ]
    return whole, [bank.highest_stamp(), found, for_disk]
