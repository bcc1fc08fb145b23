"""A launch with new settings for its optimizer or schedule goes on with them, from the step that it resumes."""

import argparse
import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import ft_worker as ft
from ft_worker.checkpoint.rollbacks import Rollback
from ft_worker.protocol import client, env_vars
from ft_worker.training import run_session

pytestmark = pytest.mark.slow

X = torch.arange(32.0).reshape(4, 4, 2).sin()


@pytest.fixture(autouse=True)
def each_line_again(monkeypatch):
    monkeypatch.setattr(client, "_noticed", set())


def train(folder, dies_at=None, schedule=None, after_step=None, epochs=3, head=None, kind=torch.optim.Adam, **settings):
    """Return the weights, and each group's settings in each step. `after_step` gets the step, the groups and `run`."""
    run_session._finished.clear()  # each call stands for a launch
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), **(head or {})}]
    optimizer = kind(groups, **{"lr": 0.1} | settings)
    state = {"model": model, "optimizer": optimizer, "log": (log := {"used": []})}
    state |= {"scheduler": schedule(optimizer)} if schedule else {}
    with contextlib.suppress(InterruptedError), ft.Run(folder, state, save_every=dies_at, keep=9) as run:
        for _ in run.epochs(epochs):
            for x in run.batches(X):
                if run.step == dies_at:
                    raise InterruptedError
                keys = "lr", "weight_decay", "betas", "momentum"
                log["used"].append(
                    [
                        [torch.as_tensor(each.get(key, 0), dtype=torch.double).tolist() for key in keys]
                        for each in optimizer.param_groups
                    ]
                )
                optimizer.zero_grad()
                model(x).square().sum().backward()
                optimizer.step()
                if schedule:
                    state["scheduler"].step(*[1.0] * isinstance(state["scheduler"], schedulers.ReduceLROnPlateau))
                if after_step and after_step(run.step, optimizer.param_groups, run):
                    return None
    return model[0].weight.tolist(), log["used"]


def rates(used, group=0):
    return [each[group][0] for each in used]


def made(kind, *arguments, **options):
    return {"schedule": lambda optimizer: kind(optimizer, *arguments, **options)}


def warm_up(steps):
    args = argparse.Namespace(warmup=steps, token="FAKE")
    return made(schedulers.LambdaLR, lambda step: min(1, (step + 1) / args.warmup))


def decay(step, *, power):
    return (step + 1) ** -power


class Decay:
    def __init__(self, power):
        self.power = power

    def __call__(self, step):
        return (step + 1) ** -self.power


class Noam:
    def __init__(self, optimizer, warmup):
        self.optimizer, self.warmup, self.count = optimizer, warmup, 0

    def step(self):
        self.count += 1
        for group in self.optimizer.param_groups:
            group["lr"] = min(self.count**-0.5, self.count * self.warmup**-1.5)

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)


def sequence(steps):
    def schedule(optimizer):
        both = [
            schedulers.LinearLR(optimizer, total_iters=steps),
            schedulers.CosineAnnealingWarmRestarts(optimizer, 2, 2),
        ]
        return schedulers.SequentialLR(optimizer, both, [steps])

    return {"schedule": schedule}


COSINE, PLATEAU = made(schedulers.CosineAnnealingLR, 20), made(schedulers.ReduceLROnPlateau, factor=0.5, patience=1)
# The settings before and after, and what the line says.
CHANGES = {
    "rate and length": (
        COSINE,
        made(schedulers.CosineAnnealingLR, 12) | {"lr": 0.01},
        "rate is 0.01, and was 0.1; T_max",
    ),
    "a closure": (warm_up(8), warm_up(10), "args.warmup in the function of scheduler 0 is 10, and was 8"),
    "the kind": (warm_up(8), sequence(2), "the scheduler is SequentialLR + LinearLR + Cos"),
    "rate": ({}, {"lr": 0.03}, "the learning rate is 0.03, and was 0.1"),
    "a tensor": (COSINE | {"lr": torch.tensor(0.5)}, COSINE | {"lr": torch.tensor(0.25)}, "rate is 0.25"),
    "one group": (
        COSINE,
        COSINE | {"head": {"lr": 0.2, "weight_decay": 0.1}},
        "weight_decay of optimizer 0, group 1 is",
    ),
    "betas and amsgrad": ({}, {"betas": (0.5, 0.6), "amsgrad": True}, "amsgrad of optimizer 0, group 0 is True"),
    "momentum": ({"kind": torch.optim.RMSprop}, {"kind": torch.optim.RMSprop, "momentum": 0.5}, "momentum of"),
    "decay": (made(schedulers.StepLR, 2), made(schedulers.StepLR, 3, 0.5), "gamma of scheduler 0 is 0.5, and was 0.1"),
    "milestones": (made(schedulers.MultiStepLR, [2]), made(schedulers.MultiStepLR, [3, 4]), "milestones of"),
    "one cycle": (made(schedulers.OneCycleLR, 0.1, 12), made(schedulers.OneCycleLR, 0.1, 12, pct_start=0.6), "phase"),
    "warm-up": (sequence(2), sequence(7), "total_iters of scheduler 1 is 7, and was 2"),
    "code": (warm_up(8), made(schedulers.LambdaLR, lambda step: 0.9**step), "the code in the function"),
    "a partial": (*(made(schedulers.LambdaLR, functools.partial(decay, power=each)) for each in (1, 2)), "power in"),
    "an object": (made(schedulers.LambdaLR, Decay(1)), made(schedulers.LambdaLR, Decay(2)), "self.power in"),
    "home-made": (made(Noam, 8), made(Noam, 20), "warmup of scheduler 0 is 20, and was 8"),
    "no more scheduler": (COSINE, {}, "the scheduler is none, and was CosineAnnealingLR"),
    "no more plateau": (PLATEAU, COSINE, "and was ReduceLROnPlateau"),
    "a rate under a plateau": (PLATEAU, PLATEAU | {"lr": 0.025}, "the learning rate is 0.025"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.long] * (at > 2)) for at, each in enumerate(CHANGES)]
)
def test_from_the_resumed_step_on_the_settings_are_those_of_the_new_script(tmp_path, capsys, name):
    before, after, line = CHANGES[name]
    old = train(tmp_path / "changed", 5, **before)[1]
    train(tmp_path / "changed", 9, **after)
    said = capsys.readouterr().err
    assert train(tmp_path / "changed", **after)[1] == old + train(tmp_path / "new", **after)[1][5:]
    assert "new hyperparameters hold from step 5 on: " in said and line in said
    assert "hyperparameters" not in capsys.readouterr().err


def halve_and_decay(step, groups, _run):
    if step == 2:
        groups[0]["lr"] /= 2
        groups[0]["weight_decay"] = 0.5


def test_what_the_loop_has_moved_stays_moved_through_a_change_and_a_change_back(tmp_path, capsys):
    options = made(schedulers.ExponentialLR, 0.9) | {"after_step": halve_and_decay}
    for dies_at, rate in (3, 0.1), (5, 0.1), (7, 0.01), (9, 0.02), (None, 0.1):
        used = train(tmp_path, dies_at, lr=rate, **options)[1]
    bases = [0.1] * 5 + [0.01] * 2 + [0.02] * 2 + [0.1] * 3
    assert rates(used, 1) == pytest.approx([each * 0.9**at for at, each in enumerate(bases)])
    assert rates(used)[2:] == pytest.approx([each / 2 for each in rates(used, 1)[2:]])
    assert [each[0][1] for each in used[2:]] == [0.5] * 10
    assert capsys.readouterr().err.count("new hyperparameters") == 3


@pytest.mark.long
def test_a_plateau_keeps_its_cuts_and_its_count_and_goes_on_with_its_new_factor(tmp_path):
    train(tmp_path, 4, **PLATEAU)
    used = train(tmp_path, **made(schedulers.ReduceLROnPlateau, factor=0.1, patience=1))[1]
    assert rates(used)[:8] == pytest.approx([0.1] * 3 + [0.05] * 2 + [0.005] * 2 + [0.0005])


@pytest.mark.long
def test_a_change_is_made_alike_at_a_second_try_and_holds_after_a_rollback_to_before_it(tmp_path):
    def go_back(step, _groups, run):
        if step == 9:
            run._session.roll_back(Rollback("manual", 9, 3))

    for name in "straight", "back":
        train(tmp_path / name, 3, **COSINE)
    train(tmp_path / "back", 6, **COSINE)
    train(tmp_path / "back", 8, lr=0.01, **COSINE)
    with pytest.raises(Exception, match="same command"):
        train(tmp_path / "back", lr=0.01, after_step=go_back, **COSINE)
    assert train(tmp_path / "back", lr=0.01, **COSINE) == train(tmp_path / "straight", lr=0.01, **COSINE)


@pytest.mark.long
def test_a_group_that_was_added_follows_only_where_it_was_like_the_first(tmp_path):
    def split(step, groups, run):
        if step == 2:
            run._session._state.optimizers[0].add_param_group({"params": groups[1]["params"].pop(), "lr": 0.5})

    train(tmp_path, 5, after_step=split, weight_decay=0.1)
    used = train(tmp_path, after_step=split, lr=0.01, weight_decay=0.2)[1]
    assert [each[:2] for each in used[5]] == [[0.01, 0.2], [0.01, 0.2], [0.5, 0.2]]


@pytest.mark.parametrize("change", [{"lr": 0.01}, pytest.param(warm_up(4), marks=pytest.mark.long)])
def test_the_next_trial_of_a_sweep_is_not_handed_a_finished_trainings_weights(tmp_path, change):
    finished = train(tmp_path, **warm_up(8))
    before = sorted(tmp_path.rglob("step-*"))
    with pytest.raises(ft.CheckpointError, match=r"had finished.*To start anew"):
        train(tmp_path, **warm_up(8) | change)
    assert (sorted(tmp_path.rglob("step-*")), train(tmp_path, **warm_up(8))) == (before, finished)
    longer = warm_up(8) | change | {"epochs": 4}
    assert train(tmp_path, **longer)[1][12:] == train(tmp_path / "new", **longer)[1][12:]


@pytest.mark.long
def test_nor_those_of_one_that_has_stopped_early(tmp_path):
    train(tmp_path, after_step=lambda step, *_: step == 5)
    with pytest.raises(ft.CheckpointError, match=r"the learning rate is 0\.01, and was 0\.1"):
        train(tmp_path, lr=0.01)


def test_a_rate_that_differs_in_a_restart_is_no_change_on_purpose(tmp_path, monkeypatch):
    monkeypatch.setattr(env_vars, "launch", lambda: "one")
    train(tmp_path, 2)
    with pytest.raises(ft.CheckpointError, match=r"the learning rate is 0\.01, and was 0\.1"):
        train(tmp_path, lr=0.01)


@pytest.mark.long
def test_a_schedule_that_ends_before_the_resumed_step_is_refused(tmp_path):
    train(tmp_path, 9, **made(schedulers.OneCycleLR, 0.1, 12))
    with pytest.raises(ft.CheckpointError, match="new OneCycleLR cannot take 9 steps"):
        train(tmp_path, **made(schedulers.OneCycleLR, 0.1, 5))
