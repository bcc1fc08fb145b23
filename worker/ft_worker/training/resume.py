"""Finds the newest state that is whole on every rank, in memory or on disk, and loads it. All ranks call it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ft_worker.checkpoint import restore
from ft_worker.checkpoint.checkpoints import Checkpoints
from ft_worker.checkpoint.reader import OnDisk
from ft_worker.checkpoint.state import State
from ft_worker.memory.bank import Bank
from ft_worker.memory.site import Site
from ft_worker.peers import Peers
from ft_worker.protocol.reports import report
from ft_worker.training.recall import Memory, recall


@dataclass
class Start:
    first_stamp: int  # above all that any buffer has held
    source: restore.Source | None = None
    progress: dict[str, Any] | None = None
    path: Path | None = None  # of the source, if it is on disk
    unsaved: int = 0  # the stamp of a snapshot whose checkpoint was cut off


def resume(
    peers: Peers,
    checkpoints: Checkpoints,
    bank: Bank | None,
    site: Site,
    state: State,
    check: restore.Check | None = None,
) -> Start:
    memory = Memory() if bank is None else recall(peers, bank, site, state)
    start, found, origin = Start(memory.highest_stamp + 1), memory.found, ""
    if on_disk := checkpoints.newest_valid(above=found.header.step if found else None):
        (start.path, manifest), found = on_disk, None
        start.source, origin = OnDisk(start.path, manifest.world_size), f"checkpoint {start.path}"
    elif found:
        start.source, origin = memory.whole, found.origin
        start.unsaved = next((stamp for stamp, step in memory.for_disk if step >= checkpoints.newest_step), 0)
    if start.source:
        with checkpoints.failing_together(f"cannot resume from {start.path or 'the state in memory'}: "):
            start.progress = restore.restore(start.source, peers.rank, peers.size, state, check)
    # What only some ranks had finished belongs to a past that will now be replaced.
    stamp = found.header.stamp if found else 0
    for buffer in bank.of(site.index).all if bank else ():
        if buffer.reread().stamp > stamp:
            buffer.clear()
    site.settle(stamp)
    checkpoints.tidy()
    if peers.rank == 0 and start.progress:
        report("resumed", step=start.progress["step"], origin=origin, path=str(start.path or ""))
    elif peers.rank == 0:
        report("began", folder=str(checkpoints.root))
    return start
