"""Tells whether state has changed, without reading more than the start of each tensor."""

from typing import Any

import torch
import xxhash

from ft_worker import torch_private
from ft_worker.memory.freeze import freeze
from ft_worker.memory.layout import is_plain
from ft_worker.memory.replicas import head_of


def fingerprint(values: Any) -> str:
    """Count the writes to each tensor. The start of its content shows those through `.data`, and a new tensor."""
    frozen, tensors = freeze(values, is_canonical=True)
    digest = xxhash.xxh3_128(frozen)
    digest.update(str([(torch_private.write_count(each), each.shape) for each in tensors]).encode())
    heads: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        for each in filter(is_plain, torch_private.local_shards(tensor)):
            if each.numel() and 0 not in each.stride():
                heads.setdefault(each.device, []).append(head_of(each))
    for some in heads.values():
        digest.update(torch.cat(some).cpu().numpy().data)
    return digest.hexdigest()
