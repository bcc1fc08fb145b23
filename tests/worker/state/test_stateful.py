"""What a rank saved is what it gets back, and what cannot be kept whole is refused."""

import pytest
import torch
from torch import nn

import ft_worker as ft
from ft_supervisor.ctl.export import export
from ft_worker.state.stateful import OptimizerStateful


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


def test_master_weights_come_back_from_disk(tmp_path):
    train_masters(tmp_path / "stopped", 3)
    resumed, clean = train_masters(tmp_path / "stopped", 6), train_masters(tmp_path / "clean", 6)
    torch.testing.assert_close(resumed, clean, rtol=0, atol=0)


def test_master_weights_that_a_checkpoint_lacks_start_from_its_weights(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(OptimizerStateful, "extra_parameters", lambda _: {})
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
