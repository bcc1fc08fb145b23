"""The fault-tolerance settings. Each is a YAML key, and a flag named `--ft-` and the key with dashes.

A setting's annotation gives its type, the function that reads its text, and its placeholder in the help.
`ft_launcher --help` and the table in `docs/configuration.md` are both made from its docstring, which is therefore
Markdown with links from that page. After a change, run `python tools/settings_table.py`.
"""

import ast
import functools
import inspect
import itertools
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from ft_supervisor.config import faults, spike_rule, values
from ft_worker.protocol import exit_codes
from ft_worker.protocol.env_vars import ADAPTERS
from ft_worker.protocol.spike_rule import SpikeRule

_Timeout = Annotated[float | None, values.timeout, "DURATION"]
_Duration = Annotated[float, values.duration, "DURATION"]
_DurationOrZero = Annotated[float, values.duration_or_zero, "DURATION"]
_Switch = Annotated[bool, values.switch, "on|off"]
_Factor = Annotated[float, values.number(1), "NUMBER"]
_Count = Annotated[int, values.integer(0), "COUNT"]
_CountOrNever = Annotated[int, values.count_or_never, "COUNT"]
_Percentage = Annotated[float, values.percentage, "PERCENT"]
_Command = Annotated[str, values.text_or_nothing, "COMMAND"]
_SectionTimeouts = Annotated[dict[str, float | None], values.section_timeouts, "NAME:DURATION,..."]
_NicPath = Annotated[str, values.nic_path, "PATH"]


@dataclass(frozen=True)
class Settings:
    initial_rank_heartbeat_timeout: _Timeout = None
    """How long a rank may take to send its first heartbeat, once it has started monitoring."""
    rank_heartbeat_timeout: _Timeout = None
    """How long a rank may go without a heartbeat."""
    rank_section_timeouts: _SectionTimeouts = field(default_factory=dict)
    """How long a rank may stay in each named section. As a flag: `name:duration,name:duration`."""
    rank_out_of_section_timeout: _Timeout = None
    """How long a rank may run with no section open."""
    safety_factor: _Factor = 5.0
    """A calculated timeout is this many times the longest time observed."""
    num_warmup_iterations: _Count = 0
    """How many of an attempt's first steps are warm-up. They have the timeout of the section `warmup`, if it has one,
    and no out-of-section timeout."""
    workload_check_interval: Annotated[float | None, values.duration, "DURATION"] = None
    """Another name for `--monitor-interval`."""
    hang_detection: _Switch = True
    """Finds [hangs](hangs.md) even in a script that sends no heartbeats. With `off`, only the heartbeat and section
    timeouts apply."""
    freeze_timeout: _Timeout = 10.0
    """How long a rank may be frozen, as by SIGSTOP, or stay alive after an uncaught exception."""
    collective_timeout: _Timeout = 60.0
    """How long all ranks may wait in collectives. [A group's set-up](hangs.md#hangs-under-nccl) may take three times as
    long, or more."""
    idle_timeout: _Timeout = None
    """How long the job may go with no step, collective, I/O or CPU use, unless all ranks are sleeping."""
    stall_warning: _Timeout = 60.0
    """How long the job may make no progress before a warning with the ranks' stacks."""
    gap_factor: _Factor = 10.0
    """`collective_timeout`, `idle_timeout` and `stall_warning` grow to this many times the job's longest time without
    progress."""
    adapters: Annotated[frozenset[str], values.some_of(*ADAPTERS), "NAME,..."] = frozenset(ADAPTERS)
    """The libraries that get support with no edit to the script: any of [`hydra`](other-launchers.md#hydra),
    [`lightning`](lightning.md), [`nvidia`](from-nvidia.md),
    [`spawn`](launcher.md#scripts-that-spawn-their-own-ranks),
    [`transformers`](huggingface.md) and [`wandb`](wandb.md), or `none`."""
    rank_termination_signal: Annotated[signal.Signals, values.signal_name, "SIGNAL"] = signal.SIGKILL
    """The signal that ends the ranks before a restart. After any but SIGKILL, they have `--shutdown-timeout` to
    exit."""
    max_no_progress_cycles: _CountOrNever = 3
    """The job exits with 93 after this many attempts in a row without progress, or this many identical faults at one
    step. 0 or -1 turns that off."""
    outage_timeout: _DurationOrZero = 600.0
    """How long the job [keeps restarting, ever more slowly](launcher.md#outages), after OSErrors and timeouts. 0 treats
    them like other faults."""
    fatal_exit_codes: Annotated[frozenset[int], values.integers(1, 255), "CODE,..."] = frozenset()
    """If a rank exits with one of these codes, or with 93, the job is not restarted."""
    no_restart_exit_code: Annotated[int, values.integer(0, 255), "CODE"] = exit_codes.UNRECOVERABLE
    """The launcher exits with this code in place of 93. The event log and the metrics still say 93."""
    warm_start: _Switch = True
    """Forks ranks from [a process that has imported their libraries](warm-start.md). `off` starts each in a new
    interpreter."""
    setup_once: _Switch = True
    """Where the launcher resumes the state, restarts ranks [from after the script's
    set-up](warm-start.md#the-set-up-is-done-once). `off` runs the whole script in each attempt."""
    huge_pages: _Switch = True
    """Has `malloc` ask for [transparent huge pages](recovery.md#the-speed-of-a-restart) in warm ranks, in which a large
    state is built and freed faster."""
    compile_once: _Switch = True
    """Keeps [what `torch.compile` has made](compilation.md) for restarts and for new nodes. `off` leaves torch's
    compiler and its caches alone."""
    preload: Annotated[tuple[str, ...], values.module_names, "MODULE,..."] = ()
    """Further modules that [the template imports](warm-start.md#what-is-preloaded), whatever the script does before it
    imports them."""
    snapshot_budget: _Percentage = 1.0
    """The percentage of step time that [snapshots](recovery.md) may take. 0 turns them off."""
    rescue: Annotated[str, values.auto_switch, "auto|on|off"] = "auto"
    """Whether to take [the state from a surviving rank](recovery.md#rescue) after a fault: `on`, `off`, or `auto`,
    which is on except under NCCL."""
    rescue_timeout: _Duration = 30.0
    """How long a restart waits for a rescue."""
    on_spike: Annotated[SpikeRule | None, spike_rule.from_text, "back=N,skip=M"] = None
    """After [a spike](divergence.md#spikes) in the loss or the gradient's norm, goes back N steps and skips M batches.
    `threshold=3` and `max=10` say how high a spike is, and how often the training may go back."""
    node_timeout: Annotated[float | None, values.duration, "DURATION"] = None
    """Silence after which [a node is lost](nodes.md#when-nodes-come-and-go)."""
    max_node_faults: _CountOrNever = 3
    """A spare replaces a node whose ranks have caused this many faults. 0 turns that off."""
    max_skips: Annotated[int, values.integer(0), "COUNT"] = 0
    """How many times a training may [skip a step's batches](divergence.md#skip-a-bad-batch) that make its state
    non-finite in the replay too. After that the job exits with 93."""
    resume_anyway: _Switch = False
    """Resumes from an earlier launch's state even if it comes from a different training."""
    seed: Annotated[int | None, values.integer(0, 2**63), "NUMBER"] = None
    """The seed of the ranks' global random generators, until the script seeds them itself."""
    run_id: Annotated[str, str, "ID"] = ""
    """[Names the run](from-torchrun.md#differences) and its log folder."""
    gpu_memory_reclaim_timeout: _DurationOrZero = 50.0
    """How long a restart waits for the old ranks' GPU memory to be freed. It then warns, and goes on."""
    gpu_memory_tolerance_mb: Annotated[float, values.number(0), "MB"] = 512.0
    """How much memory may remain in use on a GPU that counts as freed."""
    gpu_memory_poll_interval: _Duration = 0.02
    """How often a restart checks whether the GPU memory has been freed."""
    inject: Annotated[tuple[faults.ScheduledFault, ...], faults.schedule, "FAULT,..."] = ()
    """[Faults to cause](drills.md#schedule-faults), such as `kill:rank=1:step=20` or `random:count=3:step=1-500`."""
    inject_seed: Annotated[int, values.integer(0), "SEED"] = 0
    """The seed for the steps, ranks and kinds that `inject` leaves to chance."""
    stragglers: Annotated[str, values.straggler_action, "warn|replace|off"] = "warn"
    """What to do about [a rank that holds the others up](monitoring.md#stragglers): `warn`, `replace` its node by a
    spare, or `off`."""
    straggler_threshold: _Percentage = 10.0
    """A rank is a straggler if it holds the others up by this percentage of a step."""
    time_nccl_waits: _Switch = False
    """Looks for stragglers under NCCL too. That patches DDP and `Work.wait`, and has never run under NCCL."""
    metrics_port: Annotated[tuple[str, int] | None, values.listener, "[ADDRESS:]PORT"] = None
    """Serves [Prometheus metrics](monitoring.md#metrics) on `PORT` of loopback, or on `ADDRESS:PORT`."""
    notify: Annotated[str, values.webhook, "URL"] = field(default="", repr=False)
    """A Slack-style webhook that [is told](monitoring.md#notifications) of faults, stalls, stragglers and the job's
    end."""
    event_command: _Command = ""
    """A shell command that [is given each event](monitoring.md#the-event-command), as JSON."""
    event_command_timeout: _Duration = 30.0
    """How long the event command may take for one event."""
    health_command: _Command = ""
    """A shell command that fails on an [unhealthy node](health.md)."""
    health_interval: _Timeout = 5.0
    """The pause between two runs of the health command [during training](health.md#during-training). With `none`, it
    runs only before each attempt."""
    health_timeout: _Duration = 30.0
    """How long each health check may take."""
    enable_gpu_healthcheck: _Switch = True
    """Runs NVIDIA's GPU check, if the `nvrx` extra is installed."""
    enable_nic_healthcheck: _Switch = True
    """Checks that each RDMA link that was active still is."""
    link_state_path_template: _NicPath = ""
    """The file that holds an RDMA link's state, with `{nic}` for the device."""
    enable_nic_monitor: _Switch = False
    """Runs NVIDIA's check for a link that keeps going down."""
    link_down_path_template: _NicPath = ""
    """The file that counts how often a link has gone down, with `{nic}` for the device."""
    pci_topo_file: Annotated[str, values.text_or_nothing, "FILE"] = ""
    """A file that tells NVIDIA's link check which NIC is nearest to each GPU."""
    storage_healthcheck_path: Annotated[str, values.text_or_nothing, "PATH,..."] = ""
    """Files or folders, separated by commas, that a healthy node can read."""
    health_port_host: Annotated[str, str, "HOST"] = ""
    """The address at which [`TORCHELASTIC_HEALTH_CHECK_PORT`](kubernetes.md#the-health-check-port) listens."""
    time_limit_margin: Annotated[float | None, values.duration_or_zero, "DURATION"] = None
    """How long before [Slurm's time limit](slurm.md#time-limits-and-requeues) the job saves and stops. 0 turns that
    off."""
    requeue: _Switch = True
    """Requeues the Slurm job. By default any job is requeued after a warning signal, but after the time limit or
    preemption only one that can resume. Giving `on` explicitly covers all jobs."""
    max_requeues: _Count = 100
    """The launcher does not requeue a job that has been requeued this often."""
    log_level: Annotated[int, values.log_level, "LEVEL"] = 20
    """The lowest level that the console shows: DEBUG, INFO, WARNING or ERROR. DEBUG adds a line for each save."""
    # For a client's `cfg`, which must tell a timeout that was turned off from one that was not mentioned.
    given: dict[str, object] = field(default_factory=dict, compare=False)


class Syntax(NamedTuple):
    read: Callable[[str], object]
    metavar: str


KEYS = {key: Syntax(*each.__metadata__) for key, each in inspect.get_annotations(Settings).items() if key != "given"}
# Defaults that cannot be written as a value, such as those that are worked out elsewhere.
_DEFAULTS_IN_WORDS = {
    "workload_check_interval": "500ms",
    "adapters": "all",
    "rank_termination_signal": "SIGTERM if the script has a handler for it, else SIGKILL",
    "node_timeout": "5s",
    "seed": "a new one",
    "run_id": "`--rdzv-id`, else the Slurm job's id, else a new one",
    "link_state_path_template": "sysfs",
    "link_down_path_template": "sysfs",
    "pci_topo_file": "sysfs",
    "health_port_host": "loopback for one node, else `--local-addr` or every address",
    "time_limit_margin": "Enough for the job's steps and saves",
    "log_level": "INFO",
}


def key_for(spelling: str) -> str:
    return spelling.strip().lower().replace("-", "_").replace(" ", "_")


@functools.cache
def meanings() -> dict[str, str]:
    """Return each setting's docstring. Python does not keep those, so they are read from the source."""
    found = {}
    for pair in itertools.pairwise(ast.iter_child_nodes(ast.parse(inspect.getsource(Settings)).body[0])):
        match pair:
            case ast.AnnAssign(ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                found[key] = " ".join(text.removesuffix(".").split())
    return found


def default_of(key: str) -> str:
    """Return it as a user would write it."""
    value = getattr(Settings(), key)
    if key in _DEFAULTS_IN_WORDS or not isinstance(value, int | float):
        return _DEFAULTS_IN_WORDS.get(key, str(value or "none"))
    if isinstance(value, bool):
        return "on" if value else "off"
    if KEYS[key].metavar != "DURATION":
        return f"{value:g}"
    return f"{value * 1000:g}ms" if value < 1 else f"{value:g}s" if value <= 60 else f"{value / 60:g}m"


def help_for(key: str) -> str:
    """Return its meaning and default as plain text."""
    return re.sub(r"`|\[|\]\([^)]*\)", "", f"{meanings()[key]}. Default: {default_of(key)}")
