"""Finds the objects around `Run`'s state that bear on a resume: its DDP wrappers, and what should be in it and is not.

Scripts often put `model.module` in the state, and a module does not know its wrapper, so this asks the collector.
"""

import gc
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from ft_worker import collectives, torch_private
from ft_worker.checkpoint.parts import trains
from ft_worker.checkpoint.state import State

_KINDS = (DistributedDataParallel, torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler, DataLoader)


@dataclass
class Surroundings:
    wrappers: list[DistributedDataParallel]  # in the same order on all ranks
    replicated: list[torch.Tensor]  # the parameters that should be the same on all ranks
    omitted: list[str]  # the types of objects whose state is lost in a restart


def survey(state: State) -> Surroundings:
    if (found := _survey(state)).omitted or len(found.wrappers) > 1:
        del found
        gc.collect()  # they may be garbage, and that is too slow to rule out every time
        return _survey(state)
    return found


def of_wrappers(state: State, wrappers: list[DistributedDataParallel]) -> Surroundings:
    """For a framework, which knows its wrappers and leaves nothing out."""
    return Surroundings(wrappers, _replicated_among(state, wrappers), [])


def _survey(state: State) -> Surroundings:
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, _KINDS)}
    found: list[Any] = [each for each in everything if type(each) in kinds]
    _detach_seeds([each for each in found if isinstance(each, DataLoader)])
    places = {id(each): place for place, each in enumerate(state.parameters)}

    def first_place(wrapper: DistributedDataParallel) -> int:
        return min((places[id(each)] for each in wrapper.parameters() if id(each) in places), default=-1)

    wrappers = [each for each in found if isinstance(each, DistributedDataParallel) and hasattr(each, "reducer")]
    wrappers = sorted((each for each in wrappers if first_place(each) >= 0), key=first_place)
    return Surroundings(wrappers, _replicated_among(state, wrappers), _omitted(found, state))


def _replicated_among(state: State, wrappers: list[DistributedDataParallel]) -> list[torch.Tensor]:
    replicated = state.parameters
    if (size := collectives.world_size()) > 1:
        whole = [each for each in wrappers if each.process_group.size() == size]
        synced = {id(parameter) for each in whole for parameter in torch_private.ddp_parameters(each)}
        replicated = [each for each in replicated if id(each) in synced]
    return replicated


def _detach_seeds(loaders: list[DataLoader[Any]]) -> None:
    """Persistent workers draw their seed from torch's stream once in a process, so a restart would draw once more."""
    for each in loaders:
        if getattr(each, "persistent_workers", False) and each.generator is None:
            each.generator = torch.Generator().manual_seed(xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().data))


def _omitted(found: list[Any], state: State) -> list[str]:
    # One level down too: SequentialLR saves its schedulers, and a wrapper the optimizer in it.
    held = [each for owner in state.owners for each in (owner, *getattr(owner, "__dict__", {}).values())]
    saved = {id(each) for item in held for each in (item if type(item) in (list, tuple) else [item])}

    def matters(each: Any) -> bool:
        if isinstance(each, torch.optim.Optimizer):
            is_stateless = type(each) is torch.optim.SGD and not any(group["momentum"] for group in each.param_groups)
            return trains(each, iter(state.parameters)) and not is_stateless
        if isinstance(each, LRScheduler):
            return any(getattr(each, "optimizer", None) is optimizer for optimizer in state.optimizers)
        return isinstance(each, torch.amp.GradScaler) and each.is_enabled()

    return sorted({type(each).__name__ for each in found if id(each) not in saved and matters(each)})
