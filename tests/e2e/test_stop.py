"""A stop signal saves one step on all ranks, and the same command goes on from it."""

import os
import random
import signal
import sys
import time

import psutil
import pytest

from support.harness import DISK_ONLY, LAUNCHER, TOY
from support.runner import ask_each

PAUSE_AT_7 = {"after_backward": "if step == 7: pause()"}
OWN_HANDLER = """
    import os, signal, sys, time
    received = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    os.write(1, b"ready\\n")
    while not received:
        time.sleep(0.01)
    time.sleep(1)  # its save, in which a second signal would arrive
    os.write(1, f"saved after {received}\\n".encode())
"""


def steps_of(job, rank):
    return [note["step"] for note in job.notes("step", rank=rank)]


def assert_stopped_at_one_step(job):
    step = job.events("saved")[-1]["step"]
    assert steps_of(job, 0) == steps_of(job, 1) == list(range(1, step + 1))
    assert f"To resume from step {step}, run: " in job.last_line
    assert job.processes() == []


def test_a_signal_to_the_launcher_saves_and_the_same_command_redoes_no_step(job, clean_outcome):
    at = {"after_backward": "if step in (7, 15):\n  note('paused')\n  while not stopping(): time.sleep(0.01)"}
    for pauses, number in ((2, signal.SIGTERM), (4, signal.SIGUSR1)):
        job.train(at=at).wait_for_pause(pauses)
        job.process.send_signal(number)
        assert_stopped_at_one_step(job.finish(75))
    assert job.train(at=at).finish().outcome == clean_outcome()
    assert steps_of(job, 0) == list(range(1, 25))


@pytest.mark.long
def test_a_signal_to_one_rank_at_twenty_random_moments_stops_all_at_one_step(job, clean_outcome):
    settings = {"epochs": 3, "batches": 50}
    at = {
        # The ranks keep their stops from the launcher, whose warm restarts then stand in for twenty commands.
        "start": "if attempt < 20: del os.environ['FT_SUPERVISOR_SOCKET']; __import__('atexit').register(os._exit, 1)",
        "entered": "last = run.step + 4 if attempt < 20 and rank == 1 else 999",
        "after_step": "while step >= last and not stopping(): time.sleep(0.01)",
    }
    job.train("--max-restarts", 20, at=at, save_every=None, **settings)
    dice = random.Random(18)
    for attempt in range(20):
        pid = job.wait_for_note("entered", attempt=attempt, rank=1)["pid"]
        time.sleep(dice.uniform(0, 0.03))
        os.kill(pid, signal.SIGTERM)
    assert job.finish().outcome == clean_outcome(**settings)
    assert job.stderr.count("stopped by SIGTERM at step") == 20
    assert steps_of(job, 0) == steps_of(job, 1) == list(range(1, 151))


def test_a_signal_in_backward_in_accumulation_or_in_a_save_waits_for_a_step_boundary(job, clean_outcome):
    settings = {"accumulate": 3, "batches": 15}
    moments = [
        {"before_backward": "if (rank, step) == (1, 1): loss.register_hook(lambda _: die(signal.SIGTERM))"},
        {"after_backward": "if (rank, step, len(ids)) == (0, 3, 8): die(signal.SIGTERM)"},
        {
            "write": "if rank == 1: die(signal.SIGTERM)",
            "after_step": "while step == 6 and rank and not stopping(): pass",
        },
    ]
    for at in moments:
        assert_stopped_at_one_step(job.train(at=at, **settings).finish(75))
    assert job.train(**settings).finish().outcome == clean_outcome(**settings)


@pytest.mark.real_template
def test_a_signal_to_every_process_saves_although_loader_workers_get_it_too(job, clean_outcome):
    job.train(workers=2, at=PAUSE_AT_7).wait_for_pause(2)
    job.signal_everything(signal.SIGTERM)
    assert_stopped_at_one_step(job.go_on().finish(75))
    assert "Traceback" not in job.stderr
    assert job.leftover_files() == []
    job.has_real_template = False
    assert job.train(workers=2).finish().outcome == clean_outcome()


SLOW_SAVE = {
    "after_step": "if step == 7: die(signal.SIGTERM)",
    "write": "if stopping() and rank == 1 and 'slept' not in globals(): slept = time.sleep(35)",
    "before_backward": "if step == 7: run._session._saver.wait()",
}


@pytest.mark.long
def test_a_save_may_take_all_of_a_long_grace_period(job):
    assert_stopped_at_one_step(job.train("--shutdown-timeout", "10m", at=SLOW_SAVE).finish(75))


def test_a_save_that_outlasts_the_grace_period_is_cut_off_and_the_earlier_one_loads(job, clean_outcome):
    job.train(*DISK_ONLY, "--shutdown-timeout", 2, at=SLOW_SAVE).finish(75)
    assert "the grace period of 2 s is over" in job.stderr
    assert "To resume from step 5," in job.last_line
    assert job.train().finish().outcome == clean_outcome()
    assert job.events("resumed")[0]["step"] == 5


def test_a_stop_in_a_long_step_leaves_time_to_save_the_state_in_memory(job):
    job.train("--shutdown-timeout", 2, at={"before_backward": "if step == 8: pause()"}, save_every=None, ranks=1)
    job.wait_for_pause()
    job.process.send_signal(signal.SIGTERM)
    assert "To resume from step 7," in job.finish(75).last_line
    assert "the rest of the grace period of 2 s is needed to save" in job.stderr


def test_a_rank_that_dies_in_the_stop_does_not_make_the_others_sit_out_the_grace_period(job):
    at = SLOW_SAVE | {"write": "if stopping() and rank == 1: die()"}
    assert "rank 1 failed while stopping" in job.train("--shutdown-timeout", "1h", at=at).finish(75).stderr
    assert_stopped_at_one_step(job)  # the launcher has written it from memory


def test_one_command_starts_and_resumes_after_sigterm_and_sigkill_and_says_which(job, clean_outcome):
    at = {"after_step": "if step == 7: die(signal.SIGTERM)\nif step == 17: run._session._saver.wait(); pause()"}
    assert "starting from step 0" in job.train(at=at).finish(75).stderr
    stopped_at = job.events("saved")[-1]["step"]
    job.train(at=at).wait_for_pause(2)
    assert f"resumed from step {stopped_at} " in job.stderr
    job.signal_everything(signal.SIGKILL)
    job.finish(-signal.SIGKILL)
    assert "resumed from step 15 " in job.go_on().train(at=at).finish().stderr
    assert job.outcome == clean_outcome()


@pytest.mark.parametrize(
    ("target", "warm"),
    [
        ("launcher", "off"),
        ("every process", "on"),
        pytest.param("launcher", "on", marks=pytest.mark.long),
        pytest.param("every process", "off", marks=pytest.mark.long),
    ],
)
def test_a_script_with_its_own_handler_gets_sigterm_once_and_is_not_called_finished(job, target, warm):
    job.start("--ft-warm-start", warm, job.write("own.py", OWN_HANDLER)).wait_for(
        lambda: job.stdout.count("ready") == 2
    )
    if target == "launcher":
        job.process.send_signal(signal.SIGUSR1)
    else:
        ask_each(reversed(job.processes()), psutil.Process.terminate)
    assert job.finish(75).stdout.count("saved after [15]") == 2
    assert job.last_line.endswith(f"--ft-warm-start {warm} own.py")


def test_a_shell_wrapper_does_not_cut_short_the_save_of_its_child(job):
    wrapper = f"{sys.executable} {job.write('own.py', OWN_HANDLER)}; echo not reached"
    job.start("--no-python", "sh", "-c", wrapper).wait_for(lambda: job.stdout.count("ready") == 2)
    job.process.terminate()
    assert job.finish(75).stdout.count("saved after [15]") == 2


def test_signals_to_handle_are_passed_on_as_they_are(job):
    script = job.write("own.py", OWN_HANDLER.replace("SIGTERM", "SIGUSR2"))
    job.start("--signals-to-handle", "SIGTERM,SIGUSR2", script).wait_for(lambda: job.stdout.count("ready") == 2)
    job.process.send_signal(signal.SIGUSR2)
    assert job.finish(75).stdout.count(f"saved after [{int(signal.SIGUSR2)}]") == 2


def test_a_signal_during_start_up_stops_the_job(job):
    job.install("slow", "import time; time.sleep(900)")
    job.start(job.write("train.py", "import slow")).wait_for_event("job_started")
    job.process.terminate()
    assert (job.finish(75).events("attempt_started"), job.processes()) == ([], [])


def test_the_first_ctrl_c_saves_and_stops(job):
    job.start(TOY, '{"at": {"after_step": "if step == 7: pause()"}}').wait_for_pause(2)
    job.process.send_signal(signal.SIGINT)
    job.wait_for_event("stop_requested")
    job.go_on().finish(130)
    assert_stopped_at_one_step(job)


def test_the_second_ctrl_c_kills(job):
    arguments = "--shutdown-timeout", "1h", TOY, '{"at": {"after_step": "pause()"}}'
    job.start(*arguments).wait_for_pause(2)
    job.process.send_signal(signal.SIGINT)
    job.wait_for_event("stop_requested")
    job.process.send_signal(signal.SIGINT)
    assert (job.finish(130).events("saved"), job.processes()) == ([], [])


def test_a_signal_that_was_ignored_at_the_start_stays_ignored(job):
    script = "import os, signal, time\nos.write(1, signal.getsignal(1).name.encode())\n"
    script += "while not os.path.exists('go'): time.sleep(0.01)"
    job.start(job.write("waits.py", script), launcher=["nohup", *LAUNCHER]).wait_for(
        lambda: job.stdout == "SIG_IGN" * 2
    )
    job.signal_everything(signal.SIGHUP)
    assert job.go_on().finish().events("stop_requested") == []
