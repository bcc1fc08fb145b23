"""Jobs under a real Slurm: which stops are followed by a requeue, and which are not."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess

import pytest

from support import slurm_cluster
from support.disks import Disk
from support.ftctl import ftctl
from support.harness import LAUNCHER, ROOT, TOY, loopback_addresses, read_lines
from support.slow_saves import HEAVY, SCALED_LAUNCHER, SHORT_GRACE, SIZE

pytestmark = pytest.mark.skipif(bool(slurm_cluster.why_unavailable()), reason=str(slurm_cluster.why_unavailable()))

# It trains until it is stopped. After a requeue it finishes the epoch.
UNTIL_REQUEUED = {
    "entered": "settings['epochs'] = run.step // 12 + 1 if os.getenv('SLURM_RESTART_COUNT') else 10**6",
    "after_step": "os.getenv('SLURM_RESTART_COUNT') or time.sleep(0.1)",
}
TRAINS = (TOY, json.dumps({"at": UNTIL_REQUEUED, "save_every": 10**6}))
WAITS = ("--no-python", "/bin/sh", "-c", 'echo "$RANK of $WORLD_SIZE" >>"ready-$SLURM_JOB_ID"; exec /bin/sleep 900')


@pytest.fixture
def slurm(job):
    cluster = slurm_cluster.Cluster()
    try:
        cluster.start()
        yield Submitter(cluster, job)
    finally:
        cluster.stop()


@pytest.fixture
def disk(job):
    with Disk(job.checkpoints) as disk:
        yield disk
        disk.throttle(None)


class Submitter:
    def __init__(self, cluster, job):
        self.cluster, self.job, self.id = cluster, job, None
        job.write("stdout", "")
        job.write("stderr", "")
        self.add_program("ft_launcher", f'exec {shlex.join(LAUNCHER)} "$@"')
        job.env |= cluster.variables | {"PATH": f"{job.folder / 'bin'}:{job.env['PATH']}"}

    def add_program(self, name, text):
        (self.job.folder / self.job.write(f"bin/{name}", f"#!/bin/sh\n{text}\n")).chmod(0o755)

    def submit(self, script, *arguments, options=(), before=(), grace=("--shutdown-timeout=100",)):
        """Submit one of `deploy/slurm`, with a CPU rank on each node."""
        text = re.sub(r"#SBATCH --gpus.*", "", (ROOT / "deploy" / "slurm" / f"{script}.sbatch").read_text())
        flags = [*before, "--nproc-per-node=1", "--log-dir=logs", *grace, *arguments]
        command = ["sbatch", "--parsable", "--output=stderr", *options, self.job.write("job.sbatch", text), *flags]
        done = subprocess.run(list(map(str, command)), cwd=self.job.folder, env=self.job.env, capture_output=True)
        assert done.returncode == 0, done.stderr
        self.id = done.stdout.decode().strip()

    def wait_for(self, condition):
        return self.cluster.wait_for(condition, self.job.explain)

    def wait_for_ranks(self, count, job=None):
        path = self.job.folder / f"ready-{job or self.id}"
        return self.wait_for(lambda: path.exists() and len(lines := path.read_text().splitlines()) >= count and lines)

    def wait_for_end(self, job=None):
        """Return the state in which the job rests, and how often it has been requeued."""

        def look():
            state, restarts = self.cluster.show(job or self.id, "State", "RestartCnt")
            return state in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT") and (state, int(restarts))

        return self.wait_for(look)

    def wait_for_requeue(self, job=None):
        """Return the launchers' `requeue` events once they are all gone. The job's next run does not get to start."""
        self.cluster.run("scontrol", "update", "PartitionName=normal", "State=DOWN")
        self.wait_for(lambda: self.cluster.show(job or self.id, "State", "RestartCnt") == ["PENDING", "1"])
        return [(each["is_requeued"], each["reason"]) for each in self.events("requeue")]

    def events(self, kind):
        rows = [row for path in self.job.folder.glob("logs/**/events*.jsonl") for row in read_lines(path)]
        return sorted((row for row in rows if row["kind"] == kind), key=lambda row: row["time"])

    def launchers(self):
        return [each["pid"] for each in self.events("job_started")]


@pytest.mark.parametrize(
    "cause", ["time limit", *(pytest.param(each, marks=pytest.mark.long) for each in ("warning signal", "preempted"))]
)
def test_two_nodes_save_requeue_once_and_finish_with_no_step_redone(slurm, job, cause):
    cluster = slurm.cluster
    slurm.submit("plain", *TRAINS, options=["--time=5"])
    slurm.wait_for(lambda: job.notes("step", step=3))
    if cause == "warning signal":
        cluster.run("scancel", "--signal=USR1", slurm.id)
    elif cause == "time limit":
        cluster.run("scontrol", "update", f"JobId={slurm.id}", "TimeLimit=2")  # which is within the margin of 130 s
        slurm.wait_for(lambda: cluster.show(slurm.id, "State", "RestartCnt") in (["PENDING", "1"], ["RUNNING", "1"]))
        cluster.run("scontrol", "update", f"JobId={slurm.id}", "TimeLimit=60")
    else:
        cluster.run("sbatch", "--partition=urgent", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert slurm.wait_for_end() == ("COMPLETED", 1), job.explain()
    (requeue,) = slurm.events("requeue")
    assert requeue["is_requeued"]
    assert cause in requeue["reason"]
    assert slurm.events("saved")[0]["time"] < requeue["time"]
    for rank in range(2):
        steps = [note["step"] for note in job.notes("step", rank=rank)]
        assert steps == list(range(1, len(steps) + 1))
        assert len(steps) % 12 == 0
    assert slurm.events("fault") == []


def heavy(save_every=None, **at):
    return TOY, json.dumps({"at": HEAVY | UNTIL_REQUEUED | at, "save_every": save_every})


def assert_requeued_with_no_step_lost(slurm, job, reason):
    assert slurm.wait_for_requeue() == [(True, reason)], job.explain()
    last = slurm.events("saved")[-1]
    assert (last["step"], last.get("is_from_launcher")) == (job.notes("step")[-1]["step"], None), job.explain()


def test_a_job_times_a_save_and_then_stops_early_enough_for_one_that_outlasts_the_grace_period(slurm, job, disk):
    disk.throttle(SIZE / (1.5 * SHORT_GRACE))
    slurm.add_program("ft_launcher", f'exec {shlex.join(SCALED_LAUNCHER)} "$@"')
    slurm.submit("plain", *heavy(), options=["--nodes=1", "--time=5"], grace=())
    slurm.wait_for(lambda: slurm.events("saved"))
    slurm.cluster.run("scontrol", "update", f"JobId={slurm.id}", "TimeLimit=1")
    assert_requeued_with_no_step_lost(slurm, job, "its time limit is near")


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("count", "save_every"), [(1, None), (2, None), (2, 50)])
def test_with_a_save_of_a_minute_and_default_settings_the_time_limit_loses_no_step(slurm, job, disk, count, save_every):
    disk.throttle(SIZE / 60)
    slurm.submit("plain", *heavy(save_every), options=[f"--nodes={count}", "--time=4"], grace=())
    assert slurm.wait_for(lambda: slurm.events("saved"))[0]["seconds"] >= 60
    assert slurm.wait_for(lambda: slurm.events("time_limit"))[0]["seconds_left"] > 60
    slurm.wait_for(lambda: slurm.events("requeue"))
    disk.throttle(None)
    assert slurm.wait_for_end() == ("COMPLETED", 1), job.explain()
    for rank in range(count):
        steps = [note["step"] for note in job.notes("step", rank=rank)]
        assert steps == list(range(1, len(steps) + 1))


@pytest.mark.long
def test_a_preemption_waits_for_a_long_step_and_a_slow_save(slurm, job, disk):
    disk.throttle(SIZE / (2 * SHORT_GRACE))
    slurm.add_program("ft_launcher", f'exec {shlex.join(SCALED_LAUNCHER)} "$@"')
    slurm.submit("plain", *heavy(after_step=f"time.sleep({2 * SHORT_GRACE})"), options=["--time=20"], grace=())
    slurm.wait_for(lambda: job.notes("step", step=4))
    slurm.cluster.run("sbatch", "--partition=urgent", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert_requeued_with_no_step_lost(slurm, job, "it is being preempted")


@pytest.fixture
def short_kill_wait(monkeypatch):
    monkeypatch.setattr(slurm_cluster, "KILL_WAIT", 10)


@pytest.mark.long
def test_a_save_that_cannot_fit_goes_on_into_kill_wait_and_leaves_time_to_requeue(short_kill_wait, slurm, job, disk):
    disk.throttle(SIZE / 12)
    slurm.submit("plain", *heavy(), options=["--nodes=1", "--time=2"], grace=())
    slurm.wait_for(lambda: slurm.events("saved"))
    disk.throttle(SIZE / 300)
    assert slurm.wait_for_requeue() == [(True, "its time limit is near")]
    assert job.stderr.count("Slurm's KillWait leaves 10 s") == 1
    assert "killed rank 0: Slurm is about to kill the job" in job.stderr


@pytest.mark.long
def test_a_job_that_is_cancelled_while_it_saves_for_a_requeue_stays_cancelled(slurm, job):
    script = "trap '' TERM USR1; echo >>ready-$SLURM_JOB_ID; until [ -e go ]; do sleep 0.1; done"
    slurm.submit("plain", "--no-python", "sh", "-c", script, options=["--time=5"])
    slurm.wait_for_ranks(2)
    slurm.cluster.run("scancel", "--signal=USR1", slurm.id)
    slurm.wait_for(lambda: slurm.events("stop_requested"))
    slurm.cluster.run("scancel", slurm.id)
    job.go_on()
    assert slurm.wait_for_end() == ("CANCELLED", 0)
    assert [each["reason"] for each in slurm.events("requeue")] == ["it was cancelled"]


def test_a_script_that_would_start_from_step_0_is_not_requeued_at_the_time_limit(slurm, job):
    slurm.submit("plain", *WAITS, options=["--nodes=1", "--time=5"])
    slurm.wait_for_ranks(1)
    slurm.cluster.run("scontrol", "update", f"JobId={slurm.id}", "TimeLimit=2")
    assert slurm.wait_for_end() == ("FAILED", 0)
    assert "If the script resumes by itself, add --ft-requeue on" in job.stderr


def test_scancel_stays_cancelled(slurm):
    slurm.submit("plain", *WAITS, options=["--time=5"])
    assert sorted(slurm.wait_for_ranks(2)) == ["0 of 2", "1 of 2"]
    slurm.cluster.run("scancel", slurm.id)
    assert slurm.wait_for_end() == ("CANCELLED", 0)
    assert [each["exit_code"] for each in slurm.events("job_ended")] == [75, 75]


@pytest.mark.long
def test_a_hopeless_job_is_not_requeued(slurm):
    slurm.submit("plain", "--no-python", "sh", "-c", "exit 93", options=["--nodes=1", "--time=5"])
    assert slurm.wait_for_end() == ("FAILED", 0)
    assert [each["exit_code"] for each in slurm.events("job_ended")] == [93]


def test_a_warning_to_one_launcher_before_the_nodes_have_met_requeues_once(slurm):
    slurm.submit("plain", "--ft-health-command=sleep 900", "--ft-health-timeout=1h", *WAITS)
    os.kill(slurm.wait_for(lambda: slurm.launchers()[1:])[0], signal.SIGUSR2)
    assert [reason for is_requeued, reason in slurm.wait_for_requeue() if is_requeued] == ["it got a warning signal"]
    assert slurm.events("attempt_started") == []


@pytest.mark.long
def test_a_warning_to_the_launcher_alone_during_a_restart_saves_once_and_requeues_once(slurm, job):
    flags = ("--ft-health-command=[ ! -e notes.jsonl ] || { touch restarting; sleep 900; }", "--ft-health-timeout=1h")
    flags += ("--ft-health-interval=none",)
    settings = {"at": {"after_step": "step == 4 and die()"}, "save_every": 100}
    slurm.submit("plain", *flags, "--ft-snapshot-budget=100", TOY, json.dumps(settings), options=["--nodes=1"])
    slurm.wait_for((job.folder / "restarting").exists)
    os.kill(slurm.launchers()[0], signal.SIGUSR1)
    assert slurm.wait_for_requeue() == [(True, "it got a warning signal")]
    (saved,) = slurm.events("saved")
    assert saved["time"] < slurm.events("requeue")[0]["time"]


def test_only_the_signalled_task_of_an_array_is_requeued(slurm):
    slurm.submit("plain", *WAITS, options=["--nodes=1", "--array=0-1"])
    other, last = f"{slurm.id}_0", f"{slurm.id}_1"  # the last one has the array's own id
    slurm.wait_for_ranks(1)
    slurm.wait_for_ranks(1, int(slurm.id) + 1)
    slurm.cluster.run("scancel", "--signal=USR1", last)
    assert slurm.wait_for_requeue(last) == [(True, "it got a warning signal")]
    assert slurm.cluster.show(other, "State", "RestartCnt") == ["RUNNING", "0"]


def test_with_no_scontrol_the_checkpoint_survives_and_the_exit_is_explained(slurm, job):
    slurm.add_program("ft_launcher", f'PATH=/nowhere exec {shlex.join(LAUNCHER)} "$@"')
    slurm.submit("plain", *TRAINS, options=["--nodes=1"])
    slurm.wait_for(lambda: job.notes("step", step=3))
    slurm.cluster.run("scancel", "--signal=USR1", slurm.id)
    assert slurm.wait_for_end() == ("FAILED", 0)
    assert [each["exit_code"] for each in slurm.events("job_ended")] == [75]
    assert f"Slurm job {slurm.id} is not requeued: there is no scontrol on PATH" in job.stderr
    assert (job.checkpoints / f"step-{job.notes('step')[-1]['step']:08}").is_dir()


@pytest.mark.long
def test_in_the_elastic_job_the_spare_replaces_a_killed_launcher(slurm, job):
    slurm.submit("elastic", "--no-python", "sh", "-c", f"echo $SLURM_TASK_PID >task-$RANK; {WAITS[-1]}")
    slurm.wait_for_ranks(2)
    slurm.wait_for(lambda: slurm.events("waiting"))
    os.kill(int((job.folder / "task-1").read_text()), signal.SIGKILL)
    assert sorted(slurm.wait_for_ranks(4)[2:]) == ["0 of 2", "1 of 2"]


@pytest.mark.long
def test_a_drained_task_neither_ends_the_step_nor_spoils_the_requeue(slurm, job):
    slurm.add_program("srun", f'shift 3; exec {shutil.which("srun")} --kill-on-bad-exit=1 "$@"')
    slurm.submit("elastic", "--max-restarts=0", *TRAINS)
    slurm.wait_for(lambda: job.notes("step", step=3))
    assert "Training goes on from step" in ftctl("drain", 1, job.folder / "logs").stdout
    assert [each["exit_code"] for each in slurm.wait_for(lambda: slurm.events("job_ended"))] == [0]
    slurm.wait_for(lambda: job.notes("step", attempt=1))
    slurm.cluster.run("scancel", "--signal=USR1", slurm.id)
    assert slurm.wait_for_end() == ("COMPLETED", 1), job.explain()
    steps = [note["step"] for note in job.notes("step", rank=0)]
    assert (steps, slurm.events("fault")) == (list(range(1, len(steps) + 1)), [])


def test_the_container_job_learns_its_time_limit_and_is_requeued_by_its_batch_script(slurm, job):
    # A limit of 10 minutes, of which the container's clock has used all but 4 s.
    inside = "PATH=/nowhere SLURM_JOB_END_TIME=$((SLURM_JOB_END_TIME - 596))"
    slurm.add_program("apptainer", f'shift 4; {inside} exec {shlex.join(LAUNCHER)} "$@"')
    slurm.submit("container", *WAITS, options=["--nodes=1", "--time=10"], before=["image.sif"])
    slurm.wait_for(slurm.launchers)
    assert slurm.wait_for_requeue() == []
    assert slurm.events("time_limit")


@pytest.mark.long
@pytest.mark.parametrize("flags", ["--rdzv-endpoint={}:29400 --rdzv-id=job", "--master-addr={} --ft-segment=1"])
def test_nvidias_lines_start_the_tasks_in_slurms_order(slurm, flags):
    flags = "--nnodes=2", *flags.format(*loopback_addresses(1)).split()
    slurm.submit("plain", *flags, *WAITS[:-1], WAITS[-1].replace(" of ", " is $SLURM_PROCID of "))
    assert sorted(slurm.wait_for_ranks(2)) == ["0 is 0 of 2", "1 is 1 of 2"]
