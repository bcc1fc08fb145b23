"""Tasks of submitit and of Hydra's launcher for it: a stop saves first, and submitit then requeues."""

import os
import signal
import sys

import pytest

from support import slurm_cluster
from support.harness import read_lines
from support.launch_scripts import LIGHTNING_FUNCTION, TOY_FUNCTION, toy_settings
from support.runner import wait_until

PAUSES = {"after_step": "step == 9 and pause()"}
# It leaves its pause only once it has been signalled.
WAITS_FOR_A_SIGNAL = {"after_step": "if step == 9:\n note('paused')\n while not stopping(): time.sleep(0.005)"}
TASK = """
import submitit

class Task(submitit.helpers.Checkpointable):
    def __call__(self):
        {body}

executor = submitit.AutoExecutor("submitit", cluster={cluster!r})
executor.update_parameters(timeout_min=60, **{parameters!r})
job = executor.submit(Task())
print(job.job_id, flush=True)
"""
AS_RANK = "submitit.helpers.TorchDistributedEnvironment().export(); "
WAYS = {"run": AS_RANK + "toy({!r})", "launch": "ft_supervisor.launch(toy, args=[{!r}])"}


def submit(job, body, cluster, functions=TOY_FUNCTION, **parameters):
    """Return the job's id."""
    job.use_one_thread()
    script = functions + TASK.format(body=body, cluster=cluster, parameters=parameters)
    return job.execute(sys.executable, job.write("submit.py", script)).finish().stdout.strip()


def explain(job):
    logs = sorted([*job.folder.glob("**/*_log.err"), *job.folder.glob("**/*_log.out")])
    return job.explain() + "".join(f"\n--- {each.name}\n{each.read_text()[-4000:]}" for each in logs)


def wait(job, condition):
    return wait_until(condition, lambda: explain(job))


def steps_of(job, rank=0):
    return [each["step"] for each in job.notes("step", rank=rank)]


def events(job, kind):
    return [row for path in job.folder.glob("**/events*.jsonl") for row in read_lines(path) if row["kind"] == kind]


@pytest.mark.parametrize(
    ("way", "warning", "sent"),
    [
        pytest.param(way, warning, sent, marks=() if (way, sent) == ("run", "SIGUSR2") else pytest.mark.long)
        for way in WAYS
        for warning, sent in [("USR2", "SIGUSR2"), ("USR2", "SIGTERM"), ("XCPU", "SIGXCPU")]
    ],
)
def test_the_local_executor_requeues_after_the_save(job, clean_outcome, way, warning, sent):
    job.env["SUBMITIT_PREEMPT_SIGNAL"] = warning
    body = "open('task', 'w').write(str(os.getpid())); " + WAYS[way]
    submit(job, body.format(toy_settings(WAITS_FOR_A_SIGNAL)), "local")
    wait(job, lambda: job.notes("paused"))
    os.kill(int((job.folder / "task").read_text()), signal.Signals[sent])
    wait(job, lambda: not job.processes())
    assert steps_of(job) == list(range(1, 25)), explain(job)
    assert len(job.notes("entered")) == 2
    assert job.outcome == clean_outcome(ranks=1)


@pytest.mark.long
def test_a_stop_that_the_launcher_begins_is_requeued_too_and_restarts_are_warm(job, clean_outcome):
    """It begins one before the time limit. The function's source is lost on its way to the task."""
    at = {"after_step": f"(step, attempt) == (3, 0) and die()\n{WAITS_FOR_A_SIGNAL['after_step']}"}
    submit(job, WAYS["launch"].format(toy_settings(at)), "local")
    wait(job, lambda: job.notes("paused"))
    os.kill(events(job, "job_started")[0]["pid"], signal.SIGUSR1)
    wait(job, lambda: not job.processes())
    assert events(job, "not_preloaded") == []
    assert [each.get("is_after_setup", False) for each in events(job, "attempt_started")] == [False, True, False]
    assert [each for each in steps_of(job) if each > 3] == list(range(4, 25)), explain(job)
    assert job.outcome == clean_outcome(ranks=1)


@pytest.fixture
def cluster(job):
    if why := slurm_cluster.why_unavailable():
        pytest.skip(why)
    cluster = slurm_cluster.Cluster()
    try:
        cluster.start()
        job.env |= cluster.variables
        yield cluster
    finally:
        cluster.stop()


def end_of(cluster, job, number):
    """Return the state in which the job rests, and how often it has been requeued."""

    def look():
        state, restarts = cluster.show(number, "State", "RestartCnt")
        return state in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT") and (state, int(restarts))

    return cluster.wait_for(look, lambda: explain(job))


@pytest.mark.long
@pytest.mark.parametrize("sent", ["USR2", "TERM"])
def test_tasks_that_are_ranks_save_and_are_requeued_once(job, cluster, clean_outcome, sent):
    body = f"{AS_RANK}toy({toy_settings(WAITS_FOR_A_SIGNAL, workers=int(sent == 'TERM'))!r})"
    number = submit(job, body, "slurm", nodes=2, slurm_srun_args=["--kill-on-bad-exit=1"])
    wait(job, lambda: len(job.notes("paused")) == 2)
    cluster.run("scancel", f"--signal={sent}", number)
    assert end_of(cluster, job, number) == ("COMPLETED", 1), explain(job)
    assert steps_of(job, 0) == steps_of(job, 1) == list(range(1, 25))
    assert job.outcome == clean_outcome()


@pytest.mark.long
@pytest.mark.parametrize("way", WAYS)
def test_a_cancelled_job_saves_and_stays_cancelled(job, cluster, way):
    number = submit(job, WAYS[way].format(toy_settings(WAITS_FOR_A_SIGNAL)), "slurm")
    wait(job, lambda: job.notes("paused"))
    cluster.run("scancel", number)
    assert end_of(cluster, job, number) == ("CANCELLED", 0), explain(job)
    assert (job.checkpoints / f"step-{steps_of(job)[-1]:08}").exists()


@pytest.mark.long
def test_a_killed_task_that_is_a_rank_resumes_when_it_is_submitted_again(job, cluster, clean_outcome):
    at = {"after_step": "step == 9 and run.save(wait=True); (rank, step) == (1, 12) and os.getenv('DIES') and die()"}
    for dies, state in (("1", "FAILED"), ("", "COMPLETED")):
        job.env["DIES"] = dies
        number = submit(job, f"{AS_RANK}toy({toy_settings(at)!r})", "slurm", tasks_per_node=2)
        assert end_of(cluster, job, number) == (state, 0), explain(job)
    assert job.notes("entered")[-1]["step"] >= 9
    assert job.outcome == clean_outcome()


@pytest.mark.long
def test_a_step_that_outlasts_the_time_limit_is_still_requeued(job, cluster, clean_outcome):
    number = submit(job, f"{AS_RANK}toy({toy_settings(PAUSES)!r})", "slurm")
    wait(job, lambda: job.notes("paused"))
    cluster.run("scancel", "--signal=USR2", number)
    cluster.run("scontrol", "update", f"JobId={number}", "EndTime=now+1")
    cluster.wait_for(lambda: cluster.show(number, "RestartCnt") == ["1"], lambda: explain(job))
    cluster.run("scontrol", "update", f"JobId={number}", "TimeLimit=60")
    job.go_on()
    assert end_of(cluster, job, number) == ("COMPLETED", 1), explain(job)
    assert steps_of(job) == list(range(1, 25))
    assert job.outcome == clean_outcome(ranks=1)


HYDRA_APP = """
import hydra
from omegaconf import OmegaConf

def train(config):
    os.chdir(config.folder)
    with open(f"result-{os.environ['RANK']}", "w") as result:
        result.write(fit(Config(config.weight)))

@hydra.main(version_base=None)
def main(config):
    OmegaConf.resolve(config)
    ft_supervisor.launch(train, args=[config], nproc_per_node=1)

main()
"""


@pytest.mark.long
@pytest.mark.parametrize("sent", ["USR2", "TERM"])
def test_hydra_launches_lightning_on_two_nodes_through_a_kill_and_a_requeue(job, make_job, cluster, sent):
    for name in ("kill", "pause"):
        job.write(name, "")
    overrides = ["hydra/launcher=submitit_slurm", "hydra.launcher.nodes=2", "hydra.job.chdir=true"]
    overrides += ["+weight=2.0", "+folder=${hydra:runtime.cwd}"]
    job.execute(sys.executable, job.write("app.py", LIGHTNING_FUNCTION + HYDRA_APP), "--multirun", *overrides)
    wait(job, lambda: len(job.notes("step", step=12)) == 2)
    number = cluster.run("squeue", "--noheader", "--format=%i")
    cluster.run("scancel", f"--signal={sent}", number)
    wait(job, lambda: events(job, "stop_requested"))
    (job.folder / "pause").unlink()
    assert end_of(cluster, job, number) == ("COMPLETED", 1), explain(job)
    job.finish()
    assert [each["cause"] for each in events(job, "fault") if not each.get("is_echo")] == ["signal"]
    assert [each for each in steps_of(job) if each > 5] == list(range(6, 25))
    clean = make_job("clean")
    script = f"{LIGHTNING_FUNCTION}\nprint(*ft_supervisor.launch(fit, args=[Config(2.0)], nproc_per_node=2).values())"
    expected = clean.execute(sys.executable, clean.write("main.py", script)).finish().stdout.split()[-2:]
    assert [(job.folder / f"result-{rank}").read_text() for rank in range(2)] == expected
