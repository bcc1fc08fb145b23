"""The examples run as their docstrings say. `make demo` runs the GPT."""

import re
import runpy
import signal

import pytest
import torch

from support.harness import ROOT

DIES_AT_STEP_200 = """
    import builtins, os
    def print_or_die(*words, plain=print, **options):
        if str(words).startswith("('step 200:") and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), 9)
        plain(*words, **options)
    builtins.print = print_or_die
"""


@pytest.mark.parametrize("name", ["level1_unchanged", "level2_heartbeats", "level3_run"])
def test_an_example_recovers_from_a_kill_and_learns(job, name):
    job.customize_ranks(DIES_AT_STEP_200)
    flags = ["--max-restarts", 1] if name == "level1_unchanged" else []
    job.start(*flags, "--ft-rank-heartbeat-timeout", "1m", "--ft-safety-factor", 1000, ROOT / "examples" / f"{name}.py")
    lines = job.finish().stdout.splitlines()
    assert len(job.events("fault")) == 1
    assert sum(line.startswith("step 100:") for line in lines) == 1
    assert float(lines[-1].removeprefix("step 1000: loss ")) < 0.01


# Attempt by attempt: the rank, the optimizer step of that attempt after which it is struck, and the signal.
FAULTS = [(1, 9, signal.SIGKILL), (0, 9, signal.SIGSTOP)]
STRIKES = f"""
    import itertools, json, os
    from ft_worker.startup.import_callbacks import when_imported
    faults, steps = {[tuple(map(int, each)) for each in FAULTS]}, itertools.count(1)
    def strike(*_):
        from torch.distributed import get_rank
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if attempt < len(faults) and (get_rank(), next(steps)) == faults[attempt][:2]:
            with open("notes.jsonl", "a") as file:
                file.write(json.dumps({{"kind": "struck", "pid": os.getpid()}}) + "\\n")
            os.kill(os.getpid(), faults[attempt][2])
    when_imported("torch.optim.optimizer", lambda module: module.register_optimizer_step_post_hook(strike))
"""
# The reference run need not import torch again in each child.
FORKS_INSTEAD = """
import functools, os, runpy, sys, torch.multiprocessing as mp
del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
mp.spawn = functools.partial(mp.start_processes, start_method="fork")
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""
FSDP = ROOT / "examples" / "fsdp_from_yaml"


def run_through_a_kill_and_a_freeze(job, script, ranks):
    job.customize_ranks(STRIKES)
    job.start("--max-restarts", 10, "--ft-freeze-timeout", 1, script, ranks=ranks).finish()
    killed, frozen = (note["pid"] for note in job.notes("struck"))
    culprits = [(each["rank"], each["pid"], each["cause"]) for each in job.events("fault")]
    assert culprits == [(1, killed, "signal"), (0, frozen, "hang")], job.explain()
    # `mp.spawn` never removes the file in which a child reports its exception.
    assert (job.processes(), [name for name in job.leftover_files() if "pytorch-errorfile" not in name]) == ([], [])


def losses(log):
    return [float(each) for each in re.findall(r"loss (\S+)", log.read_text())]


@pytest.mark.long
def test_fsdp_from_yaml_ends_on_a_clean_runs_weights_in_one_wandb_run_unchanged_and_with_run(make_job):
    clean = make_job("clean").run_unsupervised(FSDP / "train.py").folder / "fsdp_output"
    assert losses(clean / "rank-0.log")[-1] < 0.1
    for script in ("train.py", "train_with_run.py"):
        run_through_a_kill_and_a_freeze(job := make_job(script), FSDP / script, ranks=2)
        output = job.folder / "fsdp_output"
        torch.testing.assert_close(torch.load(output / "weights.pt"), torch.load(clean / "weights.pt"), rtol=0, atol=0)
        assert [each["is_warm"] for each in job.events("attempt_started")] == [True] * 3
        log = (output / "rank-0.log").read_text()
        runs = re.findall(r"wandb run (\w+)", log)
        assert runs == runs[:1] * 3
        if script == "train.py":
            assert re.findall(r"loaded step-0*(\d+)", log) == ["6", "12"]
        else:
            assert [each["origin"] for each in job.events("resumed")] == ["snapshot"] * 2


def test_a_self_spawning_trainer_takes_no_port_that_the_kernel_may_give_away():
    url = runpy.run_path(str(ROOT / "examples" / "self_spawning.py"))["free_url"]()
    assert int(url.rpartition(":")[2]) < 32768  # where Linux starts its ephemeral ports by default


@pytest.mark.long
def test_a_self_spawning_trainer_ends_on_a_clean_runs_weights(make_job):
    script, clean, job = ROOT / "examples" / "self_spawning.py", make_job("clean"), make_job("broken")
    clean.run_unsupervised("-c", FORKS_INSTEAD, script, ranks=1)
    run_through_a_kill_and_a_freeze(job, script, ranks=1)
    expected, found = (each.folder / "self_spawning_output" for each in (clean, job))
    assert losses(expected / "rank-0.log")[-1] < 0.01
    assert re.findall(r"after step (\d+)", (found / "rank-1.log").read_text()) == ["6", "12"]
    torch.testing.assert_close(*(torch.load(each / "checkpoint.pt") for each in (found, expected)), rtol=0, atol=0)
