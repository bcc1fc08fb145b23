"""An optimizer that wraps others resumes exactly, whatever its own state dict leaves out."""

import pytest
import torch
from torch import nn
from torch.optim import Adam, Optimizer

import ft_worker as ft
from ft_worker.state import wrappers
from jobs.wrapping import Lookahead, Noam, Sam, Several, SignsAndAdam

KINDS = {
    "Lookahead": lambda some: Lookahead(Adam(some, 0.01)),
    "SAM": lambda some: Sam(some, Adam, lr=0.01),
    "Lookahead around SAM": lambda some: Lookahead(Sam(some, Adam, lr=0.01)),
    "Noam": lambda some: Noam(Adam(some)),
    "several": lambda some: Several(Adam(some[:2], 0.01), Lookahead(Adam(some[2:], 0.01))),
    "its own weights": SignsAndAdam,
}


def train(folder, make, stops, named=lambda optimizer: {"optimizer": optimizer}):
    """Each launch but the first draws other weights, which the state must replace."""
    for seed, stop in enumerate(stops):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        optimizer = make(list(model.parameters()))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8) if isinstance(optimizer, Optimizer) else None
        with ft.Run(folder, {"model": model, **named(optimizer)}) as run:
            for _ in run.steps(stop):
                batch = torch.rand(5, 3)
                optimizer.zero_grad()
                optimizer.step(torch.enable_grad()(lambda model=model, x=batch: model(x).square().sum().backward()))
                scheduler and scheduler.step()
        assert run.step == stop
    return torch.cat([each.detach().flatten() for each in model.parameters()]).tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrapper_resumes_exactly_with_its_scheduler(tmp_path, kind):
    assert train(tmp_path / "stopped", KINDS[kind], [2, 4, 8]) == train(tmp_path / "clean", KINDS[kind], [8])


@pytest.mark.parametrize("named", [lambda it: {"inner": it.optimizer}, lambda it: {"outer": it, "inner": it.optimizer}])
def test_the_state_may_name_the_inner_optimizer(tmp_path, named):
    make = KINDS["Lookahead"]
    assert train(tmp_path / "stopped", make, [4, 8], named) == train(tmp_path / "clean", make, [8])


def test_steps_are_those_of_the_inner_optimizer(tmp_path):
    model = nn.Linear(3, 1)
    optimizer = Noam(Adam(model.parameters()))
    with ft.Run(tmp_path, {"model": model, "optimizer": optimizer}) as run:
        for _ in run.epochs(1):
            for number in run.batches(range(6)):
                model(torch.ones(3)).backward()
                if number % 2:
                    optimizer.step(None)
                    optimizer.zero_grad()
    assert run.step == 3


def test_a_checkpoint_with_the_wrappers_own_state_dict_still_resumes(tmp_path, monkeypatch):
    class Whole(Optimizer):
        def __init__(self, parameters):
            self.inner = Adam(parameters, 0.01)
            super().__init__(parameters, self.inner.defaults)
            self.param_groups, self.state = self.inner.param_groups, self.inner.state

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.inner.param_groups, self.inner.state = self.param_groups, self.state

        def step(self, closure):
            self.inner.step(closure)

    with monkeypatch.context() as patch:  # as in releases that did not look inside
        patch.setattr(wrappers, "held_by", lambda _: {})
        train(tmp_path / "stopped", Whole, [4])
    assert train(tmp_path / "stopped", Whole, [8]) == train(tmp_path / "clean", Whole, [8])


def test_a_step_that_calls_its_base_classes_counts_once(tmp_path):
    class Subclass(torch.optim.SGD):
        def step(self):
            super().step()

    model = torch.nn.Linear(1, 1)
    torch.optim.SGD(model.parameters())  # torch gives a class's `step` its hooks when the first instance is made
    with ft.Run(tmp_path, {"model": model, "optimizer": (optimizer := Subclass(model.parameters()))}) as run:
        for _ in run.steps(3):
            optimizer.step()
    assert run.step == 3
