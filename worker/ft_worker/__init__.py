"""What runs inside a rank: `Run`, the heartbeat client, the resumable sampler and checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ft_worker.adapters.lightning.callback import LightningCallback
    from ft_worker.checkpoint.reader import load_checkpoint
    from ft_worker.data.sampler import ResumableDistributedSampler
    from ft_worker.errors import CheckpointError
    from ft_worker.monitor.client import (
        RankMonitorClient,
        RankMonitorClientError,
        WorkloadAction,
        WorkloadControlRequest,
    )
    from ft_worker.training.run import Run

__all__ = [
    "CheckpointError",
    "LightningCallback",
    "RankMonitorClient",
    "RankMonitorClientError",
    "ResumableDistributedSampler",
    "Run",
    "WorkloadAction",
    "WorkloadControlRequest",
    "load_checkpoint",
]

# Names load on first use, because the launcher imports this package's torch-free modules.
_HOMES = {
    "CheckpointError": "checkpoint.manifest",
    "LightningCallback": "adapters.lightning.callback",
    "RankMonitorClient": "monitor.client",
    "RankMonitorClientError": "monitor.client",
    "ResumableDistributedSampler": "data.sampler",
    "Run": "training.run",
    "WorkloadAction": "monitor.client",
    "WorkloadControlRequest": "monitor.client",
    "load_checkpoint": "checkpoint.reader",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
