"""The keys and flags of nvidia-resiliency-ext, from release 0.2 to 0.7, that are not settings of ours."""

from ft_supervisor.config import values
from ft_supervisor.config.flags import Flag

# These have no effect here. They get a warning, where a misspelling gets an error.
IGNORED_KEYS = frozenset(
    {
        "attribution_analysis_backend",
        "attribution_compute_timeout",
        "attribution_endpoint",
        "attribution_export_url",
        "attribution_llm_api_key_file",
        "attribution_llm_base_url",
        "attribution_llm_model",
        "attribution_log_level",
        "attribution_startup_timeout",
        "attribution_stop_action",
        "check_remaining_processes",
        "checkpoint_iteration_file",
        "cycle_info_dir",
        "cycle_info_job_id",
        "enable_dist_storage_healthcheck",
        "enable_log_server",
        "install_exception_hook",
        "log_aggregator_count",
        "log_leaf_max_queue_chunks",
        "log_server_graceful_shutdown_timeout",
        "log_server_log_prefix",
        "log_server_port",
        "min_progress_iterations",
        "no_restart_exit_code",
        "node_health_check_endpoint",
        "node_health_check_interval",
        "numa_bind_strict",
        "nvrx_logfile",
        "per_cycle_applog_prefix",
        "rdzv_impl",
        "restart_check_interval",
        "segment",
        "segment_health_check_dir",
        "skip_section_response",
        "use_infra_group_rank",
        # NeMo keeps its own settings in the same section.
        "additional_ft_launcher_args",
        "calculate_timeouts",
        "max_rank_restarts",
        "max_subsequent_job_failures",
        "simulated_fault",
    }
)

FLAGS = {
    flag.name: flag
    for flag in (
        Flag("ignore_missing_cfg", None, None, "", ""),
        Flag("restart_policy", values.one_of("any-failed", "min-healthy"), None, "", ""),
        Flag("term_timeout", values.duration_or_zero, None, "", ""),
        Flag("workers_stop_timeout", values.duration_or_zero, None, "", ""),
        *(Flag(key, values.text, None, "", "") for key in IGNORED_KEYS),
    )
}

# The flags that are not `--ft-` or `--ft-param-` and a key.
SPELLINGS = {
    "fault_tol_cfg_path": "cfg_path",
    "ft_storage_health_check_path": "storage_healthcheck_path",
    "ignore_missing_fault_tol_cfg": "ignore_missing_cfg",
    "restart_policy": "restart_policy",
    "term_timeout": "term_timeout",
    "workers_stop_timeout": "workers_stop_timeout",
}

VARIABLES = {
    "PET_FT_CFG_PATH": "cfg_path",
    "PET_FAULT_TOL_CFG_PATH": "cfg_path",
    "PET_TERM_TIMEOUT": "term_timeout",
    "PET_WORKERS_STOP_TIMEOUT": "workers_stop_timeout",
}
