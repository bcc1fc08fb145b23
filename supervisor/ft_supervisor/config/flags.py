"""The flags that come from other launchers: torchrun's, and NVIDIA's. A test holds the first table to torchrun's.

torchrun's own parser needs torch, which takes seconds to import: too long to wait for a typo to be reported, and time
in which the template can already load.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ft_supervisor.config import values
from ft_supervisor.config.settings import KEYS
from ft_worker.monitor.config import FaultToleranceConfig


@dataclass(frozen=True)
class Flag:
    name: str
    read: Callable[[str], object] | None  # None for a switch, which takes no value
    default: str | None
    metavar: str
    meaning: str
    short: str | None = None


_NUMA = ("node", "socket", "exclusive", "core-complex")
_STARTS = ("spawn", "fork", "forkserver")

TORCHRUN_FLAGS = [
    Flag("nnodes", values.node_range, "1:1", "N|MIN:MAX", "Number of nodes. Those beyond MAX wait as spares"),
    Flag("nproc_per_node", str, "1", "N|auto|cpu|gpu|xpu", "Ranks on this node"),
    Flag("rdzv_backend", str, "static", "NAME", "static, c10d or etcd. Several nodes with no --node-rank take c10d"),
    Flag("rdzv_endpoint", values.endpoints, "", "HOST:PORT", "Where the nodes meet. With etcd, a list of members"),
    Flag("rdzv_id", str, "none", "ID", "Names the job on the store, and the run unless --ft-run-id does"),
    Flag("rdzv_conf", values.pairs, "", "KEY=VALUE,...", "Such as join_timeout, last_call_timeout and is_host"),
    Flag("standalone", None, None, "", "One node, with the ranks' store on a free port"),
    Flag(
        "max_restarts",
        values.integer(0),
        "10",
        "COUNT",
        "Restarts in all. Without it, only a job that can resume is restarted, and progress refills the count",
    ),
    Flag("monitor_interval", values.duration, "0.5", "DURATION", "Longest time between looks at the heartbeats"),
    Flag("start_method", values.one_of(*_STARTS), "spawn", "|".join(_STARTS), "All three act as spawn does"),
    Flag("event_log_handler", str, "null", "NAME", "A torch elastic handler that also gets the events"),
    Flag("role", str, "default", "NAME", "The ranks' ROLE_NAME"),
    Flag("module", None, None, "", "Run the script as `python -m` does", "-m"),
    Flag("no_python", None, None, "", "Run the script as a program of its own"),
    Flag("run_path", None, None, "", "Run the script with runpy.run_path"),
    Flag("log_dir", str, None, "FOLDER", "For the event log and ranks' output. Default: ft_logs/<run id>"),
    Flag("redirects", values.streams, "0", "STREAMS", "Send stdout (1), stderr (2) or both (3) to files", "-r"),
    Flag("tee", values.streams, "0", "STREAMS", "As --redirects, and to the console too", "-t"),
    Flag("local_ranks_filter", values.integers(0), "", "RANK,...", "The local ranks whose output is shown"),
    Flag("log_line_prefix_template", str, "", "TEXT", "For teed lines. May hold ${rank} and ${hostname}"),
    Flag("duplicate_stdout_filters", values.filters, "", "TEXT,...", "Copy teed stdout lines with these to a file"),
    Flag("duplicate_stderr_filters", values.filters, "", "TEXT,...", "Copy teed stderr lines with these to a file"),
    Flag("node_rank", values.integer(0), "0", "N", "With static, this node's number"),
    Flag("master_addr", str, "127.0.0.1", "HOST", "Where the nodes meet if no endpoint is given. With static, node 0"),
    Flag(
        "master_port",
        values.integer(0, 65535),
        None,
        "PORT",
        "Its port. Default: 29500, or for one node a free one",
    ),
    Flag("local_addr", str, None, "HOST", "The address by which other nodes reach this one"),
    Flag("logs_specs", str, None, "NAME", "A torchrun.logs_specs plug-in that lays out the logs"),
    Flag("numa_binding", values.one_of(*_NUMA), None, "|".join(_NUMA), "Bind each rank to CPUs near its GPU"),
    Flag(
        "signals_to_handle",
        values.stop_signals,
        "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        "SIGNAL,...",
        "Signals that stop the job, and are passed on. SIGTERM, SIGINT and SIGUSR1 always stop it",
    ),
    Flag(
        "shutdown_timeout",
        values.duration_or_zero,
        None,
        "DURATION",
        "The grace period of a stop. Default: 30s, and more for a save",
    ),
    Flag("exit_barrier_timeout", values.duration_or_zero, None, "DURATION", "No effect: nodes wait for the last rank"),
    Flag("virtual_local_rank", None, None, "", "Show each rank one GPU, and LOCAL_RANK=0"),
]


# These keys of nvidia-resiliency-ext 0.2 to 0.7.1 have no effect here.
# They get a warning, where a misspelling gets an error.
NVIDIA_IGNORED_KEYS = (FaultToleranceConfig.__annotations__.keys() - KEYS) | {
    # Flags that its config class lacks.
    "attribution_analysis_backend",
    "attribution_compute_timeout",
    "attribution_llm_api_key_file",
    "attribution_llm_base_url",
    "attribution_llm_model",
    "attribution_log_level",
    "attribution_startup_timeout",
    "cycle_info_job_id",
    "enable_log_server",
    "log_aggregator_count",
    "log_leaf_max_queue_chunks",
    "log_server_graceful_shutdown_timeout",
    "log_server_log_prefix",
    "log_server_port",
    "node_health_check_endpoint",
    "nvrx_logfile",
    "per_cycle_applog_prefix",
    "timeout_dump",
    "timeout_dump_capture_timeout",
    "timeout_dump_cuda_gdb",
    "timeout_dump_cuda_gdb_command_file",
    "timeout_dump_cuda_gdb_mode",
    "timeout_dump_enabled",
    "timeout_dump_gdb",
    "timeout_dump_gdb_command_file",
    "timeout_dump_local_root",
    "timeout_dump_max_capture_bytes",
    "timeout_dump_poll_interval",
    "timeout_dump_pyspy",
    "timeout_dump_sections",
    "timeout_dump_shutdown_grace",
    "timeout_dump_tools",
    "timeout_dump_upload_attempts",
    "rdzv_impl",
    # NeMo keeps its own settings in the same section.
    "additional_ft_launcher_args",
    "calculate_timeouts",
    "max_rank_restarts",
    "max_subsequent_job_failures",
    "simulated_fault",
}

NVIDIA_FLAGS = {
    flag.name: flag
    for flag in (
        Flag("ignore_missing_cfg", None, None, "", ""),
        Flag("restart_policy", values.one_of("any-failed", "min-healthy"), None, "", ""),
        Flag("term_timeout", values.duration_or_zero, None, "", ""),
        Flag("workers_stop_timeout", values.duration_or_zero, None, "", ""),
        *(Flag(key, str, None, "", "") for key in NVIDIA_IGNORED_KEYS),
    )
}

# The flags that are not `--ft-` or `--ft-param-` and a key.
NVIDIA_SPELLINGS = {
    "fault_tol_cfg_path": "cfg_path",
    "ft_storage_health_check_path": "storage_healthcheck_path",
    "ignore_missing_fault_tol_cfg": "ignore_missing_cfg",
    "restart_policy": "restart_policy",
    "term_timeout": "term_timeout",
    "workers_stop_timeout": "workers_stop_timeout",
}

NVIDIA_VARIABLES = {
    "PET_FT_CFG_PATH": "cfg_path",
    "PET_FAULT_TOL_CFG_PATH": "cfg_path",
    "PET_TERM_TIMEOUT": "term_timeout",
    "PET_WORKERS_STOP_TIMEOUT": "workers_stop_timeout",
}
