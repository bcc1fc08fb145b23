"""Which checkpoints stay."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ft_worker.checkpoint.folder import Entry
from ft_worker.checkpoint.manifest import CheckpointError, Manifest


class Retention(NamedTuple):
    keep: int
    keep_best: int = 0
    best: Literal["min", "max"] = "min"

    def kept(self, entries: Sequence[Entry]) -> set[Entry]:
        """`entries` has the newest first. Of a step only the last save counts, unless the script knows another."""
        last_of_step = {entry.step: entry for entry in reversed(entries)}
        manifests = {entry: found for entry in entries if (found := _manifest(entry.path))}
        steps = sorted(last_of_step)[-self.keep :] + [each.step for each in manifests.values() if each.is_permanent]
        # A resumed job may repeat a save, which must not take a second place.
        distinct = {(entry.step, found.metric): entry.path for entry, found in reversed(manifests.items())}
        best = by_metric(list(distinct.values())[::-1], self.best)[: self.keep_best]
        named = (entry for entry, found in manifests.items() if found.is_named and entry.step in steps)
        return {*map(last_of_step.__getitem__, steps), *named, *(entry for entry in entries if entry.path in best)}


def by_metric(checkpoints: Sequence[Path], best: str) -> list[Path]:
    """Return those that have a metric, the best first."""
    metrics = {path: found.metric for path in checkpoints if (found := _manifest(path))}
    usable = {path: metric for path, metric in metrics.items() if metric is not None}
    return sorted(usable, key=usable.__getitem__, reverse=best == "max")


def _manifest(checkpoint: Path) -> Manifest | None:
    try:
        status = checkpoint.stat()
        return _read(checkpoint, status.st_ino, status.st_mtime_ns)
    except (CheckpointError, OSError):
        return None


@functools.lru_cache(maxsize=4096)
def _read(checkpoint: Path, *_identity: int) -> Manifest:
    return Manifest.read(checkpoint)
