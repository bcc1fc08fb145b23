"""`ftctl restart`, and the mark that `ftctl status` gives a stalled rank."""

import json
import re

import pytest

from support.ftctl import ftctl
from support.harness import DISK_ONLY, RESCUE_ONLY, TESTS
from support.nodes import SHARDED
from support.prometheus import get

NO_RESTARTS = "--max-restarts=0"
SOON = ("--ft-stall-warning=1s", "--ft-gap-factor=1")
UNTIL_ASKED = "if (attempt, step) == (0, 7):\n note('paused')\n while not stopping(): time.sleep(0.01)"
SPINS = "if (attempt, rank, step) == (0, 1, 7):\n note('paused')\n while not os.path.exists('go'): pass"
PLAIN = """
    import os, signal, sys, time
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved", flush=True)))
    print("began", flush=True)
    time.sleep(1000)
"""


def restart(job, *flags, exit_code=0):
    done = ftctl("restart", job.folder / "logs", *flags, exit_code=exit_code)
    return done.stdout + done.stderr


def states(job):
    return [each["state"] for each in json.loads(ftctl("status", "--json", job.folder / "logs").stdout)["ranks"]]


def wait_for_stall(job):
    """A slow start may count as one too."""
    job.wait_for(lambda: any(each["ranks"][0]["optimizer_steps"] == 6 for each in job.events("stall")))
    job.wait_for(lambda: states(job) == ["waiting", "stalled"])


def held_after_restart(code, point="after_backward"):
    """The job must still be there for `ftctl` to see from where it has resumed."""
    return {point: code, "end": "pause()"}


def assert_no_step_is_redone(job):
    steps = [each["step"] for each in job.notes("step", rank=0)]
    assert steps == list(range(1, len(steps) + 1))


def test_a_healthy_job_saves_and_restarts_with_no_step_lost_and_no_restart_used(job, clean_outcome):
    at = held_after_restart(UNTIL_ASKED)
    job.train(NO_RESTARTS, *DISK_ONLY, "--ft-metrics-port=0", at=at, save_every=None).wait_for_pause(2)
    assert restart(job) == "restarted the job from step 7. 0 steps lost.\n"
    address = f"http://127.0.0.1:{job.wait_for_event('serving_metrics')['port']}/metrics"
    text = job.wait_for(lambda: re.search(r"^ft_attempt\S* 1.0$", found := get(address), re.MULTILINE) and found)
    counts = dict(re.findall(r"^(ft_restarts|ft_requested_restarts_total|ft_faults_total)\S* (.*)", text, re.MULTILINE))
    assert counts == {"ft_restarts": "0.0", "ft_requested_restarts_total": "1.0"}
    assert job.go_on().finish().last_line == "ft: finished."
    assert job.outcome == clean_outcome()
    assert_no_step_is_redone(job)
    report = json.loads(ftctl("report", job.folder / "logs", "--json").stdout)
    (entry,) = report["requested_restarts"]
    assert (report["faults"], report["attempts"], entry["attempt"], entry["steps_redone"]) == ([], 2, 0, 0)
    assert entry["cost"] == pytest.approx(report["seconds"]["restart"])
    assert "1 restart on request" in ftctl("report", job.folder / "logs").stdout


def test_a_stalled_rank_is_marked_and_its_job_restarts_from_the_rescue(job, clean_outcome):
    job.train(NO_RESTARTS, *SOON, *RESCUE_ONLY, at=held_after_restart(SPINS, "before_backward"), save_every=None)
    wait_for_stall(job)
    assert restart(job) == "restarted the job from step 6. 0 steps lost.\n"
    assert job.go_on().finish().outcome == clean_outcome()
    assert_no_step_is_redone(job)
    assert not job.events("fault")


@pytest.mark.long
def test_the_mark_goes_once_the_job_moves_again(job):
    job.train(*SOON, at={"before_backward": SPINS}, epochs=10**6)
    wait_for_stall(job)
    job.go_on().wait_for(lambda: states(job) == ["running"] * 2)


@pytest.mark.long
@pytest.mark.parametrize("is_forced", [False, True])
def test_a_restart_stops_waiting_for_a_boundary_when_a_rank_stalls_or_it_is_forced(job, clean_outcome, is_forced):
    spins = f"{UNTIL_ASKED}\n while rank: pass"
    flags = ["--ft-stall-warning=none"] if is_forced else ["--ft-stall-warning=5s", "--ft-gap-factor=1"]
    at = held_after_restart(spins, "before_backward")
    job.train(NO_RESTARTS, *RESCUE_ONLY, *flags, at=at, save_every=None).wait_for_pause(2)
    assert restart(job, "--no-wait") == "the job is restarting.\n"
    if is_forced:
        assert "0 steps lost" in restart(job, "--force")
    job.wait_for_event("resumed", step=6)
    assert job.go_on().finish().outcome == clean_outcome()
    assert len(job.events("restart_requested")) == 1 and not job.events("fault")


@pytest.mark.long
def test_a_fault_that_comes_before_the_restart_uses_none_up(job, clean_outcome):
    job.train(NO_RESTARTS, at=held_after_restart(f"{UNTIL_ASKED}\n if rank: die()")).wait_for_pause(2)
    assert "restarted the job from step" in restart(job)
    assert job.go_on().finish().outcome == clean_outcome()
    assert "A fault came first" in ftctl("report", job.folder / "logs").stdout


@pytest.mark.long
def test_a_stalled_job_with_no_state_is_restarted_only_by_force(job):
    job.train(*SOON, *DISK_ONLY, at=held_after_restart(SPINS, "before_backward"), save_every=None)
    wait_for_stall(job)
    assert "no state in memory or on disk" in restart(job, exit_code=2)
    assert restart(job, "--force") == "restarted the job from step 0. 6 steps lost.\n"


def test_a_script_that_may_not_resume_is_restarted_only_by_force(job):
    job.start(job.write("train.py", PLAIN), ranks=1).wait_for(lambda: job.stdout)
    assert "may train from the start" in restart(job, exit_code=2)
    assert not job.events("restart_requested")
    assert "whatever the script itself has saved" in restart(job, "--force")
    job.wait_for(lambda: job.stdout.split() == ["began", "saved", "began"])


@pytest.mark.long
def test_a_script_that_resumes_by_itself_gets_sigterm_to_save(job):
    job.start("--max-restarts=1", job.write("train.py", PLAIN), ranks=1)
    for attempt in range(3):
        job.wait_for(lambda attempt=attempt: job.stdout.split() == ["began", "saved"] * attempt + ["began"])
        restart(job)
    assert [each["restart"] for each in job.events("attempt_started")] == [0] * 4


@pytest.mark.long
def test_an_unchanged_trainer_that_hangs_is_restarted_to_the_same_bits(job):
    job.env |= {"FAULTS": json.dumps({"1 second step 5": "hang"}), "CUDA_VISIBLE_DEVICES": ""}
    job.start(*SOON, *RESCUE_ONLY, TESTS / "support" / "hf_trainings.py")
    job.wait_for(lambda: (job.folder / "1 second step 5").exists() and states(job) == ["waiting", "stalled"])
    assert "restarted the job" in restart(job)
    found = [json.loads((job.finish().folder / f"rank {rank}.json").read_text()) for rank in range(2)]
    assert [each["outcome"] for each in found] == [each["clean"] for each in found]
    assert not job.events("fault") and not any(each["steps_lost"] for each in job.events("resumed"))


@pytest.mark.long
def test_a_spare_restarts_a_sharded_job_of_two_nodes(nodes, clean_outcome):
    at = SHARDED | {"after_backward": UNTIL_ASKED, "before_leaving": "pause()"}
    nodes.will_train("--nnodes=2", NO_RESTARTS, at=at, save_every=None)
    first, second, spare = nodes.begin("first", "second", "spare")
    first.wait_for_pause(2)
    assert restart(spare) == "restarted the job from step 7. 0 steps lost.\n"
    (nodes.shared / "go").touch()
    assert first.finish().outcome == clean_outcome(at=SHARDED)
    assert_no_step_is_redone(first)
    echoes = [[each.get("is_echo") for each in node.finish().events("restart_requested")] for node in (second, spare)]
    assert echoes == [[True], [None]]


@pytest.mark.long
def test_a_rank_that_is_stalled_on_another_node_is_marked_and_restarted(nodes, clean_outcome):
    at = held_after_restart(SPINS, "before_backward")
    nodes.will_train("--nnodes=2", NO_RESTARTS, *SOON, *RESCUE_ONLY, at=at, save_every=None)
    first, _ = nodes.begin("first", "second")
    wait_for_stall(first)
    assert restart(first) == "restarted the job from step 6. 0 steps lost.\n"
    (nodes.shared / "go").touch()
    assert first.finish().outcome == clean_outcome()
