"""`FaultToleranceConfig`: the keys and methods of NVIDIA's class, from release 0.2 to 0.7.1."""

import logging
import os
import re
import signal
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from types import SimpleNamespace
from typing import Any

from ft_worker.protocol.durations import parse_duration

_SECTION = "fault_tolerance"
_NO_LIMIT = ("", "none", "null", "off", "inf")


@dataclass
class FaultToleranceConfig:
    """A client's `cfg`, which tells a script the launcher's settings. Changing one does not change the launcher's."""

    workload_check_interval: float = 5.0
    initial_rank_heartbeat_timeout: float | None = 3600.0
    rank_heartbeat_timeout: float | None = 2700.0
    rank_section_timeouts: dict[str, float | None] = field(default_factory=dict)
    rank_out_of_section_timeout: float | None = None
    node_health_check_interval: float = 5.0
    safety_factor: float = 5.0
    rank_termination_signal: signal.Signals = signal.SIGKILL
    log_level: int = logging.INFO
    restart_check_interval: float = 60.0
    enable_nic_monitor: bool = False
    pci_topo_file: str | None = None
    link_down_path_template: str | None = None
    skip_section_response: bool = True
    use_infra_group_rank: bool = True
    enable_nic_healthcheck: bool = True
    enable_dist_storage_healthcheck: bool = False
    storage_healthcheck_path: str | None = None
    link_state_path_template: str | None = None
    segment: int | None = None
    segment_health_check_dir: str | None = None
    numa_bind_strict: bool = True
    gpu_memory_reclaim_timeout: float = 50.0
    gpu_memory_tolerance_mb: float = 512.0
    gpu_memory_poll_interval: float = 2.0
    check_remaining_processes: bool = False
    max_no_progress_cycles: int = 3
    min_progress_iterations: int = 1
    checkpoint_iteration_file: str | None = None
    install_exception_hook: bool = False
    num_warmup_iterations: int = 5
    attribution_endpoint: str | None = None
    attribution_stop_action: str | None = None
    attribution_export_url: str | None = None
    cycle_info_dir: str | None = None

    def __post_init__(self) -> None:
        self.rank_termination_signal = _signal(self.rank_termination_signal)
        self.log_level = _log_level(self.log_level)
        self.rank_section_timeouts = _section_limits(self.rank_section_timeouts)
        for key in ("initial_rank_heartbeat_timeout", "rank_heartbeat_timeout", "rank_out_of_section_timeout"):
            setattr(self, key, _limit(getattr(self, key)))

    @property
    def is_progress_tracking_enabled(self) -> bool:
        return self.max_no_progress_cycles > 0

    @property
    def timeout_dump(self) -> SimpleNamespace:
        return SimpleNamespace(enabled=False)

    @classmethod
    def from_kwargs(cls, ignore_not_recognized: bool = True, **kwargs: Any) -> "FaultToleranceConfig":
        known = {each.name for each in fields(cls)}
        if not ignore_not_recognized and (unknown := sorted(kwargs.keys() - known)):
            raise ValueError(f"unknown fault-tolerance settings: {', '.join(unknown)}")
        return cls(**{key: value for key, value in kwargs.items() if key in known})

    @classmethod
    def from_yaml_file(
        cls, cfg_path: str | os.PathLike[str], ignore_not_recognized: bool = True
    ) -> "FaultToleranceConfig":
        """Read the first `fault_tolerance` mapping at any depth. Raise ValueError if there is none."""
        if (section := _read_section(cfg_path)) is None:
            raise ValueError(f"{cfg_path} has no {_SECTION} section")
        return cls.from_kwargs(ignore_not_recognized, **section)

    @classmethod
    def from_args(
        cls, args: object, cfg_file_arg: str | None = "ft_cfg_path", ft_args_prefix: str = "ft_"
    ) -> "FaultToleranceConfig":
        """Read the file that `args` names, if it has a section, and put the `ft_<key>` attributes of `args` on top."""
        path = getattr(args, cfg_file_arg or "", None)
        section = _read_section(path) if path else None
        given = {each.name: getattr(args, ft_args_prefix + each.name, None) for each in fields(cls)}
        return cls.from_kwargs(**(section or {}) | {key: value for key, value in given.items() if value is not None})

    def to_yaml_file(self, cfg_path: str | os.PathLike[str]) -> None:
        import yaml

        self.__post_init__()  # a script may have assigned a name or a number since
        section = asdict(self) | {"rank_termination_signal": self.rank_termination_signal.name}
        with open(cfg_path, "w") as file:
            yaml.safe_dump({_SECTION: section}, file)


def installed_release() -> tuple[int, ...] | None:
    """Return the first two numbers of the release of NVIDIA's package, if that is installed."""
    from importlib import metadata  # imported late, since most ranks never ask

    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version("nvidia-resiliency-ext"))[:2]))
    except metadata.PackageNotFoundError:
        return None


def _read_section(path: str | os.PathLike[str]) -> dict[str, Any] | None:
    import yaml  # imported late, since most ranks never read a file

    with open(path, "rb") as file:
        pending, seen = [yaml.safe_load(file)], set()
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and isinstance(section := node.get(_SECTION), dict):
            return {str(key).replace("-", "_"): value for key, value in section.items()}
        if isinstance(node, dict | list) and id(node) not in seen:
            seen.add(id(node))
            pending += reversed(node.values() if isinstance(node, dict) else node)
    return None


def _limit(value: float | str | None) -> float | None:
    if not isinstance(value, str):
        return value
    return None if value.strip().lower() in _NO_LIMIT else parse_duration(value)


def _section_limits(value: str | Mapping[str, float | str | None] | None) -> dict[str, float | None]:
    if isinstance(value, str):
        pairs = [] if value.strip().lower() in _NO_LIMIT else [each.rpartition(":") for each in value.split(",")]
        if not all(name.strip() for name, _, _ in pairs):
            raise ValueError(f"{value!r} is not name:duration,name:duration")
        value = {name.strip(): limit for name, _, limit in pairs}
    return {name: _limit(limit) for name, limit in (value or {}).items()}


def _signal(value: int | str) -> signal.Signals:
    if isinstance(value, str) and value.upper() in signal.Signals.__members__:
        return signal.Signals[value.upper()]
    return signal.Signals(value)  # type: ignore[arg-type]


def _log_level(value: int | str) -> int:
    level = logging.getLevelName(value.upper().replace("DBG", "DEBUG")) if isinstance(value, str) else value
    if not isinstance(level, int) or not logging.DEBUG <= level <= logging.CRITICAL:
        raise ValueError(f"{value!r} is not a log level")
    return level
