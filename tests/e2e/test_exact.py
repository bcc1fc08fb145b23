"""A resume is bit-exact in any parallel layout and at any world size, and goes on at another."""

import pytest
import torch

import ft_worker as ft
from support.harness import JOBS


def tensors_of(folder):
    state = ft.load_checkpoint(folder)
    return state["model"], state["optimizer"]["state"]


@pytest.mark.parametrize(
    "variants",
    [
        ["buckets", "no_sync", "find_unused_parameters", "scaler"],
        ["one bucket", "gradient_as_bucket_view", "static_graph", "compile"],
    ],
    ids="+".join,
)
def test_three_ranks_resume_to_the_same_bits_however_ddp_is_set_up(job, variants):
    """With two optimizers, a frozen and an unused parameter, and three random streams that differ by rank."""
    job.start(JOBS / "variants.py", *variants, ranks=3).finish()
    assert sorted(job.stdout.splitlines()) == sorted(f"{each}: True" for each in variants * 3)
    assert "exact" not in job.stderr


@pytest.mark.parametrize(
    "kinds", [["fsdp2", "fsdp1"], pytest.param(["ddp", "fsdp1-orig"], marks=pytest.mark.long)], ids="+".join
)
def test_ddp_and_fsdp_resume_exact_after_a_kill_and_on_another_number_of_ranks(job, kinds):
    job.start(JOBS / "sharded.py", "clean", 0, "no", *kinds).finish()
    job.start("--ft-snapshot-budget", 100, JOBS / "sharded.py", "killed", 0, "kill", *kinds).finish()
    assert sum(each["origin"] == "snapshot" for each in job.events("resumed")) == len(kinds)
    for ranks, until in ((2, 3), (1, 7), (3, 0)):
        job.start(JOBS / "sharded.py", "moved", until, "no", *kinds, ranks=ranks).finish()
    assert job.stderr.count("a resume is not exact: it was saved by 1 ranks, and this job has 3") == 1
    assert "global batch" not in job.stderr
    for kind in kinds:
        clean, killed, moved = (tensors_of(job.folder / f"{name}-{kind}") for name in ("clean", "killed", "moved"))
        assert clean[0]["0.weight"].shape == (37, 5)
        torch.testing.assert_close(killed, clean, rtol=0, atol=0)
        torch.testing.assert_close(moved, clean, rtol=1e-4, atol=1e-5)
        for epoch in (0, 1):
            assert sorted(each for note in job.notes(f"moved-{kind}", epoch=epoch) for each in note["ids"]) == list(
                range(60)
            )


def test_a_changed_global_batch_is_named(job):
    job.env["BATCH"] = "3"
    for ranks, until in ((2, 3), (1, 0)):
        job.start(JOBS / "sharded.py", "moved", until, "no", "ddp", ranks=ranks).finish()
    assert job.stderr.count("the global batch has changed from 6 to 3 samples") == 1


MASTERS = {
    "optimizer": "masters = [each.detach().double().requires_grad_() for each in net.parameters()]\n"
    "optimizer = torch.optim.AdamW(masters, 0.01); scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)",
    "after_backward": "for master, each in zip(masters, net.parameters()): master.grad = each.grad.double()",
    "after_step": "for master, each in zip(masters, net.parameters()): each.data.copy_(master); each.grad = None",
}


def test_meshes_over_all_ranks_resume_and_sub_meshes_and_a_pipelines_export_are_refused(job):
    job.start("--max-restarts", 0, JOBS / "layouts.py", ranks=4).finish()
    assert [each["origin"] for each in job.events("resumed")][-1] == "snapshot"


def test_master_weights_come_back_from_memory(job, clean_outcome):
    job.train(at=MASTERS | {"before_backward": "if (rank, attempt, step) == (1, 0, 8): die()"}).finish()
    assert job.outcome == clean_outcome(at=MASTERS)
    assert [each["origin"] for each in job.events("resumed")] == ["snapshot"]
