"""Unchanged scripts with Hugging Face's Trainer and Accelerate under the launcher, with real faults."""

import json

from support.harness import RESCUE_ONLY, ROOT


def test_a_trainer_that_is_killed_frozen_hung_and_stopped_ends_as_one_that_is_left_alone(job):
    faults = {"1 first update 2": "SIGKILL", "0 first evaluation 4": "SIGSTOP", "1 first step 5": "SIGTERM"}
    job.env |= {"FAULTS": json.dumps(faults | {"1 second step 5": "hang"}), "CUDA_VISIBLE_DEVICES": ""}
    command = "--rdzv-id", 1, "--ft-freeze-timeout", 1, ROOT / "tests" / "support" / "hf_trainings.py"
    job.start("--ft-snapshot-budget", 100, *command).finish(75)
    assert [(each["rank"], each["is_stopped"]) for each in job.events("fault")] == [(1, False), (0, True)]
    assert [(each["step"], each["origin"]) for each in job.events("resumed")] == [(1, "snapshot"), (4, "snapshot")]
    assert [each["is_warm"] for each in job.events("attempt_started")] == [True] * 3
    assert "preloaded" not in job.stderr
    assert "exact" not in job.stderr

    job.start(*RESCUE_ONLY, "--ft-rank-section-timeouts", "step:4", *command).finish()
    assert [(each["rank"], each["timeout"]["section"]) for each in job.events("fault")] == [(1, "step")]
    assert [(each["step"], each["origin"][:7]) for each in job.events("resumed")][1:] == [
        (6, "checkpo"),
        (4, "rescued"),
    ]
    assert "preloaded" not in job.stderr
    assert "exact" not in job.stderr
    first = outcomes_as_if_alone(job)

    job.env["OTHER_TEXT"] = "7"
    job.start(*command).finish()
    assert (outcomes_as_if_alone(job) != first, job.events("resumed")) == (True, [])


def outcomes_as_if_alone(job):
    found = [json.loads((job.folder / f"rank {rank}.json").read_text()) for rank in range(2)]
    assert [each["outcome"] for each in found] == [each["clean"] for each in found]
    return found


def test_an_accelerate_loop_restarts_warm_and_its_frozen_rank_is_blamed(job):
    job.env["CUDA_VISIBLE_DEVICES"] = ""
    flags = "--ft-inject", "freeze:rank=1:step=20", "--ft-freeze-timeout", 1
    job.start("--max-restarts", 10, *flags, ROOT / "examples" / "accelerate_loop.py").finish()
    assert [(each["rank"], each["is_stopped"]) for each in job.events("fault")] == [(1, True)]
    assert [each["is_warm"] for each in job.events("attempt_started")] == [True] * 2
    assert "preloaded" not in job.stderr
    assert "sum of the weights" in job.stdout
