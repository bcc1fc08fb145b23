"""A step that makes the state non-finite is replayed. The job then goes on, skips it, or says what is wrong."""

import json
import signal

import pytest

from ft_worker.checkpoint import folder
from support.harness import DISK_ONLY, RESCUE_ONLY, ROOT, TORCHRUN

SPOIL = "if step == 12 and {}: net[0].weight.grad[3, 3] = float('nan')"
BAD_SAMPLE = {"net": "data.tensors[1][37, 2] = float('nan')"}
long = pytest.mark.long


def steps_in(path):
    return sorted(each.step for each in folder.entries(path))


def fields(job, kind, *names):
    return [tuple(each[name] for name in names) for each in job.events(kind)]


@pytest.mark.parametrize(
    ("flags", "step", "ranks"),
    [
        ((), 13, 2),
        pytest.param(DISK_ONLY, 1, 2, marks=long),
        pytest.param(RESCUE_ONLY, 24, 2, marks=long),
        pytest.param(("--max-restarts=0",), 15, 3, marks=long),
    ],
)
def test_a_passing_nan_is_undone_and_its_rank_is_named(job, clean_outcome, flags, step, ranks):
    job.train(*flags, f"--ft-inject=nan:rank=1:step={step}", ranks=ranks)
    assert job.finish().outcome == clean_outcome(ranks=ranks)
    assert (
        fields(job, "rolled_back", "from_step", "rank") == fields(job, "passing_fault", "step", "rank") == [(step, 1)]
    )
    assert not job.events("fault") and "Traceback" not in job.stderr


@pytest.mark.parametrize(
    ("flags", "at", "settings"),
    [
        (DISK_ONLY, {}, {}),
        pytest.param((), {}, {"save_every": 12}, marks=long),  # a checkpoint has it before the loss does
        pytest.param((), {"before_backward": "assert loss.isfinite()"}, {}, marks=long),
        pytest.param(RESCUE_ONLY, {"before_backward": "if (rank, attempt, step) == (1, 0, 13): die()"}, {}, marks=long),
    ],
)
def test_one_nan_after_the_all_reduce_is_undone_and_names_no_rank(job, clean_outcome, flags, at, settings):
    job.train(*flags, at={"after_backward": SPOIL.format("attempt == 0")} | at, **settings)
    assert job.finish().outcome == clean_outcome()
    assert "is not finite" in job.stderr and "counts against" not in job.stderr


@pytest.mark.parametrize("place", [pytest.param(0, marks=long), -1])
def test_one_nan_in_any_ranks_share_of_a_rescue_is_found(job, clean_outcome, place):
    at = {
        "after_step": f"if (attempt, step) == (0, 12): net[0].weight.data[{place}, -1] = float('nan')",
        "before_backward": "if (attempt, step) == (0, 13): dist.barrier(); rank or die()",
    }
    assert job.train(*RESCUE_ONLY, at=at).finish().outcome == clean_outcome()
    assert "the state of step 12 is not finite: 'model.0.weight'" in job.stderr


@pytest.mark.parametrize("settings", [{}, pytest.param({"workers": 2, "accumulate": 3}, marks=long)])
def test_a_bad_sample_ends_the_job_with_its_step_rank_and_index(job, settings):
    job.train(at=BAD_SAMPLE | {"before_backward": "37 in some_ids and note('bad')"}, **settings).finish(93)
    ((step, rank),) = {(each["step"], each["rank"]) for each in job.notes("bad")}
    found = fields(job, "bad_step", "step", "rank", "tensor", "samples")
    assert found == [(step, rank, "batch[1], which holds NaN", [37])]
    assert f"raised CheckpointError in step {step}," in job.stderr and f"failed at rank {rank}" in job.last_line
    assert steps_in(job.checkpoints)[-1] == step - 1
    assert not job.events("passing_fault") and not job.notes("done")


@long
@pytest.mark.parametrize(
    ("at", "tensor"),
    [
        ({"net": "net[2].forward = lambda x: x.relu() + (-torch.tensor(rank * (step == 12))).sqrt()"}, "'model.2'"),
        ({"before_backward": "if (rank, step) == (1, 12): loss = loss / 0"}, "the loss, which is inf"),
        ({"before_backward": "if (rank, step) == (1, 12): loss = loss + (net[4].bias * 0).sqrt().sum()"}, "4.bias"),
    ],
)
def test_the_first_bad_tensor_is_named(job, at, tensor):
    job.train(at=at).finish(93)
    (event,) = job.events("bad_step")
    (ids,) = {tuple(each["ids"]) for each in job.notes("step", rank=1, step=12)}
    assert (event["step"], event["rank"], tuple(event["samples"])) == (12, 1, ids) and tensor in event["tensor"]


@pytest.mark.parametrize("settings", [{}, pytest.param({"accumulate": 2}, marks=long)])
def test_a_skip_gives_the_same_bits_with_a_kill_and_after_an_exit(job, make_job, settings):
    job.train("--ft-max-skips=2", at=BAD_SAMPLE, **settings).finish()
    assert not any(37 in each["ids"] for each in job.notes("step", attempt=4))
    assert [each["skip"] for each in job.events("rolled_back")] == [0, settings.get("accumulate", 1)] * 2
    other = make_job("other")
    other.train("--ft-max-skips=1", at=BAD_SAMPLE, **settings).finish(93)  # the second epoch has the sample again
    assert "is spent" in other.stderr
    at = BAD_SAMPLE | {"after_step": "if (attempt, rank) == (1, 0): die()"}
    assert other.train("--ft-max-skips=2", at=at, **settings).finish().outcome[0] == job.outcome[0]


@long
@pytest.mark.parametrize(
    "check", ["assert loss.isfinite()", "dist.all_reduce(loss := loss.detach()); loss.isfinite() or sys.exit(1)"]
)
def test_a_script_that_gives_up_on_the_loss_of_a_step_it_has_taken_has_that_step_skipped(job, make_job, check):
    job.train("--ft-max-skips=2", at=BAD_SAMPLE | {"after_step": check}).finish()
    assert not job.events("fault")
    assert job.outcome == (other := make_job("other")).train("--ft-max-skips=2", at=BAD_SAMPLE).finish().outcome
    assert fields(job, "bad_step", "step", "rank", "samples") == fields(other, "bad_step", "step", "rank", "samples")


@long
def test_no_node_is_blamed_for_a_step_that_the_user_has_repaired(job, clean_outcome):
    job.train(at={"before_backward": "if (rank, step) == (1, 12): loss = loss / 0"}).finish(93)
    assert job.train().finish().outcome == clean_outcome()
    assert not job.events("passing_fault")


@long
def test_the_samples_of_an_evaluation_are_not_blamed(job):
    evaluate = "with torch.no_grad(): list(torch.utils.data.DataLoader([torch.tensor(float('nan'))]))"
    job.train(at={"before_backward": f"{evaluate}\nif (rank, step) == (1, 12): loss = loss / 0"}).finish(93)
    (ids,) = {tuple(each["ids"]) for each in job.notes("step", rank=1, step=12)}
    assert fields(job, "bad_step", "tensor", "samples") == [("the loss, which is inf", list(ids))]


@long
def test_a_second_passing_nan_in_the_replay_is_not_taken_for_bad_data(job, clean_outcome):
    at = {"before_backward": "if (rank, attempt, step) in ((1, 0, 14), (0, 1, 12)): loss = loss * float('nan')"}
    assert job.train(*DISK_ONLY, "--ft-max-skips=1", at=at).finish().outcome == clean_outcome()
    assert fields(job, "rolled_back", "from_step", "rank", "skip") == [(14, 1, 0), (12, 0, 0)]


@long
def test_a_nan_in_an_average_of_the_weights_is_undone(job, clean_outcome):
    at = {
        "run": "state['ema'] = {'shadow': [each.detach().clone() for each in net.parameters()]}",
        "after_step": "if (attempt, step) == (0, 12): state['ema']['shadow'][0][1, 1] = float('nan')",
    }
    assert job.train(at=at).finish().outcome == clean_outcome()
    assert "'ema.shadow.0' holds NaN" in job.stderr and job.events("passing_fault")


def test_a_stop_saves_no_diverged_state_and_names_the_step_that_is_left(job):
    at = {"after_backward": SPOIL.format(True), "after_step": f"if step == 12 and rank == 0: die({signal.SIGTERM:d})"}
    job.train(at=at, save_every=10).finish(75)
    assert steps_in(job.checkpoints) in ([10], [10, 11])  # step 11 is finite, and its snapshot may still be in memory
    assert f"To resume from step {steps_in(job.checkpoints)[-1]}," in job.last_line


def test_a_node_whose_nans_were_passing_is_replaced_by_a_spare(nodes, clean_outcome):
    at = {
        "entered": "attempt or pause()",
        "before_backward": "if os.path.exists('bad') and step == 4 + 4 * attempt: loss = loss * float('nan')",
        "after_step": "if os.path.exists('bad') and (attempt, step) == (2, 10): wait_for_stop()",
        "start": "def wait_for_stop():\n    while not stopping(): time.sleep(0.005)",
    }
    nodes.will_train("--nnodes=2", "--ft-max-node-faults=2", at=at, save_every=None)
    first, bad, spare = nodes.begin("first", "bad", "spare")
    bad.write("bad", "")
    first.go_on()
    assert [len(each.finish().events("attempt_started")) for each in (first, bad, spare)] == [4, 3, 1]
    assert first.outcome == clean_outcome()
    assert fields(bad, "passing_fault", "step", "rank") == [(4, 1), (8, 1)]


@long
def test_torchruns_restart_replays_the_step_too(job, clean_outcome):
    at = {"before_backward": "if (rank, attempt, step) == (1, 0, 13): loss = loss * float('nan')"}
    job.env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    assert job.train("--max-restarts=1", at=at, launcher=TORCHRUN).finish().outcome == clean_outcome()
    assert "step 13 has gone well in the replay" in job.stderr


@long
@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("script", ["unchanged_lightning.py", "unchanged_trainer.py"])
def test_an_unchanged_fit_undoes_a_passing_nan_and_names_or_skips_a_bad_sample(make_job, script, saves):
    def fit(name, *flags, code=0, **settings):
        (job := make_job(name)).env["CUDA_VISIBLE_DEVICES"] = ""
        job.start(*flags, ROOT / "tests" / "jobs" / script, json.dumps(settings | {"saves": saves})).finish(code)
        return job, {each["weights"] for each in job.notes("done")}

    job, weights = fit("passing", "--ft-inject=nan:rank=1:step=13")
    assert weights == fit("clean")[1] and fields(job, "passing_fault", "step", "rank") == [(13, 1)]
    job, _ = fit("bad", code=93, bad_sample=37)
    assert fields(job, "bad_step", "samples") == [([37],)]
    job, weights = fit("skipping", "--ft-max-skips=3", bad_sample=37)
    assert len(job.events("bad_step")) == 3 and all(each["is_finite"] for each in job.notes("done"))
    assert weights == fit("killed", "--ft-max-skips=3", bad_sample=37, faults={"1 11": "SIGKILL"})[1]
