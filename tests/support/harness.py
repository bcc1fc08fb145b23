"""The tests' `Job`: it starts launchers and `ftctl`, and waits for their events and the toy job's notes.

Importing torch costs more than most test jobs, so a job is forked from `fork_server.py` unless the test could tell.
"""

import atexit
import functools
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import textwrap
import unittest
from pathlib import Path

from ft_supervisor.node.attempt_store import AttemptStores
from support.fork_server import ForkServer
from support.runner import NO_WARNINGS, Runner, wait_until

ROOT = Path(__file__).parents[2]
TESTS = ROOT / "tests"  # on a job's PYTHONPATH, it lets the script import `support`
JOBS = TESTS / "jobs"
DATA = TESTS / "data"
TOY = JOBS / "toy.py"
LAUNCHER = [sys.executable, "-m", "ft_supervisor"]
FRESH_LAUNCHER = ["env", *LAUNCHER]  # never from the fork server, so `ps` shows its command line
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
FTCTL = [sys.executable, "-c", "from ft_supervisor.ctl.main import main; main()"]
# What a launcher would meet while Python starts or torch is imported.
_READ_AT_START = ("PYTHON", "LD_", "TORCH_LOGS", "CUDA_")
_LOADED_AT_START = ("sitecustomize*", "pynvml*", "torch*", "numpy*")
_READ_LATER = {"PYTHONPATH", "CUDA_VISIBLE_DEVICES", "TORCHELASTIC_HEALTH_CHECK_PORT"}
_READ_BY_A_TEMPLATE = ("TORCH", "PYTORCH_", "OMP_", "MKL_")
_LAUNCHERS_IMPORTS = ("torch.distributed.elastic.multiprocessing", "ft_supervisor.launcher")
_RANKS_IMPORTS = (*_LAUNCHERS_IMPORTS, "torch._dynamo", "torch.distributed.checkpoint", "torch.utils.serialization")
_USES_TORCH = re.compile(r"\b(import .*|from )(torch|lightning)\b|\bft\.Run\b")
DISK_ONLY = ("--ft-snapshot-budget", 0, "--ft-rescue", "off")
RESCUE_ONLY = ("--ft-snapshot-budget", 0)


_parsed = {}  # by path: whole lines, and their rows. A test that waits reads the same lines hundreds of times


def read_lines(path):
    text = path.read_text() if path.exists() else ""
    known, rows = _parsed.get(path, ("", []))
    if not text.startswith(known):
        known, rows = "", []
    text = text[: text.rfind("\n") + 1]
    rows = rows + [json.loads(line) for line in text[len(known) :].split("\n") if line.endswith("}")]
    _parsed[path] = text, rows
    return list(rows)


def loopback_addresses(count):
    """Return addresses that no other test has, so that fixed ports are free on them."""
    return [f"127.{100 + secrets.randbelow(100)}.{secrets.randbelow(256)}.{1 + each}" for each in range(count)]


def with_tmpfs_at(path, size="64m"):
    """Return a launcher that sees an empty file system of its own there."""
    namespace = ["unshare", "--mount", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*namespace, "true"]).returncode:
        raise unittest.SkipTest("this user cannot make a mount namespace")  # the benchmarks have no pytest
    return [*namespace, "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"', path, *LAUNCHER]


@functools.cache
def _fork_server(*modules):
    inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    server = ForkServer(inherited | NO_WARNINGS, *modules)
    atexit.register(server.close)
    return server


class Job(Runner):
    """A test's working folder, in which it runs one command after another."""

    def __init__(self, folder):
        super().__init__(folder)
        self.checkpoints = folder / "checkpoints"
        self.has_real_template = False  # which imports torch itself, at about 4 s of CPU time
        self.env |= {
            "PYTHONPATH": str(folder / "site-packages"),
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            **{f"WANDB_{name}_DIR": str(folder / "wandb-home") for name in ("CACHE", "CONFIG", "DATA")},
        }
        self._first_env, self._loaded_at_start = dict(self.env), set(_LOADED_AT_START)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return name

    def use_one_thread(self):
        """A rank that has a node to itself would take more, and round otherwise. The fork server has one too."""
        self.env["OMP_NUM_THREADS"] = self._first_env["OMP_NUM_THREADS"] = "1"

    def install(self, module, text):
        """Make a module that counts as an installed library."""
        self.write(f"site-packages/{module}.py", text)

    def customize_ranks(self, text):
        """Run code at the start of each rank, template or child. Unlike a plain `install`, it may skip the launcher."""
        self.install("sitecustomize", text)
        self._loaded_at_start.remove("sitecustomize*")

    def run_unsupervised(self, *arguments, ranks=2):
        """Run `python *arguments` to its end as a reference: with no launcher, and one thread for each rank."""
        stores = AttemptStores("127.0.0.1", 0, is_hosted_here=True)
        variables = self.env | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(stores.take_fresh())}
        variables |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        variables |= {"OMP_NUM_THREADS": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
        server, started = _fork_server(*_RANKS_IMPORTS), []
        with self._streams() as streams:
            for rank in map(str, range(ranks)):
                own = variables | {"RANK": rank, "LOCAL_RANK": rank}
                started.append(server.start(list(map(str, arguments)), self.folder, own, streams))
        wait_until(lambda: any(codes := [each.poll() for each in started]) or None not in codes, self.explain)
        assert [each.poll() for each in started] == [0] * ranks, self.explain()
        return self

    def execute(self, *command, **options):
        """Launchers, `ftctl` and the toy job are forked, unless the test could tell or FT_TEST_NO_FORK is set."""
        command = list(map(str, command))
        is_toy = command[:2] == [sys.executable, str(TOY)]
        if options or not (is_toy or command[:3] in (LAUNCHER, TORCHRUN, FTCTL)) or not self._may_fork():
            return super().execute(*command, **options)
        forks_template = command[:3] == LAUNCHER and self._may_fork_template(command)
        server = _fork_server(*_RANKS_IMPORTS if forks_template or is_toy else _LAUNCHERS_IMPORTS)
        return super().execute(*command, fork_server=server, forks_template=forks_template)

    def _has_changed(self, prefixes):
        changed = {key for key, _ in self.env.items() ^ self._first_env.items()}
        return any(key.startswith(prefixes) for key in changed - _READ_LATER)

    def _may_fork_template(self, command):
        """Only for a script that imports torch anyway."""
        scripts = [self.folder / each for each in command if each.endswith(".py")]
        uses_torch = "ft_supervisor.selftest.training" in command or any(
            os.path.isfile(each) and _USES_TORCH.search(each.read_text(errors="replace")) for each in scripts
        )
        return uses_torch and not self.has_real_template and not self._has_changed(_READ_BY_A_TEMPLATE)

    def _may_fork(self):
        return not (
            os.environ.get("FT_TEST_NO_FORK")
            or self._has_changed(_READ_AT_START)
            or any(any(self.folder.glob(f"site-packages/{name}")) for name in self._loaded_at_start)
        )

    def start(self, *arguments, ranks=2, launcher=LAUNCHER, **options):
        """Start the launcher, with an empty event log."""
        (self.folder / "logs" / "events.jsonl").unlink(missing_ok=True)
        return self.execute(*launcher, "--nproc-per-node", ranks, "--log-dir", "logs", *arguments, **options)

    def train(self, *flags, at=None, ranks=2, launcher=LAUNCHER, **settings):
        """Start `jobs/toy.py`. `at` maps its points to code that runs there."""
        return self.start(*flags, TOY, json.dumps({"at": at or {}, **settings}), ranks=ranks, launcher=launcher)

    def wait_for_event(self, kind, **fields):
        return self.wait_for(lambda: self.events(kind, **fields))[-1]

    def wait_for_note(self, kind, count=1, **fields):
        return self.wait_for(lambda: self.notes(kind, **fields)[count - 1 :])[-1]

    def wait_for_pause(self, count=1):
        return self.wait_for_note("paused", count)

    def go_on(self):
        (self.folder / "go").touch()
        return self

    def events(self, kind, **fields):
        return _matching(read_lines(self.folder / "logs" / "events.jsonl"), kind=kind, **fields)

    def notes(self, kind, **fields):
        """Return what the toy job's ranks have noted, in all commands so far."""
        return _matching(read_lines(self.folder / "notes.jsonl"), kind=kind, **fields)

    def pid_of(self, rank):
        return self.wait_for_event("attempt_started")["pids"][rank]

    def signal_rank(self, rank, number=signal.SIGKILL):
        os.kill(self.pid_of(rank), number)

    @property
    def last_line(self):
        return self.stderr.splitlines()[-1]

    @property
    def outcome(self):
        """Each rank's final state, and the samples that it trained on in each step that no restart has undone."""
        ranks = {note["rank"]: note["state"] for note in self.notes("done")}
        assert ranks, self.explain()
        samples = {(note["rank"], note["step"]): note["ids"] for note in self.notes("step")}
        return ranks, samples

    def leftover_files(self):
        return sorted(path.name for path in self.temporary.iterdir() if not path.name.startswith("torchinductor_"))


def _matching(rows, **fields):
    for key, value in fields.items():
        rows = [row for row in rows if row.get(key) == value]
    return rows
