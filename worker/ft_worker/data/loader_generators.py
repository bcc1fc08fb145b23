"""Saves and restores the generators that the script's loaders have in this process."""

import contextlib
import functools
import json
import weakref
from collections.abc import Collection, Iterable, Sequence, Sized
from typing import TypedDict, TypeVar

import xxhash
from torch.utils.data import DataLoader, IterableDataset

from ft_worker import torch_private
from ft_worker.data.generators import GeneratorStates, OwnGenerators
from ft_worker.identity import datasets
from ft_worker.protocol.client import notice_inexact
from ft_worker.state import rng, tree
from ft_worker.state.implicit_state import generator_state

_MOST_KEPT = 8  # loaders that are gone, and whose generators the next epoch's may have again
_ever_used: "weakref.WeakSet[DataLoader[object]]" = weakref.WeakSet()


class About(TypedDict):
    """What a restart knows a loader by. These keys are in checkpoints."""

    kind: str
    data: str


class SavedGenerators(About):
    own: GeneratorStates
    origins: dict[str, tuple[str, int | None]]  # by path: the owner's name, and a digest of the first state
    indices: object  # of a batch that this process has loaded


AboutT = TypeVar("AboutT", bound=About)


class KnownLoader:
    """What is kept about one loader. It does not keep the loader alive."""

    def __init__(self, loader: DataLoader[object], others: Iterable["KnownLoader"]) -> None:
        self.parts = torch_private.loader_parts(loader)
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.generators = OwnGenerators(self.parts)
        self.indices: object = None
        self.is_restored = False
        self.is_read_again = False  # a stream, whose generators its own resume brings to their place
        earlier = {id(each): at._digests.get(path) for at in others for path, each in at.generators.found().items()}
        self._digests: dict[str, int | None] = {
            path: earlier[id(each)] if id(each) in earlier else _digest(generator_state(each))
            for path, each in self.generators.found().items()
        }
        self._origins: dict[str, tuple[str, int | None]] = {}

    @property
    def name(self) -> str:
        return f"the loader over {self.kind.partition(',')[0]}"

    @functools.cached_property
    def kind(self) -> str:
        dataset, sampler, size = self.parts["dataset"], self.parts["sampler"], ""
        with contextlib.suppress(Exception):  # it may be abstract
            size = f" ({len(dataset)} items)" if isinstance(dataset, Sized) else ""
        return f"{type(dataset).__name__}{size}, {type(getattr(sampler, 'sampler', sampler)).__name__}"

    @functools.cached_property
    def about(self) -> About:
        parts = datasets.fingerprint(self.parts["dataset"]).items()
        data = [f"{name} {size} {digest} {norm:.4g}" for name, (size, digest, _, norm) in parts if "epoch" not in name]
        return {"kind": self.kind, "data": json.dumps([*map(_digest, data), *self._digests.values()])}

    def likeness(self, saved: About) -> float:
        """Loaders of one kind, such as those for training and validation, differ in their data or their seeds."""
        ours, theirs = (set(json.loads(each["data"])) for each in (self.about, saved))
        return (saved["kind"] == self.kind) + (len(ours & theirs) + 1) / (len(ours | theirs) + 1)

    def most_like(self, saved: Iterable[AboutT]) -> AboutT | None:
        """Of several that are alike, return the first."""
        return max((each for each in saved if each["kind"] == self.kind), key=self.likeness, default=None)

    def state(self) -> SavedGenerators | None:
        if not (own := self.generators.state()):
            return None
        if own.keys() != self._origins.keys():
            self._origins = {path: self.origin_of(path) for path in own}
        return {**self.about, "own": own, "origins": self._origins, "indices": self.indices}

    def origin_of(self, path: str) -> tuple[str, int | None]:
        return owner_name(self.generators.owner_of(path)), self._digests.get(path)

    def restore(self, saved: SavedGenerators, paths: Collection[str], loader: DataLoader[object]) -> None:
        is_unused = self.indices is None and not loader.num_workers
        self.indices = indices = saved["indices"]
        if is_unused and indices is not None and any(each.startswith(("dataset", "collate")) for each in paths):
            others, shared = self.generators.state(), rng.capture_host()
            with contextlib.suppress(LookupError):  # the script has changed its data on purpose
                torch_private.load_batch(loader, indices)  # which makes or seeds those that are left to the first use
            self.generators.restore(others)
            rng.restore(shared)
        for path in self.generators.restore({path: saved["own"][path] for path in paths}):
            if path != "generator":  # `Run` gives some loaders one, and restores that itself
                notice_inexact(f"the generator {path} of {self.name} is no longer there")
        self._digests |= {path: digest for path, (_, digest) in saved["origins"].items() if path in paths}
        self.is_restored, self._origins = True, {}
        vars(self).pop("about", None)


class LoaderGenerators:
    def __init__(self) -> None:
        self._by_loader = weakref.WeakKeyDictionary[DataLoader[object], KnownLoader]()
        self._used = weakref.WeakKeyDictionary[KnownLoader, None]()
        self._kept: dict[str, KnownLoader] = {}
        self._pending: list[SavedGenerators] = []
        self._old_owners: dict[int, object] = {}  # those that there were at the position, by id
        # Their generators that have been moved on, by id: each alone, its first state and a digest of the new one.
        self._moved: dict[int, tuple[OwnGenerators, GeneratorStates, int]] = {}
        self._untouched: set[int] = set()

    def know(self, loader: DataLoader[object]) -> KnownLoader:
        if (known := self._by_loader.get(loader)) is None:
            for each in OwnGenerators.of(loader).found().values() if self._moved else ():
                self._move_back(each)
            known = self._by_loader[loader] = KnownLoader(loader, list(self._used))
        return known

    def use(self, known: KnownLoader, loader: DataLoader[object]) -> None:
        _ever_used.add(loader)
        self._used.pop(known, None)
        self._used[known] = None
        if known.generators.found():
            self._kept.pop(known.kind, None)
            self._kept = dict([*self._kept.items(), (known.kind, known)][-_MOST_KEPT:])

    def state(self) -> list[SavedGenerators]:
        """The loader that was used last comes first."""
        return [*filter(None, (each.state() for each in list(self._used)[::-1])), *self._pending[:_MOST_KEPT]]

    def load_state(self, saved: Sequence[SavedGenerators]) -> None:
        self._pending = list(saved)

    @property
    def owner_names(self) -> set[str]:
        return {name for each in self._pending for name, _ in each["origins"].values()}

    def restore_all(self, loaders: Iterable[DataLoader[object]], owners: Iterable[object]) -> list[object]:
        """Call it at the saved position, before the script draws from the generators or seeds them for a new epoch."""
        pairs = [(self.know(each), each, saved) for each in loaders for saved in self._pending]
        pairs.sort(key=lambda each: self._rank(*each))
        for known, loader, saved in pairs:
            if known.kind == saved["kind"] and not known.is_restored and remove(self._pending, saved):
                known.restore(saved, () if known.is_read_again else self._unrestored(known, saved["own"]), loader)
                self.use(known, loader)
        self._old_owners = {id(each): each for each in owners} if self._pending else {}
        restored = [each for known in self._used if known.is_restored for each in known.generators.found().values()]
        held = {id(each) for known in self._by_loader.values() for each in known.generators.found().values()}
        self._untouched = held - set(map(id, restored))
        for owner in self._old_owners.values():
            for each in OwnGenerators({"owner": owner}).found().values():
                if id(each) not in held and id(each) not in self._moved:
                    self._move_on(each, owner)
        return restored

    def _move_on(self, generator: object, owner: object) -> None:
        """It waits for a loader. Left in its first state, it would not show whether the script seeds it so again."""
        origin, alone = (owner_name(owner), _digest(generator_state(generator))), OwnGenerators({"": generator})
        for saved in self._pending:
            for path in (path for path, each in saved["origins"].items() if tuple(each) == origin):
                first = alone.state()
                alone.restore({"": saved["own"][path]})
                self._moved[id(generator)] = alone, first, _digest(alone.state())
                return

    def _move_back(self, generator: object) -> None:
        if id(generator) in self._moved:
            alone, first, digest = self._moved.pop(id(generator))
            if _digest(alone.state()) == digest:
                alone.restore(first)
                self._untouched.add(id(generator))

    def _unrestored(self, known: KnownLoader, paths: Iterable[str]) -> list[str]:
        """Loaders may share a generator, and an entry that no loader has taken may be an old one."""
        restored = {id(each) for at in self._used if at.is_restored for each in at.generators.found().values()}
        return [path for path in paths if id(known.generators.found().get(path)) not in restored]

    def _rank(self, known: KnownLoader, loader: DataLoader[object], saved: About) -> tuple[bool, float, bool]:
        """A loader that only an earlier training in this process has used comes last."""
        is_unused = known not in self._used
        return is_unused and loader in _ever_used, -known.likeness(saved), is_unused

    def restore_late(self, known: KnownLoader, loader: DataLoader[object], *, is_made_again: bool) -> None:
        """For a loader that the script has made since. `is_made_again` says that it stands for an earlier attempt's.

        Otherwise it is a new one, such as each epoch makes. Of its generators, only those go on that are older than it,
        and that the script has not seeded anew.
        """

        def goes_on(path: str, origin: tuple[str, int | None]) -> bool:
            is_old = id(known.generators.owner_of(path)) in self._old_owners
            is_untouched = origin[1] is None or id(known.generators.found().get(path)) in self._untouched
            return is_old and is_untouched and known.origin_of(path) == tuple(origin)

        for saved in () if known.is_restored else sorted(self._pending, key=known.likeness, reverse=True):
            is_same = is_made_again and saved["kind"] == known.kind
            paths = [path for path, origin in saved["origins"].items() if is_same or goes_on(path, origin)]
            if paths := self._unrestored(known, paths):
                remove(self._pending, saved)
                known.restore(saved if saved["kind"] == known.kind else saved | {"indices": None}, paths, loader)
                return


def remove(entries: list[AboutT], entry: AboutT) -> bool:
    """Return whether it was there. Entries hold arrays, which `==` cannot compare."""
    count, entries[:] = len(entries), [each for each in entries if each is not entry]
    return len(entries) < count


def owner_name(owner: object) -> str:
    return str(getattr(owner if isinstance(owner, type | type(remove)) else type(owner), "__qualname__", ""))


def _digest(value: object) -> int:
    return xxhash.xxh32_intdigest(tree.as_text(value).encode())
