"""Injected faults, through the pytest fixture that users get."""

import json
import math

import pytest

from ft_supervisor.config import faults
from ft_supervisor.events.reader import read_records
from ft_supervisor.report.builder import build_report
from support.harness import TOY

QUICK = (
    *("--ft-freeze-timeout", 1, "--ft-collective-timeout", 2, "--ft-idle-timeout", 2, "--ft-stall-warning", 1),
    *("--ft-gap-factor", 1, "--monitor-interval", 0.1, "--max-restarts", 20),
)
# Each with the diagnosis that it must get.
SCHEDULE = {
    "kill:rank=1:step=2": "signal",
    "freeze:rank=2:step=3": "freeze",
    "exception:rank=1:step=4": "exception",
    "exit:rank=0:step=7:code=7": "exit",
    "segfault:rank=2:step=8": "signal",
    "sleep:rank=1:step=9": "hang",
    "hold-gil:rank=2:step=12": "hang",
    "skip-collective:rank=1:step=13": "mismatch",
}


def test_each_kind_comes_once_is_blamed_on_its_rank_and_leaves_the_same_bits(ft_job, job, clean_outcome, monkeypatch):
    monkeypatch.chdir(job.folder)
    harmless = "slowdown:rank=0:step=1,sleep:rank=0:step=1:seconds=10ms,cuda-error:rank=1:step=1,kill:rank=0:step=999"
    later = "busy-loop:rank=1:step=14,failed-write:rank=2:step=15,kill:rank=1:step=24:during=save"
    arguments = "--nproc-per-node", 3, *QUICK, TOY, json.dumps({"at": {}})
    run = ft_job(*arguments, inject=",".join([*SCHEDULE, harmless, later]), env=job.env)
    spin = run.wait_for_event("injected", fault="busy-loop")
    run.wait_for_event("stall", attempt=spin["attempt"], rank=1, is_idle=False)
    run.inject("kill", rank=1)
    assert run.wait() == 0, run.output

    expected = [(each.fault.rank, each.steps[0], SCHEDULE[text]) for text in SCHEDULE for each in faults.schedule(text)]
    found = [(each["rank"], each["step"] + 1, each["diagnosis"]) for each in run.events("fault")]
    assert found[:-2] == expected
    report = build_report(read_records(run.logs)).report
    assert [(each.rank, each.step + 1, each.diagnosis) for each in report.faults] == found
    assert sum(report.seconds.values()) == pytest.approx(report.wall_time)
    for words in ("wait for rank 1", "rank 2: [Errno 28]"):  # the busy loop and the failed write
        assert any(words in each.text for each in report.warnings)
    assert found[-2:] == [(1, 14, "signal"), (1, 25, "signal")]
    assert [each["status"] for each in run.events("fault")[3:5]] == [7, -11]
    assert len({each["name"] for each in run.events("injected")}) == len(run.events("injected")) == len(SCHEDULE) + 6
    assert "rank 2: [Errno 28] No space left on device (injected)" in run.output
    assert "rank 1 cannot have the fault cuda-error: it does not use CUDA" in run.output
    assert "no such rank, step or save for these faults: kill:rank=0:step=999." in run.output
    assert job.outcome == clean_outcome(ranks=3)


@pytest.mark.long
def test_a_nan_comes_once_in_one_ranks_gradient_before_the_all_reduce(job, clean_outcome):
    watch = "net[0].bias.register_hook(lambda each: note('nan', loss=loss.item()) if each.isnan().any() else None)"
    job.train("--ft-inject", "nan:rank=1:step=4", at={"optimizer": watch}).finish()

    first, *_ = job.notes("nan")
    assert (first["rank"], first["step"]) == (1, 4) and math.isfinite(first["loss"])
    assert not job.notes("nan", rank=0, step=4) and not job.notes("nan", attempt=1)
    assert job.outcome == clean_outcome()
