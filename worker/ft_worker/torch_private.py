"""Every private torch name that this package uses. `tests/test_torch_private.py` notices when one changes."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.nn.parallel import DistributedDataParallel

__all__ = ["ShardedTensor"]

# The classes in a DCP `.metadata` file, which is a pickle.
DCP_METADATA_NAMES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def unwrap(part: Any) -> Any:
    """Return the module inside DDP and `torch.compile`, whose keys carry no wrapper's prefix."""
    while isinstance(part, torch.nn.Module):
        if isinstance(part, DistributedDataParallel):
            part = part.module
        elif "_orig_mod" in part._modules:
            part = part._orig_mod
        else:
            break
    return part


def write_count(tensor: torch.Tensor) -> int:
    """Return a number that rises when the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Or else a scheduler that steps first after a resume warns that the script has the two in the wrong order."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def has_live_workers(loader: Any) -> bool:
    """Say whether a DataLoader's persistent workers have been started."""
    return getattr(loader, "_iterator", None) is not None
