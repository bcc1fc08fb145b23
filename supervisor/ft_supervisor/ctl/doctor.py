"""`ftctl doctor`: whether this machine can run a job, and what to do if not."""

import functools
import os
import platform
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from ft_supervisor.ctl import frameworks
from ft_supervisor.ranks import py_spy
from ft_supervisor.terminal import console_for

Finding = tuple[Literal["ok", "warn", "fail"], str]

_OUR_SCRIPT = f"#!{sys.executable}\nfrom ft_supervisor.launcher import main\n\nmain()\n"
_FAILS_ONCE = "import os, sys\nsys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')\n"
_WAITS = (
    "import os, sys, ft_worker.probe.probe as p; p.allow_reading_by(os.getppid()); print(flush=True); sys.stdin.read()"
)
_OLDEST_TORCH = (2, 11)
_SMALL_SHM = 1 << 30
_STYLES = {"warn": "yellow", "fail": "red"}


def examine(fix: bool) -> int:
    checks: dict[str, Callable[[], Finding]] = {
        "ft_launcher": lambda: _launcher(fix),
        "torch": _torch,
        "CUDA": _cuda,
        "/dev/shm": _shared_memory,
        "host name": _host_name,
        "py-spy": _py_spy,
        **{name: functools.partial(_framework, name) for name in frameworks.installed()},
        "restart": _restart,
    }
    console, is_healthy = console_for(), True
    for name, check in checks.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                verdict, text = check()
        except (ImportError, OSError, RuntimeError, subprocess.SubprocessError) as error:
            verdict, text = "fail", " ".join(str(error).split())
        console.print(f"{verdict:<5}{name:<19}{text}", style=_STYLES.get(verdict), soft_wrap=True)
        is_healthy &= verdict != "fail"
    return 0 if is_healthy else 1


def _launcher(fix: bool) -> Finding:
    home = Path(sysconfig.get_path("scripts"), "ft_launcher")
    if fix and not (home.exists() and _owner(home) == "ours"):
        home.write_text(_OUR_SCRIPT)
        home.chmod(0o755)
    if (found := shutil.which("ft_launcher")) is None:
        return "warn", f"none is on PATH. Add {home.parent} to it, or run `python -m ft_supervisor`"
    if (owner := _owner(Path(found))) == "ours":
        return "ok", f"{found} is ft-supervisor's"
    hint = "Run `ftctl doctor --fix`" if home.exists() and home.samefile(found) else f"Put {home.parent} first on PATH"
    return "fail", f"{found} is {owner}. {hint}, or run `python -m ft_supervisor`"


def _owner(script: Path) -> str:
    with open(script, "rb") as file:
        text = file.read(4096)
    if b"ft_supervisor" in text:
        return "ours"
    return "nvidia-resiliency-ext's" if b"nvidia_resiliency_ext" in text else "not ft-supervisor's"


def _torch() -> Finding:
    import torch
    import torch.distributed as dist

    versions = f"{torch.__version__} on Python {platform.python_version()}"
    if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST_TORCH:
        return "fail", f"{versions} is too old. Install {_OLDEST_TORCH[0]}.{_OLDEST_TORCH[1]} or later"
    if not dist.is_available():
        return "fail", f"{versions} was built without torch.distributed"
    return "ok", f"{versions}, with {', '.join(each for each in ('gloo', 'nccl') if dist.is_backend_available(each))}"


def _cuda() -> Finding:
    import torch

    if torch.cuda.is_available():
        return "ok", f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    if os.path.exists("/dev/nvidiactl"):
        advice = "Check its build and CUDA_VISIBLE_DEVICES"
        return "warn", f"this machine has NVIDIA's driver, but torch finds no GPU. {advice}"
    return "ok", "no GPU: jobs run on the CPU"


def _shared_memory() -> Finding:
    free = shutil.disk_usage("/dev/shm").free
    amount = f"{free // 2**20} MB is free"
    if free < _SMALL_SHM:
        return "warn", f"{amount}, which loader workers and NCCL can exhaust. In Docker, set --shm-size"
    return "ok", amount


def _host_name() -> Finding:
    name = socket.gethostname()
    try:
        return "ok", f"{name} is {socket.gethostbyname(name)}"
    except OSError:
        return "warn", f"{name} does not resolve, and gloo looks it up at each start. Add it to /etc/hosts"


def _py_spy() -> Finding:
    """As in a job, py-spy and the process that it reads are both children of this one."""
    with subprocess.Popen([sys.executable, "-c", _WAITS], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        assert rank.stdout
        rank.stdout.readline()
        try:
            spy = subprocess.run(py_spy.command(rank.pid, is_native=True), capture_output=True, timeout=60)
            problem = py_spy.refusal(spy.stderr) if spy.returncode else None
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = str(error)
    if problem is None:
        return "ok", "it reads a process's native frames"
    advice = "It needs kernel.yama.ptrace_scope at 0 or 1, and in some containers the capability SYS_PTRACE"
    return "warn", f"it cannot read a process ({problem}), so the reports of hangs will say less. {advice}"


def _framework(name: str) -> Finding:
    try:
        is_exact, text = frameworks.resume_of(name)
    except Exception as error:  # the job may not use it
        return "warn", f"it cannot be imported: {' '.join(repr(error).split())}"
    return "ok" if is_exact else "warn", text


def _restart() -> Finding:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "fails_once.py")).write_text(_FAILS_ONCE)
        flags = ["--standalone", "--max-restarts=1", "--log-dir", folder]
        command = [sys.executable, "-m", "ft_supervisor", *flags, str(script)]
        environment = {key: value for key, value in os.environ.items() if not key.startswith("PET_")}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    if result.returncode:
        return "fail", f"a trial job exited with {result.returncode}: {''.join(result.stderr.splitlines()[-1:])}"
    if "(warm)" not in result.stderr:
        return "warn", "a trial job was restarted, but cold"
    return "ok", "a trial job failed, and was restarted warm"
