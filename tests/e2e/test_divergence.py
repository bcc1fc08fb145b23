"""State that is not finite is never saved or restored. A job goes back once, and then gives up."""

import signal

import pytest

from ft_worker.checkpoint import folder
from support.harness import DISK_ONLY, RESCUE_ONLY

SPOIL = "if step == 12 and {}: net[0].weight.grad[3, 3] = float('nan')"


def steps_in(path):
    return sorted(each.step for each in folder.entries(path))


@pytest.mark.parametrize(
    ("flags", "at", "settings"),
    [
        (DISK_ONLY, {}, {}),
        ((), {}, {"save_every": None}),  # found at the end, with no checkpoint to go back to
        ((), {"before_backward": "assert loss.isfinite()"}, {}),
        pytest.param(
            RESCUE_ONLY,
            {"before_backward": "if (rank, attempt, step) == (1, 0, 14): die()"},
            {},
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_passing_divergence_is_undone_and_reported_once(job, clean_outcome, flags, at, settings):
    job.train(*flags, at={"after_backward": SPOIL.format("attempt == 0")} | at, **settings)
    assert job.finish().outcome == clean_outcome()
    assert len(job.events("fault")) == 1
    lines = [each for each in job.stderr.splitlines() if each.startswith("ft: ")]  # the ranks print tracebacks too
    assert sum("goes back to its newest finite state" in each for each in lines) == 1, job.explain()


@pytest.mark.parametrize("place", [pytest.param(0, marks=pytest.mark.long), -1])
def test_one_nan_in_any_ranks_share_of_a_rescue_is_found(job, clean_outcome, place):
    at = {
        "after_step": f"if (attempt, step) == (0, 12): net[0].weight.data[{place}, {place}] = float('nan')",
        "before_backward": "if (attempt, step) == (0, 13): dist.barrier(); rank or die()",
    }
    assert job.train(*RESCUE_ONLY, at=at).finish().outcome == clean_outcome()
    assert "the state of step 12 is not finite: 'model.0.weight' holds NaN" in job.stderr
    assert len(job.events("fault")) == 1


@pytest.mark.parametrize(
    "at", [{}, pytest.param({"before_backward": "assert step != 14 or loss.isfinite()"}, marks=pytest.mark.long)]
)
def test_a_second_divergence_ends_the_job_with_its_good_checkpoints(job, at):
    job.train(at={"after_backward": SPOIL.format("rank == 1")} | at).finish(93)
    assert "has gone back once already" in job.stderr
    assert steps_in(job.checkpoints)[:2] == [5, 10]
    assert max(steps_in(job.checkpoints)) < 12
    assert job.notes("done") == []


def test_a_stop_saves_no_diverged_state_and_names_the_step_that_is_left(job):
    at = {"after_backward": SPOIL.format(True), "after_step": f"if step == 14 and rank == 0: die({signal.SIGTERM:d})"}
    job.train(at=at, save_every=10).finish(75)
    assert steps_in(job.checkpoints) in ([10], [10, 11])  # step 11 is finite, and its snapshot may still be in memory
    assert f"To resume from step {steps_in(job.checkpoints)[-1]}," in job.last_line


def test_nodes_go_back_together(nodes, clean_outcome):
    at = {"after_backward": SPOIL.format("attempt == 0"), "before_backward": "assert step != 14 or loss.isfinite()"}
    nodes.will_train("--nnodes=2", at=at)
    first, second = nodes.begin("first", "second")
    assert first.finish().outcome == second.finish().outcome == clean_outcome()
