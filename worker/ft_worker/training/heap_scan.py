"""Finds the script's objects that bear on a resume and that `Run` was not given. It looks, and changes nothing.

Scripts often put `model.module` in the state, and a module does not know its DDP wrapper. Nor does an optimizer know
its scheduler. So this asks the garbage collector, which knows all objects.
"""

import contextlib
import gc
import itertools
import math
import typing
import weakref
from collections.abc import Callable, Container, Sized
from dataclasses import dataclass
from types import FunctionType, ModuleType

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ft_worker.data.introspection import LoaderInfo
from ft_worker.state import wrappers
from ft_worker.state.state import State
from ft_worker.state.stateful import AttributeStateful, unwrapped
from ft_worker.training.missing_state import Updater, missing_among

_KINDS = (DistributedDataParallel, DataLoader, Dataset, *typing.get_args(Updater))
_MOST_DATASETS = 16
_DEEPEST, _MOST_REFERENTS = 5, 256


def objects_of(is_wanted: Callable[[type], bool]) -> list[object]:
    """Walk the heap once. It has a million objects and a few thousand types, so only the types are asked about."""
    everything = gc.get_objects()
    kinds = set(filter(is_wanted, set(map(type, everything))))
    return [each for each in everything if type(each) in kinds]


def nearest_inside(wrapper: object, ids: Container[int]) -> set[int]:
    """Look for known objects in a prefetcher, a generator, a `zip`, or a subset that is made for one epoch."""
    level = [wrapper]
    for _ in range(_DEEPEST):
        held = (gc.get_referents(each) for each in level if not isinstance(each, type | ModuleType | FunctionType))
        level = list(itertools.islice(itertools.chain.from_iterable(held), _MOST_REFERENTS))
        if found := {id(each) for each in level if id(each) in ids}:
            return found
    return set()


@dataclass
class ScriptObjects:
    ddp_modules: list[DistributedDataParallel]  # those around the state's parameters, in the same order on all ranks
    updaters: list[Updater]
    missing: list[Updater]  # those whose state a restart would lose
    loaders: list[DataLoader[object]]
    unnamed: list[object]  # averagers, and wrappers around the state's optimizers, that are not in the state
    datasets: list[object]  # the one that is most likely to be trained on comes first

    @property
    def batches_per_epoch(self) -> int:
        """Over the first dataset, or 0 if that is not known."""
        with contextlib.suppress(Exception):  # there is none, or it is not set up yet
            return max(LoaderInfo(each).batch_count or 0 for each in self.loaders if each.dataset is self.datasets[0])
        return 0


class HeapScanner:
    def __init__(self, state: State) -> None:
        self._state = state
        self._not_garbage = weakref.WeakSet[object]()

    def scan(self) -> ScriptObjects:
        references = [weakref.ref(each) for each in objects_of(_is_of_interest) if hasattr(each, "__weakref__")]
        objects = self._sort(references)
        # What looks wrong may be garbage. A collection is too slow to rule that out every time.
        if not all(each in self._not_garbage for each in _doubtful(objects)):
            del objects
            gc.collect()
            objects = self._sort(references)
            self._not_garbage.update(_doubtful(objects))
        return objects

    def _sort(self, references: list[weakref.ref[object]]) -> ScriptObjects:
        found = [each() for each in references]
        places = {id(each): place for place, each in enumerate(self._state.parameters)}

        def first_place(module: DistributedDataParallel) -> int:
            return min((places[id(each)] for each in module.parameters() if id(each) in places), default=-1)

        ddp_modules = [each for each in found if isinstance(each, DistributedDataParallel) and hasattr(each, "reducer")]
        ddp_modules = sorted((each for each in ddp_modules if first_place(each) >= 0), key=first_place)
        updaters = [each for each in found if isinstance(each, Updater)]
        loaders = [each for each in found if isinstance(each, DataLoader)]
        datasets = _rank_datasets(loaders, [each for each in found if isinstance(each, Dataset)])
        missing, named = missing_among(updaters, self._state), {id(part.owner) for part in self._state.parts.values()}
        unnamed = [each for each in found if id(each) not in named and self._is_part_of_steps(each)]
        holders = [
            *unnamed,
            *(part.owner for part in self._state.parts.values() if isinstance(part, AttributeStateful)),
        ]
        held = {id(each) for holder in holders for each in vars(holder).values() if wrappers.is_averager(each)}
        unnamed = [each for each in unnamed if id(each) not in held]
        missing = [each for each in missing if not any(each is other for other in unnamed)]
        return ScriptObjects(ddp_modules, updaters, missing, loaders, unnamed, datasets)

    def _is_part_of_steps(self, found: object) -> bool:
        is_wrapper = isinstance(found, Optimizer) and unwrapped(found) is found
        return wrappers.is_averager(found) or (
            is_wrapper and any(wrappers.leads_to(found, each) for each in self._state.optimizers)
        )


def _is_of_interest(kind: type) -> bool:
    return issubclass(kind, (*_KINDS, *wrappers.averager_kinds()))


def _doubtful(objects: ScriptObjects) -> list[object]:
    return [*objects.missing, *objects.unnamed, *(objects.ddp_modules if len(objects.ddp_modules) > 1 else ())]


def _rank_datasets(loaders: list[DataLoader[object]], others: list[Dataset[object]]) -> list[object]:
    """Put the loaders' datasets first, by size. The rest may get a loader later, but many would be parts of one."""
    loaded = sorted((each.dataset for each in loaders if hasattr(each, "dataset")), key=_length, reverse=True)
    others = sorted(others, key=_length, reverse=True) if len(others) <= _MOST_DATASETS else []
    return list({id(each): each for each in (*loaded, *others)}.values())


def _length(dataset: object) -> float:
    if isinstance(dataset, IterableDataset):
        return math.inf
    try:
        return len(dataset) if isinstance(dataset, Sized) else 0
    except Exception:  # it is not set up yet
        return 0
