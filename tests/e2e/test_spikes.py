"""The loss of each step is logged, and `--ft-on-spike` goes back and skips batches where it jumps."""

import json
import shutil
import statistics

import pytest

from ft_worker.checkpoint import folder
from support.harness import DISK_ONLY, JOBS, ROOT, with_tmpfs_at


def logged_losses(job):
    return {
        step: mean for each in job.events("losses") for step, mean in zip(each["steps"], each["means"], strict=True)
    }


@pytest.mark.long
def test_the_event_log_has_the_loss_of_each_step(job):
    job.train(at={"after_backward": "note('loss', loss=loss.item())"}, accumulate=2).finish()
    noted = {step: sum(each["loss"] for each in job.notes("loss", rank=0, step=step)) for step in range(1, 13)}
    assert logged_losses(job) == pytest.approx(noted, rel=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("script", ["unchanged_lightning.py", "unchanged_trainer.py"])
def test_a_frameworks_losses_are_logged(job, script):
    job.start(JOBS / script, json.dumps({})).finish()
    assert list(losses := logged_losses(job)) == list(range(1, 25))
    assert all(0 < each < 10 for each in losses.values())


def train(job, *flags, rule="back=5,skip=8", code=0, **settings):
    return job.start("--ft-on-spike", rule, *flags, JOBS / "garbage.py", json.dumps(settings)).finish(code)


def rollbacks(job):
    return [(each["from_step"], each["to_step"], each["skip"]) for each in job.events("rolled_back")]


def result(job):
    return job.notes("done")[-1]


def anew(job):
    for each in job.folder.iterdir():
        if each.name in ("checkpoints", "out", "logs", "notes.jsonl"):
            shutil.rmtree(each) if each.is_dir() else each.unlink()
    return job


@pytest.mark.parametrize(
    "way", ["ddp", *(pytest.param(each, marks=pytest.mark.long) for each in ("fsdp", "lightning", "trainer"))]
)
def test_garbage_on_one_rank_is_skipped_from_a_snapshot_although_it_is_longer_than_one_skip(job, way):
    train(job, way=way, garbage=(40, 50))
    assert rollbacks(job) == [(40, 35, 8), (36, 35, 8)]
    assert "rank 1's loss has jumped" in job.stderr
    assert [each["origin"] for each in job.events("resumed")] == ["snapshot"] * 2
    assert job.events("fault") == [] and max(logged_losses(job)) == 60
    assert result(job)["step"] == 60 and result(job)["loss"] < 0.1
    if way == "ddp":
        assert job.events("resumed")[0]["step"] >= 40 - 2 * 5 - 2


@pytest.mark.long
@pytest.mark.parametrize("way", ["ddp", "lightning", "trainer"])
def test_kills_and_stops_change_neither_the_spikes_nor_the_bits(job, way):
    clean = result(train(job, "--ft-run-id=clean", way=way, garbage=(40, 50)))
    settings = {"way": way, "garbage": (40, 50), "faults": {"0 20": "SIGTERM", "1 39": "SIGKILL", "0 45": "SIGKILL"}}
    train(anew(job), "--ft-run-id=faulty", code=75, **settings)
    train(job, "--ft-run-id=faulty", **settings)
    assert rollbacks(job) == [(40, 35, 8), (36, 35, 8)]
    assert len(job.events("fault")) == 2
    assert result(job) == clean


@pytest.mark.long
def test_the_checkpoint_that_a_rollback_needs_is_kept_and_gives_the_same_bits(job):
    from_memory = result(train(job, rule="back=10,skip=30", garbage=(40, 50)))
    train(anew(job), *DISK_ONLY, rule="back=10,skip=30", garbage=(40, 50), save_every=3)
    assert 18 <= job.events("resumed")[0]["step"] <= 30
    assert result(job) == from_memory
    assert len(folder.entries(job.checkpoints)) <= 3


@pytest.mark.long
def test_two_nodes_go_back_together_to_their_older_snapshots(nodes):
    nodes.will_run("--nnodes=2", "--ft-on-spike=back=5,skip=8", JOBS / "garbage.py", json.dumps({"garbage": (40, 50)}))
    first, second = nodes.begin("first", "second")
    assert rollbacks(first.finish()) == rollbacks(second.finish()) == [(40, 35, 8), (36, 35, 8)]
    assert [(each["origin"], each["step"] >= 28) for each in first.events("resumed")] == [("snapshot", True)] * 2


@pytest.mark.long
@pytest.mark.parametrize("size", ["40m", "60m"])
def test_with_no_room_for_older_snapshots_a_fault_still_has_one_and_a_spike_a_saved_state(job, size):
    at = {
        "net": "net.register_buffer('large', torch.zeros(1_500_000))",  # 12 MB a snapshot
        "before_backward": "if (attempt, step) == (0, 10): dist.barrier(); die()\n"
        "if (attempt, step) == (1, 19): loss = loss * 1e6",
    }
    flags = "--ft-snapshot-budget=100", "--ft-on-spike=back=8,skip=2"
    job.train(*flags, at=at, launcher=with_tmpfs_at("/dev/shm", size=size), keep=1).finish()
    after_fault, after_spike = job.events("resumed")
    assert after_fault["origin"] == "snapshot" and 5 <= after_spike["step"] <= 11
    assert rollbacks(job) == [(19, 11, 2)]


@pytest.mark.long
def test_a_step_is_judged_before_the_script_saves_it(job):
    train(job, garbage=(40, 40), save_at=40)
    assert rollbacks(job) == [(40, 35, 8)]
    assert [each["step"] for each in job.events("saved", attempt=0)] == []


@pytest.mark.long
def test_a_rule_that_is_turned_on_later_goes_no_further_back_than_that(job):
    settings = {"garbage": (40, 42), "faults": {"0 25": "SIGTERM"}}
    stopped_at = train(job, rule="off", code=75, **settings).events("saved")[-1]["step"]
    train(job, rule="back=30,skip=30", **settings)
    assert rollbacks(job) == [(40, stopped_at, 30)]


@pytest.mark.long
def test_a_spike_in_the_first_steps_goes_back_to_step_0(job):
    train(job, rule="back=20,skip=10", garbage=(7, 9))
    assert rollbacks(job) == [(7, 0, 10)]
    assert result(job)["loss"] < 0.1


@pytest.mark.long
def test_a_spike_in_the_gradients_alone_is_seen_before_clipping_and_whole_under_fsdp(job):
    details = []
    for way in ("ddp", "fsdp"):
        train(anew(job), way=way, garbage=(40, 40), boost=1000)
        assert rollbacks(job) == [(40, 35, 8)]
        details.append(job.events("rolled_back")[0]["detail"])
    assert details[0].startswith("the gradient's norm has jumped") and details[0] == details[1]


@pytest.mark.long
def test_steps_that_a_scaler_skips_are_no_spikes(job):
    train(job, way="fp16", steps=100)
    assert len(job.notes("step", rank=0)) > 110
    assert rollbacks(job) == []
    train(anew(job), way="fp16", steps=100, garbage=(70, 90))
    assert rollbacks(job) and result(job)["loss"] < 0.1


@pytest.mark.long
def test_with_its_rollbacks_spent_the_job_says_so_once_and_trains_on(job):
    train(job, rule="back=5,skip=8,max=1", garbage=(40, 50))
    assert rollbacks(job) == [(40, 35, 8)]
    assert job.stderr.count("has a spike, and the job trains on") == 1
    assert result(job)["step"] == 60


@pytest.mark.long
def test_a_script_that_cannot_go_back_is_told_so(job):
    job.start("--ft-on-spike", "back=5,skip=8", ROOT / "examples/level1_unchanged.py").finish()
    assert job.stderr.count("--ft-on-spike has no effect") == 1


def train_gpt(job, *flags, seed=0, garbage=(0, 0)):
    """Return the mean loss of the last steps. `garbage` has the first and the last such batch."""
    source = (ROOT / "examples/char_gpt.py").read_text()
    for old, new in {
        "manual_seed(0)": f"manual_seed({seed})",
        "manual_seed(1 +": f"manual_seed({100 * seed + 1} +",
        "Sampler(data)": f"Sampler(data, seed={seed})",
        "                loss = ": f"                if {garbage[0]} <= run.batch + 1 <= {garbage[1]}:\n"
        "                    x, y = torch.randint_like(x, characters), torch.randint_like(y, characters)\n"
        "                loss = ",
    }.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    anew(job).start(*flags, job.write("gpt.py", source)).finish()
    return statistics.mean(list(logged_losses(job).values())[-20:])


@pytest.mark.long
@pytest.mark.parametrize("seed", range(10))
def test_a_healthy_gpt_has_no_spike(job, seed):
    train_gpt(job, "--ft-on-spike", "back=10,skip=30", seed=seed)
    assert max(logged_losses(job)) > 200
    assert rollbacks(job) == []


@pytest.mark.long
def test_a_gpt_that_is_given_garbage_is_repaired(job):
    clean, spoiled = train_gpt(job), train_gpt(job, garbage=(150, 189))
    repaired = train_gpt(job, "--ft-on-spike", "back=2,skip=15", garbage=(150, 189))
    assert rollbacks(job) == [(150, 148, 15), (149, 148, 15), (149, 148, 15)]
    assert abs(repaired - clean) < 0.05 and spoiled > repaired + 0.1
