"""Keeps the state of the random generators in the workers of a map-style dataset, without changing what they draw.

A worker sends its state with each batch that has changed it, and is given one with the indices of a batch. Both travel
in an object that unpickles as the bare indices or batch, so the loader sees nothing of them.
"""

import functools
import itertools
import weakref
from collections.abc import Callable

from torch.utils.data import get_worker_info

from ft_worker import torch_private
from ft_worker.data.generators import OwnGenerators
from ft_worker.protocol.client import print_line
from ft_worker.state import rng, tree

States = dict[int, str]  # by worker
_Load = Callable[[], object]

_passes: "weakref.WeakValueDictionary[int, WorkerStates]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class WorkerStates:
    """Of one pass. Batch number `n`, counted from 0, goes to worker `n % workers`."""

    def __init__(self, workers: int, prefetch: int, first: States, *, has_globals: bool) -> None:
        """The workers begin in the states `first`. Without `has_globals` the global generators are left out."""
        self.first, self._workers, self._has_globals = first, workers, has_globals
        self._unsent, self._old = dict(first), dict(first)
        self._recent: dict[int, str] = {}  # by batch
        self._window = prefetch + workers + 4  # how far `after` may lie behind the last request
        self._id = next(_numbers)
        _passes[self._id] = self

    def request(self, number: int, indices: object) -> object:
        """Return what to send to the worker in the place of a batch's indices."""
        if (state := self._recent.pop(old := number - self._window, None)) is not None:
            self._old[old % self._workers] = state
        state = self._unsent.pop(number % self._workers, None)
        return Request(indices, _prepare, self._id, number, state, self._has_globals)

    def after(self, count: int) -> States:
        """Return the states after `count` batches, which must have arrived."""
        recent = sorted(self._recent.copy().items())  # the thread that pins memory adds to it
        return self._old | {number % self._workers: state for number, state in recent if number < count}


class _Call:
    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


class Request(_Call):
    def __init__(self, indices: object, function: Callable[..., object], *arguments: object) -> None:
        super().__init__(function, *arguments, indices)
        self.indices = indices


def _receive(pass_id: int, number: int, state: str, batch: object) -> object:
    if (states := _passes.get(pass_id)) is not None:
        states._recent[number] = state
    return batch


def _prepare(pass_id: int, number: int, state: str | None, has_globals: bool, indices: object) -> object:
    torch_private.around_next_fetch(functools.partial(_worker().fetch, pass_id, number, state, has_globals))
    return indices


class _Worker:
    def __init__(self) -> None:
        self._generators = OwnGenerators(torch_private.worker_parts())
        self._sent: tuple[int, str] | None = None
        self._has_fetched = False

    def fetch(self, pass_id: int, number: int, state: str | None, has_globals: bool, load: _Load) -> object:
        if state is not None:
            self._restore(state, load)
        batch, self._has_fetched = load(), True
        own, info = self._generators.state(), get_worker_info()
        if not (own or has_globals) or info is None:
            return batch
        state = tree.as_text({"own": own} | ({"rng": rng.capture_host(), "seed": info.seed} if has_globals else {}))
        if self._sent == (pass_id, state):
            return batch
        self._sent = pass_id, state
        return _Call(_receive, pass_id, number, state, batch)

    def _restore(self, text: str, load: _Load) -> None:
        saved, now = tree.from_text(text), rng.capture_host()
        if saved["own"] and not self._has_fetched:
            load()  # so that a generator which is made or seeded on first use is not seeded again afterwards
        for path in self._generators.restore(saved["own"]):
            print_line(f"a resume is not exact: the generator {path} is no longer in the loader's worker.")
        rng.restore(saved.get("rng", now))
        if "seed" in saved:
            torch_private.set_worker_seed(get_worker_info(), saved["seed"])


@functools.cache
def _worker() -> _Worker:
    return _Worker()
