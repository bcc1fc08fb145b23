"""One checked description of the job, from the command line, the environment and the YAML file."""

import importlib.machinery
import os
import secrets
import shutil
import signal
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal

from ft_supervisor import torch_private
from ft_supervisor.config import command_line, faults, kubernetes, log_root, run_folder, slurm, values, yaml_file
from ft_supervisor.config.rendezvous import RendezvousSettings, rendezvous
from ft_supervisor.config.settings import KEYS, Settings
from ft_supervisor.errors import BadInput
from ft_supervisor.policy.restarts import RestartBudget
from ft_worker.protocol import exit_codes

DEFAULT_GRACE = 30.0  # seconds, as under torchrun
_ALWAYS_STOP = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}


@dataclass(frozen=True)
class Program:
    kind: Literal["script", "module", "run_path", "executable"]
    target: str
    args: list[str]
    python: str

    def command(self, args: list[str]) -> list[str]:
        """Return the command line that torchrun would start."""
        before = {
            "script": [self.python, "-u"],
            "module": [self.python, "-u", "-m"],
            "run_path": [self.python, "-u", "-m", "ft_supervisor.ranks.run_path"],
            "executable": [],
        }
        return [*before[self.kind], self.target, *args]


@dataclass(frozen=True)
class LogOptions:
    folder: str
    temporary_root: str | None  # stands in for ft_logs/ in a working directory that cannot be written
    redirects: int | dict[int, int]
    tee: int | dict[int, int]
    shown_ranks: frozenset[int]
    prefix: str  # a template, or empty for torchrun's default
    stdout_filters: list[str]
    stderr_filters: list[str]
    plug_in: str | None
    event_handler: str


@dataclass(frozen=True)
class JobSpec:
    program: Program
    ranks: int
    role: str
    run_id: str
    is_run_id_new: bool
    asks_to_resume: bool  # it asks for the state of an earlier launch
    is_in_a_jobs_pod: bool  # of Kubernetes, which may replace it
    run_folder: str  # for what ranks keep from one start of the run to the next
    max_restarts: int
    is_max_restarts_given: bool
    check_interval: float
    grace: float
    is_grace_given: bool
    passed_on_signals: tuple[signal.Signals, ...]
    rendezvous: RendezvousSettings | None  # None for a job of one node
    store_host: str  # of the ranks' store, in a job of one node
    store_port: int  # 0 for a free one
    numa_binding: str | None
    virtual_local_rank: bool
    logs: LogOptions
    settings: Settings
    ignored_keys: list[str]

    @property
    def budget(self) -> RestartBudget:
        futile, outage = self.settings.max_no_progress_cycles, self.settings.outage_timeout
        return RestartBudget(self.max_restarts, self.is_max_restarts_given, futile, outage)

    def exit_code_for(self, code: int) -> int:
        return self.settings.no_restart_exit_code if code == exit_codes.UNRECOVERABLE else code

    @property
    def stop_signals(self) -> set[signal.Signals]:
        return _ALWAYS_STOP | set(self.passed_on_signals)


def job_spec(arguments: list[str], environment: Mapping[str, str], new_run_id: str | None = None) -> JobSpec:
    """Raise BadInput, naming the cause, unless the job can start as described. `new_run_id` is another node's."""
    line = command_line.parse(arguments, environment)
    flags, given = line.torchrun, dict(line.ft)
    is_optional, term_timeout = given.pop("ignore_missing_cfg", False), given.pop("term_timeout", None)
    if (path := given.pop("cfg_path", None)) is not None:
        given = yaml_file.read_settings(path, is_optional=is_optional) | given
    if given.get("restart_policy") == "any-failed":  # which is what this launcher does
        del given["restart_policy"]
    if given.get("rdzv_impl") in ("barrier", "legacy"):  # it says what --nnodes means
        del given["rdzv_impl"]
    settings = _settings(given)
    filled_in, task = slurm.fill_in(line, environment)
    rdzv = rendezvous(filled_in, settings, task)
    program = _program(line, environment)
    rdzv_id = "" if flags["rdzv_id"] == "none" else flags["rdzv_id"]
    named = settings.run_id or rdzv_id or environment.get("SLURM_JOB_ID")
    # Unlike a given id, this may be that of a deleted job, so it does not ask for whatever state there is.
    inferred = None if named else kubernetes.name_of_job(environment, rdzv)
    run_id = _checked(named or inferred or new_run_id or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
    grace = term_timeout if flags["shutdown_timeout"] is None else flags["shutdown_timeout"]
    if grace is None and (variable := "TORCH_ELASTIC_SHUTDOWN_TIMEOUT") in environment:
        grace = command_line.read(values.duration_or_zero, environment[variable], variable)
    store_host, store_port = _store_address(line)
    ranks = _rank_count(flags["nproc_per_node"])
    if flags["nnodes"][1] == 1 < ranks:  # other nodes may have any number, and a single rank may spawn more
        faults.check_ranks(settings.inject, ranks)
    log_dir, root = flags["log_dir"], log_root.choose()
    temporary_root = root if root != log_root.DEFAULT and log_dir in (None, "", os.devnull) else None
    return JobSpec(
        program=program,
        ranks=ranks,
        role=flags["role"],
        run_id=run_id,
        is_run_id_new=not (named or inferred),
        asks_to_resume=not inferred and run_folder.asks_to_resume(settings.run_id, environment),
        is_in_a_jobs_pod=kubernetes.is_in_a_jobs_pod(environment),
        run_folder=run_folder.of(temporary_root or log_dir, run_id),
        max_restarts=flags["max_restarts"],
        is_max_restarts_given="max_restarts" in line.given,
        check_interval=settings.workload_check_interval or flags["monitor_interval"],
        grace=DEFAULT_GRACE if grace is None else grace,
        is_grace_given=grace is not None,
        passed_on_signals=slurm.signals_to_handle(line, environment),
        rendezvous=rdzv,
        store_host=store_host,
        store_port=store_port,
        numa_binding=flags["numa_binding"],
        virtual_local_rank=flags["virtual_local_rank"],
        logs=LogOptions(
            folder=os.path.abspath(log_dir or os.path.join(root, run_id)),
            temporary_root=temporary_root,
            redirects=flags["redirects"],
            tee=flags["tee"],
            shown_ranks=flags["local_ranks_filter"],
            prefix=flags["log_line_prefix_template"],
            stdout_filters=flags["duplicate_stdout_filters"],
            stderr_filters=flags["duplicate_stderr_filters"],
            plug_in=_logs_plug_in(flags["logs_specs"]),
            event_handler=flags["event_log_handler"],
        ),
        settings=settings,
        ignored_keys=[key for key in given if key not in KEYS]
        + (rdzv.ignored_keys if rdzv else [])
        + (["--exit-barrier-timeout"] if "exit_barrier_timeout" in line.given else []),
    )


def _settings(given: dict[str, Any]) -> Settings:
    known = {key: value for key, value in given.items() if key in KEYS}
    in_json = {key: value for key, value in known.items() if not isinstance(value, frozenset | tuple)}
    in_json.pop("notify", None)  # ranks get these, and a script may print them
    return Settings(**known, given=in_json)


def _logs_plug_in(name: str | None) -> str | None:
    if name is not None and name not in (known := metadata.entry_points(group="torchrun.logs_specs").names):
        hint = f"; did you mean {values.nearest(name, known)}?" if known else ""
        raise BadInput(f"--logs-specs: no torchrun.logs_specs plug-in is named {name!r}{hint}")
    return name


def _store_address(line: command_line.CommandLine) -> tuple[str, int]:
    flags = line.torchrun
    if flags["rdzv_backend"] == "static" and not flags["standalone"]:
        if flags["rdzv_endpoint"]:
            host, port = flags["rdzv_endpoint"][0]
            return host.strip("[]"), port or 0
        if flags["master_port"] is not None or flags["master_addr"] != "127.0.0.1":
            return flags["master_addr"].strip("[]"), flags["master_port"] or 0
    return (flags["local_addr"] or "127.0.0.1").strip("[]"), 0


def _checked(run_id: str) -> str:
    if "/" in run_id or run_id in (".", "..") or not run_id.isprintable():
        raise BadInput(f"the run id {run_id!r} cannot be the name of a folder")
    try:
        os.fsencode(run_id)
    except UnicodeEncodeError as error:
        raise BadInput(f"the run id {run_id!a} cannot name a folder in this locale ({error.encoding})") from None
    return run_id


def _rank_count(value: str) -> int:
    if not value[:1].isalpha():
        return command_line.read(values.integer(1, 4096), value, "--nproc-per-node")
    try:
        count = torch_private.device_count(value)
    except ValueError:
        if value not in (kinds := ("auto", "cpu", "gpu", "xpu")):
            command_line.read(values.one_of(*kinds), value, "--nproc-per-node")
        count = 0
    if count < 1:
        raise BadInput(f"--nproc-per-node {value}: torch finds no such device on this node")
    return count


def _program(line: command_line.CommandLine, environment: Mapping[str, str]) -> Program:
    flags, target, args = line.torchrun, line.script, line.script_args
    python = environment.get("PYTHON_EXEC", sys.executable)
    if flags["run_path"]:
        return Program("run_path", _existing(target), args, sys.executable)
    if flags["no_python"]:
        if flags["module"]:
            raise BadInput("--no-python and --module cannot be used together")
        if shutil.which(target) is None:
            hint = f"; did you mean ./{target}?" if os.access(target, os.X_OK) and "/" not in target else ""
            raise BadInput(f"{_existing(target)} is not a program that can be run{hint}")
        return Program("executable", target, args, python)
    if shutil.which(python) is None:
        raise BadInput(f"PYTHON_EXEC names {python}, which is not a program that can be run")
    if not flags["module"]:
        return Program("script", _existing(target), args, python)
    if python == sys.executable and not _has_module(target):
        raise BadInput(f"there is no module {target!r} in this folder or among the installed packages")
    return Program("module", target, args, python)


def _existing(path: str) -> str:
    if os.path.exists(path):
        if not os.access(path, os.R_OK):
            raise BadInput(f"the script {path} cannot be read")
        return path
    folder, name = os.path.split(path)
    try:
        beside = [each for each in os.listdir(folder or ".") if os.path.splitext(each)[1] in (".py", ".sh")]
    except OSError:
        beside = []
    hint = f"; did you mean {os.path.join(folder, values.nearest(name, beside))}?" if beside else ""
    raise BadInput(f"the script {path} does not exist{hint}")


def _has_module(name: str) -> bool:
    """Look for a module without running any of its packages."""
    top, *inner = name.split(".")
    spec = importlib.machinery.PathFinder.find_spec(top, [os.getcwd(), *sys.path])
    if spec is None:
        return bool(top) and any(finder.find_spec(top, None) for finder in sys.meta_path)  # such as editable installs
    for part in inner:
        if spec is None or spec.submodule_search_locations is None:
            return False
        if spec.origin is None:
            return True  # a namespace package can have parts anywhere
        spec = importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec is not None
