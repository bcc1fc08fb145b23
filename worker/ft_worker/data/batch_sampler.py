"""Gives a DataLoader its batches of indices for one pass: from any batch on, and each with a seed for its worker.

A worker's random numbers would otherwise depend on all the batches that it had made before, which a resumed job could
repeat only by loading them again.
"""

import contextlib
import copy
import itertools
import operator
import random
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypedDict

import numpy as np
import torch
import xxhash

from ft_worker.data.introspection import Stateful
from ft_worker.data.worker_states import Request
from ft_worker.state import tree


class Cursor(TypedDict, total=False):
    """Where a pass is, besides its count of batches. These keys are in checkpoints."""

    last: int | None  # a digest of the last batch's indices
    before: object  # the sampler's state before that batch
    after: object
    held: object  # in the place of those, the state of a loader or a stream that keeps its own position


class SamplerProxy:
    """Takes the place of a loader's sampler. Persistent workers keep it, so outside `Run` it acts as the original."""

    def __init__(self, original: Collection[object]) -> None:
        self.original = original
        self.next_pass: Iterator[object] | None = None

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[object]:
        # A generator, because DataLoader makes iterators that it never reads.
        batches, self.next_pass = self.next_pass, None
        yield from self.original if batches is None else batches


class SeededBatchSampler:
    def __init__(self, batches: Iterable[object], stateful: Stateful | None, seed: str | None, prefetch: int) -> None:
        """`stateful` is the sampler in `batches` that has a `state_dict`, if any. `seed` is for workers."""
        self._batches, self._stateful, self._seed = batches, stateful, seed
        self._recent: dict[int, tuple[object, object]] = {}  # by count: a batch, and the sampler's state after it
        self._count, self._recent_count = 0, prefetch + 4
        self._resumed_at: tuple[int, Cursor] | None = None
        self._iterator: Iterator[object] = iter(())

    def begin(self, count: int = 0) -> None:
        """Start where the sampler does, and call that batch `count`."""
        self._count, self._recent = count, {count: (None, self._state())}
        self._iterator = iter(self._batches)

    def cursor(self, done: int) -> Cursor:
        """Return what `seek` needs to go on after `done` batches."""
        if self._resumed_at and self._resumed_at[0] == done:
            return self._resumed_at[1]
        last, after = self._recent.get(done, (None, None))
        return {"last": digest_of(last), "before": self._recent.get(done - 1, (None, None))[1], "after": after}

    def samples(self, done: int) -> list[int]:
        """Return the indices of a recent batch, counted from 1, if they are whole numbers."""
        return indices_of(self._recent.get(done, (None, None))[0])

    def seek(self, done: int, skip: int, cursor: Cursor, rewind: Callable[[], None]) -> bool:
        """Go on after batch `done`, which is `skip` batches into the pass. Return whether it was the same batch again.

        A sampler's state may or may not hold its position, so each strategy is tried until one gives that batch.
        """
        before, after = cursor.get("before"), cursor.get("after")
        has_position = before is not None and tree.as_text(before) != tree.as_text(after)
        strategies = [(before, 1), (None, skip), (after, 0)] if has_position else [(None, skip)]
        for state, count in strategies:
            rewind()
            if state is not None and self._stateful is not None:
                self._stateful.load_state_dict(copy.deepcopy(state))
            self.begin(done - count)
            for _ in itertools.islice(self._iterator, max(count - 1, 0)):
                self._count += 1
            if count:
                self._draw()
            last = digest_of(self._recent[done][0]) if done in self._recent else None
            if count == 0 or (self._count == done and cursor.get("last") in (None, last)):
                self._resumed_at = (done, cursor) if cursor else None
                self._recent[done] = None, after if cursor else self._state()  # it may not show what it has just loaded
                return True
        self._count = done
        return False

    def __iter__(self) -> Iterator[object]:
        while self._draw():
            indices = self._recent[self._count][0]
            yield indices if self._seed is None else _Seeded(f"{self._seed}/{self._count}", indices)

    def _draw(self) -> bool:
        for indices in self._iterator:
            self._count += 1
            self._recent[self._count] = indices, self._state()
            self._recent.pop(self._count - self._recent_count, None)
            return True
        return False

    def _state(self) -> object:
        return copy.deepcopy(self._stateful.state_dict()) if self._stateful is not None else None


def indices_of(drawn: object) -> list[int]:
    """Return the dataset's indices in what a loader has drawn from its sampler, if they are whole numbers."""
    drawn = drawn.indices if isinstance(drawn, Request) else drawn
    indices: Any = drawn.indices if isinstance(drawn, _Seeded) else drawn
    with contextlib.suppress(TypeError):
        return list(map(operator.index, indices if isinstance(indices, Iterable) else [indices]))
    return []


def digest_of(indices: object) -> int | None:
    is_plain = type(indices) is int or (type(indices) is list and all(type(each) is int for each in indices[:1]))
    return zlib.crc32(repr(indices).encode()) if is_plain else None


class _Seeded:
    """A worker unpickles this just before it loads the batch, and gets the indices."""

    def __init__(self, seed: str, indices: object) -> None:
        self._seed, self.indices = seed, indices

    def __reduce__(self) -> tuple[object, ...]:
        return _seed_worker, (self._seed, self.indices)


def _seed_worker(name: str, indices: object) -> object:
    seed = xxhash.xxh3_128_intdigest(name.encode())
    random.seed(seed)
    torch.default_generator.manual_seed(seed >> 65)
    np.random.seed([seed >> shift & 0xFFFFFFFF for shift in (32, 0)])
    return indices
