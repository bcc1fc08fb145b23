"""State is read straight into live tensors, unless that could give another result than loading a copy."""

import weakref

import pytest
import torch
from torch import nn

import ft_worker as ft
from ft_worker.state.saved import SavedTensor


def resumed(folder, make, change):
    """Return the state that was saved after `change`, and a new one that has resumed from it."""
    with ft.Run(folder, saved := make()), torch.no_grad():
        change(saved)
    with ft.Run(folder, fresh := make()):
        return saved, fresh


def randomize(state):
    for each in state["model"].state_dict().values():
        each.copy_(100 * torch.rand(each.shape))


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_a_model_is_read_into_its_own_tensors_tied_ones_too(tmp_path, monkeypatch):
    def make():
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
        model[2].weight = model[0].weight
        return {"model": model}

    targets, read_into = [], SavedTensor.read_into
    monkeypatch.setattr(SavedTensor, "read_into", lambda self, each: (targets.append(each), read_into(self, each)))
    saved, fresh = resumed(tmp_path, make, randomize)
    assert_same(saved["model"], fresh["model"])
    assert [each.data_ptr() for each in targets] == [each.data_ptr() for each in fresh["model"].state_dict().values()]


class Histogram:
    def __init__(self):
        self.counts = torch.zeros(1000)

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts.zero_().add_(state["counts"])


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32])
def test_a_mask_that_is_cleared_before_it_loads_gets_its_state_whatever_its_sum(tmp_path, dtype):
    def make():
        (mask := Histogram()).counts = torch.zeros(32, 32, dtype=dtype).t()
        return {"mask": mask}

    saved, fresh = resumed(tmp_path, make, lambda state: state["mask"].counts[:16].fill_(1))
    assert_same(saved["mask"], fresh["mask"])


def test_an_average_that_begins_as_the_parameters_does_not_overwrite_them(tmp_path):
    def make():
        return {"model": (model := nn.Linear(2, 2)), "average": dict(model.named_parameters())}

    def change(state):
        state["average"].update({key: each / 2 for key, each in state["average"].items()})

    saved, fresh = resumed(tmp_path, make, change)
    assert_same(saved["model"], fresh["model"])
    torch.testing.assert_close(saved["average"], fresh["average"], rtol=0, atol=0)


class Holder:
    def __init__(self, batch):
        self.batch = batch

    def state_dict(self):
        return {"batch": self.batch}

    def load_state_dict(self, state):
        self.batch = state["batch"]


class Anchored(torch.optim.Optimizer):
    def __init__(self, batch):
        super().__init__([weight := nn.Parameter(torch.zeros(4))], {})
        self.state[weight] = {"batch": batch}

    def step(self):
        pass


@pytest.mark.parametrize(
    ("make", "values_of"),
    [
        (lambda batch: {"batch": batch}, lambda each: each),
        (Holder, vars),
        (Anchored, lambda each: next(iter(each.state.values()))),
    ],
)
@pytest.mark.parametrize("rows", [4, 8])
def test_state_that_begins_as_the_scripts_data_does_not_overwrite_them(tmp_path, make, values_of, rows):
    data = torch.arange(float(rows))
    _, fresh = resumed(
        tmp_path,
        lambda: {"ahead": make(data if rows == 4 else data[:4])},
        lambda state: values_of(state["ahead"]).update(batch=torch.full((4,), -1.0)),
    )
    assert (data.tolist(), values_of(fresh["ahead"])["batch"].tolist()) == ([*range(rows)], [-1] * 4)


def test_a_dicts_old_tensors_are_freed_before_its_new_ones_are_read(tmp_path, monkeypatch):
    old, were_alive, read_into = [], [], SavedTensor.read_into

    def make():
        old.append(weakref.ref(tensor := torch.ones(9)))
        return {"large": {"tensor": tensor}}

    monkeypatch.setattr(SavedTensor, "read_into", lambda *each: (were_alive.append(old[1]()), read_into(*each)))
    resumed(tmp_path, make, lambda state: state["large"]["tensor"].add_(1))
    assert were_alive == [None]


class Resetting(nn.Linear):
    def load_state_dict(self, state):
        self.reset_parameters()
        super().load_state_dict(state)


def with_resetting_hook():
    (model := nn.Sequential(nn.Linear(2, 2)))[0].register_load_state_dict_pre_hook(lambda it, *_: it.reset_parameters())
    return model


@pytest.mark.parametrize("make", [Histogram, lambda: Resetting(2, 2), with_resetting_hook])
def test_an_object_that_clears_its_tensors_before_it_loads_gets_its_state(tmp_path, make):
    def change(state):
        for each in state["it"].state_dict().values():
            each.view(-1)[-1] += 7

    saved, fresh = resumed(tmp_path, lambda: {"it": make()}, change)
    assert_same(saved["it"], fresh["it"])


class KeepsItsBest(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.best = self.weight.data

    def get_extra_state(self):
        return self.best

    def set_extra_state(self, state):
        self.best = state


def test_extra_state_that_begins_as_a_view_of_a_weight_does_not_overwrite_it(tmp_path):
    def change(state):
        state["model"].best = torch.rand(2, 2)

    saved, fresh = resumed(tmp_path, lambda: {"model": KeepsItsBest()}, change)
    assert_same(saved["model"], fresh["model"])


def test_extra_state_that_begins_as_a_constant_of_the_script_does_not_overwrite_it(tmp_path):
    def make():
        (model := KeepsItsBest()).best = constant
        return {"model": model}

    constant = torch.ones(2, 2)
    saved, fresh = resumed(tmp_path, make, lambda state: setattr(state["model"], "best", torch.rand(2, 2)))
    assert_same(saved["model"], fresh["model"])
    assert constant.eq(1).all()


class OwnAdam(torch.optim.Adam):
    def step(self):
        super().step()


class Wrapper:
    def __init__(self, *args, **kwargs):
        self.inner = torch.optim.Adam(*args, **kwargs)

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize("kind", [torch.optim.Adam, OwnAdam, Wrapper])
def test_a_fused_optimizer_goes_on_exactly_with_channels_last_weights(tmp_path, kind):
    def train(folder, steps):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        optimizer = kind(model.parameters(), 0.1, fused=True)
        with ft.Run(folder, {"model": model, "optimizer": optimizer}) as run:
            for _ in run.steps(steps):
                optimizer.zero_grad()
                model(torch.rand(1, 3, 4, 4)).square().sum().backward()
                optimizer.step()
        return model

    train(tmp_path / "stopped", 2)
    assert_same(train(tmp_path / "stopped", 4), train(tmp_path / "clean", 4))


@pytest.mark.gpu
def test_a_new_optimizers_state_is_made_on_the_device_of_its_weights(tmp_path):
    def make():
        model = nn.Linear(4, 4, device="cuda")
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    with ft.Run(tmp_path, saved := make()) as run:
        for _ in run.steps(1):
            saved["model"](torch.ones(4, device="cuda")).sum().backward()
            saved["optimizer"].step()
    fresh, given = make(), []
    fresh["optimizer"].register_load_state_dict_pre_hook(lambda _, state: given.append(state["state"][0]))
    with ft.Run(tmp_path, fresh):
        assert (given[0]["exp_avg"].device.type, given[0]["step"].device.type) == ("cuda", "cpu")
        assert_same(saved["model"], fresh["model"])
        torch.testing.assert_close(*(each["optimizer"].state_dict()["state"] for each in (saved, fresh)))
