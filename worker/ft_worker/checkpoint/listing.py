"""What the holder of a folder's lock remembers of it, so that a save costs the same beside any number of checkpoints.

The folder is listed by the first save, after one that has failed, and when a recent checkpoint has vanished. Any other
save looks at the few checkpoints whose fate it may change. It reads those anew before it removes one.
"""

import bisect
import contextlib
from collections.abc import Sequence
from pathlib import Path

from ft_worker.checkpoint import folder
from ft_worker.checkpoint.folder import Entry
from ft_worker.checkpoint.retention import Retention, removable_among
from ft_worker.protocol.spike_rule import steps_to_keep

_MOST_WATCHED = 16  # of the steps that `keep` holds


class Listing:
    """For each save rank 0 calls `begin`, `commit` and `prune`, while it holds the lock."""

    def __init__(self) -> None:
        self._current_for: tuple[str, Retention] | None = None  # None unless the last save has ended well
        self._is_new = False
        self._watched: set[str] = set()  # the names that each save looks at
        # The other steps that `keep` holds, with their names, the oldest first. What is kept for good is forgotten.
        self._waiting: list[tuple[int, list[str]]] = []
        self._later: list[Entry] = []  # of steps that the training has yet to reach again, the newest first
        self._serials: dict[int, int] = {}

    def begin(self, root: Path, lineage: str, retention: Retention, step: int) -> Entry | None:
        """Return the training's newest checkpoint, if there is one up to `step`."""
        is_current, self._current_for = self._current_for == (lineage, retention), None
        found = folder.scan(root, self._watched) if is_current else []
        self._is_new = not is_current or len(found) < len(self._watched)
        if self._is_new:
            names = folder.names_in(root)
            found, self._serials, self._waiting = folder.scan(root, names), folder.highest_serials(names), []
        own = removable_among(found, root, lineage)
        if self._is_new:
            self._later, own = [each for each in own if each.step > step], [each for each in own if each.step <= step]
        self._watched = _names_of([*own, *(each for each in found if each.failure)])
        return next(iter(own), None)

    def commit(self, scratch: Path, step: int) -> Path:
        """Make a finished scratch directory the newest checkpoint of `step`."""
        path = folder.commit(scratch, step, self._serials.get(step, -1) + 1)
        self._serials |= folder.highest_serials([path.name])
        self._watched.add(path.name)
        return path

    def prune(self, root: Path, lineage: str, retention: Retention, step: int) -> None:
        """No later step may count against the `step` that has just been committed."""
        names, leaving = set(self._watched), 1  # each new step pushes at most one out of those that `keep` holds
        while self._later and self._later[-1].step <= step:
            names.add(self._later.pop().path.name)
            leaving += 1
        names.update(name for _, some in self._waiting[:leaving] for name in some)
        del self._waiting[:leaving]
        found = folder.scan(root, names)
        entries = [each for each in removable_among(found, root, lineage) if each.step <= step]
        of_found = retention._replace(keep=retention.keep - len(self._waiting))
        paths = of_found.kept(entries)
        for each in entries:
            if each.path not in paths:
                with contextlib.suppress(OSError):  # the next save tries again
                    folder.remove(each)
        others = folder.scan(root, _names_of([each for each in found if each.path not in paths]))
        self._choose_watched([each for each in entries if each.path in paths], others, of_found)
        if self._is_new:
            folder.clear_scratch(root)
        self._current_for = lineage, retention

    def _choose_watched(self, kept: Sequence[Entry], others: Sequence[Entry], retention: Retention) -> None:
        """A step's saves go together, since one that is permanent keeps the last of them."""
        names: dict[int, list[str]] = {}
        for each in kept:
            names.setdefault(each.step, []).append(each.path.name)
        newest = list(names)[: retention.keep]
        watched = {*newest[:_MOST_WATCHED], *(each.step for each in (*others, *retention.best_of(kept)))}
        watched.update(steps_to_keep(names, retention.back))
        self._watched = _names_of([*others, *(each for each in kept if each.step in watched)])
        for step in reversed(newest):
            if step not in watched:
                bisect.insort(self._waiting, (step, names[step]))


def _names_of(entries: Sequence[Entry]) -> set[str]:
    return {each.path.name for each in entries}
