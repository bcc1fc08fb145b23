"""Our `sitecustomize` runs in every Python process of a job, and a script loses nothing to it."""

import os
import shutil
import subprocess
import sys

import pytest

from ft_worker.protocol import env_vars
from jobs.ports import free_ports
from support.harness import ROOT

pytestmark = pytest.mark.real_template

SHOWS_THE_SITE = """
    import sys, sitecustomize
    print(sitecustomize.whose, "ft_worker.startup.install" in sys.modules, any("startup" in each for each in sys.path))
"""


def python(job, *arguments, startup=env_vars.STARTUP_PATH, rank=0):
    """Run an interpreter as the launcher runs a cold rank."""
    job.env["PYTHONPATH"] = os.pathsep.join([str(startup), str(job.folder / "site-packages")])
    job.env |= {env_vars.FEATURES: " ".join([*env_vars.ADAPTERS, "probe"]), "FT_SUPERVISOR_RANK": str(rank)}
    return job.execute(sys.executable, *arguments).finish()


def test_the_users_own_sitecustomize_still_runs_in_a_warm_rank_and_in_its_child(job):
    job.install("sitecustomize", "whose = 'mine'")
    job.write("shows.py", SHOWS_THE_SITE)
    script = "import shows, subprocess, sys; subprocess.run([sys.executable, 'shows.py'])"
    assert job.start(job.write("train.py", script), ranks=1).finish().stdout == "mine True False\n" * 2
    assert job.events("attempt_started")[0]["is_warm"]


def test_an_error_in_the_users_sitecustomize_is_shown_as_python_shows_it(job):
    job.install("sitecustomize", "import nowhere")
    assert python(job, "-c", "print('ran')").stdout == "ran\n"
    assert "Error in sitecustomize" in job.stderr
    assert "No module named 'nowhere'" in job.stderr


@pytest.mark.parametrize("program", [["code/train.py"], ["-m", "train"]])
def test_a_scripts_own_module_wins_over_a_standard_one_that_start_up_has_imported(job, program):
    assert python(job, "-c", "import sys; print('json' in sys.modules)").stdout == "True\n"
    folder = "" if "-m" in program else "code/"
    job.write(f"{folder}json.py", "whose = 'mine'")
    job.write(f"{folder}train.py", "import json; print(json.whose)")
    assert python(job, *program).stdout == "mine\n"


def test_an_interpreter_with_no_packages_finds_ft_worker_but_not_its_neighbours(job):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", job.folder / "bare"], check=True)
    shutil.copytree(ROOT / "worker" / "ft_worker", job.folder / "ours" / "ft_worker")
    job.write("ours/neighbour.py", "")
    job.env["PYTHONPATH"] = str(job.folder / "ours" / "ft_worker" / "startup" / "path")
    job.env |= {env_vars.FEATURES: " ".join([*env_vars.ADAPTERS, "probe"]), "FT_SUPERVISOR_RANK": "0"}
    code = (
        "import sys, importlib.util as u; print('ft_worker.startup.install' in sys.modules, u.find_spec('neighbour'))"
    )
    job.execute(job.folder / "bare" / "bin" / "python", "-c", code).finish()
    assert (job.stdout, job.stderr) == ("True None\n", "")


@pytest.mark.parametrize(("rank", "lines"), [(0, 1), (1, 0)])
def test_an_interpreter_that_cannot_load_us_runs_the_script_with_one_line_for_the_job(job, rank, lines):
    """To an old interpreter, our source is a syntax error."""
    startup = job.folder / "ours" / "ft_worker" / "startup" / "path"
    shutil.copytree(env_vars.STARTUP_PATH, startup)
    job.write("ours/ft_worker/__init__.py", "syntax of a later Python")
    job.install("sitecustomize", "print('mine')")
    script = job.write("train.py", "import subprocess, sys; subprocess.run([sys.executable, '-c', 'print(1)'])")
    assert python(job, script, startup=startup, rank=rank).stdout.split() == ["mine", "mine", "1"]
    assert job.stderr.count("cannot load ft_worker (SyntaxError") == job.stderr.count("\n") == lines


def test_a_failing_import_callback_is_a_notice_and_leaves_the_module_as_it_was(job):
    job.install("lib", "")
    script = """
        from ft_worker.startup.import_callbacks import when_imported
        when_imported("lib", lambda lib: lib.gone)
        import lib
        print(type(lib.__loader__).__name__, type(lib.__spec__.loader).__name__)
    """
    assert python(job, job.write("train.py", script)).stdout == "SourceFileLoader SourceFileLoader\n"
    assert "this version of lib runs without ft_launcher's support" in job.last_line


def test_ranks_form_a_group_at_a_port_of_the_scripts_own_and_at_the_launchers(job):
    script = """
        import os, sys, torch.distributed as dist
        os.environ["MASTER_PORT"], launchers = sys.argv[1], os.environ["MASTER_PORT"]
        for method in ("env://", *(f"tcp://127.0.0.1:{port}" for port in (sys.argv[2], launchers))):
            dist.init_process_group("gloo", method, rank=int(os.environ["RANK"]), world_size=2)
            dist.barrier()
            dist.destroy_process_group()
        os._exit(0)
    """
    assert job.start(job.write("train.py", script), *free_ports(2)).finish().events("fault") == []
