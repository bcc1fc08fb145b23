"""Which of a folder's checkpoints belong to one training, and which of those are kept.

A *lineage* is a text that a training draws at step 0, hands on to whoever resumes it, and puts in each manifest.
Formats 1 and 2 have none. A training that resumes from them takes a list of those that it found as its lineage.
"""

import contextlib
import json
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ft_worker.checkpoint import archives, folder, rollbacks, script_checkpoints
from ft_worker.checkpoint.folder import Entry
from ft_worker.checkpoint.manifest import Manifest, rank_file
from ft_worker.checkpoint.rollbacks import Rollback
from ft_worker.errors import DamagedCheckpoint, DiskError
from ft_worker.protocol.spike_rule import steps_to_keep
from ft_worker.state import tree

_MOST_LISTED = 100  # in such a lineage, since each snapshot carries it. Any older checkpoints are left alone


class Retention(NamedTuple):
    keep: int
    keep_best: int = 0
    best: Literal["min", "max"] = "min"
    back: int = 0  # steps that a spike may send the job back

    def kept(self, entries: Sequence[Entry]) -> set[Path]:
        """`entries` has the newest first. Of a step only the last save counts, unless the script knows another."""
        last_of_step = {entry.step: entry for entry in reversed(entries)}
        manifests = {entry.path: entry.manifest for entry in entries if entry.manifest}
        steps = {*sorted(last_of_step)[-self.keep :], *(each.step for each in manifests.values() if each.is_permanent)}
        steps.update(steps_to_keep(last_of_step, self.back))
        named = (path for path, each in manifests.items() if each.is_named and each.step in steps)
        return {*(last_of_step[step].path for step in steps), *named, *(each.path for each in self.best_of(entries))}

    def best_of(self, entries: Sequence[Entry]) -> list[Entry]:
        # A resumed job may repeat a save, which must not take a second place.
        distinct = {(each.step, each.manifest.metric): each for each in reversed(entries) if each.manifest}
        return by_metric(list(distinct.values())[::-1], self.best)[: self.keep_best]

    def make_room(self, root: Path, lineage: str) -> Path | None:
        """Remove the oldest checkpoint that only `keep` holds, provided that a newer one is intact, and return it."""
        entries = removable(root, lineage)
        kept = self._replace(keep=1).kept(entries)
        spare = [place for place, each in enumerate(entries) if each.path not in kept]
        if not spare or not any(map(_is_intact, entries[: spare[-1]])):
            return None
        folder.remove(oldest := entries[spare[-1]])
        return None if folder.is_checkpoint(oldest.path) else oldest.path


def by_metric(entries: Sequence[Entry], best: str) -> list[Entry]:
    """Return those that have a metric, the best first."""
    scored = [(each.manifest.metric, each) for each in entries if each.manifest and each.manifest.metric is not None]
    return [each for _, each in sorted(scored, key=lambda pair: pair[0], reverse=best == "max")]


def choose_lineage(root: Path, entries: Sequence[Entry], in_memory: str = "", since: float = 0.0) -> str:
    """Return the lineage of the folder's own training: the last that has written there, or else the last at all.

    `in_memory` is that of the newest snapshot, from an attempt that has been training `since` that time.
    """
    manifests = sorted((each.manifest for each in entries if each.manifest), key=lambda each: -each.created)
    ids = folder.ids_of(root)
    last = next((each for each in manifests if each.lineage and _was_written_in(each, ids)), None)
    if in_memory and not (last and last.created > since):
        return in_memory
    # A training that has gone back to step 0 has no checkpoint left.
    if (history := rollbacks.read(root)).lineage and not (last and last.created > history.written):
        return history.lineage
    if not manifests:
        return secrets.token_hex(8)
    return (last or manifests[0]).lineage or _lineage_of_old_formats(entries)


def is_in(lineage: str, manifest: Manifest) -> bool:
    return manifest.lineage == lineage if manifest.lineage else manifest.created.hex() in lineage.split()


def resumable(lineage: str, entries: Sequence[Entry]) -> list[Entry]:
    """Return those to resume from. One with no manifest is among them, since it may have been the training's."""
    return [each for each in entries if each.manifest is None or is_in(lineage, each.manifest)]


def abandoned(lineage: str, known: Sequence[Rollback], entries: Sequence[Entry]) -> dict[Path, int]:
    """Return the training's checkpoints that its `known` rollbacks abandon, each with the number of its rollback."""
    own = ((each.path, each.manifest) for each in entries if each.manifest and is_in(lineage, each.manifest))
    return {path: number for path, each in own if (number := rollbacks.abandoned_by(known, each.step, each.rollbacks))}


def add_rollback(
    root: Path, lineage: str, known: Sequence[Rollback], rollback: Rollback, *, is_logged: bool = True
) -> None:
    """Write it to the folder's file, and rename the checkpoints that it abandons. The caller holds the lock."""
    rollbacks.write(root, lineage, known := [*known, rollback], 0 if is_logged else rollbacks.read(root).unlogged + 1)
    with contextlib.suppress(OSError):  # the next resume renames them
        for path, number in abandoned(lineage, known, folder.scan(root)).items():
            folder.abandon(path, number)
        script_checkpoints.abandon(root, known)


def removable(root: Path, lineage: str) -> list[Entry]:
    """Return what the training has written in this very folder, the newest first. A link or a copy is the user's.

    One that the disk fails on is left out, so it is neither removed nor counted among those that are kept.
    """
    return removable_among(folder.scan(root), root, lineage)


def removable_among(entries: Sequence[Entry], root: Path, lineage: str) -> list[Entry]:
    ids = folder.ids_of(root)
    own = (each for each in resumable(lineage, entries) if each.has_original_name)
    return [each for each in own if each.manifest and _was_written_in(each.manifest, ids)]


def _was_written_in(manifest: Manifest, folder_ids: list[str]) -> bool:
    return not manifest.folder or not set(manifest.folder).isdisjoint(folder_ids)


def _lineage_of_old_formats(entries: Sequence[Entry]) -> str:
    """List the newest checkpoint with no lineage, and those that were written before it for the same model."""
    older = [(each.path, each.manifest) for each in entries if each.manifest and not each.manifest.lineage]
    models = {
        each.created: _model_in(path) for path, each in older[:_MOST_LISTED] if each.created <= older[0][1].created
    }
    newest = next((each for each in models.values() if each is not None), None)
    return " ".join(created.hex() for created, model in models.items() if model in (newest, None))


def _model_in(checkpoint: Path) -> object:
    """Return the names in the state and the shapes in its modules, or None if the checkpoint is damaged."""
    try:
        outline = json.loads(archives.load_file(archives.Files(checkpoint), rank_file(0))["state"])
        names = sorted(tree.items_in(outline))
    except DiskError:
        raise
    except Exception:  # torch has many errors for a damaged file
        return None
    return names, sorted((spec["key"], spec["shape"]) for spec in tree.specs_in_modules(outline))


def _is_intact(entry: Entry) -> bool:
    assert entry.manifest is not None
    try:
        entry.manifest.verify(entry.path)
    except DamagedCheckpoint:
        return False
    return True
