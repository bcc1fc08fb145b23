"""Every private torch name that this package uses. A test notices when one changes.

torch is imported inside the functions, because the launcher starts the template before it pays for that import.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

# What torch imports only when a script makes its first optimizer or DDP module, or saves or loads.
LAZY_MODULES = ("torch._dynamo", "torch.utils.serialization")
# What the first `torch.compile` imports, even if it then finds everything in its cache.
COMPILER_MODULES = ("torch._dynamo.repro.after_dynamo", "torch._inductor.compile_fx")
# The settings of the compiler that those imports read, so that a script which names one must make them itself.
READ_BY_COMPILER_MODULES = (
    *("debug_partitioner", "file_lock_timeout", "post_grad_fusion_options", "distort_benchmarking_result"),
    *("use_experimental_benchmarker", "use_torch_profiler_benchmarker"),
)


def hash_torchs_source() -> None:
    """Every key of the compiler's caches has this digest, which a process computes once. It depends on no setting."""
    sys.modules["torch._inductor.codecache"].torch_key()


def route_device_queries(through: Callable[[Callable[[], object]], object]) -> None:
    """Have `torch.cuda`, which has been imported, ask NVML and the driver for the GPUs `through` a function."""
    cuda, native = sys.modules["torch.cuda"], sys.modules["torch._C"]
    queries = [(cuda, "_raw_device_count_nvml"), (cuda, "_raw_device_uuid_nvml")]
    queries += [(native, "_cuda_getDeviceCount")] * hasattr(native, "_cuda_getDeviceCount")
    for owner, name in queries:
        setattr(owner, name, functools.partial(through, getattr(owner, name)))


def cuda_starts() -> list[tuple[object, str]]:
    """Return the owner and the name of each function through which torch, which has been imported, starts a device."""
    native = sys.modules["torch._C"]
    return [(native, name) for name in ("_cuda_init", "_xpu_init") if hasattr(native, name)]


def before_rendezvous(callback: Callable[[str, timedelta | None], bool]) -> None:
    """Call back in `init_process_group` with its URL and timeout, before it turns to the store.

    If the callback returns True, the call is made anew, through any wrapper that has been added meanwhile.
    """
    c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
    original = c10d.rendezvous

    @functools.wraps(original)
    def rendezvous(url: str, *arguments: Any, **options: Any) -> Any:
        return (c10d.rendezvous if callback(url, options.get("timeout")) else original)(url, *arguments, **options)

    c10d.rendezvous = rendezvous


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
