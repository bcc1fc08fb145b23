"""What runs inside a rank: `Run`, the heartbeat client, the resumable sampler and checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ft_worker.adapters.lightning.callback import LightningCallback as LightningCallback
    from ft_worker.checkpoint.reader import load_checkpoint as load_checkpoint
    from ft_worker.data.sampler import ResumableDistributedSampler as ResumableDistributedSampler
    from ft_worker.errors import CheckpointError as CheckpointError
    from ft_worker.monitor.client import RankMonitorClient as RankMonitorClient
    from ft_worker.monitor.client import RankMonitorClientError as RankMonitorClientError
    from ft_worker.monitor.client import WorkloadAction as WorkloadAction
    from ft_worker.monitor.client import WorkloadControlRequest as WorkloadControlRequest
    from ft_worker.training.run import Run as Run

# Names load on first use, because the launcher imports this package's torch-free modules.
_MODULES = {
    "CheckpointError": "errors",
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
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
