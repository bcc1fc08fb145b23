"""Whether what processes have used between two samples is a sign of life, or only their libraries' ticking."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_CPU_SHARE, _LEAST_CPU = 0.02, 0.025  # of a core, and in seconds: the kernel counts in hundredths
_TRICKLE, _NCCLS_TRICKLE, _TRANSFER = 16, 1 << 10, 32 << 10  # bytes a second. NCCL's monitor polls the store
_TELEMETRY = ("wandb", "gpu_stats")  # they sample the machine for ever, and count only when they upload


@dataclass(frozen=True)
class Usage:
    """A process's totals since its start."""

    name: str = ""
    cpu: float = 0.0  # with its children that have ended
    main_cpu: float = 0.0
    io_bytes: int = 0
    sockets: Mapping[int, int] = field(default_factory=dict)  # the bytes that each TCP connection has carried
    is_in_kernel_wait: bool = False  # as for a slow disk

    def since(self, before: "Usage") -> "Use":
        net = sum(total - before.sockets.get(inode, 0) for inode, total in self.sockets.items())
        cpu, main_cpu = self.cpu - before.cpu, self.main_cpu - before.main_cpu
        return Use(self.name, cpu, main_cpu, self.io_bytes - before.io_bytes, net, self.is_in_kernel_wait)


@dataclass(frozen=True)
class Use:
    name: str = ""
    cpu: float = 0.0
    main_cpu: float = 0.0
    io_bytes: int = 0
    net_bytes: int = 0
    is_in_kernel_wait: bool = False


def is_life(use: Use, seconds: float, *, uses_nccl: bool = False, spins: bool = False) -> bool:
    """`spins`: it waits for a collective on a GPU, which takes a whole core."""
    if use.name.startswith(_TELEMETRY):
        return use.net_bytes > _TRANSFER * seconds
    has_io = use.io_bytes + use.net_bytes > (_NCCLS_TRICKLE if uses_nccl else _TRICKLE) * seconds
    return has_io or (not spins and (use.is_in_kernel_wait or _computes(use.cpu, seconds)))


def works_on(use: Use, seconds: float, *, spins: bool) -> bool:
    """Say whether a rank with a pending collective is doing more than to wait: computing beside it, or transferring."""
    return use.net_bytes > _TRANSFER * seconds or (not spins and _computes(use.main_cpu, seconds))


def _computes(cpu: float, seconds: float) -> bool:
    return cpu >= max(_CPU_SHARE * seconds, _LEAST_CPU)
