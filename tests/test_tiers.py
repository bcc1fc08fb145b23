"""Where a restart finds its state: a rescue, a snapshot or the disk, and never anything doubtful."""

import subprocess
import sys

import pytest
import torch

import ft_worker as ft
from ft_worker.training.schedule import IntervalTuner, Load, SnapshotInterval
from support.harness import RESCUE_ONLY, ROOT, with_tmpfs_at


def resumes(job):
    return [(each["step"], each["origin"].split()[0]) for each in job.events("resumed")]


@pytest.mark.long
def test_random_kills_and_freezes_on_three_ranks_end_bit_identical_and_redo_at_most_one_step():
    command = [
        sys.executable,
        ROOT / "benchmarks" / "faults.py",
        "--faults=8",
        "--ranks=3",
        "--timeout=4",
        "--least=100",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_survivor_rescues_the_step_after_a_kill_a_freeze_a_hang_and_an_exception(job, clean_outcome):
    faults = "{(0, 4): die, (1, 9): lambda: die(signal.SIGSTOP), (2, 13): die, (3, 16): lambda: time.sleep(900)}"
    at = {
        "before_backward": f"if rank == attempt % 2: {faults}.get((attempt, step), int)()",
        "after_backward": "if (attempt, step) == (4, 19): raise ValueError('on all ranks')",
    }
    job.train(*RESCUE_ONLY, "--ft-rank-heartbeat-timeout", 3, at=at, save_every=None)
    assert job.finish().outcome == clean_outcome()
    assert resumes(job) == [(step, "rescued") for step in (3, 8, 12, 15, 18)]
    assert "resumed from step 3 (rescued from rank 1)" in job.stderr


def test_with_no_step_in_common_or_a_write_behind_its_back_a_rescue_gives_way_to_a_snapshot(job, clean_outcome):
    at = {
        # The survivor has taken step 8, which the victim never recorded.
        "after_step": "if (attempt, step) == (0, 8):\n run._session._keeper.wait(); dist.barrier(); rank or die()",
        "before_backward": "if (attempt, step) == (1, 9):\n net[0].weight.data += 1; dist.barrier(); rank or die()",
    }
    assert job.train(*RESCUE_ONLY, at=at).finish().outcome == clean_outcome()
    assert resumes(job) == [(5, "snapshot")] * 2  # the one that the checkpoint was written from


def test_a_snapshot_covers_the_loss_of_all_ranks_and_the_launcher_saves_it_before_it_gives_up(job, clean_outcome):
    at = {"after_backward": "if (attempt, step) in ((0, 4), (1, 13), (2, 18)): dist.barrier(); die()"}
    job.train("--max-restarts", 2, at=at, save_every=None).finish(1)
    assert resumes(job) == [(3, "snapshot"), (12, "snapshot")]
    assert "saved step 17" in job.stderr
    assert job.train().finish().outcome == clean_outcome()
    assert resumes(job) == [(17, "checkpoint")]


def test_a_checkpoint_that_a_kill_cut_off_is_written_by_the_next_attempt(job):
    at = {"write": "if attempt == 0: time.sleep(900)", "after_backward": "if (attempt, step) == (0, 9): die()"}
    at["run"] = "state = {'views': {} if rank else {'of a parameter': net[0].weight.detach()}, **state}"
    job.train(at=at, keep=9).finish()
    assert [each["step"] for each in job.events("saved")] == [5, 10, 15, 20, 24]
    assert (resumes(job), ft.load_checkpoint(job.checkpoints / "step-00000005")["model"]["1.num_batches_tracked"]) == (
        [(8, "snapshot")],
        5,
    )


NOT_REPLICAS = {
    "a parameter outside DDP": {
        "optimizer": "extra = nn.Parameter(torch.zeros(1)); optimizer.add_param_group({'params': [extra]}); "
        "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9); net.register_parameter('extra', extra)",
        "before_backward": "if step > 2: loss = loss + (extra - rank - 1).square().sum()",
    },
    "ZeRO": {
        "optimizer": "from torch.distributed.optim import ZeroRedundancyOptimizer as Zero; "
        "optimizer = Zero(model.parameters(), torch.optim.AdamW, lr=0.01); "
        "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)",
        "end": "optimizer = optimizer.optim",
    },
    "weights that drift apart later": {
        "after_step": "if step > 2: net[0].weight.data[-1] += rank; net[0].bias.data += rank"
    },
}


@pytest.mark.parametrize("at", NOT_REPLICAS.values(), ids=NOT_REPLICAS)
def test_what_is_no_replica_is_never_taken_from_another_rank(job, clean_outcome, at):
    faults = {"after_backward": "if (rank, attempt, step) in ((0, 0, 4), (1, 1, 9), (0, 2, 16)): die()"}
    job.train(*RESCUE_ONLY * ("end" in at), at=at | faults).finish()
    assert job.outcome == clean_outcome(at=at)


def test_a_small_dev_shm_is_named_once_and_the_disk_takes_over(job, clean_outcome):
    launcher = with_tmpfs_at("/dev/shm", size="16k")
    job.train(at={"after_step": "if (attempt, step) == (0, 8): run._session._keeper.wait(); die()"}, launcher=launcher)
    assert job.finish().outcome == clean_outcome()
    assert (job.stderr.count("/dev/shm is too small"), resumes(job)) == (1, [(5, "checkpoint")])


def test_with_no_memory_for_a_copy_a_save_is_written_from_the_live_state(tmp_path, monkeypatch):
    monkeypatch.setattr("ft_worker.snapshot.buffer._available", lambda: 0)
    state = {"large": torch.zeros(5_000_000)}
    with ft.Run(tmp_path, {"state": state}, save_every=1) as run:
        for _ in run.steps(2):
            state["large"] += 1
    assert ft.load_checkpoint(tmp_path / "step-00000001")["state"]["large"].unique().tolist() == [1]


@pytest.mark.parametrize(
    ("load", "budget", "pace"),
    [
        (Load(10**6, 10**3, 20, True), 0.01, SnapshotInterval(1, False)),
        (Load(10**9, 10**3, 20, True), 0.01, SnapshotInterval(50, True)),
        (Load(10**9, 10**9, 20, True), 0.01, SnapshotInterval(50, False)),
        (Load(10**6, 10**3, 20, False), 0.05, SnapshotInterval(10, True)),
        (Load(10**6, 10**3, 20, True), 0.0, SnapshotInterval(0, True)),
    ],
)
def test_snapshots_come_as_often_as_the_budget_allows(load, budget, pace):
    pacer = IntervalTuner(budget)
    pacer.steps.append(0.5)
    pacer.snapshots.append(0.25)
    assert pacer.interval(load, SnapshotInterval(), may_rescue=True) == pace


@pytest.mark.parametrize(
    ("step", "tail", "interval"), [(0.025, 0.001, 2), (0.025, 0.003, 1), (0.1, 0.001, 1), (0.004, 0.0001, 1)]
)
def test_a_small_state_skips_every_second_snapshot_only_if_it_is_dear_and_few_faults_would_redo_two_steps(
    step, tail, interval
):
    pacer = IntervalTuner(0.01)
    pacer.steps.append(step)
    pacer.snapshots.append(0.0005)
    pacer.tails.extend([tail] * 9)
    assert pacer.interval(Load(10**6, 10**3, 20, True), SnapshotInterval(1), may_rescue=True) == SnapshotInterval(
        interval, False
    )
