"""Finds the newest state that is whole and finite on every rank, and loads it. All ranks call it."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ft_worker.checkpoint import finite, restore
from ft_worker.checkpoint.checkpoints import Checkpoints
from ft_worker.checkpoint.manifest import CheckpointError, Manifest
from ft_worker.checkpoint.reader import OnDisk
from ft_worker.checkpoint.state import State
from ft_worker.memory.bank import Bank
from ft_worker.memory.site import Site
from ft_worker.peers import Peers
from ft_worker.protocol.reports import report
from ft_worker.training import divergence
from ft_worker.training.recall import IsWanted, Memory, recall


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
    is_wanted: IsWanted | None = None,
) -> Start:
    """A state that is not wanted is passed over for an older one, and its checkpoint is left as it is."""
    memory = Memory() if bank is None else recall(peers, bank, site, state, is_wanted)
    start, found, origin = Start(memory.highest_stamp + 1), memory.found, ""
    if memory.diverged:
        if isinstance(error := divergence.error_for(peers, site, *memory.diverged), CheckpointError):
            raise error
        if peers.rank == 0:
            report("warning", text=f"{error}.")
    in_memory = (memory.whole.notes["lineage"], memory.whole.notes["began"]) if memory.whole else ("", 0.0)
    flaw_in = functools.partial(_flaw_in, peers, state)
    candidates = checkpoints.valid(found.header.step if found else None, flaw_in, in_memory)
    if on_disk := next((each for each in candidates if not is_wanted or is_wanted(_progress_in(peers, *each))), None):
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


def _progress_in(peers: Peers, checkpoint: Path, manifest: Manifest) -> dict[str, Any]:
    source = OnDisk(checkpoint, manifest.world_size)
    return restore.progress_in(source.read_own(min(peers.rank, source.world_size - 1), is_lazy=True))


def _flaw_in(peers: Peers, state: State, checkpoint: Path, manifest: Manifest) -> str:
    """Formats 1 and 2 were written with no look at the values."""
    if manifest.format_version > 2:
        return ""
    masks = divergence.masks_of_all(peers, finite.masks_among(state.weights))
    source = OnDisk(checkpoint, manifest.world_size)
    flaw = peers.first_problem(source.flaw(divergence.weights_of(state, masks), peers.rank, peers.size))
    return flaw and f"its {flaw}"
