"""A pass over a DataLoader that goes as it would without us, and that another attempt can pick up in the middle."""

import copy
import functools
import itertools
import pickle
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypedDict

from torch.utils.data import DataLoader

from ft_worker import distributed, torch_private
from ft_worker.data.batch_sampler import digest_of
from ft_worker.data.callers import Role
from ft_worker.data.introspection import LoaderInfo
from ft_worker.data.loader_generators import KnownLoader
from ft_worker.data.stream import StreamPass
from ft_worker.data.worker_states import States, WorkerStates
from ft_worker.protocol.client import notice_inexact
from ft_worker.state import rng, tree

Batches = Iterator[object]  # a DataLoader's own iterator

_COUNTERS = re.compile("epoch|seed|pass|iter", re.IGNORECASE)
_MOST_DRAWS = 1 << 20  # characters, which go into every snapshot


class SavedPosition(TypedDict):
    """These keys are in checkpoints."""

    start: str  # the generators and counters as the pass began, or as it was adopted
    is_adopted: bool  # it began before the session, as it will again
    at_shuffle: str  # the generators as the first indices were drawn, which with no workers is later
    done: int
    is_exhausted: bool
    indices: tuple[int | None, int | None]  # digests of the first batch's and the last one's
    workers: States
    layout: tuple[int, int, int]  # the ranks, the batch size and the workers
    cursor: str  # of a stream that has a state
    before_last: str  # the generators before the last batch, if that has been fetched ahead
    cycled: int | None  # how many batches `itertools.cycle` has given again, if that reads the pass
    draws: dict[int, str] | None  # by batch of that pass: the global generators that it drew from. None if too many


class WatchedPass:
    def __init__(self, loader: DataLoader[object], known: KnownLoader, role: Role) -> None:
        self.known, self.role, self.loader = known, role, torch_private.copy_of_loader(loader)
        self.done = self.drawn = self._skip_to = 0
        self.is_exhausted = self.reads_ahead = self.has_other_indices = self._is_adopted = False
        self.workers: WorkerStates | None = None
        self._original, self._info = weakref.ref(loader), LoaderInfo(self.loader)
        self._iterator: Callable[[], Batches | None] = lambda: None
        self._start = self._at_shuffle = self._before_last = _Text(None)
        self._shuffles_with = ""
        self._first_indices: int | None = None
        self._indices: deque[object] = deque(maxlen=loader.num_workers * (loader.prefetch_factor or 0) + 2)
        self._expected: tuple[int | None, int | None] = (None, None)
        self._draws: dict[int, str] | None = {}
        self._ahead: list[object] = []
        self._cycle: list[object] | None = None
        self._cycled = 0
        self._stream: StreamPass | None = None

    @property
    def is_live(self) -> bool:
        """Whether the script may yet ask it for a batch."""
        return torch_private.is_held_by_script(self._iterator, self._original())

    @property
    def is_cycled(self) -> bool:
        return self._cycle is not None

    @property
    def layout(self) -> tuple[int, int, int]:
        return distributed.world_size(), self._info.batch_size or 1, self._info.workers

    def attach(self, iterator: Batches) -> None:
        self._iterator = weakref.ref(iterator)

    def adopt(self, iterator: Batches) -> None:
        """Watch the rest of a pass that is under way."""
        self.done, self.drawn = torch_private.iterator_progress(iterator)[1], torch_private.indices_drawn(iterator)
        self._is_adopted = True
        self.note_start()
        self.watch_workers({})

    def watch_workers(self, first: States, count: int = 0) -> None:
        """`first` has their states after `count` batches, which this pass will not see."""
        if (info := self._info).workers and not info.is_stream and getattr(self.loader, "in_order", True):
            has_globals = self.role is not Role.TRAINING  # those get a seed for each batch
            self.workers = WorkerStates(info.workers, self._indices.maxlen or 0, first, has_globals=has_globals)
        self.done, self.drawn = self.done + count, self.drawn + count

    def note_start(self) -> None:
        sampler = self._info.stateful_sampler
        counters = [_counters_of(each) for each in parts_of(self.known)]
        start = {"counters": counters, "sampler": sampler and copy.deepcopy(sampler.state_dict())}
        self._start = _Text(self._generators() | start)

    def undo_seed_draw(self) -> None:
        """Persistent workers are about to draw their seed, which an earlier attempt's have done."""
        self._shuffles_with = tree.as_text(self._generators())

    def take_over_cycle(self, kept: list[object]) -> None:
        """Repeat the batches in the place of the `itertools.cycle` that reads the pass, whose position is hidden."""
        self._cycle = kept

    def follow_stream(self, iterator: Batches) -> None:
        """If it reads a stream that has a state, begin the pass again as one that can resume from that."""
        info = self._info
        if not info.is_stream or self.done or self._stream:
            return
        if info.workers and info.has_persistent_workers:
            notice_inexact(f"the persistent workers of {self.known.name} start anew", if_drawn=True)
        elif info.stateful_stream is not None and self._cycle is None and not self.reads_ahead:
            now, self._stream = rng.capture_host(), StreamPass(info)
            self._go_back(self._start.text)
            torch_private.hand_over(iterator, self._stream.start)
            rng.restore(now)

    def next_indices(self, iterator: Batches, draw: Callable[[], object]) -> object:
        if self._info.workers and not torch_private.indices_drawn(iterator):
            self._skip(iterator)
            torch_private.pass_over_workers(iterator, self.drawn)
        if not self.drawn and self.role is Role.SCRIPT:
            self._at_shuffle = _Text(self._generators())
        indices = draw()
        if self.known.indices is None and not self._info.is_stream and digest_of(indices) is not None:
            self.known.indices = copy.copy(indices)
        if not self.drawn:
            self._first_indices = digest_of(indices)
        self._indices.append(indices)
        self.drawn += 1
        return self.workers.request(self.drawn - 1, indices) if self.workers else indices

    def next_batch(self, fetch: Callable[[], object]) -> object:
        if self._ahead:
            return self._ahead.pop()
        if not (self._cycle and self.is_exhausted):
            before = _Text(self._generators()) if self.reads_ahead else self._before_last
            try:
                self.done += 1  # a batch that raises is used up too
                batch = fetch() if self._cycle is None else self._fetch_for_cycle(fetch, self._cycle)
            except StopIteration:
                self.done, self.is_exhausted = self.done - 1, True
                if not self._cycle:
                    raise
            else:
                self._before_last = before
                return batch
        self._cycled += 1
        return self._cycle[(self._cycled - 1) % len(self._cycle)]

    def has_batch_left(self, batches: Batches) -> bool:
        self._ahead = self._ahead or list(itertools.islice(batches, 1))
        return bool(self._ahead)

    def position(self) -> SavedPosition:
        is_ahead = self.reads_ahead and not self.is_exhausted and self.done > 0
        done, back = self.done - is_ahead, self.drawn - self.done + is_ahead + 1
        last = digest_of(self._indices[-back]) if 0 < back <= len(self._indices) else None
        return {
            "start": self._start.text,
            "is_adopted": self._is_adopted,
            "at_shuffle": self._at_shuffle.text,
            "done": done,
            "is_exhausted": self.is_exhausted,
            "indices": (self._first_indices, last),
            "workers": {} if not self.workers else self.workers.first if self._cycle else self.workers.after(done),
            "layout": self.layout,
            "cursor": self._stream.cursor() if self._stream else "",
            "before_last": self._before_last.text if is_ahead else "",
            "cycled": None if self._cycle is None else self._cycled,
            "draws": self._draws,
        }

    def resume(self, saved: SavedPosition, begin: Callable[[], Batches], on_progress: Callable[[], None]) -> Batches:
        """`begin` makes the pass's iterator anew. The generators are left as they are."""
        now, own, done, states = rng.capture_host(), self.known.generators.state(), saved["done"], saved["workers"]
        batches = self._iterator()
        if (before := tuple(saved["layout"]))[:2] != self.layout[:2]:
            notice_inexact(f"{self.known.name} has other batches than before, so it may repeat or miss samples")
            done, states = done * before[0] * before[1] // (self.layout[0] * self.layout[1]), {}
        elif before != self.layout:
            notice_inexact(f"{self.known.name} has another number of workers", if_drawn=not self._info.is_stream)
            states = {}
        self._expected = saved["indices"] if before[:2] == self.layout[:2] else (None, None)
        self._cycle = None if saved["cycled"] is None else self._cycle or []
        self._shuffles_with = saved["at_shuffle"]
        self._keep_draws(saved["draws"])
        self._cycled, is_read_again = saved["cycled"] or 0, self._cycle is not None or self._info.is_stream
        if self._info.workers and not getattr(self.loader, "in_order", True):
            notice_inexact(f"{self.known.name} has in_order=False")
        self._go_back(saved["start"])
        if saved["cursor"] and before == self.layout and self._info.stateful_stream is not None:
            self._stream = stream = StreamPass(self._info)
            stream.load(saved["cursor"])
            batches, rewind = begin() if batches is None else batches, functools.partial(self._go_back, saved["start"])
            torch_private.hand_over(batches, lambda: stream.resume(rewind, on_progress))
            self.done = done
        elif not (saved["is_adopted"] and self._is_adopted) or batches is None:
            self.done = self.drawn = 0
            self.is_exhausted, self._cycle = False, None if self._cycle is None else []
            self._skip_to = 0 if is_read_again else done
            self.watch_workers(states)
            batches = begin()
        elif not is_read_again and (before != self.layout or len(states) == self._info.workers) and done >= self.drawn:
            skipped, self._skip_to = done - self.drawn, done
            self.watch_workers(states)
            self._skip(batches)
            torch_private.pass_over_workers(batches, skipped)
        self.attach(batches)
        self._skip(batches)
        self._read_up_to(done, batches, on_progress)
        self._start, self._at_shuffle = _Text(saved["start"]), _Text(saved["at_shuffle"])
        self._is_adopted = saved["is_adopted"]
        if saved["before_last"]:
            self._restore(saved["before_last"])
            self.has_batch_left(batches)
        rng.restore(now)
        self.known.generators.restore(own)
        return batches

    def _read_up_to(self, done: int, batches: Batches, on_progress: Callable[[], None]) -> None:
        untouched = rng.digest()
        while self.done < done and not (self.is_exhausted or self.has_other_indices):
            next(batches, None)
            on_progress()
            if self.done == 1:
                untouched = rng.digest()
        if self._info.is_stream and self._cycle is None and untouched != rng.digest():
            notice_inexact(f"{self.known.name} draws from the training's random streams", if_drawn=True)

    def _skip(self, iterator: Batches) -> None:
        """Pass over indices, unless the sampler begins elsewhere than it did. Then it may know its own position."""
        if self._shuffles_with and not self.drawn:
            self._restore(self._shuffles_with)
        self._shuffles_with = ""
        count, self._skip_to = self._skip_to - self.drawn, 0
        if count <= 0:
            return
        indices, (first, last) = torch_private.indices_of(iterator), self._expected
        head = list(itertools.islice(indices, 1))
        if not self.drawn and first is not None and [*map(digest_of, head)] != [first]:
            torch_private.put_back_indices(iterator, head)
            self.has_other_indices = True
            return
        self._indices.extend(itertools.chain(head, itertools.islice(indices, count - 1)))
        self._first_indices, self.done, self.drawn = first, self.done + count, self.drawn + count
        if last is not None and self._indices and digest_of(self._indices[-1]) != last:
            notice_inexact(f"the sampler of {self.known.name} gives other indices than before", if_drawn=True)

    def _fetch_for_cycle(self, fetch: Callable[[], object], kept: list[object]) -> object:
        """A resume loads the batch again, and needs the generators as the training had left them for it."""
        if self._info.workers or (draws := self._draws) is None:
            kept.append(fetch())
            return kept[-1]
        if self.done in draws:
            rng.restore(rng.capture_host() | tree.from_text(draws[self.done]))
        before = rng.capture_host()
        kept.append(fetch())
        after = rng.capture_host()
        if drawn := {name: state for name, state in before.items() if pickle.dumps(state) != pickle.dumps(after[name])}:
            draws = draws | {self.done: tree.as_text(drawn)}
            self._keep_draws(draws if sum(map(len, draws.values())) <= _MOST_DRAWS else None)
        return kept[-1]

    def _keep_draws(self, draws: dict[int, str] | None) -> None:
        self._draws = draws
        if draws is None:
            problem = f"itertools.cycle keeps too many batches for which {self.known.name} has drawn random numbers"
            notice_inexact(f"{problem}. Give the loader workers, or write a generator function that loops")

    def _generators(self) -> dict[str, object]:
        return {"rng": rng.capture_host(), "own": self.known.generators.state()}

    def _restore(self, text: str) -> None:
        saved = tree.from_text(text)
        rng.restore(saved["rng"])
        self.known.generators.rewind(saved["own"])

    def _go_back(self, start: str) -> None:
        self._restore(start)
        saved = tree.from_text(start)
        for part, counters in zip(parts_of(self.known), saved["counters"], strict=False):
            getattr(part, "__dict__", {}).update(counters)
        if saved["sampler"] is not None and self._info.stateful_sampler is not None:
            self._info.stateful_sampler.load_state_dict(saved["sampler"])


def parts_of(known: KnownLoader) -> list[object]:
    """Return the dataset, and the samplers from the outside in."""
    parts = [known.parts["sampler"]]
    for part in parts:
        parts += [vars(part)[name] for name in ("batch_sampler", "sampler") if name in getattr(part, "__dict__", ())]
    return [*parts, known.parts["dataset"]]


class _Text:
    """A value that goes into every snapshot of a pass, and that most passes never need as text."""

    def __init__(self, value: object) -> None:
        self._value = value

    @property
    def text(self) -> str:
        if not isinstance(self._value, str):
            self._value = "" if self._value is None else tree.as_text(self._value)
        return self._value


def _counters_of(part: object) -> dict[str, int]:
    attributes = getattr(part, "__dict__", {}).items()
    return {name: value for name, value in attributes if type(value) is int and _COUNTERS.search(name)}
