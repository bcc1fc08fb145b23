"""Turns saved optimizer state, which is by parameter, into the flat shards that FSDP1's optimizers step on.

torch's own conversion would put whole tensors on the CPU. Here one at a time is gathered on the device, and each rank
reads only the rows that it would save. So with as many ranks as saved the state, none needs another's snapshot.
"""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch.optim.optimizer import StateDict

from ft_worker.state.saved import SavedTensor
from ft_worker.torch_private import FlatSlice


def without_saved_tensors(state: StateDict) -> StateDict:
    """Return what is left to torch's conversion: the settings, the scalars, and the state of other parameters."""

    def rest_of(entry: object) -> object:
        if not isinstance(entry, dict):
            return entry
        return {name: each for name, each in entry.items() if not isinstance(each, SavedTensor)}

    rest = {key: rest_of(entry) for key, entry in state["state"].items()}
    return state | {"state": {key: each for key, each in rest.items() if not isinstance(each, dict) or each}}


def read_flat(state: StateDict, slices: Mapping[str, FlatSlice]) -> dict[torch.Tensor, dict[str, torch.Tensor]]:
    """Return this rank's shards of the `SavedTensor`s in `state`, by parameter. All ranks must call it together."""
    shards: dict[torch.Tensor, dict[str, torch.Tensor]] = {}
    for key, place in slices.items():
        saved = {name: each for name, each in state["state"].get(key, {}).items() if isinstance(each, SavedTensor)}
        for name in sorted(saved):  # the order differs between ranks
            whole = _gather(saved[name], place)
            if place.elements:
                of_parameter = shards.setdefault(place.parameter, {})
                if name not in of_parameter:
                    of_parameter[name] = torch.zeros_like(place.parameter, dtype=whole.dtype)
                flat, (start, stop) = of_parameter[name].view(-1), (place.elements.start, place.elements.stop)
                flat[place.offset : place.offset + stop - start] = whole.view(-1)[start:stop]
            del whole  # before the next is gathered
    return shards


def _gather(saved: SavedTensor, place: FlatSlice) -> torch.Tensor:
    if (shape := saved.spec["shape"]) != list(place.shape):
        raise ValueError(f"{saved.spec['key']!r} has shape {shape}, and its parameter has {list(place.shape)}")
    if place.group is None:
        return saved.read(place.device)
    rows = -(-shape[0] // place.group.size())
    own, start = torch.zeros([rows, *shape[1:]], dtype=saved.dtype, device=place.device), rows * place.group.rank()
    saved.read_part(own[: max(shape[0] - start, 0)], [start, *[0] * (len(shape) - 1)])
    padded = own.new_empty([place.group.size(), *own.shape])
    dist.all_gather(list(padded), own, place.group)
    return padded.flatten(0, 1)[: shape[0]]
