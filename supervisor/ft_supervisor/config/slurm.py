"""The rendezvous of an `srun` step, from the variables that Slurm gives each of its tasks."""

import re
import signal
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import replace

from ft_supervisor.config import command_line, values
from ft_supervisor.config.command_line import CommandLine
from ft_supervisor.errors import BadInput
from ft_supervisor.text import count

_FIRST_PORT, _PORTS = 20000, 8999  # below torchrun's and the ephemeral ones, and a prime
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script, and salloc's shell


def is_in_a_job(environment: Mapping[str, str]) -> bool:
    """`salloc` gives a shell on the login node a job id too."""
    return bool(environment.get("SLURM_JOB_ID") and environment.get("SLURMD_NODENAME"))


def is_in_a_step(environment: Mapping[str, str]) -> bool:
    """`srun` then merges the output of all launchers, and their exit codes."""
    return "SLURM_STEP_ID" in environment


def signals_to_handle(line: CommandLine, environment: Mapping[str, str]) -> tuple[signal.Signals, ...]:
    """Some sites and tools warn with SIGUSR2, which would otherwise kill the launcher."""
    is_added = is_in_a_job(environment) and "signals_to_handle" not in line.given
    return (*line.torchrun["signals_to_handle"], *[signal.SIGUSR2] * is_added)


def fill_in(line: CommandLine, environment: Mapping[str, str]) -> tuple[CommandLine, int | None]:
    """Return the line with the step's rendezvous flags, unless the user has given any, and this task's number."""

    def number(name: str, default: str = "0") -> int:
        return command_line.read(values.integer(0, 2**32), environment.get(name) or default, name)

    # With --pty, only the first task is the user's shell.
    if "SLURM_STEP_NODELIST" not in environment or "SLURM_PTY_PORT" in environment:
        return line, None
    if (step := number("SLURM_STEP_ID")) >= _FIRST_SPECIAL_STEP:
        return line, None
    flags, tasks, nodes = line.torchrun, number("SLURM_STEP_NUM_TASKS", "1"), number("SLURM_STEP_NUM_NODES", "1")
    if _has_rendezvous_flags(line):  # a step with fewer tasks is a part of the job, as in a job array
        return line, number("SLURM_PROCID") if tasks >= flags["nnodes"][1] > 1 else None
    least, most = flags["nnodes"] if "nnodes" in line.given else (nodes, nodes)
    if tasks > nodes and most != tasks:
        raise BadInput(
            f"srun has started {tasks} launchers on {count(nodes, 'node')}, and each would start its own "
            f"ranks. Give srun --ntasks-per-node=1; or, if each task has its own GPUs, give --nnodes {tasks} for one "
            "job or --standalone for many"
        )
    if least > tasks:
        raise BadInput(f"--nnodes asks for {least} nodes, and this srun step has {tasks}")
    if tasks == 1:
        return replace(line, torchrun=flags | {"nnodes": (1, 1)}), 0
    job, restarts = number("SLURM_JOB_ID"), number("SLURM_RESTART_COUNT")
    # Neighbouring steps of a job, and one step before and after a requeue, get different ports.
    port = flags["master_port"] or _FIRST_PORT + (job * 3001 + restarts * 101 + step) % _PORTS
    is_host = number("SLURM_NODEID") == number("SLURM_LOCALID") == 0
    filled_in = {
        "nnodes": (least, min(most, tasks)),  # or the nodes would sit out the last call
        "rdzv_backend": "c10d",
        "rdzv_endpoint": [(_address_of(first_node(environment["SLURM_STEP_NODELIST"])), port)],
        "rdzv_id": f"slurm-{job}-{restarts}-{step}",
        "rdzv_conf": {"is_host": str(is_host), **flags["rdzv_conf"]},
    }
    return replace(line, torchrun=flags | filled_in, given=line.given | {"rdzv_backend"}), number("SLURM_PROCID")


def _has_rendezvous_flags(line: CommandLine) -> bool:
    flags, given = line.torchrun, line.given
    return bool(
        flags["standalone"]
        or given & {"rdzv_endpoint", "master_addr", "node_rank"}
        or ("rdzv_backend" in given and flags["rdzv_backend"] != "c10d")
        or ("nnodes" in given and flags["nnodes"][1] == 1)
    )


def first_node(nodes: str) -> str:
    """Of a list such as `rack[1-2]-gpu[08-11,14],login`. A container has no `scontrol` to ask."""
    first = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]
    if not re.fullmatch(r"\w[\w.:-]*", first):
        raise BadInput(f"SLURM_STEP_NODELIST: {nodes!r} is not a list of nodes")
    return first


def _address_of(node: str) -> str:
    """Slurm's name for a node need not be a host name."""
    try:
        socket.getaddrinfo(node, None)
    except (OSError, UnicodeError):
        try:
            shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, timeout=60)
        except (OSError, subprocess.TimeoutExpired):
            return node
        if found := re.search(r"\bNodeAddr=(\S+)", shown.stdout):
            return found[1]
    return node
