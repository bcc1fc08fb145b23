"""Groups that are added, layers that are unfrozen and schedulers in schedulers resume exactly under `Run`."""

import contextlib

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import ft_worker as ft

X = torch.arange(32.0).reshape(4, 4, 2).sin()


def halving(step):
    return 0.5**step


class WarmUpThen(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, later):
        self.later, self.shape = later, lambda step: (step + 1) / 2
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [rate * self.shape(self.last_epoch) for rate in self.base_lrs]
        self.later.step()
        return self.later.get_last_lr()


class Forgetful:
    """It is none of torch's, and does not save the scheduler in it."""

    def __init__(self, optimizer, inner):
        self.optimizer, self.inner = optimizer, {"it": inner}

    def step(self):
        self.inner["it"].step()

    def state_dict(self):
        return {"optimizer": self.optimizer}

    def load_state_dict(self, state):
        vars(self).update(state)


class SharesGroups(torch.optim.Optimizer):
    """Like timm's Lookahead, it inherits `add_param_group`."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults, self.state = inner, inner.param_groups, inner.defaults, {}

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()


def wrapped(optimizer):
    return WarmUpThen(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 12))


def train(folder, dies_at=None, at_epoch=None, at_step=None, schedule=None, is_in_state=True, wrap=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    model[:2].requires_grad_(False).eval()
    optimizer = torch.optim.Adam(model[2].named_parameters(), 0.1)
    scheduler = (schedule or (lambda each: lr_scheduler.LambdaLR(each, lambda step: 0.9**step)))(optimizer)
    optimizer = wrap(optimizer) if wrap else optimizer
    state = {"model": model, "optimizer": optimizer} | ({"scheduler": scheduler} if is_in_state else {})

    def unfreeze(function=halving, parameters=None):
        model[:2].requires_grad_(True).train()
        model[2].bias.requires_grad_(False)
        optimizer.add_param_group({"params": parameters or model[:2].named_parameters(), "lr": 0.01})
        scheduler.base_lrs.append(0.01)
        scheduler.lr_lambdas.append(function)

    with ft.Run(folder, state, save_every=dies_at) as run:
        for epoch in run.epochs(3):
            if at_epoch:
                at_epoch(epoch, run.step, optimizer, unfreeze)
            for x in run.batches(X):
                if run.step == dies_at:
                    raise InterruptedError
                if at_step:
                    at_step(run.step, unfreeze)
                optimizer.zero_grad()
                model(x).square().sum().backward()
                optimizer.step()
                scheduler.step()
    return [each.tolist() for each in model.state_dict().values()], [each["lr"] for each in optimizer.param_groups]


def check_resumes(tmp_path, steps, **options):
    for step in steps:
        with contextlib.suppress(InterruptedError):
            train(tmp_path / "broken", step, **options)
    found = train(tmp_path / "broken", **options)
    assert found == train(tmp_path / "clean", **options)
    return found


GUARDS = {
    "epoch": {"at_epoch": lambda epoch, _step, _optimizer, add: epoch == 1 and add()},
    "step": {"at_step": lambda step, add: step == 5 and add(lambda step: 0.9**step)},
    "length": {"at_epoch": lambda epoch, _step, optimizer, add: epoch and len(optimizer.param_groups) == 1 and add()},
    "step and length": {"at_epoch": lambda _, step, optimizer, add: step > 1 == len(optimizer.param_groups) and add()},
}


@pytest.mark.slow
@pytest.mark.parametrize("steps", [(2, 6, 9), pytest.param(range(1, 12), marks=pytest.mark.long)], ids=["some", "all"])
@pytest.mark.parametrize("guard", [pytest.param(each, marks=[pytest.mark.long] * (each != "epoch")) for each in GUARDS])
def test_a_group_that_is_added_resumes_at_any_step(tmp_path, guard, steps):
    assert len(check_resumes(tmp_path, steps, **GUARDS[guard])[1]) == 2
    assert "add_param_group" not in vars(torch.optim.Adam)


@pytest.mark.long
def test_a_group_that_is_added_to_a_wrapper_resumes(tmp_path):
    before = torch.optim.Optimizer.add_param_group
    assert len(check_resumes(tmp_path, (2, 6, 9), wrap=SharesGroups, **GUARDS["epoch"])[1]) == 2
    assert torch.optim.Optimizer.add_param_group is before


@pytest.mark.parametrize(
    ("added", "cause"),
    [
        ({"parameters": [("new", nn.Parameter(torch.ones(1)))]}, "a parameter that the state did not have"),
        ({"function": lambda _: 2.0}, "a function that is not at the top level"),
    ],
)
def test_a_group_that_a_restart_could_not_find_is_refused_before_it_is_saved(tmp_path, added, cause):
    with pytest.raises(ft.CheckpointError, match=cause):
        train(tmp_path, at_step=lambda step, add: step == 1 and add(**added))


def test_a_scheduler_that_is_made_for_the_new_group_is_refused(tmp_path):
    made = []

    def at_epoch(epoch, _step, optimizer, add):
        if epoch == 1:
            add()
            made.append(lr_scheduler.StepLR(optimizer, 1))

    with pytest.raises(ft.CheckpointError, match="makes its StepLR inside Run"):
        train(tmp_path, at_epoch=at_epoch)


NESTED = {
    "home-made": wrapped,
    "forgetful": lambda each: Forgetful(each, wrapped(each)),
    "sequential": lambda each: lr_scheduler.SequentialLR(each, [wrapped(each), lr_scheduler.LinearLR(each)], [6]),
    "chained": lambda each: lr_scheduler.ChainedScheduler([wrapped(each), lr_scheduler.StepLR(each, 3)]),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "is_in_state"),
    [
        ("forgetful", True),
        *(
            pytest.param(each, is_in, marks=pytest.mark.long)
            for each in NESTED
            if each != "forgetful"
            for is_in in (True, False)
        ),
    ],
)
def test_a_scheduler_inside_another_resumes(tmp_path, kind, is_in_state):
    check_resumes(tmp_path, (5, 9), schedule=NESTED[kind], is_in_state=is_in_state)
