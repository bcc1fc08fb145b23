"""Virtual environments on top of the tests' own, for older releases and for libraries that most tests must not see.

Trainer and Lightning import `datasets`, `bitsandbytes` and DeepSpeed wherever those are installed, which would slow
every test down. An environment is made on first use, needs a package index then, and is kept in the tests' own.
"""

import fcntl
import importlib.metadata
import os
import platform
import re
import site
import subprocess
import sys
import venv
from pathlib import Path

from support.runner import NO_DNS

_PACKAGES = "lib/python{}.{}/site-packages".format(*sys.version_info)


def python_with(*requirements):
    """Return an interpreter that has these requirements, and otherwise the tests' packages, with the same torch."""
    torch = f"torch=={importlib.metadata.version('torch')}"
    return _environment(" ".join(requirements), site.getsitepackages()[0], lambda _: [torch, *requirements])


def launcher_with(*requirements):
    """Return the `launcher` for `Job.start`, in such an environment."""
    return [python_with(*requirements), "-m", "ft_supervisor"]


def python_with_nvidias(release):
    """Return an interpreter that has this release of nvidia-resiliency-ext.

    Its later wheels ask for a newer Python and glibc than their Python code needs, so pip is told that it has those.
    """
    needed = ("defusedxml", "fastapi", "grpcio", "httpx", "pydantic-settings", "slowapi", "uvicorn")
    base = python_with("nv-one-logger-training-telemetry") if release.startswith("0.5") else python_with(*needed)
    requirement = f"nvidia-resiliency-ext=={release}"
    flags = [f"--platform=manylinux_2_{minor}_{platform.machine()}" for minor in (31, 39)]
    flags += ["--python-version=3.12", "--no-deps", "--upgrade", requirement]
    python = _environment(requirement, Path(base).parents[1] / _PACKAGES, lambda own: [f"--target={own}", *flags])
    # Up to 0.4 it is a namespace package, which would take on the installed release's modules or be hidden by it.
    Path(python).parents[1].joinpath(_PACKAGES, "nvidia_resiliency_ext", "__init__.py").touch()
    return python


def _environment(name, base, arguments_for):
    """`arguments_for` takes the new environment's folder of packages, and returns what to tell `pip install`."""
    folder = Path(sys.prefix, "environments", re.sub(r"[^\w.]+", "-", name))
    python, packages, ready = str(folder / "bin" / "python"), folder / _PACKAGES, folder / "ready"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not ready.exists():
            venv.create(folder, symlinks=True)
            (packages / "tests.pth").write_text(f"import site; site.addsitedir({str(base)!r})\n")
            install = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *arguments_for(packages)]
            # The tests turn DNS off, and pip must find its index.
            subprocess.run(install, check=True, env={key: os.environ[key] for key in os.environ.keys() - NO_DNS.keys()})
            ready.touch()
    return python
