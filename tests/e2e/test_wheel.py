"""The wheel holds all that the launcher needs."""

import shutil
import subprocess
import sys
import sysconfig
import venv

from support.harness import ROOT

FAILS_ONCE = """
    import os, ft_worker
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), 9)
    print(ft_worker.__file__)
"""


def test_an_installed_wheel_recovers_a_killed_rank_and_the_doctor_restores_its_launcher(job, tmp_path):
    source, home = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "tests", "ft_logs"))
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, source], check=True)
    venv.create(home, symlinks=True)
    subprocess.run([*pip, "--python", home / "bin/python", "install", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert len(list(packages.glob("ft_*/py.typed"))) == 2
    job.env["PATH"] = f"{home / 'bin'}:{job.env['PATH']}"
    script = job.write("fails_once.py", FAILS_ONCE)
    assert (
        job.start("--max-restarts", 10, script, ranks=1, launcher=["ft_launcher"])
        .finish()
        .stdout.startswith(str(packages))
    )

    (home / "bin" / "ft_launcher").write_text("from nvidia_resiliency_ext.fault_tolerance.launcher import main")
    assert "is ft-supervisor's" in job.execute("ftctl", "doctor", "--fix").finish().stdout
    assert len(job.start("--max-restarts", 10, script, ranks=1, launcher=["ft_launcher"]).finish().events("fault")) == 1
