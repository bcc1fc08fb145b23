"""The variables, arguments and CPUs that torchrun gives a rank."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from string import Template

from ft_supervisor import torch_private
from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.errors import BadInput
from ft_supervisor.ranks.seed import Seed
from ft_worker.protocol import env_vars


@dataclass(frozen=True)
class NodeAssignment:
    """A node's place in an attempt."""

    world_size: int
    role_size: int
    store_host: str
    store_port: int = 0
    attempt: int = 0
    generation: int = 0  # for TORCHELASTIC_RESTART_COUNT
    first_rank: int = 0
    first_in_role: int = 0
    group_rank: int = 0
    nodes: int = 1
    job: str = ""
    seed: int = 0


class Environment:
    def __init__(self, spec: JobSpec, inherited: Mapping[str, str]) -> None:
        """Raise BadInput if a rank would lack the GPU that a flag counts on."""
        self._spec = spec
        self.seed = Seed(spec.settings.seed, spec.run_folder)
        self.shares_store = spec.rendezvous is not None or inherited.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") != "1"
        self._gpus = _gpu_of_each_rank(spec, inherited) if spec.virtual_local_rank else None
        self.cpus = [_cpus_of(rank, spec.numa_binding) for rank in range(spec.ranks)]
        self.common = {
            **({"OMP_NUM_THREADS": "1"} if spec.ranks > 1 else {}),
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
            **{key: value for key, value in inherited.items() if not key.startswith("FT_SUPERVISOR_")},
            **_startup(spec, inherited),
            **({} if spec.rendezvous else _of_all_ranks(NodeAssignment(spec.ranks, spec.ranks, spec.store_host))),
            "LOCAL_WORLD_SIZE": str(spec.ranks),
            "ROLE_NAME": spec.role,
            "TORCHELASTIC_MAX_RESTARTS": str(spec.max_restarts if spec.is_max_restarts_given else 0),
            "TORCHELASTIC_RUN_ID": spec.run_id,
            "TORCHELASTIC_USE_AGENT_STORE": str(self.shares_store),
            "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(each.name for each in spec.passed_on_signals),
        }
        self.varying = {*self._of_rank(0, NodeAssignment(0, 0, "")), "TORCHELASTIC_ERROR_FILE"}

    def place_sockets_in(self, folder: str) -> None:
        self.common[env_vars.SOCKET] = os.path.join(folder, "socket")
        if self.common.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
            self.common.setdefault("TORCHELASTIC_TIMER_FILE", os.path.join(folder, "timer"))

    def of_each_rank(self, node: NodeAssignment) -> list[dict[str, str]]:
        """Return what each rank has besides `common`, and besides its error file, which comes with its logs."""
        return [self._of_rank(rank, node) for rank in range(self._spec.ranks)]

    def command(self, rank: int) -> list[str]:
        program = self._spec.program
        return program.command([Template(each).safe_substitute(local_rank=rank) for each in program.args])

    def _of_rank(self, rank: int, node: NodeAssignment) -> dict[str, str]:
        return {
            **(_of_all_ranks(node) | {env_vars.JOB: node.job} if self._spec.rendezvous else {}),
            "RANK": str(node.first_rank + rank),
            "ROLE_RANK": str(node.first_in_role + rank),
            "LOCAL_RANK": "0" if self._gpus else str(rank),
            **({"CUDA_VISIBLE_DEVICES": self._gpus[rank]} if self._gpus else {}),
            "MASTER_PORT": str(node.store_port),
            env_vars.STORE_PORT: str(node.store_port),
            "TORCHELASTIC_RESTART_COUNT": str(node.generation),
            env_vars.SEED: str(node.seed),
            env_vars.ATTEMPT: str(node.attempt),
            env_vars.RANK: str(node.first_rank + rank),
            env_vars.LOCAL_RANK: str(rank),
        }


def _of_all_ranks(node: NodeAssignment) -> dict[str, str]:
    """On one node these never change, so a library that reads them on import can be preloaded."""
    return {
        "GROUP_RANK": str(node.group_rank),
        "GROUP_WORLD_SIZE": str(node.nodes),
        "WORLD_SIZE": str(node.world_size),
        "ROLE_WORLD_SIZE": str(node.role_size),
        "MASTER_ADDR": node.store_host,
    }


def _startup(spec: JobSpec, inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the variables with which `ft_worker.startup` runs in each Python process, however that is started."""
    has_faults = bool(spec.settings.inject)
    features = [*sorted(spec.settings.adapters), *["trace"] * (env_vars.DRILL_FOLDER in inherited)]
    features += ["probe"] * (spec.settings.hang_detection or has_faults)
    features += ["compile"] * spec.settings.compile_once
    if spec.settings.hang_detection and spec.settings.stragglers != "off":
        features += ["waits", *["nccl-waits"] * spec.settings.time_nccl_waits]
    path = os.pathsep.join(filter(None, [env_vars.STARTUP_PATH, inherited.get("PYTHONPATH")]))
    common = {env_vars.FEATURES: " ".join(features), env_vars.RUN_FOLDER: spec.run_folder}
    common |= {env_vars.GOES_ON: "1"} if spec.asks_to_resume else {}
    common |= {env_vars.RESUME_ANYWAY: "1"} if spec.settings.resume_anyway else {}
    common |= {env_vars.MAX_SKIPS: str(spec.settings.max_skips)} if spec.settings.max_skips else {}
    common |= {env_vars.HAS_FAULTS: "1"} if has_faults else {}
    common |= {env_vars.ON_SPIKE: json.dumps(spec.settings.on_spike)} if spec.settings.on_spike else {}
    return common | {"PYTHONPATH": path}


def _gpu_of_each_rank(spec: JobSpec, inherited: Mapping[str, str]) -> list[str]:
    if (visible := inherited.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(rank) for rank in range(spec.ranks)]
    gpus = [each.strip() for each in visible.split(",")]
    if len(gpus) < spec.ranks:
        raise BadInput(f"--virtual-local-rank needs {spec.ranks} GPUs, but CUDA_VISIBLE_DEVICES is {visible!r}")
    return gpus


def _cpus_of(rank: int, numa_binding: str | None) -> set[int]:
    if numa_binding is None:
        return set()
    try:
        cpus = torch_private.cpus_near_gpu(rank, numa_binding)
    except (AssertionError, AttributeError, OSError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise BadInput(f"--numa-binding cannot find the CPUs near GPU {rank}: {cause}") from None
    if not cpus:
        raise BadInput(f"--numa-binding {numa_binding}: this job may use none of the CPUs near GPU {rank}")
    return cpus
