"""Hydra scripts: their exceptions, their output folders, and their sweeps."""

import json
import shlex
import signal
import sys

import pytest

from support.harness import FTCTL, JOBS, LAUNCHER

SCRIPT = JOBS / "with_hydra.py"
# Down to the microsecond, so that no two readings of the clock give one name.
FOLDERS = "hydra.job.chdir=true", "hydra.run.dir=outputs/${now:%s.%f}", "hydra.sweep.dir=outputs/${now:%s.%f}"
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
FAILS = """
import hydra

@hydra.main(version_base=None)
def main(config):
    raise ValueError(f"shard {10 + 7} is corrupt")

main()
"""
NAMES_FOLDERS = """
import hydra, os, sys

@hydra.main(version_base=None)
def main(config):
    print(os.getcwd(), *(hydra.compose(overrides=["+now=${now:%s.%f}"]).now for _ in range(2)))

main()
"""


def weights(job):
    return {(each["seed"], each["rank"]): each["weights"] for each in job.notes("trained")}


def folders(job):
    return sorted({(each["seed"], each["folder"], each["stamp"]) for each in job.notes("began")})


def stop_and_resume(job):
    job.wait_for_pause()
    job.process.send_signal(signal.SIGTERM)
    command = shlex.split(job.finish(75).last_line.partition(", run: ")[2])
    assert command[: len(LAUNCHER)] == LAUNCHER
    return job.execute(*command).finish()


@pytest.mark.parametrize("warm", ["on", pytest.param("off", marks=pytest.mark.long)])
def test_the_exception_that_hydra_catches_is_reported(job, warm):
    job.start("--ft-warm-start", warm, job.write("fails.py", FAILS), ranks=1).finish(1)
    (fault,) = job.events("fault")
    assert (fault["cause"], fault["error"]["type"]) == ("exception", "ValueError")
    assert "fails.py:6 in main: shard 17 is corrupt" in job.stderr
    assert "shard 17 is corrupt" in job.execute(*FTCTL, "report", "logs").finish().stdout


@pytest.mark.long
def test_a_job_keeps_its_folder_through_a_kill_and_a_stop_and_skips_its_set_up(job, make_job):
    clean = make_job("clean").start(SCRIPT, *FOLDERS).finish()
    job.write("faults.json", json.dumps({"0 3": KILL, "0 5": "stop()"}))
    stop_and_resume(job.start(SCRIPT, *FOLDERS))
    assert weights(job) == weights(clean)
    assert [each.get("is_after_setup", False) for each in job.events("attempt_started")] == [False, True, False]
    ((_, folder, _),) = folders(job)
    assert list(job.folder.glob("outputs/*")) == [job.folder / folder]
    assert (job.folder / folder / "checkpoints" / "step-00000008").is_dir()
    log = (job.folder / folder / "with_hydra.log").read_text()
    assert (log.count("began"), log.count("trained")) == (4, 2)
    assert "preloaded" not in job.stderr

    job.start(SCRIPT, *FOLDERS).finish()  # with no run id, it is another run
    assert (len(folders(job)), job.events("resumed")) == (2, [])


@pytest.mark.parametrize(
    "loop", ["run", *(pytest.param(each, marks=pytest.mark.long) for each in ("lightning", "trainer"))]
)
def test_each_training_of_a_sweep_resumes_its_own_state(job, make_job, loop):
    command = SCRIPT, "--multirun", "seed=1,2,3", f"loop={loop}", *FOLDERS
    clean = make_job("clean").start(*command).finish()
    job.write("faults.json", json.dumps({"2 3": KILL, "2 5": "stop()"}))
    stop_and_resume(job.start(*command))
    assert weights(job) == weights(clean)
    assert len(set(weights(job).values())) == 3
    assert [each["is_warm"] for each in job.events("attempt_started")] == [True] * 3
    (sweep,) = job.folder.glob("outputs/*")
    assert [(seed, folder) for seed, folder, _ in folders(job)] == [
        (n + 1, f"outputs/{sweep.name}/{n}") for n in range(3)
    ]
    assert len({stamp for _, _, stamp in folders(job)}) == 3
    steps = [(each["seed"], each["step"]) for each in job.notes("step", rank=1)]
    assert {each for each in steps if steps.count(each) > 1} <= {(2, 3)}


@pytest.mark.long
def test_a_sweep_goes_on_past_a_training_only_if_that_fails_on_all_ranks(job, make_job):
    clean = make_job("clean").start(SCRIPT, "--multirun", "seed=1,2", *FOLDERS).finish()
    job.write("faults.json", json.dumps({"1 3": "raise KeyError('only here')"}))
    job.start("--max-restarts", 1, SCRIPT, "--multirun", "seed=1,-3,2", *FOLDERS).finish(1)
    first, second = job.events("fault")
    assert (first["rank"], first["error"]["type"], second["error"]["type"]) == (1, "KeyError", "ValueError")
    assert weights(job) == weights(clean)
    assert [each["seed"] for each in job.notes("began", rank=1)] == [1, -3, 2]  # the restart skips the set-up


@pytest.mark.long
def test_nodes_that_share_no_run_folder_name_one_folder_also_when_one_is_new(nodes):
    script = "import hydra\nhydra.main(version_base=None)(lambda _: print(__import__('os').getcwd()[-17:]))()"
    found = set()
    for names in (("a", "b"), ("c", "a")):
        nodes.will_run("--nnodes", 2, "--ft-run-id", "one", "train.py", *FOLDERS)
        known = {each.folder.name: each for each in nodes.all}
        started = [known.get(name) or nodes.new(name) for name in names]
        for node in started:
            node.write("train.py", script)
            nodes.start(node, ranks=2)
        for node in started:
            node.finish()
            found |= {each.name for each in node.folder.glob("outputs/*")}
    assert len(found) == 1


@pytest.mark.long
def test_each_command_of_a_shell_script_keeps_a_folder_of_its_own_and_compose_keeps_the_clock(job):
    command = shlex.join([sys.executable, job.write("names.py", NAMES_FOLDERS), *FOLDERS])
    script = job.write("run.sh", f"{command}\n{command}\nexit $((1 - TORCHELASTIC_RESTART_COUNT))")
    job.start("--max-restarts", 1, "--no-python", "sh", script, ranks=1).finish()
    rows = [line.split() for line in job.stdout.splitlines()]
    first, second, *again = [row[0] for row in rows]
    assert first != second
    assert again == [first, second]
    assert len({each for row in rows for each in row[1:]}) == 8
