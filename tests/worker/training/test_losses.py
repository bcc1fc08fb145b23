import contextlib
import json
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ft_worker.training.losses import Losses, curve_of
from ft_worker.training.step_counter import StepCounter


class Training:
    def __init__(self, undo):
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.optimizer = torch.optim.SGD([self.weight], lr=0)
        self.steps = StepCounter([self.optimizer])
        self.losses = Losses(self.steps)
        self.losses.watch(undo, is_logged=False)

    def end_batch(self):
        self.optimizer.zero_grad()
        if self.steps.end_batch():
            self.losses.end_step(self.steps.total)


@pytest.fixture
def training():
    originals = torch.autograd.backward, torch.amp.GradScaler.step
    with contextlib.ExitStack() as undo:
        yield Training(undo)
    assert (torch.autograd.backward, torch.amp.GradScaler.step) == originals


def test_a_steps_loss_is_the_sum_over_its_backward_passes(training):
    loss = training.weight * 2
    loss.backward()
    loss.detach().zero_()
    with torch.device("cpu"):  # a mode, under which torch calls `backward` twice
        torch.autograd.backward([training.weight * 3])
    checkpoint(lambda x: x * 5, training.weight, use_reentrant=True).backward()
    (training.weight * torch.ones(2)).backward(torch.ones(2))
    training.optimizer.step()
    training.end_batch()
    (training.weight * math.inf).backward()
    assert training.losses.recent() == {1: 10, 2: math.inf}


def test_a_scalers_scale_and_the_batches_that_it_skips_are_left_out(training):
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    for factor in (2, 1e38, 3, 4):
        scaler.scale(training.weight * factor).backward()
        scaler.step(training.optimizer)
        scaler.update()
        training.end_batch()
    assert training.losses.recent() == {1: 2, 2: 3, 3: 4}


@pytest.mark.gpu
def test_a_loss_on_a_gpu_is_kept_although_the_script_overwrites_it(training):
    loss = training.weight.cuda() * 2
    loss.backward()
    loss.detach().zero_()
    training.optimizer.step()
    training.end_batch()
    assert training.losses.recent() == {1: 2}


def test_a_curve_is_short_and_valid_json_and_shows_a_spike():
    losses = dict.fromkeys(range(11, 1011), 1.0) | {35: 21.0, 1000: math.nan}
    curve = json.loads(json.dumps(curve_of(list(losses.items())), allow_nan=False))
    assert (curve["first_step"], curve["steps"]) == (11, list(range(30, 1011, 20)))
    assert curve["means"] == [1, 2, *[1] * 47, None]
    assert curve["highest"] == [1, 21, *[1] * 47, None]


@pytest.mark.long
@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_compiled_step_has_the_same_graphs_as_without_us(is_scaled):
    def compile_and_train(is_watched):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        with contextlib.ExitStack() as undo:
            training, scaler = Training(undo), torch.amp.GradScaler("cpu", enabled=is_scaled)
            if not is_watched:
                undo.close()

            @torch.compile(backend="aot_eager")
            def step(x):
                scaler.scale(training.weight * x).backward()
                scaler.step(training.optimizer)
                scaler.update()

            for x in range(1, 6):
                step(torch.tensor(float(x)))
                training.end_batch()
        counters = torch._dynamo.utils.counters
        return training.losses.recent(), (counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))

    losses, counts = compile_and_train(is_watched=True)
    assert losses == {step: step for step in range(1, 6)}
    assert counts == compile_and_train(is_watched=False)[1]
