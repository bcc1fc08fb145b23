"""The fault-tolerance settings. Each is a YAML key, and a flag named `--ft-` and the key with dashes."""

import signal
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from ft_supervisor.config import faults, values
from ft_worker.protocol.variables import ADAPTERS


def _setting(default: Any, read: Callable[[str], Any], metavar: str, meaning: str) -> Any:
    metadata = {"read": read, "metavar": metavar, "meaning": meaning}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    initial_rank_heartbeat_timeout: float | None = _setting(
        None, values.timeout, "DURATION", "Time from a client's start to its first heartbeat. Default: none"
    )
    rank_heartbeat_timeout: float | None = _setting(
        None, values.timeout, "DURATION", "Time between two heartbeats. Default: none"
    )
    rank_section_timeouts: dict[str, float | None] = _setting(
        {}, values.section_timeouts, "NAME:DURATION,...", "Time in each named section. Default: none"
    )
    rank_out_of_section_timeout: float | None = _setting(
        None, values.timeout, "DURATION", "Time with no section open. Default: none"
    )
    safety_factor: float = _setting(
        5.0, values.number(1), "NUMBER", "A calculated timeout is the longest gap times this. Default: 5"
    )
    num_warmup_iterations: int = _setting(
        0, values.integer(0), "COUNT", "First steps that are free of the step and out-of-section timeouts. Default: 0"
    )
    workload_check_interval: float | None = _setting(
        None, values.duration, "DURATION", "Another name for --monitor-interval"
    )
    hang_detection: bool = _setting(
        True, values.switch, "on|off", "Find hangs with no heartbeats, by the five limits below. Default: on"
    )
    freeze_timeout: float | None = _setting(
        10.0, values.timeout, "DURATION", "Time that a rank may be stopped, or outlive its exception. Default: 10s"
    )
    collective_timeout: float | None = _setting(
        60.0, values.timeout, "DURATION", "Time that all ranks may wait in collectives. Default: 60s"
    )
    idle_timeout: float | None = _setting(
        600.0, values.timeout, "DURATION", "Time with no step, collective, I/O or CPU use anywhere. Default: 10m"
    )
    stall_warning: float | None = _setting(
        60.0, values.timeout, "DURATION", "Time with no progress until a warning with stacks. Default: 60s"
    )
    gap_factor: float = _setting(
        10.0, values.number(1), "NUMBER", "The last three are at least the longest gap times this. Default: 10"
    )
    adapters: frozenset[str] = _setting(
        frozenset(ADAPTERS), values.some_of(*ADAPTERS), "NAME,...", f"Of {', '.join(ADAPTERS)}. Default: all"
    )
    rank_termination_signal: signal.Signals = _setting(
        signal.SIGKILL,
        values.signal_name,
        "SIGNAL",
        "Ends the ranks before a restart. Any but SIGKILL gives them the grace period. Default: SIGKILL",
    )
    max_no_progress_cycles: int = _setting(
        3, values.count_or_never, "COUNT", "Futile attempts that end the job with exit code 93; 0 for never. Default: 3"
    )
    fatal_exit_codes: frozenset[int] = _setting(
        frozenset(), values.integers(1, 255), "CODE,...", "Exit codes of a rank that end the job at once, as 93 does"
    )
    warm_start: bool = _setting(
        True, values.switch, "on|off", "Fork ranks from a process that has imported their libraries. Default: on"
    )
    snapshot_budget: float = _setting(
        1.0, values.percentage, "PERCENT", "Of step time, for snapshots in shared memory; 0 for none. Default: 1"
    )
    rescue: str = _setting(
        "auto", values.auto_switch, "auto|on|off", "Take state from a surviving rank. Default: auto, on but for NCCL"
    )
    rescue_timeout: float = _setting(30.0, values.duration, "DURATION", "How long a rescue may take. Default: 30s")
    node_timeout: float | None = _setting(
        None, values.duration, "DURATION", "Time that a node may be silent before the others go on. Default: 5s"
    )
    max_node_faults: int = _setting(
        3, values.count_or_never, "COUNT", "Faults after which a node gives way to a spare; 0 for never. Default: 3"
    )
    run_id: str = _setting("", values.text, "ID", "Names the run. Default: --rdzv-id, else the Slurm job, else new")
    gpu_memory_reclaim_timeout: float = _setting(
        50.0, values.duration_or_zero, "DURATION", "How long a restart waits for freed GPU memory. Default: 50s"
    )
    gpu_memory_tolerance_mb: float = _setting(
        512.0, values.number(0), "MB", "Memory that a GPU may still hold and count as freed. Default: 512"
    )
    gpu_memory_poll_interval: float = _setting(
        0.02, values.duration, "DURATION", "How often that wait asks the driver. Default: 20ms"
    )
    inject: tuple[faults.Entry, ...] = _setting(
        (), faults.schedule, "FAULT,...", "Faults to cause, such as kill:rank=1:step=20 or random:count=3:step=1-500"
    )
    inject_seed: int = _setting(0, values.integer(0), "SEED", "Draws what those faults leave open. Default: 0")
    stragglers: str = _setting(
        "warn",
        values.straggler_action,
        "warn|replace|off",
        "What to do about a rank that holds the others up. replace swaps its node for a spare. Default: warn",
    )
    straggler_threshold: float = _setting(
        10.0, values.percentage, "PERCENT", "Of a step, by which a straggler holds the others up. Default: 10"
    )
    metrics_port: tuple[str, int] | None = _setting(
        None, values.listener, "[ADDRESS:]PORT", "Serve Prometheus metrics, on loopback by default. Default: none"
    )
    event_command: str = _setting(
        "", values.text_or_nothing, "COMMAND", "A shell command that is given each event, as JSON. Default: none"
    )
    event_command_timeout: float = _setting(
        30.0, values.duration, "DURATION", "Time that the event command may take for one event. Default: 30s"
    )
    health_command: str = _setting(
        "", values.text_or_nothing, "COMMAND", "A shell command that fails on an unhealthy node. Default: none"
    )
    health_timeout: float = _setting(30.0, values.duration, "DURATION", "Deadline of each health check. Default: 30s")
    enable_gpu_healthcheck: bool = _setting(
        True, values.switch, "on|off", "NVIDIA's GPU check, where the nvrx extra is installed. Default: on"
    )
    enable_nic_healthcheck: bool = _setting(
        True, values.switch, "on|off", "An RDMA link that was active must still be. Default: on"
    )
    link_state_path_template: str = _setting(
        "", values.nic_path, "PATH", "Where a link's state is read, with {nic} for the device. Default: sysfs"
    )
    enable_nic_monitor: bool = _setting(
        False, values.switch, "on|off", "NVIDIA's check for a link that keeps going down. Default: off"
    )
    link_down_path_template: str = _setting(
        "", values.nic_path, "PATH", "Where that check reads its counter, with {nic} for the device. Default: sysfs"
    )
    pci_topo_file: str = _setting(
        "", values.text_or_nothing, "FILE", "Tells that check which NIC is beside which GPU. Default: sysfs"
    )
    storage_healthcheck_path: str = _setting(
        "", values.text_or_nothing, "PATH,...", "Files or folders that a healthy node can read. Default: none"
    )
    health_port_host: str = _setting(
        "", values.text, "HOST", "Where TORCHELASTIC_HEALTH_CHECK_PORT listens. Default: loopback for one node"
    )
    time_limit_margin: float | None = _setting(
        None,
        values.duration_or_zero,
        "DURATION",
        "Stop this long before Slurm's limit; 0 for never. Default: grace + 30s",
    )
    requeue: bool = _setting(
        True, values.switch, "on|off", "Requeue the Slurm job after a warning, time limit or preemption. Default: on"
    )
    max_requeues: int = _setting(100, values.integer(0), "COUNT", "Requeues of one Slurm job. Default: 100")
    log_level: int = _setting(
        20, values.log_level, "LEVEL", "DEBUG, INFO, WARNING or ERROR: the least that the console shows. Default: INFO"
    )
    # For a client's `cfg`, which must tell a timeout that was turned off from one that was not mentioned.
    given: dict[str, Any] = field(default_factory=dict, compare=False)


KEYS = {each.name: each.metadata for each in fields(Settings) if each.metadata}


def key_for(spelling: str) -> str:
    return spelling.strip().lower().replace("-", "_").replace(" ", "_")
