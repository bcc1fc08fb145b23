"""The fault-tolerance settings. Each is a YAML key, and a flag named `--ft-` and the key with dashes.

`ft_launcher --help` and the table in `docs/configuration.md` are both made from this file, so a meaning is Markdown
with links from that page. After a change, run `python tools/settings_table.py`.
"""

import copy
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import TypeVar

from ft_supervisor.config import faults, values
from ft_worker.protocol.env_vars import ADAPTERS

_T = TypeVar("_T")


def _spelled(value: object, metavar: str) -> str:
    """Return it as a user would write it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, signal.Signals):
        return value.name
    if not isinstance(value, int | float):
        return str(value or "none")
    if metavar != "DURATION":
        return f"{value:g}"
    return f"{value * 1000:g}ms" if value < 1 else f"{value:g}s" if value <= 60 else f"{value / 60:g}m"


def _setting(default: _T, read: Callable[[str], object], metavar: str, meaning: str, shown: str = "") -> _T:
    """`shown` describes a default that cannot be written as a value, such as one that is worked out elsewhere."""
    metadata = {"read": read, "metavar": metavar, "meaning": meaning, "default": shown or _spelled(default, metavar)}
    if isinstance(default, dict):
        return field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    initial_rank_heartbeat_timeout: float | None = _setting(
        None,
        values.timeout,
        "DURATION",
        "How long a rank may take to send its first heartbeat, once it has started monitoring",
    )
    rank_heartbeat_timeout: float | None = _setting(
        None, values.timeout, "DURATION", "How long a rank may go without a heartbeat"
    )
    rank_section_timeouts: dict[str, float | None] = _setting(
        {},
        values.section_timeouts,
        "NAME:DURATION,...",
        "How long a rank may stay in each named section. As a flag: `name:duration,name:duration`",
    )
    rank_out_of_section_timeout: float | None = _setting(
        None, values.timeout, "DURATION", "How long a rank may run with no section open"
    )
    safety_factor: float = _setting(
        5.0, values.number(1), "NUMBER", "A calculated timeout is this many times the longest time observed"
    )
    num_warmup_iterations: int = _setting(
        0,
        values.integer(0),
        "COUNT",
        "How many of an attempt's first steps are warm-up. They have the timeout of the section `warmup`, if it has "
        "one, and no out-of-section timeout",
    )
    workload_check_interval: float | None = _setting(
        None, values.duration, "DURATION", "Another name for `--monitor-interval`", shown="500ms"
    )
    hang_detection: bool = _setting(
        True,
        values.switch,
        "on|off",
        "Finds [hangs](hangs.md) even in a script that sends no heartbeats. With `off`, only the heartbeat and "
        "section timeouts apply",
    )
    freeze_timeout: float | None = _setting(
        10.0,
        values.timeout,
        "DURATION",
        "How long a rank may be frozen, as by SIGSTOP, or stay alive after an uncaught exception",
    )
    collective_timeout: float | None = _setting(
        60.0, values.timeout, "DURATION", "How long all ranks may wait in collectives"
    )
    idle_timeout: float | None = _setting(
        None,
        values.timeout,
        "DURATION",
        "How long the job may go with no step, collective, I/O or CPU use, unless all ranks are sleeping",
    )
    stall_warning: float | None = _setting(
        60.0,
        values.timeout,
        "DURATION",
        "How long the job may make no progress before a warning with the ranks' stacks",
    )
    gap_factor: float = _setting(
        10.0,
        values.number(1),
        "NUMBER",
        "`collective_timeout`, `idle_timeout` and `stall_warning` grow to this many times the job's longest time "
        "without progress",
    )
    adapters: frozenset[str] = _setting(
        frozenset(ADAPTERS),
        values.some_of(*ADAPTERS),
        "NAME,...",
        "The libraries that get support with no edit to the script: any of [`lightning`](lightning.md), "
        "[`nvidia`](from-nvidia.md), [`spawn`](launcher.md#scripts-that-spawn-their-own-ranks), "
        "[`transformers`](huggingface.md) and [`wandb`](from-torchrun.md#wandb), or `none`",
        shown="all",
    )
    rank_termination_signal: signal.Signals = _setting(
        signal.SIGKILL,
        values.signal_name,
        "SIGNAL",
        "The signal that ends the ranks before a restart. After any but SIGKILL, they have `--shutdown-timeout` to "
        "exit",
        shown="SIGTERM if the script has a handler for it, else SIGKILL",
    )
    max_no_progress_cycles: int = _setting(
        3,
        values.count_or_never,
        "COUNT",
        "The job exits with 93 after this many attempts in a row without progress, or this many identical faults at "
        "one step. 0 or -1 turns that off",
    )
    outage_timeout: float = _setting(
        600.0,
        values.duration_or_zero,
        "DURATION",
        "How long the job [keeps restarting, ever more slowly](launcher.md#outages), after OSErrors and timeouts. 0 "
        "treats them like other faults",
    )
    fatal_exit_codes: frozenset[int] = _setting(
        frozenset(),
        values.integers(1, 255),
        "CODE,...",
        "If a rank exits with one of these codes, or with 93, the job is not restarted",
    )
    warm_start: bool = _setting(
        True,
        values.switch,
        "on|off",
        "Forks ranks from [a process that has imported their libraries](warm-start.md). `off` starts each in a new "
        "interpreter",
    )
    preload: tuple[str, ...] = _setting(
        (),
        values.module_names,
        "MODULE,...",
        "Further modules that [the template imports](warm-start.md#what-is-preloaded), whatever the script does before "
        "it imports them",
    )
    snapshot_budget: float = _setting(
        1.0,
        values.percentage,
        "PERCENT",
        "The percentage of step time that [snapshots](recovery.md) may take. 0 turns them off",
    )
    rescue: str = _setting(
        "auto",
        values.auto_switch,
        "auto|on|off",
        "Whether to take [the state from a surviving rank](recovery.md#rescue) after a fault: `on`, `off`, or `auto`, "
        "which is on except under NCCL",
    )
    rescue_timeout: float = _setting(30.0, values.duration, "DURATION", "How long a restart waits for a rescue")
    node_timeout: float | None = _setting(
        None,
        values.duration,
        "DURATION",
        "Silence after which [a node is lost](nodes.md#when-nodes-come-and-go)",
        shown="5s",
    )
    max_node_faults: int = _setting(
        3,
        values.count_or_never,
        "COUNT",
        "A spare replaces a node whose ranks have caused this many faults. 0 turns that off",
    )
    resume_anyway: bool = _setting(
        False,
        values.switch,
        "on|off",
        "Resumes from an earlier launch's state even if it comes from a different training",
    )
    seed: int | None = _setting(
        None,
        values.integer(0, 2**63),
        "NUMBER",
        "The seed of the ranks' global random generators, until the script seeds them itself",
        shown="a new one",
    )
    run_id: str = _setting(
        "",
        str,
        "ID",
        "[Names the run](from-torchrun.md#differences) and its log folder",
        shown="`--rdzv-id`, else the Slurm job's id, else a new one",
    )
    gpu_memory_reclaim_timeout: float = _setting(
        50.0,
        values.duration_or_zero,
        "DURATION",
        "How long a restart waits for the old ranks' GPU memory to be freed. It then warns, and goes on",
    )
    gpu_memory_tolerance_mb: float = _setting(
        512.0, values.number(0), "MB", "How much memory may remain in use on a GPU that counts as freed"
    )
    gpu_memory_poll_interval: float = _setting(
        0.02, values.duration, "DURATION", "How often a restart checks whether the GPU memory has been freed"
    )
    inject: tuple[faults.ScheduledFault, ...] = _setting(
        (),
        faults.schedule,
        "FAULT,...",
        "[Faults to cause](drills.md#schedule-faults), such as `kill:rank=1:step=20` or `random:count=3:step=1-500`",
    )
    inject_seed: int = _setting(
        0, values.integer(0), "SEED", "The seed for the steps, ranks and kinds that `inject` leaves to chance"
    )
    stragglers: str = _setting(
        "warn",
        values.straggler_action,
        "warn|replace|off",
        "What to do about [a rank that holds the others up](monitoring.md#stragglers): `warn`, `replace` its node by "
        "a spare, or `off`",
    )
    straggler_threshold: float = _setting(
        10.0,
        values.percentage,
        "PERCENT",
        "A rank is a straggler if it holds the others up by this percentage of a step",
    )
    metrics_port: tuple[str, int] | None = _setting(
        None,
        values.listener,
        "[ADDRESS:]PORT",
        "Serves [Prometheus metrics](monitoring.md#metrics) on `PORT` of loopback, or on `ADDRESS:PORT`",
    )
    event_command: str = _setting(
        "",
        values.text_or_nothing,
        "COMMAND",
        "A shell command that [is given each event](monitoring.md#the-event-command), as JSON",
    )
    event_command_timeout: float = _setting(
        30.0, values.duration, "DURATION", "How long the event command may take for one event"
    )
    health_command: str = _setting(
        "", values.text_or_nothing, "COMMAND", "A shell command that fails on an [unhealthy node](health.md)"
    )
    health_timeout: float = _setting(30.0, values.duration, "DURATION", "How long each health check may take")
    enable_gpu_healthcheck: bool = _setting(
        True, values.switch, "on|off", "Runs NVIDIA's GPU check, if the `nvrx` extra is installed"
    )
    enable_nic_healthcheck: bool = _setting(
        True, values.switch, "on|off", "Checks that each RDMA link that was active still is"
    )
    link_state_path_template: str = _setting(
        "",
        values.nic_path,
        "PATH",
        "The file that holds an RDMA link's state, with `{nic}` for the device",
        shown="sysfs",
    )
    enable_nic_monitor: bool = _setting(
        False, values.switch, "on|off", "Runs NVIDIA's check for a link that keeps going down"
    )
    link_down_path_template: str = _setting(
        "",
        values.nic_path,
        "PATH",
        "The file that counts how often a link has gone down, with `{nic}` for the device",
        shown="sysfs",
    )
    pci_topo_file: str = _setting(
        "",
        values.text_or_nothing,
        "FILE",
        "A file that tells NVIDIA's link check which NIC is nearest to each GPU",
        shown="sysfs",
    )
    storage_healthcheck_path: str = _setting(
        "", values.text_or_nothing, "PATH,...", "Files or folders, separated by commas, that a healthy node can read"
    )
    health_port_host: str = _setting(
        "",
        str,
        "HOST",
        "The address at which [`TORCHELASTIC_HEALTH_CHECK_PORT`](kubernetes.md#the-health-check-port) listens",
        shown="loopback for one node, else `--local-addr` or every address",
    )
    time_limit_margin: float | None = _setting(
        None,
        values.duration_or_zero,
        "DURATION",
        "How long before [Slurm's time limit](slurm.md#time-limits-and-requeues) the job saves and stops. 0 turns "
        "that off",
        shown="`--shutdown-timeout` + 30s",
    )
    requeue: bool = _setting(
        True,
        values.switch,
        "on|off",
        "Requeues the Slurm job. By default any job is requeued after a warning signal, but after the time limit or "
        "preemption only one that can resume. Giving `on` explicitly covers all jobs",
    )
    max_requeues: int = _setting(
        100, values.integer(0), "COUNT", "The launcher does not requeue a job that has been requeued this often"
    )
    log_level: int = _setting(
        20,
        values.log_level,
        "LEVEL",
        "The lowest level that the console shows: DEBUG, INFO, WARNING or ERROR. DEBUG adds a line for each save",
        shown="INFO",
    )
    # For a client's `cfg`, which must tell a timeout that was turned off from one that was not mentioned.
    given: dict[str, object] = field(default_factory=dict, compare=False)


KEYS = {each.name: each.metadata for each in fields(Settings) if each.metadata}


def key_for(spelling: str) -> str:
    return spelling.strip().lower().replace("-", "_").replace(" ", "_")


def help_for(key: str) -> str:
    """Return its meaning and default as plain text."""
    return re.sub(r"`|\[|\]\([^)]*\)", "", f"{KEYS[key]['meaning']}. Default: {KEYS[key]['default']}")
