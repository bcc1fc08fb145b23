"""Measures the 2-norm of all gradients as a backward pass leaves them, which is before the script can clip them."""

import math

import torch
import torch.distributed as dist

from ft_worker import distributed, torch_private
from ft_worker.state.placement import is_plain
from ft_worker.state.state import State


class GradientNorm:
    def __init__(self, state: State, peers: distributed.Peers) -> None:
        """All ranks make it together."""
        self._parameters = state.parameters
        has_shards = any(torch_private.local_shards(each)[0] is not each for each in self._parameters)
        self._is_sharded = peers.size > 1 and peers.decide(state.is_gathered or has_shards, any)

    def count_trained(self) -> int:
        return sum(each.requires_grad for each in self._parameters)

    def local(self) -> torch.Tensor:
        """Return the norm of what this rank holds. It does not wait for the GPU."""
        gradients = (gradient for each in self._parameters if (gradient := each.grad) is not None)
        shards = (shard for each in gradients for shard in torch_private.local_shards(each))
        dense = (each.coalesce().values() if each.is_sparse else each for each in shards)
        return torch.nn.utils.get_total_norm([each for each in dense if is_plain(each) and each.numel()])

    def whole(self, local: float) -> float:
        """All ranks call it. A shard's norm will not do: it may jump whenever a rare token or expert is used."""
        if not (self._is_sharded and distributed.has_group()):  # the script may end the group after its last step
            return local
        square = torch.tensor(local * local, dtype=torch.float64, device="cuda" if distributed.uses_nccl() else "cpu")
        dist.all_reduce(square)
        return math.sqrt(square.item())
