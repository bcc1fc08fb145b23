"""A job outlives its log folder, its temporary files and its console, and its files give no secret away."""

import contextlib
import os
import shutil

from ft_supervisor.control import actions
from ft_supervisor.control.client import ControlClient
from support.harness import FRESH_LAUNCHER
from support.runner import wait_until


def test_removed_logs_and_sockets_are_made_again_with_nothing_lost(job):
    code = "if step == 3: pause(); print('after')\nif (attempt, step) == (0, 6): die()\ntime.sleep(0.05 * attempt)"
    at = {"entered": "print('before')", "after_step": code}
    job.train("--redirects", 1, at=at, epochs=10**4, save_every=None, ranks=1).wait_for_pause()
    for folder in (job.folder / "logs", *job.temporary.glob("ft-*")):
        shutil.rmtree(folder.rename(job.folder / "removed"))
    job.go_on().wait_for_event("resumed")
    shutil.rmtree(next(job.temporary.glob("ft-*")))
    assert "To resume from step" in actions.stop(ControlClient(job.folder / "logs"))
    assert len(job.finish(75).events("job_started")) == 1
    assert next(job.folder.glob("logs/*/attempt_0/0/stdout.log")).read_text() == "before\nafter\n"
    assert job.leftover_files() == []


def test_a_blocked_console_holds_up_no_restart_and_no_stop(job):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while os.write(writer, b"."):
            pass
    os.set_blocking(writer, True)
    script = job.write("talks.py", "import sys, time; print('hello'); print(1, file=sys.stderr); time.sleep(900)")
    flags = "--tee", 3, "--event-log-handler", "console", "--max-restarts", 1
    job.start(*flags, script, ranks=1, launcher=FRESH_LAUNCHER, stdout=writer, stderr=writer)
    job.signal_rank(0)
    job.wait_for_event("attempt_started", attempt=1)
    job.process.terminate()
    assert job.finish(75).events("job_ended")
    wait_until(lambda: not job.processes())
    os.close(reader), os.close(writer)


def test_arguments_and_variables_are_on_the_console_and_in_no_file_of_the_launchers_that_others_can_read(job):
    script = """
        import os, sys, time
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise ValueError(f"refused {sys.argv[1]} and {os.environ['HUB_TOKEN']}")
        time.sleep(900)
    """
    job.env["HUB_TOKEN"] = "made-up-2"
    job.start("--max-restarts", 1, "--redirects", 3, job.write("fails.py", script), "--token=made-up-1", ranks=1)
    job.wait_for_event("attempt_started", attempt=1)
    job.process.terminate()
    assert job.finish(75).last_line.endswith("fails.py --token=made-up-1")
    logs = [path for path in (job.folder / "logs").rglob("*") if path.is_file()]
    assert [path.name for path in logs if "made-up" in path.read_text()] == ["stderr.log"]
    assert {path.stat().st_mode & 0o077 for path in logs} == {0}
