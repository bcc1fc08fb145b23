"""Finds the objects around `Run`'s state that bear on a resume: its DDP wrappers, its data, and what it lacks.

Scripts often put `model.module` in the state, and a module does not know its wrapper, so this asks the collector.
"""

import contextlib
import gc
import math
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ft_worker import distributed, torch_private
from ft_worker.data.introspection import LoaderInfo
from ft_worker.state.state import State
from ft_worker.training import missing_state

_TRAINERS = (torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler)
_KINDS = (DistributedDataParallel, DataLoader, Dataset, *_TRAINERS)
_MOST_DATASETS = 16


@dataclass
class Surroundings:
    wrappers: list[DistributedDataParallel]  # in the same order on all ranks
    replicated: list[torch.Tensor]  # the parameters that should be the same on all ranks
    trainers: list[Any] = field(default_factory=list)  # all optimizers, schedulers and gradient scalers
    omitted: list[Any] = field(default_factory=list)  # those whose state a restart would lose
    loaders: list[DataLoader[Any]] = field(default_factory=list)
    datasets: list[Any] = field(default_factory=list)

    @property
    def batches(self) -> int:
        """How many an epoch over the likeliest dataset has, or 0 if that is not plain."""
        with contextlib.suppress(Exception):  # there is none, or it is not set up yet
            return max(LoaderInfo(each).batch_count or 0 for each in self.loaders if each.dataset is self.datasets[0])
        return 0


def survey(state: State) -> Surroundings:
    _detach_seeds((found := look_around(state)).loaders)
    return found


def look_around(state: State) -> Surroundings:
    if (found := _survey(state)).omitted or len(found.wrappers) > 1:
        del found
        gc.collect()  # they may be garbage, and that is too slow to rule out every time
        return _survey(state)
    return found


def of_wrappers(state: State, wrappers: list[DistributedDataParallel]) -> Surroundings:
    """For a framework, which knows its wrappers and leaves nothing out."""
    return Surroundings(wrappers, _replicated_among(state, wrappers))


def _survey(state: State) -> Surroundings:
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, _KINDS)}
    found: list[Any] = [each for each in everything if type(each) in kinds]
    loaders = [each for each in found if isinstance(each, DataLoader)]
    places = {id(each): place for place, each in enumerate(state.parameters)}

    def first_place(wrapper: DistributedDataParallel) -> int:
        return min((places[id(each)] for each in wrapper.parameters() if id(each) in places), default=-1)

    wrappers = [each for each in found if isinstance(each, DistributedDataParallel) and hasattr(each, "reducer")]
    wrappers = sorted((each for each in wrappers if first_place(each) >= 0), key=first_place)
    trainers = [each for each in found if isinstance(each, _TRAINERS)]
    omitted, datasets = missing_state.among(trainers, state), _datasets(loaders, found)
    return Surroundings(wrappers, _replicated_among(state, wrappers), trainers, omitted, loaders, datasets)


def _datasets(loaders: list[DataLoader[Any]], found: list[Any]) -> list[Any]:
    """Those of the loaders come first, the largest first. Others may get one later, or if many are parts of others."""
    loaded = sorted((each.dataset for each in loaders if hasattr(each, "dataset")), key=_length, reverse=True)
    others = [each for each in found if isinstance(each, Dataset)]
    others = sorted(others, key=_length, reverse=True) if len(others) <= _MOST_DATASETS else []
    return list({id(each): each for each in (*loaded, *others)}.values())


def _length(dataset: Any) -> float:
    if isinstance(dataset, IterableDataset):
        return math.inf
    try:
        return len(dataset)
    except Exception:  # it is only a base for others, or is not set up yet
        return 0


def _replicated_among(state: State, wrappers: list[DistributedDataParallel]) -> list[torch.Tensor]:
    replicated = state.parameters
    if (size := distributed.world_size()) > 1:
        whole = [each for each in wrappers if each.process_group.size() == size]
        synced = {id(parameter) for each in whole for parameter in torch_private.ddp_parameters(each)}
        replicated = [each for each in replicated if id(each) in synced]
    return replicated


def _detach_seeds(loaders: list[DataLoader[Any]]) -> None:
    """Persistent workers draw their seed from torch's stream once in a process, so a restart would draw once more."""
    for each in loaders:
        if getattr(each, "persistent_workers", False) and each.generator is None:
            each.generator = torch.Generator().manual_seed(xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().data))
