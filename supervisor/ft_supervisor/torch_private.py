"""Every private torch name that this package uses. `tests/test_torch_private.py` notices when one changes.

torch is imported inside the functions, because the launcher starts the template before it pays for that import.
"""

import sys
from types import FunctionType

# What torch imports only when a script makes its first optimizer or DDP module, or saves or loads.
LAZY_MODULES = ("torch._dynamo", "torch.utils.serialization")


def hide_from_compiler(*functions: FunctionType) -> None:
    """Keep `torch.compile` from taking these for a part of the model, if it has been imported."""
    if eval_frame := sys.modules.get("torch._dynamo.eval_frame"):
        for function in functions:
            eval_frame.skip_code(function.__code__)


def device_count(kind: str) -> int:
    """Return what torchrun makes of `--nproc-per-node kind`. Raise ValueError if there is no such device."""
    from torch.distributed.run import determine_local_world_size

    return int(determine_local_world_size(kind))


def cpus_near_gpu(gpu: int, mode: str) -> set[int]:
    from torch.numa import binding

    options = binding.NumaOptions(affinity_mode=binding.AffinityMode(mode))
    return binding._get_logical_cpus_to_bind_to(gpu_index=gpu, numa_options=options)
