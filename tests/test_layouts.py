"""What a rank saved is what it gets back, and what cannot be kept whole is refused."""

import pytest
import torch
from torch import nn

import ft_worker as ft
from ft_supervisor.ctl.checkpoints import export
from ft_worker.state.placement import Replicas
from ft_worker.state.stateful import OptimizerStateful
from support.harness import ROOT

MASTERS = {
    "optimizer": "masters = [each.detach().double().requires_grad_() for each in net.parameters()]\n"
    "optimizer = torch.optim.AdamW(masters, 0.01); scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)",
    "after_backward": "for master, each in zip(masters, net.parameters()): master.grad = each.grad.double()",
    "after_step": "for master, each in zip(masters, net.parameters()): each.data.copy_(master); each.grad = None",
}


def train_masters(path, steps):
    torch.manual_seed(0)
    model = nn.Linear(4, 1).bfloat16()
    masters = [each.detach().float().requires_grad_() for each in model.parameters()]
    optimizer = torch.optim.Adam(masters, 0.1)
    with ft.Run(path, {"model": model, "optimizer": optimizer}) as run:
        for _ in run.steps(steps):
            for master in masters:
                master.grad = torch.rand_like(master)
            optimizer.step()
            for master, each in zip(masters, model.parameters(), strict=True):
                each.data.copy_(master)
    return masters


def test_meshes_over_all_ranks_resume_and_sub_meshes_and_a_pipelines_export_are_refused(job):
    job.start("--max-restarts", 0, ROOT / "tests" / "jobs" / "layouts.py", ranks=4).finish()
    assert [each["origin"] for each in job.events("resumed")][-1] == "snapshot"


def test_master_weights_come_back_from_memory(job, clean_outcome):
    job.train(at=MASTERS | {"before_backward": "if (rank, attempt, step) == (1, 0, 8): die()"}).finish()
    assert job.outcome == clean_outcome(at=MASTERS)
    assert [each["origin"] for each in job.events("resumed")] == ["snapshot"]


def test_master_weights_come_back_from_disk(tmp_path):
    train_masters(tmp_path / "stopped", 3)
    resumed, clean = train_masters(tmp_path / "stopped", 6), train_masters(tmp_path / "clean", 6)
    torch.testing.assert_close(resumed, clean, rtol=0, atol=0)


def test_master_weights_that_a_checkpoint_lacks_start_from_its_weights(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(OptimizerStateful, "loose", lambda _: {})
        train_masters(tmp_path / "older", 3)
    resumed, clean = train_masters(tmp_path / "older", 6), train_masters(tmp_path / "clean", 6)
    torch.testing.assert_close(resumed, clean, rtol=0, atol=0.01)
    assert "is not exact: the checkpoint lacks 2 tensors" in capsys.readouterr().err


class Holder:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.state_dict, self.load_state_dict = optimizer.state_dict, optimizer.load_state_dict


@pytest.mark.parametrize("wrap", [lambda each: each, Holder])
def test_a_stepped_tensor_comes_back_although_others_began_as_views_of_it(tmp_path, wrap):
    def train(path, steps):
        torch.manual_seed(0)
        model = nn.Linear(4, 1, bias=False)
        optimizer, first = torch.optim.Adam([master := model.weight.detach()], 0.1), {"weight": master.detach()}
        with ft.Run(path, {"model": model, "optimizer": wrap(optimizer), "first": first}) as run:
            for _ in run.steps(steps):
                model.weight.data, first["weight"], master.grad = master.sign(), master.clone(), torch.rand(1, 4)
                optimizer.step()
        return master, model.weight, first

    train(tmp_path / "stopped", 3)
    torch.testing.assert_close(train(tmp_path / "stopped", 6), train(tmp_path / "clean", 6), rtol=0, atol=0)


def test_weights_that_the_state_holds_are_not_saved_twice(tmp_path):
    model, scale = nn.Linear(4, 1), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([*model.parameters(), scale])
    with ft.Run(tmp_path, {"model": model, "more": {"scale": scale}, "optimizer": optimizer}):
        pass
    assert set(ft.load_checkpoint(tmp_path)["optimizer"]) == {"state", "param_groups"}


def test_one_changed_element_of_a_large_parameter_tells_it_from_a_replica():
    replicas = Replicas([weight := torch.ones(1 << 23, dtype=torch.bfloat16)], [])
    before, weight[1_234_567] = replicas.digests(), 2
    assert replicas.digests() != before


@pytest.mark.parametrize(("name", "base"), [("DeepSpeedEngine", nn.Module), ("DeepSpeedOptimizer", object)])
def test_deepspeeds_engine_and_optimizer_are_refused(tmp_path, name, base):
    members = {"__module__": "deepspeed.runtime", "state_dict": dict, "load_state_dict": print}
    owner = type("Derived", (type(name, (base,), members),), {})()
    with pytest.raises(ft.CheckpointError, match=r"engine\.save_checkpoint"), ft.Run(tmp_path, {"engine": owner}):
        pass


def test_no_export_holds_the_command_line_that_an_adapter_has_stored(tmp_path):
    about = {"model": "Net", "numbers": {}, "command": "train.py --token=SECRET"}
    with ft.Run(tmp_path / "checkpoints", {"about": about}):
        pass
    for only in None, "about":
        export(tmp_path / "checkpoints", tmp_path / "state.pt", only, None)
        assert b"SECRET" not in (tmp_path / "state.pt").read_bytes()
