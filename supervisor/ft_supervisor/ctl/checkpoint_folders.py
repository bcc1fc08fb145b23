"""Finds the folders of checkpoints that a path or a run id stands for."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ft_supervisor.config import log_root
from ft_supervisor.events import reader, schema
from ft_supervisor.terminal import say
from ft_worker.adapters.framework_checkpoints import FrameworkCheckpoints
from ft_worker.checkpoint import branch, disk, folder
from ft_worker.errors import CheckpointError

_FIT = re.compile(r"(fit|train)-\d+")
# Folders that lead to fits. Nothing else is searched, since a data set may lie beside them.
_ABOVE_FITS = re.compile(r"state|lightning|transformers|command-.*")


def find(path: Path) -> list[Path]:
    """Return them in the order in which they were last saved to, or just `path` if it stands for no other.

    A run's folder, its log folder and its id stand for the folder of each fit, and those that the event log names.
    """
    if holds_any(path := _folder_of(path)):
        return [path]
    by_real_path = {each.resolve(): each for each in (*_reported(path), *_fits_in(path))}
    times = {each: _last_saved(each) for each in by_real_path.values() if holds_any(each)}
    return sorted(times, key=lambda each: (times[each], each)) or [path]


def holds_any(path: Path) -> bool:
    """Abandoned checkpoints count too, and the start of a branch."""
    return bool(folder.locate(path) or folder.abandoned_in(path) or disk.exists(path / branch.START))


def last(path: Path) -> Path:
    """Return the one that was last saved to. If there are others, say which it is."""
    *others, found = find(path)
    if others:
        say(f"{path} has checkpoints in {len(others) + 1} folders. Taking {found}, which was saved to last.")
    return found


def newest(path: Path) -> Path:
    """As `last`, for an export."""
    if not folder.locate(found := last(path)) and (own := frameworks_own(path)):
        raise CheckpointError(f"{path} holds no checkpoint to export. {' '.join(own)} Load that one as it is")
    return found


def frameworks_own(path: Path) -> list[str]:
    """Describe the newest checkpoint of each fit that resumes from its framework's own."""
    lists = map(FrameworkCheckpoints, sorted({path := _folder_of(path), *_fits_in(path)}))
    found = [(each.folder / last.path, last.step) for each in lists if (last := each.newest())]
    return [f"{own} is step {step}, in the framework's own format." for own, step in found]


def _folder_of(path: Path) -> Path:
    if os.path.lexists(path) or len(path.parts) != 1:
        return path
    return next(filter(Path.is_dir, (Path(root, path) for root in (log_root.DEFAULT, log_root.choose()))), path)


def _fits_in(parent: Path) -> Iterator[Path]:
    for path in disk.glob(parent, "*"):
        if _FIT.fullmatch(path.name) and os.path.isdir(path):
            yield path
        elif _ABOVE_FITS.fullmatch(path.name) or _ABOVE_FITS.fullmatch(parent.absolute().name):
            yield from _fits_in(path)


def _reported(log_folder: Path) -> list[Path]:
    """In a copy of a log folder, leave out what lies in the original. `_fits_in` finds the copies."""
    found: set[Path] = set()
    originals: set[str] = set()
    for event in reader.stream_events(log_folder):
        if isinstance(event, schema.JobStarted):
            if event.logs and os.path.realpath(event.logs) != os.path.realpath((log_folder / event.file).parent):
                originals.add(event.logs)
        elif isinstance(event, schema.Saved | schema.Resumed) and event.path:
            found.add(Path(event.path).parent)
    return [each for each in found if os.path.isdir(each) and not any(map(each.is_relative_to, originals))]


def _started(path: Path) -> float:
    """A branch that has yet to save is newer than its parent."""
    return os.path.getmtime(path / branch.START) if disk.exists(path / branch.START) else 0.0


def _last_saved(path: Path) -> float:
    entries = [*folder.entries(path), *folder.abandoned_in(path)]
    return max((each.manifest.created for each in entries if each.manifest), default=_started(path))
