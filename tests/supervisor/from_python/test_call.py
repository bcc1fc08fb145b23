"""What `launch` does before it starts anything: it checks its input, and names the call."""

import io
import os
import re
import signal
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest

import ft_supervisor
from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.from_python import keywords
from ft_supervisor.from_python.call import PickledCall
from ft_supervisor.from_python.rank import Call
from ft_worker.protocol import env_vars


def test_importing_the_package_loads_nothing_else_and_launch_no_torch():
    program = """
import sys, ft_supervisor
assert [each for each in sys.modules if each.startswith(("ft_", "cloudpickle"))] == ["ft_supervisor"]
assert ft_supervisor.launch and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_keywords_take_pythons_own_types():
    flags = keywords.as_flags(
        {
            "nnodes": (1, 3),
            "nproc_per_node": 2,
            "rdzv_backend": "c10d",
            "rdzv_endpoint": "127.0.0.1:1234",
            "rdzv_conf": {"join_timeout": 77, "is_host": True},
            "standalone": False,
            "virtual_local_rank": True,
            "max_restarts": None,
            "log_dir": Path("/tmp/-logs"),
            "tee": {0: 1, 1: 3},
            "duplicate_stdout_filters": ["a,b", "c"],
            "signals_to_handle": [signal.SIGTERM, "USR2"],
            "shutdown_timeout": timedelta(minutes=2),
            "ft_warm_start": False,
            "ft_rank_section_timeouts": {"eval": "1m", "load": None},
            "ft_adapters": [],
        }
    )
    spec = job_spec([*flags, __file__], {})
    assert (spec.rendezvous.min_nodes, spec.rendezvous.max_nodes, spec.rendezvous.join_timeout) == (1, 3, 77)
    assert (spec.ranks, spec.virtual_local_rank, spec.is_max_restarts_given, spec.grace) == (2, True, False, 120)
    assert (spec.logs.folder, spec.logs.tee, spec.logs.stdout_filters) == ("/tmp/-logs", {0: 1, 1: 3}, ["a,b", "c"])
    assert spec.passed_on_signals == (signal.SIGTERM, signal.SIGUSR2)
    assert (spec.settings.warm_start, spec.settings.adapters) == (False, frozenset())
    assert spec.settings.rank_section_timeouts == {"eval": 60, "load": None}


@pytest.mark.parametrize(
    ("function", "given", "kind", "text"),
    [
        (None, {}, TypeError, "needs a function"),
        (print, {"args": "config"}, TypeError, "args must be a tuple"),
        (print, {"args": [threading.Lock()]}, TypeError, "print cannot be sent to its ranks: .*lock"),
        (print, {"nprocs": 2}, TypeError, "did you mean nproc_per_node"),
        (print, {"run_id": "a"}, TypeError, "did you mean ft_run_id"),
        (print, {"no_python": True}, TypeError, "no keyword 'no_python'"),
        (print, {"standalone": "no"}, TypeError, "standalone must be True or False"),
        (print, {"max_restarts": print}, TypeError, "max_restarts cannot be a"),
        (print, {"nproc_per_node": 0}, ValueError, "^nproc_per_node: '0' is below 1"),
        (print, {"ft_freeze_timeout": "soon"}, ValueError, "^ft_freeze_timeout: .*soon"),
        (print, {"log_dir": __file__}, ValueError, "cannot write to .* log_dir"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(function, given, kind, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kind, match=text):
        ft_supervisor.launch(function, **given)
    assert os.listdir() == []


def test_a_rank_cannot_launch(monkeypatch):
    monkeypatch.setenv(env_vars.SOCKET, "socket")
    with pytest.raises(RuntimeError, match="inside a rank"):
        ft_supervisor.launch(print)


def test_the_script_has_the_imports_with_which_a_function_without_source_begins():
    source = "def work():\n import os.path as p\n from json import dump, load\n p.os.environ['A'] = '1'\n import wave"
    exec(source, names := {})
    script = PickledCall(Call(names["work"], (), {}), io.BytesIO()).script
    assert re.findall(r"try:\n +(.*)", script)[-2:] == ["__import__('os.path')", "from json import dump, load"]


CALL = """
import abc, dataclasses, enum, io, os, sys, xml
from ft_supervisor.from_python.call import PickledCall
from ft_supervisor.from_python.rank import Call

class Kind(enum.Enum):
    A, B = 1, 2

@dataclasses.dataclass
class Config(abc.ABC):
    kind: Kind
    names: set
    rate: float = 0.1

WEIGHT = 3

def make(offset):
    def train(config, more=()):
        return config.rate * WEIGHT + offset + (config.kind.name in {"x", "y", "z"}), xml.dom
    return train

def name():
    call = PickledCall(Call(make(5), (Config(Kind.A, {"a", "b", "c", "d"}),), {"more": DATA}), io.BytesIO())
    return call.digest, call.script

first = name()
import xml.dom
assert name() == first
print(first[0])
"""


def digest_of(folder, text, data="[7]", seed="1"):
    (path := folder / "call.py").write_text(text.replace("DATA", data))
    return subprocess.check_output([sys.executable, path], env=os.environ | {"PYTHONHASHSEED": seed})


@pytest.mark.slow
def test_a_call_has_one_digest_in_every_process_and_any_change_gives_another(tmp_path):
    plain = digest_of(tmp_path, CALL)
    assert digest_of(tmp_path, f"# a comment\n\n{CALL}", seed="2") == plain
    edits = [("= 3", "= 4"), ("make(5)", "make(6)"), ("(Kind.A", "(Kind.B"), ("0.1", "0.2"), ("+ offset", "- offset")]
    others = [digest_of(tmp_path, CALL.replace(*each)) for each in edits] + [digest_of(tmp_path, CALL, "[8]")]
    assert len({plain, *others}) == 1 + len(others)


@pytest.mark.long
def test_tensors_count_by_their_values(tmp_path):
    text = f"import torch\n{CALL}".replace("def name():", "def name():\n    torch.manual_seed(0)")
    data = "[torch.nn.Linear(2, 2).bfloat16(), torch.rand(2, 3).T, torch.tensor(1), torch.empty(0)]"
    plain = digest_of(tmp_path, text, data)
    assert digest_of(tmp_path, text, data, seed="2") == plain
    assert digest_of(tmp_path, text.replace("manual_seed(0)", "manual_seed(1)"), data) != plain
