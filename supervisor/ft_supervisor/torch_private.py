"""Every private torch name that this package uses. `tests/test_torch_private.py` notices when one changes.

torch is imported inside the functions, because the launcher starts the template before it pays for that import.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable

# What torch imports only when a script makes its first optimizer or DDP module, or saves or loads.
LAZY_MODULES = ("torch._dynamo", "torch.utils.serialization")


def hide_from_compiler(*functions: Callable[..., object]) -> bool:
    """Keep `torch.compile` from taking these or what they call for a part of the model. False: it is not loaded yet."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None or not {"FrameExecStrategy", "FrameAction", "set_code_exec_strategy"} <= vars(frames).keys():
        return False
    skip_all = frames.FrameExecStrategy(frames.FrameAction.SKIP, frames.FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip_all)
    return True


def route_nvml_queries(through: Callable[[Callable[[], object]], object]) -> None:
    """Have `torch.cuda`, which has been imported, make its two queries of NVML `through` a function."""
    cuda = sys.modules["torch.cuda"]
    for name in ("_raw_device_count_nvml", "_raw_device_uuid_nvml"):
        setattr(cuda, name, functools.partial(through, getattr(cuda, name)))


def has_other_tensor_defaults() -> bool:
    """Say whether a default dtype or device has been set. `torch.get_default_device` could initialise CUDA."""
    try:
        torch = sys.modules["torch"]
        modes = torch.overrides._get_current_function_mode_stack()
        has_device = any(type(mode).__name__ == "DeviceContext" for mode in modes)
        return has_device or torch.get_default_dtype() != torch.float32
    except (KeyError, AttributeError):  # torch is not loaded, or not all of it
        return False


def serve_file_timers(path: str, run_id: str) -> None:
    """Start torchrun's optional watchdog, which kills a rank whose `FileTimerClient` timer expires."""
    from torch.distributed.elastic.timer import FileTimerServer

    class Server(FileTimerServer):
        def _reap_worker(self, worker_pid: int, signal: int) -> bool:
            # torch's server goes on to kill its own process, where ours restarts the job.
            return worker_pid == os.getpid() or super()._reap_worker(worker_pid, signal)

    Server(path, run_id, max_interval=0.1, daemon=True).start()


def device_count(kind: str) -> int:
    """Return what torchrun makes of `--nproc-per-node kind`. Raise ValueError if there is no such device."""
    from torch.distributed.run import determine_local_world_size

    return int(determine_local_world_size(kind))


def cpus_near_gpu(gpu: int, mode: str) -> set[int]:
    from torch.numa import binding

    options = binding.NumaOptions(affinity_mode=binding.AffinityMode(mode))
    choose: Callable[..., set[int]] = binding._get_logical_cpus_to_bind_to
    name = "gpu_index" if "gpu_index" in inspect.signature(choose).parameters else "device_index"  # in torch 2.16
    return choose(**{name: gpu}, numa_options=options)
