"""Resume is bit-exact at any world size, and goes on at another."""

import pytest
import torch

import ft_worker as ft
from support.harness import ROOT

JOBS = ROOT / "tests" / "jobs"
KINDS = ["ddp", "fsdp2", "fsdp1", "fsdp1-orig"]


def tensors_of(folder):
    state = ft.load_checkpoint(folder)
    return state["model"], state["optimizer"]["state"]


def test_three_ranks_resume_to_the_same_bits_however_ddp_is_set_up(job):
    """With two optimizers, a frozen and an unused parameter, and three random streams that differ by rank."""
    variants = ["one bucket", "buckets", "no_sync", "gradient_as_bucket_view", "static_graph", "find_unused_parameters"]
    variants += ["scaler", "compile"]
    job.start(JOBS / "variants.py", *variants, ranks=3).finish()
    assert sorted(job.stdout.splitlines()) == sorted(f"{each}: True" for each in variants * 3)
    assert "exact" not in job.stderr


def test_ddp_and_fsdp_resume_exact_after_a_kill_and_on_another_number_of_ranks(job):
    job.start(JOBS / "sharded.py", "clean", 0, "no", *KINDS).finish()
    job.start("--ft-snapshot-budget", 100, JOBS / "sharded.py", "killed", 0, "kill", *KINDS).finish()
    assert sum(each["origin"] == "snapshot" for each in job.events("resumed")) == len(KINDS)
    for ranks, until in ((2, 3), (1, 7), (3, 0)):
        job.start(JOBS / "sharded.py", "moved", until, "no", *KINDS, ranks=ranks).finish()
    assert job.stderr.count("a resume is not exact: it was saved by 1 ranks, and this job has 3") == 1
    assert "global batch" not in job.stderr
    for kind in KINDS:
        clean, killed, moved = (tensors_of(job.folder / f"{name}-{kind}") for name in ("clean", "killed", "moved"))
        assert clean[0]["0.weight"].shape == (37, 5)
        torch.testing.assert_close(killed, clean, rtol=0, atol=0)
        torch.testing.assert_close(moved, clean, rtol=1e-4, atol=1e-5)
        for epoch in (0, 1):
            assert sorted(each for note in job.notes(f"moved-{kind}", epoch=epoch) for each in note["ids"]) == list(
                range(60)
            )


def test_a_changed_global_batch_is_named_and_a_sharded_optimizer_is_refused(job, make_job):
    job.env["BATCH"] = "3"
    for ranks, until in ((2, 3), (1, 0)):
        job.start(JOBS / "sharded.py", "moved", until, "no", "ddp", ranks=ranks).finish()
    assert job.stderr.count("the global batch has changed from 6 to 3 samples") == 1

    zero = "from torch.distributed.optim import ZeroRedundancyOptimizer as Zero\n"
    zero += "optimizer = Zero(net.parameters(), torch.optim.Adam)"
    other = make_job("zero").train(at={"optimizer": zero}).finish()
    assert (
        "needs the 2 ranks that saved it, and this job has 1"
        in other.train(at={"optimizer": zero}, ranks=1).finish(93).stderr
    )


@pytest.mark.parametrize("has_leftovers", [False, True])
def test_a_fresh_adam_gets_its_moments_and_counters_back(tmp_path, has_leftovers):
    def make():
        used, unused, frozen = (torch.nn.Parameter(torch.ones(2), requires_grad=each) for each in (True, True, False))
        return used, torch.optim.Adam([frozen, unused, used])

    used, optimizer = make()
    with ft.Run(tmp_path, {"optimizer": optimizer}) as run:
        for _ in run.steps(3):
            used.square().sum().backward()
            optimizer.step()
    used, fresh = make()
    used.grad = torch.ones(2) if has_leftovers else None
    with ft.Run(tmp_path, {"optimizer": fresh}):
        assert list(fresh.state) == [used]
        torch.testing.assert_close(fresh.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


class Wide(torch.optim.Optimizer):
    """Its state has types of its own, whatever the weights' is."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for each in self.param_groups[0]["params"]:
            self.state[each] = {"sums": [each.grad.float() / 3], "count": torch.tensor(257)}


@pytest.mark.parametrize("kind", [Wide, torch.optim.NAdam])
def test_an_optimizers_state_is_not_rounded_to_the_type_of_its_weights(tmp_path, kind):
    weights = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    with ft.Run(tmp_path, {"optimizer": (optimizer := kind([weights]))}) as run:
        for _ in run.steps(1):
            weights.sum().backward()
            optimizer.step()
    with ft.Run(tmp_path, {"optimizer": (fresh := kind([weights]))}):
        torch.testing.assert_close(fresh.state[weights], optimizer.state[weights], rtol=0, atol=0)
    weights = torch.nn.Parameter(torch.ones(2))  # the script has changed to float32
    with ft.Run(tmp_path, {"optimizer": (wider := kind([weights]))}):
        weights.sum().backward()
        wider.step()


def test_an_optimizers_state_follows_weights_whose_type_the_script_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("FT_RESUME_ANYWAY", "1")  # the second Run stands for another launch
    for dtype in torch.float32, torch.bfloat16:
        model = torch.nn.Linear(1, 1, dtype=dtype)
        with ft.Run(tmp_path, {"optimizer": (optimizer := Wide(model.parameters())), "model": model}) as run:
            for _ in run.steps(1):
                model.weight.grad, model.bias.grad = torch.ones(1, 1), torch.ones(1)
                optimizer.step()
        assert optimizer.state[model.bias]["sums"][0].dtype == dtype
