"""A pass over a stream that has a `state_dict`, which resumes exactly and in bounded time.

The stream has one *reader* in each of its loader's workers, or else one in the rank (see `stream_reader.py`). The pass
keeps each reader's place as of the batches that it has handed out, however many the workers have prefetched.

A stream with no `state_dict` is followed too if its workers are persistent, since those carry state from pass to pass.

A resume believes no state. It tries the readers' anchors, and then the start of the pass, until their digests match.
"""

import functools
import json
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

from ft_worker import torch_private
from ft_worker.data.generators import OwnGenerators
from ft_worker.data.introspection import LoaderInfo
from ft_worker.data.stream_reader import Note, Place, Plan, Reader, ReadInWorker, start_of
from ft_worker.data.workers import shielding_spawned_workers
from ft_worker.identity.identity import refuse_or_warn_about_data
from ft_worker.protocol.client import notice, notice_inexact

_HEADING = "stream "
_Fetches = Generator[tuple[object, Note], None, None]


class StreamPass:
    def __init__(self, info: LoaderInfo) -> None:
        self._info, self._stream = info, info.stateful_stream
        kind = type(self._stream)
        self._name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("__main__.")
        self._places = [Place() for _ in range(info.workers or 1)]
        self._turn = 0  # the reader after the one that gave the last batch
        self._fresh: str | None = None  # the stream's state before a resume first touched it
        self._problem = ""
        self.is_exact = True

    @property
    def count(self) -> int:
        return sum(each.count for each in self._places)

    @functools.cached_property
    def _own(self) -> OwnGenerators:
        return OwnGenerators({"dataset": self._stream, "collate_fn": getattr(self._info.loader, "collate_fn", None)})

    def start(self) -> Iterator[object]:
        return self._batches(self._open(None))

    def cursor(self) -> str:
        """The long texts are lines of their own, since this is made at every step and quoting them would be slow."""
        numbers, texts = [], []
        for each in self._places:
            numbers.append(
                [each.count, each.digest, each.first_digest, each.anchor_count, each.anchor_digest, *each.draws]
            )
            texts += [each.start, each.anchor, *each.draws.values()]
        return "\n".join([_HEADING + json.dumps([self._info.workers, self._turn, numbers]), *texts])

    def load(self, cursor: str) -> bool:
        """Take the place that `resume` goes on from. Return False if it is not one of such a loader."""
        if not is_stream_cursor(cursor):
            return False
        heading, *lines = cursor.removeprefix(_HEADING).split("\n")
        (workers, turn, numbers), texts = json.loads(heading), iter(lines)
        if workers != self._info.workers:
            notice_inexact("a stream has another number of workers, so this epoch may repeat or miss samples")
            return False
        self._turn = turn
        self._places = [
            Place(count, digest, first, next(texts), next(texts), at, at_digest, {each: next(texts) for each in draws})
            for count, digest, first, at, at_digest, *draws in numbers
        ]
        return True

    def resume(self, rewind: Callable[[], None], on_progress: Callable[[], None]) -> Iterator[object]:
        """Return the batches after the loaded place. `rewind` puts the random generators back to the pass's start."""
        saved, turn = self._places, self._turn
        from_starts, cause = self._from_starts(saved), "gives other batches after its load_state_dict"

        def attempt(goals: list[Place], *, is_checked: bool = True) -> _Fetches:
            rewind()
            return self._go_back(goals, turn, on_progress, is_checked)

        def matches(*names: str) -> bool:
            return all(
                getattr(a, name) == getattr(b, name) for a, b in zip(self._places, saved, strict=True) for name in names
            )

        last_resort = from_starts[0]
        if has_anchors := any(each.anchor for each in saved):
            try:
                fetches = attempt(saved, is_checked=False)
                if matches("count", "digest"):
                    return self._batches(fetches)
                last_resort = saved if matches("count") else last_resort
                self._close(fetches)
            except Exception as error:  # whatever the stream's own code raises, reading it from its start may work
                cause = f"fails after its load_state_dict ({type(error).__name__})"
                self._close(None)
        first_digests = set()
        for goals in from_starts:
            fetches = attempt(goals)
            if matches("first_digest"):
                break
            first_digests.add(
                next(
                    a.first_digest for a, b in zip(self._places, saved, strict=True) if a.first_digest != b.first_digest
                )
            )
            self._close(fetches)
        else:
            if len(first_digests) == 1:  # other data give the same batch twice. Unseeded random numbers do not
                refuse_or_warn_about_data(
                    f"the stream {self._name} gives other batches than before, so its data or their order differ"
                )
            fetches = attempt(last_resort, is_checked=False)
        self.is_exact = matches("count", "digest")
        if not self.is_exact:
            notice_inexact(
                f"the stream {self._name} does not give the same batches twice, so samples may repeat or be missed"
            )
        elif has_anchors:
            notice(f"the stream {self._name} {cause}, so a resume reads its epoch again. The resume is exact.")
        return self._batches(fetches)

    def first_batches(self, count: int, rewind: Callable[[], None]) -> list[object]:
        """Read the start of the loaded pass again, and leave its place as it is."""
        saved, turn, found = self._places, self._turn, list[object]()
        for goals in self._from_starts(saved) if count else ():
            rewind()
            fetches = self._open([Plan(replace(each, count=0), 0) for each in goals])
            found = [batch for _, batch in zip(range(count), self._batches(fetches), strict=False)]
            self._close(fetches)
            if self._places[0].first_digest == saved[0].first_digest:
                break
        self._places, self._turn = saved, turn
        return found

    def restart(self, *, is_new: bool) -> Iterator[object]:
        """Return the loaded pass from its start: from the state that it had then, or else from a new stream's."""
        goals = self._from_starts(self._places)[is_new]
        return self._batches(self._open([Plan(replace(each, count=0), 0) for each in goals]))

    def _from_starts(self, saved: list[Place]) -> list[list[Place]]:
        """Streams disagree on what their state means between passes, so a new stream's is tried too."""
        if self._fresh is None:
            self._fresh = "" if self._info.workers else start_of(self._stream, self._own)
        starts = [each.without_anchor() for each in saved]
        return [starts, [replace(each, start=self._fresh) for each in starts]]

    def _go_back(self, goals: list[Place], turn: int, on_progress: Callable[[], None], is_checked: bool) -> _Fetches:
        """Have the readers catch up. With `is_checked`, give up as soon as one's first batch differs."""
        # A loader asks its workers in turn, so those whose turn has passed take one fetch more.
        most = max(each.count - each.anchor_count for each in goals)
        plans = [Plan(each, most + (number < turn)) for number, each in enumerate(goals)]
        fetches = self._open(plans)
        for _ in range(sum(each.fetches for each in plans)):
            note = next(fetches)[1]
            place = self._follow(note)
            on_progress()
            if is_checked and place.first_digest != goals[note.reader].first_digest:
                break
        self._turn = turn
        return fetches

    def _open(self, plans: list[Plan] | None) -> _Fetches:
        info, loader = self._info, self._info.loader
        self._turn = 0
        self._places = [each.place.at_anchor() for each in plans] if plans else [Place() for _ in self._places]
        for each in self._places:
            each.first_digest *= each.count > 0
        torch_private.drop_iterator(loader, keeps=_Unnoted if plans is None else None)
        if not info.workers:
            reader, batches = Reader(self._stream, self._own, plans[0] if plans else None), iter(loader)
            return _calling(lambda: reader.read(batches.__next__))
        own = loader.worker_init_fn
        loader.worker_init_fn = ReadInWorker(own, loader.collate_fn, plans)
        try:
            with shielding_spawned_workers(loader):
                noted = iter(loader)
        finally:
            loader.worker_init_fn = own
        if isinstance(noted, _Unnoted):
            noted = noted.noted
        elif info.has_persistent_workers:
            torch_private.keep_iterator(loader, _Unnoted(noted))
        return _calling(noted.__next__)

    def _close(self, fetches: _Fetches | None) -> None:
        if fetches is not None:
            fetches.close()
        torch_private.drop_iterator(self._info.loader, keeps=None)

    def _follow(self, note: Note) -> Place:
        vars(place := self._places[note.reader]).update(note.changes)
        if note.problem and not self._problem:
            self._problem = note.problem
            notice(f"the stream {self._name} gives no state to save, so a resume reads its epoch again: {note.problem}")
        return place

    def _batches(self, fetches: _Fetches) -> Iterator[object]:
        for batch, note in fetches:
            self._follow(note)
            if note.has_batch:
                self._turn = (note.reader + 1) % len(self._places)
                yield batch


def is_stream_cursor(cursor: str) -> bool:
    return cursor.startswith(_HEADING)


def _calling(fetch: Callable[[], Any]) -> _Fetches:
    while True:
        try:
            yield fetch()
        except StopIteration:
            return


class _Unnoted(Iterator[object]):
    """Stands for the iterator of persistent workers, so that the script gets plain batches if it reads the loader."""

    def __init__(self, noted: Any) -> None:
        self.noted = noted

    def __getattr__(self, name: str) -> object:
        return getattr(self.noted, name)

    def __next__(self) -> object:
        batch, note = next(self.noted)
        return batch if note.has_batch else next(self)
