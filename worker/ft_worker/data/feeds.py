"""What each of the script's loaders carries from one pass to the next: its generators, and any state of its own."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ft_worker import collectives
from ft_worker.checkpoint import rng
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.data.feed import Bookmark, Feed

_MOST = 8  # loops whose loaders are remembered


class Feeds:
    def __init__(self) -> None:
        self._passes: dict[str, tuple[Feed, dict[str, Any]]] = {}  # the last of each loop, and what is known at its end
        self._unclaimed: dict[str, dict[str, Any]] = {}  # from an earlier attempt, until the script reaches that loop
        self._restored: list[Any] = []

    def resume(self, progress: dict[str, Any]) -> None:
        self._unclaimed = dict(progress.get("loaders", {}))
        if "loaders" not in progress and progress["position"][1] > 0:  # format 1 knew of one loader
            generator = progress["rng"]["loader"]
            self._unclaimed[f"{progress['position'][0]}/0"] = {"generators": [] if generator is None else [generator]}

    def state(self) -> dict[str, Any]:
        state = dict(self._unclaimed)
        for loop, (feed, known) in self._passes.items():
            state[loop] = {"is_exhausted": feed.is_exhausted, **known, "generators": rng.states_of(known["generators"])}
        return state

    def claim(self, loop: str, source: Iterable[Any], *, is_under_way: bool) -> bool:
        """Put the loader back as an earlier attempt left it, and return whether one had used it."""
        if (saved := self._unclaimed.pop(loop, None)) is None:
            return False
        feed = Feed(source, saved.get("epoch"), "")
        if (
            saved.get("is_steady")
            and None not in (saved["length"], feed.parts.length)
            and saved["length"] != feed.parts.length
        ):
            raise CheckpointError(
                f"cannot resume: the dataset's length is {feed.parts.length}, but it was {saved['length']}"
            )
        if "cursor" in saved and not is_under_way and saved["world_size"] == collectives.world_size():
            # Samplers disagree on what their state means between passes, so the end of the last one is played again.
            streams = rng.capture_host()
            rest = feed.resume(Bookmark.read(saved["bookmark"]), saved["cursor"], saved["done"], lambda: None)
            for _ in rest if saved["is_exhausted"] else ():
                pass
            rng.restore(streams)
        generators = feed.parts.generators
        for generator, state in zip(generators, saved["generators"], strict=False):
            if not any(generator is each for each in self._restored):  # loaders may share one
                rng.set_states([generator], [state])
                self._restored.append(generator)
        self._passes[loop] = feed, saved | {"generators": generators}
        return True

    def begin_at(
        self, loop: str, feed: Feed, bookmark: Any, cursor: str, done: int, sign_of_life: Callable[[], None]
    ) -> Iterator[Any]:
        """Begin a pass of which an earlier attempt had finished `done` batches, and return the rest."""
        was_exhausted = loop in self._passes and self._passes[loop][1].get("is_exhausted")
        self.begin(loop, feed)
        # The pass replays its own draws, and others may have drawn from its generators since it began.
        states = rng.states_of(self._restored)
        batches = feed.resume(Bookmark.read(bookmark), cursor, done, sign_of_life)
        if was_exhausted:  # a sampler may draw as it ends, and the saved streams have that draw
            batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        rng.set_states(self._restored, states)
        return batches

    def begin(self, loop: str, feed: Feed) -> None:
        before, known = self._passes.pop(loop, (None, {}))
        is_steady = (
            before is not None and before.parts.loader is feed.parts.loader and known.get("length") == feed.parts.length
        )
        self._passes[loop] = (
            feed,
            {"generators": feed.parts.generators, "length": feed.parts.length, "is_steady": is_steady},
        )
        if len(self._passes) > _MOST:
            del self._passes[next(iter(self._passes))]

    def end(self, loop: str, done: int) -> None:
        feed, known = self._passes.get(loop, (None, {}))
        if feed is not None and (feed.parts.holder is not None or feed.parts.stateful_sampler is not None) and done:
            known.update(bookmark=feed.bookmark_text, cursor=feed.cursor(done), done=done, epoch=feed.epoch)
            known.update(is_exhausted=feed.is_exhausted, world_size=collectives.world_size())
