"""Resumes the DataLoaders that a script advances by itself, and the generators inside all of its loaders.

While a session is open, each pass over a DataLoader is watched. One that the script still holds at a boundary is saved.
A restarted script makes its iterator again, before its loops or on first use, and as it asks that for a batch, the
iterator is moved to the saved place. So the code around it, such as a generator function, need not be saved.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, GeneratorType
from typing import Literal, TypedDict

from torch.utils.data import DataLoader

from ft_worker import torch_private
from ft_worker.attributes.loader_iterators import held_by, reads_loader
from ft_worker.data import callers
from ft_worker.data.callers import Caller, Role
from ft_worker.data.loader_generators import About, KnownLoader, LoaderGenerators, SavedGenerators, owner_name, remove
from ft_worker.data.sampler_epochs import SamplerEpochs, SavedEpochs
from ft_worker.data.watched_pass import Batches, SavedPosition, WatchedPass, parts_of
from ft_worker.data.worker_states import States, WorkerStates
from ft_worker.protocol.client import notice_inexact
from ft_worker.protocol.user_code import is_user_class
from ft_worker.training import carried_variables, heap_scan

Loader = DataLoader[object]
Lifetime = Literal["unknown", "epoch", "training"]  # how long the script keeps an iterator that it makes on first use

_MOST_UNUSED = 8  # of an earlier attempt's loaders, whose workers' states are passed on


class SavedPass(About):
    """The keys of these three classes are in checkpoints."""

    position: SavedPosition
    epochs: SavedEpochs | None
    generator: str  # the name of the generator function that reads it, if one does
    numbers: dict[str, int]  # that function's variables as the pass began
    is_made_on_first_use: bool
    lifetime: Lifetime
    has_generator: bool
    iteration: int | None  # of Accelerate's loader


class SavedWorkers(About):
    role: str
    workers: int
    count: int  # of batches
    first: States
    now: States


class SavedLoaders(TypedDict):
    generators: list[SavedGenerators]
    passes: list[SavedPass]  # in the order in which the script will use them next, if it takes them in turn
    workers: list[SavedWorkers]
    turns: dict[str, int]  # the passes that each generator function has begun, by its name and the loader's kind


@dataclass
class _History:
    """Of the passes over one loader."""

    epochs: SamplerEpochs
    last: WatchedPass | None = None
    is_made_on_first_use: bool | None = None
    lifetime: Lifetime = "unknown"
    used_at: int = 0
    is_checked: bool = False  # for a cycle
    has_resumed: bool = False
    has_ended_pass: bool = False  # the one before the last
    is_shared: bool = False  # between iterators that are in use at one time
    given: tuple[States, int] | None = None


@dataclass
class _Use:
    """A pass, and how the script came by it."""

    current: WatchedPass
    history: _History
    is_checked: bool = False
    may_be_saved_one: bool = False  # it was begun before the position was reached
    generator: str = ""
    numbers: dict[str, int] = field(default_factory=dict)
    iteration: int | None = None
    used_at: int = 0
    # Later passes. If the script keeps one, it has dropped this, though the attribute tracker may still refer to it.
    successors: list[WatchedPass] = field(default_factory=list)
    is_replaced: bool = False
    follows: SavedPass | None = None  # an earlier attempt's pass, which the script has dropped if it keeps this one


class SecondLoaders:
    def __init__(self, on_progress: Callable[[], None]) -> None:
        self.may_skip_to: int | None = None  # the step, if the script has asked for it before its loops
        # Those of loaders that are not watched, such as a `StatefulDataLoader`, and whether the script reads them.
        self.other_iterators = weakref.WeakKeyDictionary[Batches, bool]()
        self._on_progress, self._generators = on_progress, LoaderGenerators()
        self._uses = weakref.WeakKeyDictionary[Batches, _Use]()
        self._histories = weakref.WeakKeyDictionary[KnownLoader, _History]()
        self._beginning: _Use | None = None
        self._clock, self._turns, self._emptied = itertools.count(1), Counter[str](), Counter[str]()
        self._passes: list[SavedPass] = []  # an earlier attempt's, until the script uses them
        self._workers: list[SavedWorkers] = []
        self._is_resuming = self._is_in_loop = self._is_in_later_loop = False  # than that of the position
        self._loop_began_at = 0
        self._old_generators: list[weakref.ref[object]] = []  # that there were at the position
        self._old_loaders = weakref.WeakSet[Loader]()
        self._resumed_generators: set[int] = set()  # the ids of their frames
        self._replaced: set[str] = set()
        self._skipping: list[object] = []

    # What the loops call

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return torch_private.listening_to_loaders(self)

    def state(self) -> SavedLoaders | None:
        uses = [each for each in self._uses.values() if each.current.role is Role.SCRIPT and each.current.is_live]
        for use in uses:
            use.is_replaced |= any(each.is_live for each in use.successors)
        uses = sorted(
            (each for each in uses if not (each.is_replaced or self._stands_in(each))), key=lambda each: each.used_at
        )
        for each in (each.follows for each in uses if each.follows):
            remove(self._passes, each)
        workers = (self._saved_workers(each.last) for each in self._histories.values() if each.last)
        saved: SavedLoaders = {
            "generators": self._generators.state(),
            "passes": [*self._passes, *map(self._saved_pass, uses)],
            "workers": [*filter(None, workers), *self._workers[:_MOST_UNUSED]],
            "turns": dict(self._turns),
        }
        return saved if any(saved.values()) else None

    def load_state(self, saved: SavedLoaders | None) -> None:
        if saved:
            self._is_resuming, self._passes, self._turns = True, list(saved["passes"]), Counter(saved["turns"])
            self._generators.load_state(saved["generators"])
            self._workers = list(saved["workers"])

    def reach_position(self) -> list[object]:
        """Return the generators that it has restored."""
        was_resuming, self._is_resuming, names = self._is_resuming, False, self._generators.owner_names
        if not (was_resuming and (names or self._passes or self._workers)):
            return []
        kinds = DataLoader, GeneratorType, itertools.islice, FunctionType, type
        found = heap_scan.objects_of(lambda kind: issubclass(kind, kinds) or kind.__qualname__ in names)
        loaders = [each for each in found if isinstance(each, DataLoader) and torch_private.is_set_up(each)]
        restored = self._generators.restore_all(loaders, (each for each in found if owner_name(each) in names))
        self._old_loaders.update(loaders)
        self._old_generators = list(map(weakref.ref, self._saved_generators_among(found)))
        self._skipping = [each for each in found if type(each) is itertools.islice and self.may_skip_to]
        return restored

    def begin_batches(self, *, is_under_way: bool) -> None:
        """A generator that the script has made since the position, at an epoch's top, begins anew as it always does."""
        self.reach_position()
        self._loop_began_at = next(self._clock)
        was_in_loop, self._is_in_loop = self._is_in_loop, True
        self._is_in_later_loop = was_in_loop or not is_under_way
        if not (was_in_loop or self._old_generators) and any(each["generator"] for each in self._passes):
            found = self._saved_generators_among(heap_scan.objects_of(lambda kind: kind is GeneratorType))
            self._replaced = {callers.name_of(each.gi_frame) for each in found if each.gi_frame}

    def workers_of(self, loader: object) -> WorkerStates | None:
        """Of the loader's last pass."""
        last = self._history(self._generators.know(loader)).last if isinstance(loader, DataLoader) else None
        return last.workers if last else None

    def give_workers(self, loader: Loader, states: States, count: int) -> None:
        """Have the loader's next pass begin with these states, which are those after `count` batches."""
        self._history(self._generators.know(loader)).given = states, count

    # What torch's loaders call

    def on_iter(self, loader: Loader, original: Callable[[Loader], Batches]) -> Batches:
        if self._beginning or not _is_main_thread() or not torch_private.makes_stock_iterator(loader):
            return original(loader)
        caller, known = callers.find(), self._generators.know(loader)
        use = self._new_use(loader, known, caller)
        if use.generator and self._is_finished_turn(use, caller):
            return iter(())
        saved = None if self._is_resuming or caller.role is not Role.SCRIPT else self._claim_on_first_use(use, caller)
        if not self._is_resuming:
            self._generators.restore_late(known, loader, is_made_again=saved is not None)
        elif known.is_stream and caller.role is not Role.SCRIPT:
            known.is_read_again = True
        self._generators.use(known, loader)
        if saved is not None:
            if saved["iteration"] is not None and caller.is_accelerate:
                caller.frame.f_locals["self"].iteration = use.iteration = saved["iteration"]
            if torch_private.has_live_workers(loader):
                torch_private.end_workers(loader)
            self._resumed_generators |= {id(caller.generator)} if caller.generator else set()
            batches = self._resume(use, saved, loader, functools.partial(original, loader))
            if not callers.may_raise(caller) or use.current.has_batch_left(batches):
                return batches
            use = dataclasses.replace(use, current=WatchedPass(loader, known, caller.role))
            use.history.epochs.move_on(is_counted=bool(use.numbers))
        elif caller.role is Role.SCRIPT:
            use.history.epochs.begin_pass()
        self._prepare(use, loader)
        return self._begin(use, functools.partial(original, loader))

    def on_next(self, iterator: Batches, original: Callable[[Batches], object]) -> object:
        if (use := self._uses.get(iterator)) is None or not use.is_checked:
            if not (_is_main_thread() and torch_private.is_loader_iterator(iterator)):
                if use and use.current.role is Role.SCRIPT and not use.current.done:
                    notice_inexact(f"another thread reads {use.current.known.name}", if_drawn=True)
                if not (torch_private.is_loader_iterator(iterator) or iterator in self.other_iterators):
                    self.other_iterators[iterator] = callers.find().role is Role.SCRIPT
                return use.current.next_batch(lambda: original(iterator)) if use else original(iterator)
            use = self._check(use or self._adopt(iterator), iterator)
        if use.used_at < self._loop_began_at and use.current.done:
            use.history.lifetime = "training"
        use.used_at = use.history.used_at = next(self._clock)
        use.is_replaced, use.successors = False, []
        use.history.is_shared |= use.history.last is not use.current
        return use.current.next_batch(lambda: original(iterator))

    def on_index(self, iterator: Batches, original: Callable[[Batches], object]) -> object:
        use = (self._beginning if _is_main_thread() else None) or self._uses.get(iterator)
        return use.current.next_indices(iterator, lambda: original(iterator)) if use else original(iterator)

    # Watching

    def _history(self, known: KnownLoader) -> _History:
        if known not in self._histories:
            self._histories[known] = _History(SamplerEpochs(parts_of(known)))
        return self._histories[known]

    def _new_use(self, loader: Loader, known: KnownLoader, caller: Caller) -> _Use:
        use = _Use(WatchedPass(loader, known, caller.role), self._history(known), may_be_saved_one=self._is_resuming)
        if caller.role is Role.SCRIPT and caller.generator is not None:
            use.generator, use.numbers = callers.name_of(caller.generator), callers.numbers_in(caller.generator)
        if caller.role is Role.SCRIPT and caller.is_accelerate:
            use.current.reads_ahead, use.iteration = True, getattr(caller.frame.f_locals["self"], "iteration", None)
        return use

    def _prepare(self, use: _Use, loader: Loader) -> None:
        """For a pass that begins at its start."""
        current, history = use.current, use.history
        if current.role is Role.SCRIPT:
            self._replace_older(use)
            is_left_early = history.last is not None and not history.last.is_exhausted
            history.has_ended_pass = history.last is not None and not is_left_early
            if history.is_made_on_first_use is None:
                history.is_made_on_first_use = self._is_in_loop or bool(use.generator)
            if is_left_early and history.is_made_on_first_use and history.used_at < self._loop_began_at:
                history.lifetime = "epoch"
            elif is_left_early:
                if history.is_made_on_first_use and history.has_resumed and not use.generator:
                    notice_inexact(f"a new iterator of {current.known.name} was taken for the old one", if_drawn=True)
                history.is_made_on_first_use = False
            if use.generator and not self._is_resuming:
                self._turns[f"{use.generator} {current.known.kind}"] += 1
            current.note_start()
        current.watch_workers(*self._first_states(use, loader))

    def _replace_older(self, use: _Use) -> None:
        """Note the passes that a new one follows. One that is asked for a batch again counts again."""
        for each in self._uses.values():
            if each.generator == use.generator and each.current.known.kind == use.current.known.kind:
                is_same = each.history is use.history and not (use.generator or use.history.is_shared)
                is_old = is_same and each.current.done > 0
                if (each.current.is_exhausted or is_old) and not each.current.is_cycled:
                    each.successors = [*(at for at in each.successors if at.is_live), use.current]

    def _first_states(self, use: _Use, loader: Loader) -> tuple[States, int]:
        """Persistent workers go on from their last batch that was used, whatever they had loaded beyond it."""
        history, role, known = use.history, use.current.role, use.current.known
        given, history.given = history.given, None
        if given or not loader.num_workers:
            return given or ({}, 0)
        is_under_way = self._is_resuming and role in (Role.TRAINING, Role.WRAPPED)
        if is_under_way or loader in self._old_loaders:
            saved = known.most_like(each for each in self._workers if each["role"] == role.name)
            if saved and remove(self._workers, saved) and (is_under_way or loader.persistent_workers):
                if saved["workers"] != loader.num_workers:
                    notice_inexact(f"{known.name} has another number of workers", if_drawn=True)
                    return {}, 0
                if is_under_way:
                    return (saved["now"], saved["count"]) if role is Role.TRAINING else (saved["first"], 0)
                if role is Role.SCRIPT and not torch_private.has_live_workers(loader):
                    use.current.undo_seed_draw()
                return saved["now"], 0
        last = history.last
        return last.workers.after(last.done) if last and last.workers and loader.persistent_workers else {}, 0

    def _begin(self, use: _Use, make_iterator: Callable[[], Batches]) -> Batches:
        self._beginning = use
        try:
            iterator = make_iterator()
        finally:
            self._beginning = None
        self._register(use, iterator)
        return iterator

    def _register(self, use: _Use, iterator: Batches) -> None:
        self._uses[iterator], use.history.last, use.used_at = use, use.current, next(self._clock)
        use.current.attach(iterator)

    def _adopt(self, iterator: Batches) -> _Use:
        """It was made before the session."""
        loaders = heap_scan.objects_of(lambda kind: issubclass(kind, DataLoader))
        loader = torch_private.loader_of(iterator, loaders)
        use = self._new_use(loader, known := self._generators.know(loader), callers.find())
        use.may_be_saved_one, use.history.is_made_on_first_use = True, False
        use.current.adopt(iterator)
        use.history.epochs.begin_pass()
        self._generators.use(known, loader)
        self._register(use, iterator)
        return use

    def _check(self, use: _Use, iterator: Batches) -> _Use:
        """Call it as the script asks for a pass's first batch, and for its first one since the position."""
        current, use.is_checked = use.current, not self._is_resuming
        if current.role is not Role.SCRIPT:
            return use
        if not current.done and callers.find().role is not Role.SCRIPT and not use.generator:
            current.role = Role.WRAPPED  # as in `run.batches(enumerate(loader))`
            return use
        if not use.history.is_checked:
            if name := callers.prefetcher(callers.find(), has_fetched_before=current.done > 0):
                notice_inexact(f"{name} keeps a batch ahead of {current.known.name}, which is not saved", if_drawn=True)
            for frame in callers.scripts_generators():
                if carried_variables.keeps_batches(frame.f_code.co_filename, frame.f_lineno):
                    problem = f"{frame.f_code.co_name} keeps batches of {current.known.name} between its yields"
                    notice_inexact(f"{problem}, and they are not saved", if_drawn=True)
            self._look_for_cycle(use, iterator)
        if use.may_be_saved_one and not self._is_resuming:
            use.may_be_saved_one = False
            if (saved := self._claim(use)) is not None:
                self._generators.restore_late(current.known, current.loader, is_made_again=True)
                begin = functools.partial(torch_private.begin_anew, iterator, current.loader)
                self._resume(use, saved, current.loader, begin)
        current.follow_stream(iterator)
        if not (current.done or use.history.has_ended_pass):
            self._replace_last_epochs(use)
        return use

    def _replace_last_epochs(self, use: _Use) -> None:
        """The script may make a loader or a generator anew for each epoch."""
        for each in self._uses.values():
            is_alike = each.generator == use.generator and each.current.known.kind == use.current.known.kind
            if is_alike and each.current.done and each.used_at < self._loop_began_at:
                each.successors += [use.current] * (each.current.known.about == use.current.known.about)

    def _look_for_cycle(self, use: _Use, iterator: Batches) -> None:
        use.history.is_checked = True
        for each in heap_scan.objects_of(lambda kind: kind is itertools.cycle):
            if any(held is iterator for held in held_by(each)):
                use.history.is_checked = False
                use.current.take_over_cycle(next(held[:] for held in held_by(each) if type(held) is list))
            elif heap_scan.nearest_inside(each, {id(iterator)}):
                advice = "Give it the loader itself, or write a generator function that loops"
                notice_inexact(f"itertools.cycle keeps what it has made of {use.current.known.name}. {advice}")

    # Saving

    def _stands_in(self, use: _Use) -> bool:
        """Whether it has yet to take the place of a saved pass."""
        return use.may_be_saved_one and self._most_like(use) is not None

    def _saved_pass(self, use: _Use) -> SavedPass:
        return {
            **use.current.known.about,
            "position": use.current.position(),
            "epochs": use.history.epochs.state(),
            "generator": use.generator,
            "numbers": use.numbers,
            "has_generator": use.current.loader.generator is not None,
            "is_made_on_first_use": bool(use.history.is_made_on_first_use),
            "lifetime": use.history.lifetime,
            "iteration": None if use.iteration is None else use.iteration + use.current.is_exhausted,
        }

    def _saved_workers(self, last: WatchedPass) -> SavedWorkers | None:
        is_under_way = last.role in (Role.TRAINING, Role.WRAPPED) and last.is_live and not last.is_exhausted
        if last.role is Role.TRAINER or not (last.workers and (is_under_way or last.loader.persistent_workers)):
            return None
        if not (now := last.workers.after(last.done)):
            return None
        first = last.workers.first if last.role is Role.WRAPPED else {}
        about, role, workers = last.known.about, last.role.name, last.loader.num_workers
        return {**about, "role": role, "workers": workers, "count": last.done, "first": first, "now": now}

    # Resuming

    def _saved_generators_among(self, objects: Iterable[object]) -> list["GeneratorType[object, None, None]"]:
        """Only those that have yet to begin. Any other has its pass already, or is left from an earlier training."""
        names = {each["generator"] for each in self._passes}
        generators = (each for each in objects if type(each) is GeneratorType)
        generators = (each for each in generators if inspect.getgeneratorstate(each) == inspect.GEN_CREATED)
        return [each for each in generators if each.gi_frame and callers.name_of(each.gi_frame) in names]

    def _most_like(self, use: _Use) -> SavedPass | None:
        return use.current.known.most_like(each for each in self._passes if each["generator"] == use.generator)

    def _is_made_again(self, use: _Use, caller: Caller, saved: SavedPass) -> bool:
        """Whether a pass that begins after the position takes the place of that one, and does not follow it."""
        is_kept = saved["is_made_on_first_use"] and not (saved["lifetime"] == "epoch" and self._is_in_later_loop)
        if not use.generator:
            is_over = saved["position"]["is_exhausted"] or isinstance(sys.exc_info()[1], StopIteration)
            return is_kept and self._is_in_loop and not is_over and not use.history.last
        old = [getattr(each(), "gi_frame", None) for each in self._old_generators]
        if any(each is caller.generator for each in old):
            return id(caller.generator) not in self._resumed_generators
        is_first = not old and use.history.last is None
        return is_kept and is_first and use.generator not in self._replaced

    def _is_finished_turn(self, use: _Use, caller: Caller) -> bool:
        """A generator function gets empty passes in the place of those that it had finished, so that it counts them."""
        key = f"{use.generator} {use.current.known.kind}"
        if self._is_resuming or not self._passes or not callers.takes_empty_pass(caller) or self._skips_by_itself(use):
            return False
        saved = [each for each in self._passes if each["generator"] == use.generator]
        saved = [each for each in saved if self._is_made_again(use, caller, each)]
        if not saved or self._emptied[key] >= self._turns[key]:
            return False
        if (own := use.current.known.most_like(saved)) is not None:
            is_reached = all(own["numbers"].get(name, value) == value for name, value in use.numbers.items())
            if is_reached or self._emptied[key] == self._turns[key] - 1:
                return False
        self._emptied[key] += 1
        return True

    def _claim_on_first_use(self, use: _Use, caller: Caller) -> SavedPass | None:
        saved = self._most_like(use)
        if saved is None:
            return None
        if self._is_made_again(use, caller, saved) and not self._skips_by_itself(use):
            is_old = any(getattr(each(), "gi_frame", each) is caller.generator for each in self._old_generators)
            if saved["lifetime"] == "unknown" and self._is_in_later_loop and not is_old:
                problem = f"{use.current.known.name} goes on where it was, which is wrong if each epoch begins it anew"
                notice_inexact(f"{problem}. Make its iterator before the loop over batches", if_drawn=True)
            remove(self._passes, saved)
            return saved
        if not use.history.has_resumed and id(caller.generator) not in self._resumed_generators:
            use.follows, use.history.is_made_on_first_use = saved, saved["is_made_on_first_use"]
            use.history.lifetime = saved["lifetime"]
        return None

    def _claim(self, use: _Use) -> SavedPass | None:
        saved = self._most_like(use)
        if saved is None and use.history.is_made_on_first_use is False:  # the script may have given it to a generator
            saved = use.current.known.most_like(each for each in self._passes if not each["is_made_on_first_use"])
        if saved is None or not remove(self._passes, saved) or self._skips_by_itself(use):
            return None
        return saved

    def _skips_by_itself(self, use: _Use) -> bool:
        """Whether the script is about to pass over `run.step` batches, with `islice` or in its generator function."""
        ids = {id(use.current.known.parts["dataset"])}
        is_sliced = any(heap_scan.nearest_inside(each, ids) for each in self._skipping)
        return bool(self.may_skip_to) and (is_sliced or self.may_skip_to in use.numbers.values())

    def _resume(self, use: _Use, saved: SavedPass, loader: Loader, make_iterator: Callable[[], Batches]) -> Batches:
        if not saved["has_generator"]:
            loader.generator = use.current.loader.generator = None  # `Run` may have lent it one
        use.is_checked, use.history.is_made_on_first_use = True, saved["is_made_on_first_use"]
        use.history.has_resumed, use.history.lifetime = True, saved["lifetime"]
        use.history.is_shared |= self._most_like(use) is not None
        use.generator, use.numbers = saved["generator"], saved["numbers"]
        if workers := use.current.known.most_like(each for each in self._workers if each["role"] == Role.SCRIPT.name):
            remove(self._workers, workers)
        epoch = use.history.epochs.before_resume(saved["epochs"])
        batches = use.current.resume(saved["position"], lambda: self._begin(use, make_iterator), self._on_progress)
        use.history.epochs.after_resume(epoch)
        if use.current.has_other_indices and not self.may_skip_to:
            notice_inexact(f"{use.current.known.name} has another order than before, and begins anew")
        return batches


def for_added_rank(saved: SavedLoaders | None) -> SavedLoaders | None:
    """It must not repeat the random numbers of the rank whose progress it gets."""
    return saved and saved | {"generators": [], "workers": []}


def members_to_skip(source: object) -> list[Iterator[object]] | None:
    """For a `zip` of loaders, which resume by themselves, return its other members. For anything else return None."""
    if type(source) is not zip:
        return None
    members = [each for each in held_by(source) if isinstance(each, Iterator)]
    others = [each for each in members if not (reads_loader(each) or _wraps_loader(each))]
    kinds = set(map(type, others))
    are_plain = all(each.__module__ in ("builtins", "itertools") and each.__name__ != "generator" for each in kinds)
    return others if are_plain and len(others) < len(members) else None


def _wraps_loader(iterator: object) -> bool:
    held = getattr(iterator, "__dict__", {}).values()
    return is_user_class(type(iterator)) and any(isinstance(each, DataLoader) or reads_loader(each) for each in held)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
