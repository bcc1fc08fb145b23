"""Runs real jobs for the tests, and waits for what they report."""

import atexit
import contextlib
import functools
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from ft_supervisor.node.attempt_store import AttemptStores
from support.fork_server import MARK, MARK_LENGTH, NETWORK, ForkServer

ROOT = Path(__file__).parents[2]
TESTS = ROOT / "tests"  # on a job's PYTHONPATH, it lets the script import `support`
JOBS = TESTS / "jobs"
DATA = TESTS / "data"
TOY = JOBS / "toy.py"
LAUNCHER = [sys.executable, "-m", "ft_supervisor"]
FRESH_LAUNCHER = ["env", *LAUNCHER]  # never from the fork server, so `ps` shows its command line
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
FTCTL = [sys.executable, "-c", "from ft_supervisor.ctl.main import main; main()"]
PATIENCE = 200
_NOT_INHERITED = ("PET_", "SLURM_", "OMP_", "WANDB_")
_WARNINGS = {"PYTHONWARNINGS": "ignore:The pynvml package is deprecated"}
# What a launcher would meet while Python starts or torch is imported.
_READ_AT_START = ("PYTHON", "LD_", "TORCH_LOGS", "CUDA_")
_LOADED_AT_START = ("sitecustomize*", "pynvml*", "torch*", "numpy*")
_READ_LATER = {"PYTHONPATH", "CUDA_VISIBLE_DEVICES"}
_READ_BY_A_TEMPLATE = ("TORCH", "PYTORCH_", "OMP_", "MKL_")
_LAUNCHERS_IMPORTS = ("torch.distributed.elastic.multiprocessing",)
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
        pytest.skip("this user cannot make a mount namespace")
    return [*namespace, "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"', path, *LAUNCHER]


def wait_until(condition, explain=lambda: "", is_hopeless=lambda: False):
    began = time.monotonic()
    while True:
        was_hopeless = is_hopeless() or time.monotonic() > began + PATIENCE
        if result := condition():
            return result
        assert not was_hopeless, f"what the test waits for has not happened\n{explain()}"
        time.sleep(0.005 if time.monotonic() < began + 1 else 0.02)


def ask_each(processes, method):
    """Return the answers by process, less those that have ended: a launcher's helpers come and go at any time."""
    answers = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            answers[process] = method(process)
    return answers


@functools.cache
def _fork_server(*modules):
    server = ForkServer({key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | _WARNINGS, *modules)
    atexit.register(server.close)
    return server


class Job:
    """A working folder, in which one command after another can be run."""

    def __init__(self, folder):
        self.folder = folder
        self.checkpoints = folder / "checkpoints"
        self.temporary = Path(tempfile.mkdtemp(prefix="ft-test-"))
        self.process = None
        self.has_real_template = False  # which imports torch itself, at about 4 s of CPU time
        self._mark = secrets.token_hex(MARK_LENGTH // 2)
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(_NOT_INHERITED)}
        self.env = inherited | {
            MARK: self._mark,
            "TMPDIR": str(self.temporary),
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONPATH": str(folder / "site-packages"),
            **_WARNINGS,
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            **{f"WANDB_{name}_DIR": str(folder / "wandb-home") for name in ("CACHE", "CONFIG", "DATA")},
        }
        self._first_env, self._loaded_at_start = dict(self.env), set(_LOADED_AT_START)
        folder.mkdir(exist_ok=True)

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
        variables = self.env | {
            "OMP_NUM_THREADS": "1",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(stores.take_fresh()),
        }
        variables |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        server, started = _fork_server(*_RANKS_IMPORTS), []
        with self._streams() as streams:
            for rank in map(str, range(ranks)):
                own = variables | {"RANK": rank, "LOCAL_RANK": rank}
                started.append(server.start(list(map(str, arguments)), self.folder, own, streams))
        wait_until(lambda: any(codes := [each.poll() for each in started]) or None not in codes, self.explain)
        assert [each.poll() for each in started] == [0] * ranks, self.explain()
        return self

    @contextlib.contextmanager
    def _streams(self):
        with (
            open(os.devnull) as stdin,
            open(self.folder / "stdout", "w") as stdout,
            open(self.folder / "stderr", "w") as stderr,
        ):
            yield stdin, stdout, stderr

    def execute(self, *command, **options):
        """Launchers, `ftctl` and the toy job are forked, unless the test could tell or FT_TEST_NO_FORK is set."""
        command = list(map(str, command))
        with self._streams() as (stdin, stdout, stderr):
            is_toy = command[:2] == [sys.executable, str(TOY)]
            if not options and (is_toy or command[:3] in (LAUNCHER, TORCHRUN, FTCTL)) and self._may_fork():
                forks_template = command[:3] == LAUNCHER and self._may_fork_template(command)
                server = _fork_server(*_RANKS_IMPORTS if forks_template or is_toy else _LAUNCHERS_IMPORTS)
                self.process = server.start(command[1:], self.folder, self.env, [stdin, stdout, stderr], forks_template)
            else:
                options = {"stdin": stdin, "stdout": stdout, "stderr": stderr, **options}
                command = ["nsenter", f"--net={self.env[NETWORK]}", *command] if NETWORK in self.env else command
                self.process = subprocess.Popen(
                    command, cwd=self.folder, env=self.env, start_new_session=True, **options
                )
        return self

    def _has_changed(self, prefixes):
        changed = {key for key, _ in self.env.items() ^ self._first_env.items()}
        return any(key.startswith(prefixes) for key in changed - _READ_LATER)

    def _may_fork_template(self, command):
        """Only for a script that imports torch anyway."""
        scripts = [self.folder / each for each in command if each.endswith(".py")]
        uses_torch = any(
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

    def finish(self, exit_code=0):
        found = wait_until(lambda: self.process.poll() is not None and [self.process.returncode], self.explain)
        assert found == [exit_code], self.explain()
        return self

    def wait_for(self, condition):
        return wait_until(condition, self.explain, lambda: self.process.poll() is not None)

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

    def signal_everything(self, number):
        ask_each(self.processes(), lambda process: process.send_signal(number))

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text(errors="replace")

    @property
    def last_line(self):
        return self.stderr.splitlines()[-1]

    @property
    def outcome(self):
        """Each rank's final state, and the samples that it trained on in each step that stands."""
        ranks = {note["rank"]: note["state"] for note in self.notes("done")}
        assert ranks, self.explain()
        samples = {(note["rank"], note["step"]): note["ids"] for note in self.notes("step")}
        return ranks, samples

    def processes(self):
        """Return every living process that came from this job's commands, wherever it has moved in the tree."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == self._mark:
                    found.append(process)
        return found

    def leftover_files(self):
        return sorted(path.name for path in self.temporary.iterdir() if not path.name.startswith("torchinductor_"))

    def explain(self):
        return f"--- stdout\n{self.stdout[-3000:]}\n--- stderr\n{self.stderr[-9000:]}"

    def clean_up(self):
        self.signal_everything(signal.SIGKILL)
        if self.process:
            self.process.wait()
        shutil.rmtree(self.temporary, ignore_errors=True)


def _matching(rows, **fields):
    for key, value in fields.items():
        rows = [row for row in rows if row.get(key) == value]
    return rows
