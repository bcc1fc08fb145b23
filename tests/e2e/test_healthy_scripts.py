"""What torchrun lets a script do, `ft_launcher` does too: wait, save as it ends, and run from a read-only folder."""

import subprocess

from ft_supervisor.config.job_spec import job_spec
from support.harness import FTCTL, LAUNCHER, with_tmpfs_at

WAITS = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.1)"


def test_a_job_that_polls_is_warned_of_and_left_alone(job):
    script = job.write("waits.py", f"import time; time.sleep(3)\n{WAITS}")
    assert job_spec([str(job.folder / script)], {}).settings.idle_timeout is None
    job.start("--ft-idle-timeout", 0.5, "--ft-stall-warning", 1.5, "--max-restarts", 1, script, ranks=1)
    assert job.wait_for_event("stall")["is_idle"]
    assert job.go_on().finish().events("fault") == []


def test_a_busy_exit_handler_has_the_grace_period_and_no_more(job):
    script = """
        import atexit, itertools, os, time
        @atexit.register
        def save():
            with open("saved", "ab", buffering=0) as file:
                for _ in itertools.count() if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" else range(20):
                    file.write(b"." * 1000)
                    time.sleep(0.05)
                print("saved")
        raise ValueError("a bug")
    """
    flags = "--ft-freeze-timeout", 0.2, "--shutdown-timeout", 3, "--max-restarts", 1
    assert job.start(*flags, job.write("saves.py", script), ranks=1).finish(1).stdout == "saved\n"


def test_an_exit_handler_that_sleeps_between_its_tries_has_the_grace_period(job):
    script = "import atexit, time\natexit.register(lambda: print(time.sleep(4.5)))\nraise ValueError('a bug')"
    assert job.start("--ft-freeze-timeout", 0.2, job.write("waits.py", script), ranks=1).finish(1).stdout == "None\n"


def test_a_survivors_own_sigterm_handler_runs_before_each_restart(job):
    script = """
        import os, signal, sys, time
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved", attempt)))
            open(attempt, "w").close()
            time.sleep(900)
        while not os.path.exists(attempt):
            time.sleep(0.01)
        sys.exit(3)
    """
    assert job.start("--max-restarts", 1, job.write("handles.py", script)).finish(1).stdout == "saved 0\nsaved 1\n"


def test_a_working_directory_that_cannot_be_written_has_its_logs_and_state_in_a_temporary_folder(job):
    (folder := job.folder / "read-only").mkdir()
    code = "import os; os.makedirs(folder := os.environ['FT_SUPERVISOR_RUN_FOLDER'], exist_ok=True); print(folder)"
    script = job.folder / job.write("train.py", code)
    namespace = with_tmpfs_at(folder, size="1m,ro")[: -len(LAUNCHER)]
    launch, ask = subprocess.list2cmdline([*LAUNCHER, script]), subprocess.list2cmdline([*FTCTL, "status"])
    job.execute(*namespace, "sh", "-c", f"cd {folder} && {launch} && {ask}").finish()
    (root,) = job.temporary.glob("ft_logs-*")
    assert job.stdout.startswith(str(root)) and "exit code 0" in job.stdout
    assert root.stat().st_mode & 0o777 == 0o700
