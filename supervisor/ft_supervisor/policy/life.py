"""Whether what processes have used between two samples is a sign of life, or only their libraries' ticking."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_CPU_SHARE, _LEAST_CPU = 0.02, 0.025  # of a core, and in seconds: the kernel counts in hundredths
_WANTED_SHARE = 0.5  # of the time, on a core or in the queue for one. A loop that polls queues for less
_TRICKLE, _NCCLS_TRICKLE, _TRANSFER = 16, 1 << 10, 32 << 10  # bytes a second. NCCL's monitor polls the store
# These sample the machine for ever, and count only while they upload.
_TELEMETRY = ("wandb-core", "wandb-service", "wandb-xpu", "gpu_stats")


@dataclass(frozen=True)
class Usage:
    """A process's totals since its start."""

    name: str = ""
    cpu: float = 0.0  # with its children that have ended
    io_bytes: int = 0
    sockets: Mapping[int, int] = field(default_factory=dict)  # the bytes that each TCP connection has carried
    is_in_kernel_wait: bool = False  # as for a slow disk
    queued: float = 0.0  # the seconds for which its main thread was ready to run, and had no core

    def since(self, before: "Usage") -> "Use":
        net = sum(total - before.sockets.get(inode, 0) for inode, total in self.sockets.items())
        cpu, queued = self.cpu - before.cpu, self.queued - before.queued
        return Use(self.name, cpu, self.io_bytes - before.io_bytes, net, self.is_in_kernel_wait, queued)


@dataclass(frozen=True)
class Use:
    name: str = ""
    cpu: float = 0.0
    io_bytes: int = 0
    net_bytes: int = 0
    is_in_kernel_wait: bool = False
    queued: float = 0.0


def is_life(use: Use, seconds: float, *, uses_nccl: bool = False, spins: bool = False) -> bool:
    """`spins`: it waits for a collective on a GPU, which takes a whole core."""
    return _exceeds(use, seconds, _NCCLS_TRICKLE if uses_nccl else _TRICKLE, spins)


def is_work(use: Use, seconds: float, *, spins: bool) -> bool:
    """Say whether a pending collective may be waiting for this, as for a slow transfer or a save in the background."""
    return _exceeds(use, seconds, _TRANSFER, spins)


def _exceeds(use: Use, seconds: float, bytes_a_second: int, spins: bool) -> bool:
    if use.name.startswith(_TELEMETRY):
        return use.net_bytes > _TRANSFER * seconds
    is_starved = use.cpu + use.queued >= max(_WANTED_SHARE * seconds, _LEAST_CPU)
    is_busy = use.is_in_kernel_wait or is_starved or use.cpu >= max(_CPU_SHARE * seconds, _LEAST_CPU)
    return use.io_bytes + use.net_bytes > bytes_a_second * seconds or (is_busy and not spins)
