"""Replicas that differ: silent corruption is undone, and a difference that the script means is kept."""

import pytest

from support.harness import DISK_ONLY, TORCHRUN

LARGE = {"net": "net.register_parameter('large', nn.Parameter(torch.ones(3_000_000), requires_grad=False))"}
WEIGHT, MOMENT = "net[0].weight", "optimizer.state[net[0].weight]['exp_avg_sq']"
NO_SYNC = {
    "after_step": "model.require_backward_grad_sync = step < 7\n"
    "if step > 7 and step % 4 == 0:\n"
    " for each in net.parameters(): dist.all_reduce(each.data); each.data /= dist.get_world_size()"
}
POST_LOCAL = {
    "optimizer": "from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local\n"
    "from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager\n"
    "model.register_comm_hook(local.PostLocalSGDState(None, None, 7, False), local.post_localSGD_hook)\n"
    "averager = PeriodicModelAverager(period=4, warmup_steps=7)",
    "after_step": "for each in net.parameters(): each.grad = torch.zeros_like(each)  # or it is not averaged\n"
    "averager.average_parameters(model.parameters()); optimizer.zero_grad()",
}
EDITS = {"after_step": "if step == 8 and rank == 1: net[0].weight.data[-1, -1] += 1"}


def flip(tensor, step, rank=1, attempt=0):
    """The last element is beyond the quick digest."""
    bits = f"{tensor}.data.view(-1).view(torch.int32)"
    return f"if (rank, attempt, step) == ({rank}, {attempt}, {step}): {bits}[-1] ^= 1 << 12\n"


def kill(*places):
    return {"after_backward": f"if (rank, attempt, step) in {places}: die()"}


def rollbacks(job):
    return [(each["cause"], each["rank"]) for each in job.events("rolled_back")]


def test_a_flipped_bit_is_undone_and_its_rank_is_named(job, clean_outcome):
    job.train("--max-restarts", 0, at={"after_step": flip(MOMENT, 13)}, ranks=3, save_every=None)
    assert job.finish().outcome == clean_outcome(ranks=3)
    assert rollbacks(job) == [("replicas", 1)]
    assert [each["rank"] for each in job.events("passing_fault")] == [1]
    assert "between rank 1 and the others in the" in job.stderr and "of 'model.0.weight'" in job.stderr
    assert [(each["origin"], 1 <= each["step"] < 13) for each in job.events("resumed")] == [("snapshot", True)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("tensor", "step", "flags", "setup"),
    [(WEIGHT, 13, DISK_ONLY, {}), (WEIGHT, 24, (), {}), ("net.large", 13, (), LARGE)],
    ids=["from disk", "in the last step", "in a large tensor"],
)
def test_no_checkpoint_has_a_flipped_bit(job, clean_outcome, tensor, step, flags, setup):
    job.train(*flags, at=setup | {"after_step": flip(tensor, step)}, save_every=4 if step == 24 else 5)
    assert job.finish().outcome == clean_outcome(at=setup)
    assert rollbacks(job) == [("replicas", None)]
    assert job.events("resumed")[0]["step"] in range(10, step)


@pytest.mark.long
def test_a_second_flip_after_a_clean_replay_is_undone_too(job, clean_outcome):
    job.train(at={"after_step": flip(WEIGHT, 4) + flip(WEIGHT, 13, attempt=1)})
    assert job.finish().outcome == clean_outcome()
    assert len(rollbacks(job)) == 2


@pytest.mark.parametrize("victim", [1, pytest.param(0, marks=pytest.mark.long)])
def test_a_kill_before_the_comparison_does_not_hide_a_flipped_bit(job, clean_outcome, victim):
    job.train(at={"after_step": flip(MOMENT, 11)} | kill((victim, 0, 14), (victim, 1, 12)))
    assert job.finish().outcome == clean_outcome()


@pytest.mark.long
def test_a_difference_that_the_replay_repeats_is_kept_for_good(job, clean_outcome):
    job.train(at=EDITS | kill((0, 1, 18)))
    assert job.finish().outcome == clean_outcome(at=EDITS)
    assert len(rollbacks(job)) == job.stderr.count("so the script means it") == 1


@pytest.mark.long
def test_with_no_launcher_a_difference_is_named_and_the_job_goes_on(job):
    assert "ftctl rollback --to 5" in job.train(at=EDITS, launcher=TORCHRUN).finish().stderr


@pytest.mark.long
@pytest.mark.parametrize("at", [NO_SYNC, POST_LOCAL], ids=["no_sync", "post-local SGD"])
@pytest.mark.parametrize("flags", [(), DISK_ONLY], ids=["snapshots", "checkpoints"])
def test_local_steps_after_a_warm_up_resume_exactly_and_never_go_back(job, clean_outcome, at, flags):
    entered = {"entered": "if 'averager' not in dir(): model.require_backward_grad_sync = run.step < 7"}
    job.train(*flags, at=at | entered | kill((1, 0, 4), (0, 1, 10), (1, 2, 18)))
    assert job.finish().outcome == clean_outcome(at=at)
    assert not rollbacks(job)
    if not flags:  # between averagings, one rank may be steps ahead of the other
        resumed = [each["step"] for each in job.events("resumed")]
        assert all(step >= least for step, least in zip(resumed, (2, 6, 15), strict=True))


@pytest.mark.long
@pytest.mark.parametrize("kills", [(), ((0, 0, 8),)])
def test_a_flipped_bit_in_one_of_hsdps_copies_of_a_shard_is_undone(job, clean_outcome, kills):
    hybrid = {
        "net": "from torch.distributed.fsdp import fully_shard\n"
        "mesh = dist.device_mesh.init_device_mesh('cpu', (2, 2), mesh_dim_names=('copies', 'shards'))\n"
        "DistributedDataParallel = lambda net: fully_shard(net, mesh=mesh)",
        "end": "digest = lambda *all, old=digest: old(*(getattr(each, '_local_tensor', each) for each in all))",
    }
    at = {"after_step": flip("net[0].weight._local_tensor", 7, rank=3)} | kill(*kills)
    job.train("--ft-snapshot-budget", 100, at=hybrid | at, ranks=4, epochs=1)
    assert job.finish().outcome == clean_outcome(at=hybrid, ranks=4, epochs=1)
    assert kills or rollbacks(job) == [("replicas", None)]


@pytest.mark.long
def test_a_flipped_bit_on_another_node_is_undone(nodes, clean_outcome):
    nodes.will_train("--nnodes=2", at={"after_step": flip(WEIGHT, 13)}, save_every=None)
    first, second = nodes.begin("first", "second")
    second.finish()
    assert first.finish().outcome == clean_outcome()
    assert [each["origin"] for each in first.events("resumed")] == ["snapshot"]
