"""Which of a training's checkpoints stay."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ft_worker.checkpoint import folder, lineage
from ft_worker.checkpoint.folder import Entry
from ft_worker.checkpoint.manifest import DamagedCheckpoint


class Retention(NamedTuple):
    keep: int
    keep_best: int = 0
    best: Literal["min", "max"] = "min"

    def kept(self, entries: Sequence[Entry]) -> set[Path]:
        """`entries` has the newest first. Of a step only the last save counts, unless the script knows another."""
        last_of_step = {entry.step: entry for entry in reversed(entries)}
        manifests = {entry.path: entry.manifest for entry in entries if entry.manifest}
        steps = {*sorted(last_of_step)[-self.keep :], *(each.step for each in manifests.values() if each.is_permanent)}
        # A resumed job may repeat a save, which must not take a second place.
        distinct = {(each.step, each.manifest.metric): each for each in reversed(entries) if each.manifest}
        best = by_metric(list(distinct.values())[::-1], self.best)[: self.keep_best]
        named = (path for path, each in manifests.items() if each.is_named and each.step in steps)
        return {*(last_of_step[step].path for step in steps), *named, *(each.path for each in best)}

    def prune(self, root: Path, of: str, step: int) -> None:
        """Call it once the lineage has committed `step`. No later step may count against that one."""
        entries = [each for each in lineage.removable(root, of) if each.step <= step]
        kept = self.kept(entries)
        for each in entries:
            if each.path not in kept:
                with contextlib.suppress(OSError):  # the next save prunes again
                    folder.remove(each)

    def make_room(self, root: Path, of: str) -> Path | None:
        """Remove the oldest checkpoint that only `keep` holds, provided that a newer one is whole, and return it."""
        entries = lineage.removable(root, of)
        kept = self._replace(keep=1).kept(entries)
        spare = [place for place, each in enumerate(entries) if each.path not in kept]
        if not spare or not any(map(_is_whole, entries[: spare[-1]])):
            return None
        folder.remove(oldest := entries[spare[-1]])
        return None if folder.is_checkpoint(oldest.path) else oldest.path


def by_metric(entries: Sequence[Entry], best: str) -> list[Entry]:
    """Return those that have a metric, the best first."""
    metrics = {each.path: each.manifest.metric for each in entries if each.manifest}
    usable = {path: metric for path, metric in metrics.items() if metric is not None}
    return sorted(
        (each for each in entries if each.path in usable), key=lambda e: usable[e.path], reverse=best == "max"
    )


def _is_whole(entry: Entry) -> bool:
    assert entry.manifest is not None
    try:
        entry.manifest.verify(entry.path)
    except DamagedCheckpoint:
        return False
    return True
