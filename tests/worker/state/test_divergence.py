"""Weights or optimizer state that are not finite are found, and never saved or restored."""

import contextlib
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import ft_worker as ft
from ft_worker.checkpoint import folder
from ft_worker.checkpoint.manifest import Manifest
from ft_worker.snapshot.contents import RankSnapshot
from ft_worker.state import divergence


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("lowest", torch.tensor([math.inf, math.nan]))
        self.mask = nn.Parameter(torch.tensor([0, 0, 0, -math.inf]))
        self.late = nn.Parameter(torch.zeros(2, 4))

    def forward(self, x):
        return (super().forward(x) + self.mask + self.late[0]).softmax(-1)[:, 0]


def train(path, steps, spoil=lambda step, model, optimizer: None, kind=torch.optim.AdamW, masks_late=False, **options):
    torch.manual_seed(0)
    optimizer = kind((model := Masked()).parameters(), 0.01)
    state = {"model": model, "optimizer": optimizer, "best": {"loss": math.inf, "tensor": torch.tensor([math.inf])}}
    with ft.Run(path, state, **{"save_every": 2, "keep": 2} | options) as run:
        resumed_at = run.step
        if masks_late:
            model.late.data[1] = -math.inf
        for _ in run.steps(steps):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).sum().backward()
            optimizer.step()
            spoil(run.step, model, optimizer)
    return resumed_at


def steps_in(path):
    return sorted(each.step for each in folder.entries(path))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2])
def test_large_values_are_finite_and_one_bad_value_is_found(dtype):
    tensor = torch.full([1001], torch.finfo(dtype).max, dtype=torch.float64)
    for value, level in (0, divergence.FINITE), (-math.inf, divergence.INFINITE), (math.nan, divergence.NAN):
        tensor[777] = value
        assert divergence.level_of(tensor.to(dtype)) == level


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.ASGD])  # the second keeps a copy of the weights
def test_masks_buffers_and_a_best_loss_may_be_infinite(tmp_path, kind):
    assert [train(tmp_path, steps, kind=kind, masks_late=True) for steps in (3, 6)] == [0, 3]
    assert steps_in(tmp_path) == [4, 6]


@pytest.mark.parametrize("at", [1, 5, 7])  # before any checkpoint, between two, and in the last step
@pytest.mark.parametrize(
    ("key", "value"),
    [("model.weight", -math.inf), ("model.mask", math.nan), ("optimizer.state.0.exp_avg_sq", math.inf)],
)
def test_with_no_launcher_a_divergence_is_an_error_and_displaces_nothing(tmp_path, key, value, at):
    def spoil(step, model, optimizer):
        tensors = model.state_dict() | optimizer.state[model.weight]
        if step >= at:
            tensors[key.rpartition(".")[2]].view(-1)[1] = value

    with pytest.raises(FloatingPointError, match="is not finite"):
        train(tmp_path, 7, spoil)
    with pytest.raises(ft.CheckpointError, match=f"step {at} makes the state non-finite again.* '{key}' holds"):
        for _ in range(2):  # if it was found late, the first replay shows its step
            with contextlib.suppress(FloatingPointError):
                train(tmp_path, 7, spoil)
    assert steps_in(tmp_path) == {1: [], 5: [2, 4], 7: [4, 6]}[at]


@pytest.mark.parametrize("how", ["wrapped", "by hand", "loaded"])
def test_a_divergence_is_found_in_weights_that_are_wrapped_or_updated_by_hand_or_loaded_so(tmp_path, how):
    optimizer = torch.optim.SGD((model := nn.Linear(4, 1)).parameters())
    wrapper = SimpleNamespace(model=model, state_dict=model.state_dict, load_state_dict=model.load_state_dict)
    states = {"wrapped": {"app": wrapper}, "by hand": {"weights": dict(model.named_parameters())}}
    model.bias.data[0] = math.nan if how == "loaded" else 0
    run = ft.Run(tmp_path, states.get(how, {"model": model, "optimizer": optimizer}))
    with pytest.raises(FloatingPointError, match="is not finite"), run:
        for _ in run.steps(1):
            model.bias.grad = model.bias.detach() * math.nan
            optimizer.step()
    assert steps_in(tmp_path) == []


@pytest.mark.parametrize("kind", ["list", "state_dict", "module", "metric"])
def test_an_average_of_the_weights_counts_as_state_and_a_metric_of_a_weights_shape_does_not(tmp_path, kind):
    optimizer = torch.optim.SGD((model := nn.Linear(4, 3)).parameters())
    average = torch.optim.swa_utils.AveragedModel(model)
    tensors = [each.data for each in average.parameters()]
    part = {"list": {"shadow": tensors}, "state_dict": {"ema": average.state_dict()}, "metric": {"recall": tensors[1]}}
    run = ft.Run(tmp_path, {"model": model, "optimizer": optimizer, "other": part.get(kind, average)})
    with contextlib.suppress(FloatingPointError), run:
        for _ in run.steps(1):
            optimizer.step()
            tensors[1][0] = math.nan
    assert steps_in(tmp_path) == [1] * (kind == "metric")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightnings_own_checkpoint_is_not_replaced_by_a_diverged_one(tmp_path):
    from support.lightning_fits import Model, callbacks, make_trainer

    class Diverges(Model):
        def loss(self, batch):
            return super().loss(batch) * (math.nan if self.current_epoch else 1)

    own = callbacks.ModelCheckpoint(tmp_path / "own")
    trainer = make_trainer(tmp_path, [own, ft.LightningCallback(tmp_path / "state")], enable_checkpointing=True)
    with pytest.raises(FloatingPointError, match="is not finite"):
        trainer.fit(Diverges())
    assert [each.name for each in (tmp_path / "own").iterdir()] == ["epoch=0-step=4.ckpt"]


def test_a_diverged_checkpoint_of_format_2_is_set_aside(tmp_path, monkeypatch, capsys):
    def save_unchecked(spoiled_from):
        def spoil(step, model, _):
            model.bias.data[0] = math.nan if step >= spoiled_from else 0

        with monkeypatch.context() as patch:
            patch.setattr(divergence.LiveWeights, "find_non_finite", lambda _: "")
            patch.setattr(RankSnapshot, "find_non_finite", lambda _: "")
            train(path := tmp_path / str(spoiled_from), 8, spoil, keep=3)
        for each in folder.entries(path):
            Manifest(**vars(each.manifest) | {"format_version": 2, "lineage": "", "folder": []}).write(each.path)
        return path

    assert train(path := save_unchecked(5), 4) == 4
    assert len(folder.set_aside_in(path)) == 2
    assert "holds NaN" in capsys.readouterr().err
    with pytest.raises(ft.CheckpointError, match=r"no checkpoint in .* is valid"):
        train(path := save_unchecked(3), 8)
    assert steps_in(path) == [4, 6, 8]
