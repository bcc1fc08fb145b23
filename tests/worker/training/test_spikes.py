import contextlib
import math
import random

import pytest
import torch

from ft_worker.checkpoint.rollbacks import Rollback
from ft_worker.distributed import Peers
from ft_worker.protocol.spike_rule import SpikeRule, steps_to_keep
from ft_worker.state.state import State
from ft_worker.training.losses import Losses
from ft_worker.training.series import Series
from ft_worker.training.spikes import SpikeWatch, way_back
from ft_worker.training.step_counter import StepCounter

RULE = SpikeRule(back=5, skip=8)
HEALTHY = {
    "falling": lambda step, draw: 2.5 + 8 * math.exp(-step / 50) + draw.gauss(0, 0.1),
    "negative": lambda step, draw: -20 + 25 * math.exp(-step / 50) + draw.gauss(0, 0.5),
    "around zero": lambda step, draw: draw.gauss(0, 0.01),
    "near zero": lambda step, draw: 2.3 * math.exp(-step / 10) + 1e-5 * math.exp(draw.gauss(0, 1)) + (step == 250) / 4,
    "constant": lambda step, draw: 1.0,
    "periodic": lambda step, draw: 1 + step % 2 + draw.gauss(0, 0.1),
    "rising": lambda step, draw: 1 + step / 50 + draw.gauss(0, 0.05),
}


def first_spike(values):
    series = Series()
    for step, value in enumerate(values):
        if value > series.loss_limit(RULE.threshold):
            return step
        series = series.with_value(value)
    return None


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_curve_has_no_spike_until_one_is_added(name):
    draw = random.Random(0)
    values = [HEALTHY[name](step, draw) for step in range(400)]
    assert first_spike([*values, values[-1] + 50 * max(map(abs, values))]) == 400


def test_a_spike_that_builds_up_over_some_steps_is_found():
    draw = random.Random(0)
    assert first_spike([2 + draw.gauss(0, 0.02) for _ in range(100)] + [2.1, 2.2, 2.35, 2.6, 3, 4]) == 103


@pytest.mark.parametrize(
    ("step", "since", "earlier", "expected"),
    [
        (40, 0, [], (35, 8)),
        (3, 0, [], (0, 8)),
        (40, 38, [], (38, 8)),
        (36, 0, [35], (35, 8)),
        (40, 0, [35], (35, 15)),  # to the end of the spike's three batches
        (41, 0, [35], (36, 8)),
    ],
)
def test_the_way_back_never_cancels_an_earlier_skip(step, since, earlier, expected):
    assert way_back(RULE, step, 3, since, [Rollback("spike", each + 5, each, 8) for each in earlier]) == expected


def test_the_way_back_ends_where_the_user_has_gone_back_to():
    assert way_back(RULE, 40, 1, 0, [Rollback("manual", 90, 38), Rollback("non_finite", 40, 39)]) == (38, 8)


@pytest.mark.parametrize("every", [1, 3, 7, 30])
def test_two_kept_saves_always_reach_far_enough_back_and_not_much_further(every):
    saved = {0}
    for step in range(every, 300, every):
        saved = {step, *steps_to_keep(saved | {step}, 10)}
        assert step < 10 or step - 20 - every <= max(each for each in saved if each <= step - 10)


class Training:
    """It has two optimizers, of which the second trains only once it is told to."""

    def __init__(self, undo):
        self.model = torch.nn.ParameterList([torch.zeros(()), torch.zeros(())])
        self.model[1].requires_grad_(False)
        self.optimizers = [torch.optim.SGD([each], lr=0) for each in self.model]
        state = State({"model": self.model, "first": self.optimizers[0], "second": self.optimizers[1]})
        self.steps, self.watch = StepCounter(self.optimizers), SpikeWatch(RULE, state, Peers.of_default_group())
        self.watch.begin("", "lineage", 0)
        self.losses = Losses(self.steps)
        self.losses.norm_after = self.watch.norm_after
        self.losses.watch(undo, is_logged=False)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=5, growth_factor=64)

    def step(self, *losses, gradient=1.0, phase=None):
        for loss in losses:
            self.scaler.scale(loss + gradient * sum(self.model)).backward()
        for weight, optimizer in zip(self.model, self.optimizers, strict=True):
            if weight.requires_grad:
                self.scaler.step(optimizer)
        self.scaler.update()
        self.model.zero_grad()
        self.steps.end_batch()
        return self.watch.judge(self.steps.total, self.losses.end_step(self.steps.total), phase, [])


@pytest.fixture
def training():
    with contextlib.ExitStack() as undo:
        training = Training(undo)
        assert not any(training.step(-1.0, -1.0) for _ in range(12))
        yield training


def test_the_loss_and_the_norm_are_judged_without_the_scale(training):
    assert training.step(-1.0, 5.0) == ("spike", 13, 8, 8, "rank 0's loss has jumped from -2 to 4", 0)
    assert training.step(-1.0, -1.0, gradient=50).detail == "the gradient's norm has jumped from 2 to 100"


def test_a_step_is_compared_only_with_those_of_its_kind(training):
    assert not training.step(-1.0)  # an epoch's last, with fewer batches
    assert not training.step(9.0, 9.0, phase=1)
    training.model[1].requires_grad_(True)
    assert not any(training.step(-1.0, -1.0, gradient=50) for _ in range(5))
    assert training.step(9.0, 9.0, gradient=50)


def test_what_is_not_finite_is_no_spike_and_spoils_no_history(training):
    assert not training.step(math.inf, 0.0) and not training.step(math.nan, 0.0)
    training.watch.begin(training.watch.as_text(), "lineage", 14)
    assert training.step(-1.0, 5.0).to_step == 10


def test_a_branch_begins_a_history_of_its_own(training):
    training.watch.begin(training.watch.as_text(), "another", 12)
    assert not any(training.step(5.0, 5.0) for _ in range(4))
    assert training.step(50.0, 50.0).to_step == 12
