"""Virtual environments on top of the tests' own, for older releases and for libraries that most tests must not see.

Trainer and Lightning import `datasets`, `bitsandbytes` and DeepSpeed wherever those are installed, which would slow
every test down. An environment is made on first use, needs a package index then, and is kept in the tests' own.
"""

import fcntl
import importlib.metadata
import re
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path


def python_with(*requirements):
    """Return an interpreter that has these requirements, and otherwise the tests' packages, with the same torch."""
    folder = Path(sys.prefix, "environments", re.sub(r"[^\w.]+", "-", " ".join(requirements)))
    python, ready = str(folder / "bin" / "python"), folder / "ready"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not ready.exists():
            venv.create(folder, symlinks=True)
            packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
            (packages / "tests.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
            torch = f"torch=={importlib.metadata.version('torch')}"
            install = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", torch, *requirements]
            subprocess.run(install, check=True)
            ready.touch()
    return python


def launcher_with(*requirements):
    """Return the `launcher` for `Job.start`, in such an environment."""
    return [python_with(*requirements), "-m", "ft_supervisor"]
