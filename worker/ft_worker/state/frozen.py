"""Finds the tensors that will probably not change. It is only a guess, of where it pays to compare their values."""

from collections.abc import Iterator, Sequence

import torch

from ft_worker import torch_private
from ft_worker.state.placement import is_plain
from ft_worker.state.state import State
from ft_worker.state.stateful import parameters_of, wrapped_by


def frozen_among(tensors: Sequence[torch.Tensor], state: State) -> set[int]:
    """Return the indices of the weights that nothing trains, and of the buffers of a model that has such weights.

    A quantized model keeps most of its weights in buffers.
    """
    stepped, addresses = set(map(id, parameters_of(*state.optimizers))), set[int]()
    for module in (each for owner in state.owners for each in (owner, *wrapped_by(owner))):
        if isinstance(module, torch.nn.Module):
            frozen = [
                each for each in module.parameters() if not each.requires_grad or (stepped and id(each) not in stepped)
            ]
            addresses.update(at for each in ((*frozen, *module.buffers()) if frozen else ()) for at in _addresses(each))
    if not addresses:
        return set()
    return {index for index, each in enumerate(tensors) if not addresses.isdisjoint(_addresses(each))}


def _addresses(tensor: torch.Tensor) -> Iterator[int]:
    """The weights of bitsandbytes are of a subclass, and their entries in a state dict are plain."""
    shards = (each.detach() for each in torch_private.local_shards(tensor) if not torch.nn.parameter.is_lazy(each))
    return (each.data_ptr() for each in shards if is_plain(each) and each.numel())
