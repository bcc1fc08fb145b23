"""Where a restart finds its state: a rescue, a snapshot or the disk, and never anything doubtful."""

import pytest

import ft_worker as ft
from support.harness import RESCUE_ONLY, with_tmpfs_at


def resumes(job):
    return [(each["step"], each["origin"].split()[0]) for each in job.events("resumed")]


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


def test_a_state_of_many_tensors_is_rescued_in_its_first_steps_and_after_a_kill_in_a_snapshot(job, clean_outcome):
    many = {"net": "for n in range(300): net.register_buffer(f'extra{n}', torch.zeros(1))"}
    many["net"] += "\nnet[0].weight.data = net[0].weight.data.t().contiguous().t()"  # not contiguous
    die_in_snapshot = (
        "from ft_worker.snapshot.writer import SnapshotWriter\n"
        "def cut_off(*_, **__): dist.barrier(); die() if rank else time.sleep(900)\n"
        "if attempt == 1: SnapshotWriter.write_snapshot = cut_off"
    )
    at = {"start": die_in_snapshot, "before_backward": "if (attempt, step) == (0, 3): dist.barrier(); rank and die()"}
    short = {"epochs": 1, "batches": 6, "save_every": None}
    assert job.train(at=many | at, **short).finish().outcome == clean_outcome(at=many, **short)
    assert resumes(job) == [(2, "rescued"), (3, "rescued")]


def test_a_save_in_an_attempts_first_steps_does_not_hold_up_its_snapshots(job):
    at = {
        "net": "for n in range(300): net.register_buffer(f'extra{n}', torch.zeros(1))",
        "after_step": "if step == 2: run.save()\n"
        "if step == 12: note('interval', boundaries=run._session._saver.interval.boundaries)",
    }
    job.train(at=at, epochs=1, batches=12, save_every=None).finish()
    assert [each["boundaries"] > 0 for each in job.notes("interval")] == [True, True]


def test_a_large_first_snapshot_waits_for_its_memory_and_no_longer(job):
    at = {
        "net": "net.large = nn.Parameter(torch.zeros(1 << 12, 9 << 10))",
        "run": "snapshots = lambda: [each.header.step for each in run._session._saver._buffers.snapshots]",
        "before_backward": "loss = loss + net.large[0, 0]\nif rank == 0: note('snapshots', steps=snapshots())\n"
        "for each in threading.enumerate(): each.name == 'ft-preallocate' and each.join()",
        "optimizer": "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)",
        "before_leaving": "dist.barrier(); os._exit(0)",
    }
    job.train(at=at, epochs=1, batches=5, save_every=None).finish()
    newest = [max(each["steps"]) for each in job.notes("snapshots")]
    assert newest[:2] == [0, 0] and newest[-1] > 1


def test_with_no_step_in_common_or_a_write_behind_its_back_a_rescue_gives_way_to_a_snapshot(job, clean_outcome):
    at = {
        # The survivor has taken step 8, which the victim never recorded.
        "after_step": "if (attempt, step) == (0, 8):\n run._session._saver.wait(); dist.barrier(); rank or die()",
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


def test_a_cut_off_checkpoint_waits_for_the_first_step_but_not_after_a_second_fault(job):
    at = {
        "write": "if attempt == 0: time.sleep(900)",
        "before_backward": "if step == 7:\n"
        " attempt and note('writer', is_paused=not run._session._saver._background._write.may_go_on.is_set())\n"
        " dist.barrier(); die() if attempt < 2 else pause()",
    }
    job.train(at=at, keep=9).wait_for_event("saved", step=5)
    job.wait_for_pause(2)
    assert [each["is_paused"] for each in job.notes("writer")] == [True, True, False, False]
    job.go_on().finish()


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


@pytest.mark.parametrize(
    "case", [pytest.param("a parameter outside DDP", marks=pytest.mark.long), "ZeRO", "weights that drift apart later"]
)
def test_what_is_no_replica_is_never_taken_from_another_rank(job, clean_outcome, case):
    at = NOT_REPLICAS[case]
    faults = {"after_backward": "if (rank, attempt, step) in ((0, 0, 4), (1, 1, 9), (0, 2, 16)): die()"}
    job.train(*RESCUE_ONLY * (case == "ZeRO"), at=at | faults).finish()
    assert job.outcome == clean_outcome(at=at)
    if case == "ZeRO":  # nor can another number of ranks take it over
        assert "needs the 2 ranks that saved it, and this job has 1" in job.train(at=at, ranks=1).finish(93).stderr


def test_a_small_dev_shm_is_named_once_and_the_disk_takes_over(job, clean_outcome):
    launcher = with_tmpfs_at("/dev/shm", size="16k")
    job.train(at={"after_step": "if (attempt, step) == (0, 8): run._session._saver.wait(); die()"}, launcher=launcher)
    assert job.finish().outcome == clean_outcome()
    assert (job.stderr.count("/dev/shm is too small"), resumes(job)) == (1, [(5, "checkpoint")])


# Each rank's share is 6 MB, and too large to be copied at every step unless the budget allows it.
LARGE = {"net": "net.register_buffer('large', torch.zeros(1_500_000))"}
USED = "dist.barrier(); note('used', mb=__import__('shutil').disk_usage('/dev/shm').used >> 20)"


def test_with_room_for_one_snapshot_a_restart_resumes_from_it(job, clean_outcome):
    at = {"before_backward": f"if (attempt, step) == (0, 10): {USED}; die()"}
    launcher = with_tmpfs_at("/dev/shm", size="40m")
    job.train("--ft-snapshot-budget", 100, at=LARGE | at, launcher=launcher, save_every=None).finish()
    assert job.outcome == clean_outcome(at=LARGE)
    assert [(step > 1, origin) for step, origin in resumes(job)] == [(True, "snapshot")]
    assert (job.stderr.count("Only one snapshot fits"), {each["mb"] for each in job.notes("used")}) == (1, {11})
    assert ft.load_checkpoint(job.checkpoints)["model"]["1.num_batches_tracked"] == 24


def test_with_room_for_only_some_ranks_snapshots_none_keeps_its_own(job):
    at = {"before_backward": f"if step == 12: {USED}"}
    job.train(at=LARGE | at, launcher=with_tmpfs_at("/dev/shm", size="16m")).finish()
    assert [each["mb"] for each in job.notes("used")] == [0, 0]
    assert [each["step"] for each in job.events("saved")] == [5, 10, 15, 20, 24]


@pytest.mark.parametrize(("size", "is_there"), [("200m", True), pytest.param("90m", False, marks=pytest.mark.long)])
def test_the_rescue_gets_its_memory_before_a_fault_unless_a_snapshot_needs_that(job, size, is_there):
    at = {
        "net": "net.register_parameter('large', nn.Parameter(torch.zeros(1_500_000)))",  # 18 MB with its moments
        "before_backward": "loss = loss + net.large.sum()\n"
        "if (attempt, step) == (0, 3):\n"
        " [each.join() for each in threading.enumerate() if each.name == 'ft-preallocate']; dist.barrier()\n"
        " note('rescue', mb=os.fstat(run._session._saver.pool.rescue.fd).st_blocks >> 11)\n"
        " dist.barrier(); rank or die()",
    }
    launcher = with_tmpfs_at("/dev/shm", size=size)
    job.train(*RESCUE_ONLY, at=at, launcher=launcher, epochs=1, batches=4).finish()
    assert ({each["mb"] for each in job.notes("rescue")}, resumes(job)) == ({17 * is_there}, [(2, "rescued")])


def test_memory_is_pinned_only_by_the_thread_that_trains(job):
    """On any other, it would break a CUDA graph that the script is capturing."""
    pin = "from ft_worker.snapshot.device import Device\n"
    pin += "Device.pin = lambda *_: note('pinned', thread=threading.current_thread().name) or int"
    job.train(at=LARGE | {"start": pin}, ranks=1).finish()
    assert [each["thread"] for each in job.notes("pinned")] == ["MainThread"] * 2
