"""Follows a stream in the process that reads it: a rank, or one of its loader's workers.

Now and then the reader takes an *anchor*: the stream's `state_dict` after some batch. A resume loads an anchor that is
a few batches old, and reads on to the saved batch. A running digest of the batches shows whether they are the same.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from ft_worker import torch_private
from ft_worker.data.digest import digest_of
from ft_worker.data.generators import GeneratorStates, OwnGenerators
from ft_worker.data.hugging_face import states
from ft_worker.data.introspection import Stateful, is_stateful
from ft_worker.state import rng, tree

_SHARE_OF_TIME = 0.005  # for taking anchors
_COMPARED = 3  # batches that a resume reads again at least, once there are that many
_DRAWS_BYTES = 64 << 10  # beyond this and an anchor's size, the next anchor is due at once


@dataclass
class Place:
    """How far a reader has got in a pass. The texts are from `tree`. The fields are in checkpoints."""

    count: int = 0  # of batches
    digest: int = 0  # of them all
    first_digest: int = 0
    start: str = ""  # the state before the pass. A new worker needs none
    anchor: str = ""
    anchor_count: int = 0
    anchor_digest: int = 0
    # A rank shares its random generators with the training. These are the ones that a fetch drew from, by its number.
    draws: dict[int, str] = field(default_factory=dict)

    def at_anchor(self) -> "Place":
        first_draw = {number: each for number, each in self.draws.items() if number == 0}
        return replace(self, count=self.anchor_count, digest=self.anchor_digest, draws=first_draw)

    def without_anchor(self) -> "Place":
        return replace(self, anchor="", anchor_count=0, anchor_digest=0)


class Plan(NamedTuple):
    """Tells a reader to go back to `place`. It does so in its next `fetches`, which give no batch."""

    place: Place
    fetches: int


@dataclass
class Note:
    """Comes with each fetch. It is no tuple or mapping, which a loader would search for tensors to pin."""

    reader: int
    has_batch: bool
    changes: dict[str, Any]  # to the reader's `Place`
    problem: str  # why the stream's state cannot be taken


class Worker(NamedTuple):
    number: int
    first_attributes: dict[str, object]  # of its stream
    is_new: bool  # it has not read its stream yet


class Reader:
    def __init__(self, stream: object, own: OwnGenerators, plan: Plan | None, worker: Worker | None = None) -> None:
        """Make it just before `iter(stream)`. `own` has the generators that the stream and its collator keep."""
        states.install()
        self._stream, self._worker, self._problem = stream, worker, ""
        self._coming: dict[str, Any] = {}  # an anchor that is too recent to be used yet
        self._due, self._cost, self._own = 0.0, 1.0, own
        self._own_at_anchor: GeneratorStates = {}
        if plan is None:
            is_new = worker is not None and worker.is_new
            # A persistent worker tells of its start before any worker's first batch, after which the job may end.
            self._goal, self._fetches_left = Place(), int(worker is not None and not is_new)
            self._place, self._told = Place(start="" if is_new else start_of(stream, own, worker)), vars(Place())
            self._first_rng = rng.capture_host()
            return
        (self._goal, self._fetches_left), self._place = plan, plan.place.at_anchor()
        self._told = dict(vars(self._place))
        start, anchor = _dict_in(plan.place.start), _dict_in(plan.place.anchor)
        for name, count in start.get("counters", {}).items():
            setattr(stream, name, count)
        if "state" in (newest := anchor or start) and is_stateful(stream):
            states.load(stream, newest["state"])
        _set_generators(start.get("rng", {}))
        own.restore(start.get("own", {}))
        self._first_rng, self._own_at_anchor = rng.capture_host(), anchor.get("own", {})
        if "rng" in anchor:  # they are set after `iter(stream)`, which may draw too
            self._goal = replace(self._goal, draws={self._place.count: tree.as_text(anchor["rng"])})

    def read(self, fetch: Callable[[], object]) -> tuple[object, Note]:
        batch, has_batch = None, not self._fetches_left
        if has_batch:
            batch = self._fetch(fetch)
        else:
            self._fetches_left -= 1
            if self._place.count < self._goal.count:
                _set_generators(_dict_in(self._goal.draws.get(self._place.count, "")))
                if self._own_at_anchor:
                    self._own.restore(self._own_at_anchor)
                    self._own_at_anchor = {}
                with contextlib.suppress(StopIteration):
                    self._fetch(fetch)
        now, told = dict(vars(self._place)), self._told
        self._told, changes = now, {name: value for name, value in now.items() if value is not told[name]}
        return batch, Note(self._worker.number if self._worker else 0, has_batch, changes, self._problem)

    def _fetch(self, fetch: Callable[[], object]) -> object:
        place = self._place
        before = None if self._worker or self._problem else rng.capture_host()
        batch = fetch()
        if before and (drawn := _differing(before, rng.capture_host())):
            place.draws = place.draws | {place.count: tree.as_text(drawn)}
        place.count, place.digest = place.count + 1, digest_of(batch, place.digest)
        if place.count == 1:
            place.first_digest = place.digest
        if self._coming and (not place.anchor or place.count - self._coming["anchor_count"] >= _COMPARED):
            vars(place).update(self._coming)
            place.draws = {at: each for at, each in place.draws.items() if not 0 < at < place.anchor_count}
            self._coming = {}
        if not (self._coming or self._problem) and self._is_anchor_due() and is_stateful(self._stream):
            self._take_anchor(self._stream)
        return batch

    def _is_anchor_due(self) -> bool:
        draws = sum(map(len, self._place.draws.values()))
        return perf_counter() >= self._due or draws > max(_DRAWS_BYTES, len(self._place.anchor))

    def _take_anchor(self, stream: Stateful) -> None:
        began, place = perf_counter(), self._place
        drawn = {} if self._worker is None else {"rng": _differing(rng.capture_host(), self._first_rng)}
        try:
            text = tree.as_text({"state": states.take(stream), "own": self._own.state(), **drawn})
        except Exception as error:  # the script may never call it, so it must not end the training
            self._problem = f"{type(error).__name__}: {error}"
            return
        self._coming = {"anchor": text, "anchor_count": place.count, "anchor_digest": place.digest}
        now = perf_counter()
        self._cost = min(now - began, 2 * self._cost)  # one pause of the process must not put the next anchor far off
        self._due = now + self._cost / _SHARE_OF_TIME * bool(place.anchor)


@dataclass
class ReadInWorker:
    """A loader's `worker_init_fn`. It has the worker send `(batch, note)` in the place of each batch."""

    own_init: Callable[[int], None] | None
    collate: object
    plans: list[Plan] | None

    def __call__(self, number: int) -> None:
        info: Any = get_worker_info()
        plan = self.plans[number] if self.plans else None
        if plan and plan.place.start:  # the pass was read by a persistent worker, which an earlier pass had seeded
            torch_private.set_worker_seed(info, tree.from_text(plan.place.start)["seed"])
        if self.own_init is not None:
            self.own_init(number)
        worker = Worker(number, dict(getattr(info.dataset, "__dict__", {})), True)
        own = OwnGenerators({"dataset": info.dataset, "collate_fn": self.collate})

        def begin_pass() -> Callable[[Callable[[], object]], object]:
            nonlocal plan, worker
            reader, plan, worker = Reader(info.dataset, own, plan, worker), None, worker._replace(is_new=False)
            return reader.read

        torch_private.around_fetches(info.dataset, begin_pass)


def start_of(stream: object, own: OwnGenerators, worker: Worker | None = None) -> str:
    start: dict[str, object] = {"own": own.state()}
    if worker is not None:
        info: Any = get_worker_info()
        start |= {"rng": rng.capture_host(), "seed": info.seed}
        if not is_stateful(stream):
            first, numbers = worker.first_attributes, getattr(stream, "__dict__", {}).items()
            start["counters"] = {
                name: each
                for name, each in numbers
                if type(each) is type(first.get(name)) is int and each != first[name]
            }
    if is_stateful(stream):
        with contextlib.suppress(Exception):  # a stream may have no state until it is read
            return tree.as_text(start | {"state": states.take(stream)})
    return tree.as_text(start)


def _dict_in(text: str) -> dict[str, Any]:
    return dict(tree.from_text(text)) if text else {}


def _differing(these: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, object]:
    """Return those states of `rng.capture_host` that are not the same in `others`."""

    def values(name: str, state: Any) -> object:
        if name == "numpy":
            return state.get("gauss"), [bytes(each) if np.ndim(each) else each for each in state["state"].values()]
        return state.tobytes() if name == "torch" else state

    return {name: state for name, state in these.items() if values(name, state) != values(name, others[name])}


def _set_generators(some: Mapping[str, object]) -> None:
    if some:
        rng.restore({**rng.capture_host(), **some})
