"""Chooses the backend and the number of ranks for this node. Nothing here makes a CUDA context."""

import concurrent.futures
import contextlib
import os

import pynvml
from msgspec import Struct

from ft_supervisor.errors import BadInput
from ft_supervisor.ranks import gpus
from ft_supervisor.text import count

_RANKS_ON_ONE_NODE = 3  # from three ranks up, the order of a sum changes its bits
_CPU_RANKS_ON_EACH_NODE = 2


class Devices(Struct):
    ranks: int
    gpus: int
    torch_version: str
    has_driver: bool

    @property
    def backend(self) -> str:
        return "nccl" if self.gpus else "gloo"

    @property
    def shares_a_gpu(self) -> bool:
        return 0 < self.gpus < self.ranks


def choose(ranks: int | None, nodes: int, timeout: float) -> Devices:
    """`ranks` is the user's number for this node. Raise BadInput if the job cannot run here."""
    import torch

    try:
        found, is_exclusive = gpus.call_nvml(_ask_driver, catches=(Exception,)).result(timeout)
    except concurrent.futures.TimeoutError:
        raise BadInput(f"the GPU driver has not answered in {timeout:g} s") from None
    if ranks is None and nodes > 1:
        ranks = found or _CPU_RANKS_ON_EACH_NODE
    elif ranks is None:
        ranks = found if found > 1 else _RANKS_ON_ONE_NODE
    if ranks * nodes < 2:
        raise BadInput("a self-test needs at least two ranks. Leave --nproc-per-node out")
    devices = Devices(ranks, found, str(torch.__version__), os.path.exists("/dev/nvidiactl"))
    if devices.shares_a_gpu and is_exclusive:
        raise BadInput(
            f"{ranks} ranks cannot share {count(found, 'GPU')} in exclusive compute mode. "
            "Give the test at least two GPUs, on one node or several, and one rank for each"
        )
    return devices


def _ask_driver() -> tuple[int, bool]:
    """Return how many GPUs torch may use, and whether one of them admits only one process."""
    import torch

    modes = []
    if found := torch.cuda.device_count():
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            modes = [pynvml.nvmlDeviceGetComputeMode(pynvml.nvmlDeviceGetHandleByIndex(gpu)) for gpu in gpus.visible()]
    return found, any(modes)  # the default mode is 0
