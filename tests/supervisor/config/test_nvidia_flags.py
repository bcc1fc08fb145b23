"""`ft_launcher` reads the command lines and files of NVIDIA's launcher, and torchrun's keep their meaning."""

import importlib.metadata
import json
import subprocess
import sys

import pytest

from ft_supervisor.config import command_line
from ft_supervisor.config.flags import NVIDIA_IGNORED_KEYS
from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.errors import BadInput
from ft_worker.monitor.config import FaultToleranceConfig
from support.environments import python_with_nvidias

RELEASES = ("0.2.1", "0.3.0", "0.4.0", "0.4.1", "0.5.0", "0.6.0", "0.7.0", "0.7.1")
DESCRIBE = """
import dataclasses, json, sys
from nvidia_resiliency_ext.fault_tolerance import FaultToleranceConfig, launcher

if hasattr(FaultToleranceConfig, "to_yaml_file"):
    FaultToleranceConfig(rank_heartbeat_timeout=7).to_yaml_file(sys.argv[1])
actions = [each for each in launcher.get_args_parser()._actions if each.option_strings and each.dest != "help"]
flags = [(each.dest, each.option_strings, each.nargs == 0, each.choices, each.default) for each in actions]
print(json.dumps([flags, [each.name for each in dataclasses.fields(FaultToleranceConfig)]], default=str))
"""
VALUES = {"ft_rank_section_timeouts": "a:3", "ft_log_level": "DBG", "rdzv_conf": "a=1"}
STEP = {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "n[1-3]", "SLURM_STEP_NUM_NODES": "3"}
STEP |= {"SLURM_STEP_NUM_TASKS": "3", "SLURM_PROCID": "2", "SLURM_JOB_ID": "7"}


def spec(flags, **variables):
    return job_spec([*flags.split(), __file__], variables)


@pytest.fixture
def installed(monkeypatch):
    """Say which release of their package is installed."""

    def version(name):
        if release[0] is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return release[0]

    release = ["0.4.1"]
    monkeypatch.setattr(importlib.metadata, "version", version)
    return lambda version: release.__setitem__(0, version)


@pytest.mark.parametrize(
    "release",
    [
        pytest.param(None, marks=[pytest.mark.slow, pytest.mark.nvrx], id="installed"),
        *(pytest.param(each, marks=pytest.mark.long) for each in RELEASES),
    ],
)
def test_every_spelling_choice_default_and_key_of_their_launcher_is_read(tmp_path, release):
    python = python_with_nvidias(release) if release else sys.executable
    done = subprocess.run([python, "-c", DESCRIBE, tmp_path / "ft.yaml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    flags, keys = json.loads(done.stdout.splitlines()[-1])
    assert len(flags) > 25
    for name, spellings, is_switch, choices, default in flags:
        name = name.replace("param_", "").replace("fault_tol_", "ft_").replace(".executable", "")
        key = name.removeprefix("ft_").replace(".", "_").replace("-", "_")
        values = choices or [VALUES.get(name, "1"), *[str(default)] * (default is not None)]
        for words in ([each] if is_switch else [each, value] for each in spellings for value in values):
            line = command_line.parse([*words, "x.py"], {})
            assert (line.script, {*line.ft, *line.given}) == ("x.py", {key.replace("missing_ft", "missing")}), words
    assert [key for key in keys if not hasattr(FaultToleranceConfig(), key)] == []
    if (tmp_path / "ft.yaml").exists():
        assert spec("", PET_FT_CFG_PATH=str(tmp_path / "ft.yaml")).settings.rank_heartbeat_timeout == 7


def test_a_file_that_our_config_class_has_written_is_read_and_keys_without_effect_are_noted(tmp_path):
    FaultToleranceConfig(rank_heartbeat_timeout=7).to_yaml_file(tmp_path / "ft.yaml")
    found = spec(f"--ft-cfg-path {tmp_path / 'ft.yaml'}")
    assert found.settings.rank_heartbeat_timeout == 7
    assert "numa_bind_strict" in found.ignored_keys
    assert set(found.ignored_keys) == vars(FaultToleranceConfig()).keys() & NVIDIA_IGNORED_KEYS


def test_their_other_flags_act_or_are_noted(tmp_path):
    found = spec(
        "--term-timeout 90 --restart-policy any-failed --ft-max_no_progress_cycles -2 --workers_stop_timeout 5 "
        "--ft_storage_health_check_path /x --ft-rdzv-impl=legacy --ft-timeout-dump-tools=pyspy,gdb"
    )
    assert (found.grace, found.settings.max_no_progress_cycles) == (90, 0)
    assert found.ignored_keys == ["workers_stop_timeout", "timeout_dump_tools"]
    assert found.settings.storage_healthcheck_path == "/x"
    assert spec("--ft-restart-policy min-healthy").ignored_keys == ["restart_policy"]
    assert spec("--nnodes 2 --rdzv-conf join_timeout=300,store_connect_wait_seconds=900").rendezvous.join_timeout == 900
    (tmp_path / "train.yaml").write_text("log_level: INFO\n")
    flags = f"--fault-tol-cfg-path {tmp_path / 'train.yaml'}"
    assert spec(f"--ignore-missing-fault-tol-cfg {flags}").ignored_keys == []
    with pytest.raises(BadInput, match="no fault_tolerance section"):
        spec(flags)


@pytest.mark.parametrize("variables", [{}, STEP], ids=["alone", "srun"])
@pytest.mark.parametrize(
    ("flags", "backend", "endpoint", "is_host"),
    [
        # NVIDIA's
        ("--rdzv-endpoint a:1 --rdzv-id x", "c10d", ("a", 1), None),
        ("--rdzv-endpoint a", "c10d", ("a", 29400), None),
        ("--rdzv_endpoint a:1 --rdzv-conf is_host=0", "c10d", ("a", 1), False),
        ("--master-addr a", "c10d", ("a", 29500), None),
        ("--master-addr a --master-port 1", "c10d", ("a", 1), None),
        ("--rdzv-backend c10d --master-addr a", "c10d", ("a", 29500), None),
        ("--rdzv-backend c10d --master-addr a --master-port 1 --node-rank 2", "c10d", ("a", 1), None),
        # torchrun's
        ("--master-addr a --node-rank 0", "static", ("a", 29500), True),
        ("--rdzv-endpoint a:1 --node-rank 2", "static", ("a", 1), False),
        ("--rdzv-backend static --master-addr a", "static", ("a", 29500), True),
        ("--rdzv-backend c10d --rdzv-endpoint a --master-addr b --master-port 1", "c10d", ("a", 29400), None),
        ("--rdzv-backend etcd --master-addr a", "etcd", ("localhost", 2379), False),
    ],
)
def test_where_the_nodes_meet(flags, backend, endpoint, is_host, variables):
    found = spec(f"--nnodes 3 {flags}", **variables).rendezvous
    assert (found.backend, found.endpoints, found.is_host) == (backend, (endpoint,), is_host)


def test_torchruns_variables_and_defaults_keep_their_meaning():
    assert spec("--nnodes 2 --master-addr a", PET_NODE_RANK="0").rendezvous.backend == "static"
    assert spec("--nnodes 2 --rdzv-backend c10d").rendezvous.endpoints == (("localhost", 29400),)
    assert spec("--nnodes 2").rendezvous.endpoints == (("127.0.0.1", 29500),)
    assert (spec("--rdzv-endpoint a:1").rendezvous, spec("--rdzv-endpoint a:1").store_port) == (None, 1)


def test_the_tasks_of_a_step_are_in_slurms_order_unless_the_job_has_other_steps():
    assert spec("--nnodes 3 --rdzv-endpoint a", **STEP).rendezvous.node_rank == 2
    assert spec("--nnodes 6 --rdzv-endpoint a", **STEP).rendezvous.node_rank is None


@pytest.mark.parametrize(
    ("flags", "release", "most"),
    [
        ("--rdzv-endpoint a", "0.6.0", 2),
        ("--rdzv-endpoint a", "0.5.0", 3),
        ("--rdzv-endpoint a", None, 3),
        ("--rdzv-endpoint a --ft-segment 2", None, 2),
        ("--rdzv-endpoint a --ft-rdzv-impl legacy", "0.6.0", 3),
        ("--rdzv-endpoint a --rdzv-backend c10d --ft-rdzv-impl barrier", None, 2),
        ("--rdzv-endpoint a --rdzv-backend c10d", "0.7.1", 3),
        ("", "0.7.1", 3),
    ],
)
def test_nodes_beyond_the_least_are_spares_only_where_the_line_is_for_their_barrier(installed, flags, release, most):
    installed(release)
    found = spec(f"--nnodes 2:3 {flags}", **STEP | {"SLURM_STEP_NODELIST": "127.0.0.[1-3]"}).rendezvous
    assert (found.min_nodes, found.max_nodes) == (2, most)
