"""A failed rank restarts the job, until restarting is no use."""

import json
import os
import random
import signal
import sys
import time

import psutil
import pytest

from jobs.ports import free_ports
from support.harness import DISK_ONLY, TOY
from support.runner import ask_each

FAILS_TWICE = "import os, sys; sys.exit(int(os.environ['TORCHELASTIC_RESTART_COUNT']) < 2)"


@pytest.mark.real_template
@pytest.mark.parametrize("warm", ["on", pytest.param("off", marks=pytest.mark.long)])
def test_a_killed_rank_resumes_to_the_same_state(job, clean_outcome, warm):
    job.train("--ft-warm-start", warm, at={"before_backward": "if (attempt, step) == (0, 8): pause()"})
    job.wait_for_pause(2)
    pid = job.pid_of(1)
    job.signal_rank(1)
    assert job.finish().outcome == clean_outcome()
    assert [event["is_warm"] for event in job.events("attempt_started")] == [warm == "on"] * 2
    assert f"pid {pid}) was ended by SIGKILL in step 8." in job.stderr
    assert "ft: resumed from step 7 (snapshot) in" in job.stderr
    assert "0 steps lost. Restart 1 of 10." in job.stderr


@pytest.mark.long
def test_a_hundred_kills_at_random_moments_give_a_hundred_recoveries(job, clean_outcome):
    settings = {"epochs": 3, "batches": 100, "workers": 1}
    at = {
        "write": "note('writing'); time.sleep(0.002)",
        # So that the job cannot finish early, however slow this test is to strike.
        "before_backward": "if step >= 3 * attempt + 3 and attempt < 100: pause()",
    }
    shared_memory = set(os.listdir("/dev/shm"))
    job.train("--max-restarts", 100, at=at, save_every=1, **settings)
    dice, family, descriptors = random.Random(2), set(), 0
    for attempt in range(100):
        victim = job.wait_for_event("attempt_started", attempt=attempt)["pids"][dice.randrange(2)]
        moment, delay = dice.choice([(None, 0), (None, 0.08), ("step", 0.02), ("writing", 0.01)])
        if moment:
            job.wait_for(lambda: job.notes(moment, attempt=attempt) or job.notes("paused", attempt=attempt))  # noqa: B023
        if attempt in (5, 99):  # it holds no more descriptors at the end than near the start
            job.wait_for_note("paused", attempt=attempt)
            descriptors = descriptors or psutil.Process(victim).parent().num_fds()
            job.wait_for(lambda: psutil.Process(victim).parent().num_fds() < descriptors + 10)  # noqa: B023
        time.sleep(dice.uniform(0, delay))
        os.kill(victim, signal.SIGKILL)
        family |= {process.pid for process in job.processes()} if attempt % 10 == 0 else set()
    assert job.finish().outcome == clean_outcome(**settings)
    assert [(each["cause"], each["status"]) for each in job.events("fault")] == [("signal", -signal.SIGKILL)] * 100
    assert job.processes() == []
    # A process that is killed as it makes a temporary file or folder leaves that, which nobody can know to be its.
    assert [path for path in job.temporary.rglob("*") if path.is_socket() or path.name.startswith("ft-")] == []
    family |= {note["pid"] for note in job.notes("entered")}
    assert [
        name for name in set(os.listdir("/dev/shm")) - shared_memory if any(f"_{pid}_" in name for pid in family)
    ] == []
    assert sorted(os.listdir(job.checkpoints))[0] == ".ft-lock"
    assert len(os.listdir(job.checkpoints)) == 4


@pytest.mark.parametrize("skips_the_first", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_steps_that_are_lost_in_a_later_run_are_counted_in_that_run(job, skips_the_first):
    script = f"""
        import os, torch, ft_worker as ft
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        for name, count in [("first", 30), ("second", 9)][attempt and {skips_the_first} :]:
            net = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(net.parameters(), 0.1)
            with ft.Run(name, {{"net": net, "optimizer": optimizer}}, save_every=None) as run:
                for _ in run.steps(count):
                    if (attempt, name, run.step) == (0, "second", 5):
                        os._exit(1)
                    net(torch.ones(1)).backward()
                    optimizer.step()
    """
    job.start(*DISK_ONLY, job.write("train.py", script), ranks=1).finish()
    starts = [*job.events("resumed"), *job.events("began", attempt=1)]
    expected = [(0, False), (5, True)][skips_the_first:]
    assert [(each["steps_lost"], each["after_fault"] is not None) for each in starts] == expected


def test_every_attempt_forms_its_group_at_the_first_try(job, clean_outcome):
    at = {
        "start": "note('port', port=os.environ['MASTER_PORT']); time.sleep(0.2 * (rank == attempt % 2))",
        "after_step": "if attempt < 10 and rank == 0: die()",
    }
    assert job.train(at=at).finish().outcome == clean_outcome()
    assert [event["status"] for event in job.events("fault")] == [-signal.SIGKILL] * 10
    assert {note["attempt"] for note in job.notes("step", rank=0)} == set(range(11))


def test_a_fixed_port_has_a_fresh_store_for_each_attempt(job):
    script = """
        import os, sys, torch.distributed as dist
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        print(os.environ["MASTER_PORT"], store.add("visits", 1))
        sys.exit(int(os.environ["TORCHELASTIC_RESTART_COUNT"]) < 2)
    """
    (port,) = free_ports(1)
    job.start("--max-restarts", 10, "--master-port", port, job.write("visit.py", script), ranks=1).finish()
    assert job.stdout.splitlines() == [f"{port} 1"] * 3


def test_the_store_listens_on_loopback_only(job):
    job.start(job.write("waits.py", "import os, time; os.write(1, b'.'); time.sleep(900)"))
    job.wait_for(lambda: job.stdout == "..")
    connections = ask_each(job.processes(), psutil.Process.net_connections).values()
    listening = [each.laddr.ip for some in connections for each in some if each.status == "LISTEN"]
    assert set(listening) == {"127.0.0.1"}


@pytest.mark.parametrize(("limit", "exit_code"), [(1, 1), (2, 0)])
def test_max_restarts_is_the_number_of_restarts(job, limit, exit_code):
    job.start("--max-restarts", limit, job.write("fails.py", FAILS_TWICE)).finish(exit_code)
    assert len(job.events("attempt_started")) == limit + 1
    assert ("no restart is left (--max-restarts 1)" in job.last_line) == bool(exit_code)


def test_a_script_whose_progress_cannot_be_seen_gets_all_its_restarts(job):
    job.start("--max-restarts", 5, job.write("fails.py", "raise ValueError('always')")).finish(1)
    assert len(job.events("fault")) == 6


@pytest.mark.parametrize(("flags", "code"), [((), 93), (("--ft-fatal-exit-codes", "3,4"), 4)])
def test_a_declared_fatal_error_ends_the_job_at_once(job, flags, code):
    job.start(*flags, job.write("fatal.py", f"import sys; sys.exit({code})")).finish(93)
    assert len(job.events("attempt_started")) == 1
    assert f"exited with code {code}" in job.stderr


def test_the_same_exception_at_the_same_step_ends_the_job_the_third_time(job):
    job.train(
        "--shutdown-timeout", "1h", at={"after_backward": "if (rank, step) == (1, 8): raise ValueError('bad batch')"}
    ).finish(93)
    assert [(each["rank"], each["error"]["type"]) for each in job.events("fault")] == [(1, "ValueError")] * 3
    assert "raised ValueError in step 8" in job.stderr
    assert "the same fault came 3 times after step 7" in job.last_line


def test_three_attempts_with_no_progress_end_the_job(job):
    job.train(at={"entered": "if rank == 0: sys.exit(10 + attempt)"}).finish(93)
    assert "3 attempts in a row made no progress" in job.last_line
    assert len(job.events("fault")) == 3


def test_a_rank_can_ask_for_no_restart(job):
    script = """
        import ft_worker as ft
        request = ft.WorkloadControlRequest(ft.WorkloadAction.ShutdownWorkload, "the loss is NaN")
        ft.RankMonitorClient().send_workload_control_request(request)
        raise SystemExit(1)
    """
    assert "the loss is NaN" in job.start(job.write("asks.py", script), ranks=1).finish(93).last_line


def test_the_job_outlives_its_template_and_its_standbys(job, clean_outcome):
    job.train(at={"after_step": "if attempt < 2 and step == 6 + attempt: pause()"}).wait_for_pause(2)
    first = job.wait_for_event("standbys_ready")
    os.kill(first["template"], signal.SIGKILL)
    second = job.wait_for(
        lambda: [each for each in job.events("standbys_ready") if each["template"] != first["template"]]
    )
    psutil.Process(second[-1]["pids"][0]).kill()
    job.wait_for(lambda: job.events("standbys_ready")[-1] != second[-1])
    job.signal_rank(0)
    job.wait_for_pause(4)
    assert job.go_on().finish().outcome == clean_outcome()
    assert [event["is_warm"] for event in job.events("attempt_started")] == [True, True]


def test_the_harness_forks_a_template_from_its_launcher_for_a_script_that_imports_torch(job):
    script = job.write("train.py", "import sys, torch; print('forked_template' in sys.modules)")
    assert job.start(script, ranks=1).finish().stdout == f"{not os.environ.get('FT_TEST_NO_FORK')}\n"


def test_the_event_log_is_versioned_json_and_the_record_of_the_job(job):
    job.start("--max-restarts", 10, "--rdzv-id", "my-run", job.write("fails.py", FAILS_TWICE), ranks=1).finish()
    events = [json.loads(line) for line in (job.folder / "logs" / "events.jsonl").read_text().splitlines()]
    assert {(event["v"], event["run"]) for event in events} == {(1, "my-run")}
    story = [(event["attempt"], event["kind"]) for event in events if event["kind"] != "standbys_ready"]
    assert story == [
        (0, "job_started"),
        (0, "listening"),
        *((attempt, kind) for attempt in (0, 1) for kind in ("attempt_started", "fault")),
        (2, "attempt_started"),
        (2, "job_ended"),
    ]


def test_a_log_that_cannot_be_written_and_a_closed_console_do_not_end_the_job(job):
    (job.folder / "full").mkdir()
    (job.folder / "full" / "events.jsonl").symlink_to("/dev/full")
    script = job.write("fails.py", FAILS_TWICE)
    assert (
        job.start("--max-restarts", 10, "--log-dir", "full", script).finish().stderr.count("No space left on device")
        == 1
    )
    reader, writer = os.pipe()
    os.close(reader)
    job.start("--max-restarts", 10, script, stderr=writer).finish()
    os.close(writer)
    assert len(job.events("fault")) == 2


def test_an_exception_in_a_thread_of_the_launcher_is_shown_and_ends_the_job_with_its_state_saved(job):
    breaks_a_thread = """
        import os, threading
        from ft_supervisor.processes.listener import Listener
        def is_intact(_):
            if os.path.exists("running") and threading.current_thread() is not threading.main_thread():
                raise OSError("a bug")
            return True
        Listener.is_intact = is_intact
        import ft_supervisor.__main__
    """
    launcher = [sys.executable, job.write("broken.py", breaks_a_thread)]
    at = {"after_step": "if step == 4: open('running', 'w'); pause()"}
    job.start(TOY, json.dumps({"at": at, "save_every": None}), ranks=1, launcher=launcher).finish(70)
    assert [each["step"] for each in job.events("saved")] == [3]
    assert "OSError: a bug" in job.stderr and "the thread ft-file-watchdog raised OSError" in job.stderr
    assert (job.events("job_ended")[0]["exit_code"], job.processes()) == (70, [])
