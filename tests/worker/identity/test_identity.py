"""State goes only to the training that made it, and that training may be started again with what people change."""

import argparse
import contextlib
import math
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset, random_split

import ft_worker as ft
from ft_worker.identity import datasets, hyperparameters

X = torch.arange(24.0).reshape(12, 2) / 24


def train(folder, *, dies_at=None, epochs=2, data=X, dropout=0.1, kind=torch.optim.Adam, schedule=None, **settings):
    """Return the weights, and the learning rate of each step."""
    torch.manual_seed(0)
    loader = DataLoader(data, 4, num_workers=settings.pop("workers", 0))
    validation = DataLoader(TensorDataset(torch.rand(settings.pop("validation", 4), 2)))  # noqa: F841
    model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(dropout), nn.Linear(3, 1))
    optimizer = kind(model.parameters(), **{"lr": 0.1} | settings)
    state = {"model": model, "optimizer": optimizer, "log": {"rates": []}}
    if schedule:
        state["scheduler"] = schedule(optimizer, 3 * epochs)
    with ft.Run(folder, state, save_every=1) as run:
        for _ in run.epochs(epochs):
            for x in run.batches(loader):
                if run.step == dies_at:
                    raise InterruptedError
                state["log"]["rates"].append(optimizer.param_groups[0]["lr"])
                optimizer.zero_grad()
                model(x).sum().backward()
                optimizer.step()
                if schedule:
                    state["scheduler"].step()
    return model[0].weight.tolist(), state["log"]["rates"]


def interrupt(folder, dies_at=4, **settings):
    with pytest.raises(InterruptedError):
        train(folder, dies_at=dies_at, **settings)


@pytest.mark.parametrize("dies_at", [3, 4], ids=["at an epoch's end", "in mid-epoch"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kind": torch.optim.RMSprop}, "optimizer 0 is RMSprop, and was Adam"),
        ({"dropout": 0.3}, "p of the model's Dropout is 0.3, and was 0.1"),
        ({"data": X.flip(0)}, "the data differ"),
        ({"data": X[:8]}, "length is 8, but it was 12"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_another_training_is_refused_with_what_differs_and_nothing_is_touched(tmp_path, dies_at, change, cause):
    interrupt(tmp_path, dies_at)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ft.CheckpointError, match=f"{cause}.*To start anew.*FT_RESUME_ANYWAY=1"):
        train(tmp_path, **change)
    assert sorted(tmp_path.rglob("*")) == before


def test_going_on_regardless_takes_the_new_learning_rate_and_needs_asking_only_once(tmp_path, monkeypatch):
    interrupt(tmp_path, 2)
    with monkeypatch.context() as patch:
        patch.setenv("FT_RESUME_ANYWAY", "1")
        interrupt(tmp_path, 4, lr=0.01, dropout=0.3)
    assert train(tmp_path, lr=0.01, dropout=0.3)[1] == [0.1] * 2 + [0.01] * 4


@pytest.mark.parametrize("change", [{"workers": 1}, {"foreach": True}, {"epochs": 3}], ids=str)
def test_what_a_relaunch_rightly_changes_resumes(tmp_path, change):
    interrupt(tmp_path / "broken")
    weights, rates = train(tmp_path / "broken", **change)
    expected = train(tmp_path / "clean", **change)
    assert (torch.tensor(weights).allclose(torch.tensor(expected[0])), rates) == (True, expected[1])


def test_another_validation_set_and_edited_arguments_resume_and_are_logged(tmp_path, capsys, monkeypatch):
    interrupt(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py", "--token=FAKE_TOKEN"])
    assert len(train(tmp_path, validation=40)[1]) == 6
    assert "changed since the state was saved: the script's arguments" in capsys.readouterr().err
    assert not any(b"FAKE_TOKEN" in each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())


SCHEDULES = {
    "cosine": lambda optimizer, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps),
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.1, steps),
    "warm-up": lambda optimizer, steps: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, steps - 2)],
        [2],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SCHEDULES)
def test_more_epochs_follow_the_longer_schedule(tmp_path, kind):
    train(tmp_path / "longer", schedule=SCHEDULES[kind])
    interrupt(tmp_path / "longer", 8, epochs=4, schedule=SCHEDULES[kind])
    rates = train(tmp_path / "longer", epochs=4, schedule=SCHEDULES[kind])[1]
    assert rates[6:] == train(tmp_path / "clean", epochs=4, schedule=SCHEDULES[kind])[1][6:]


@pytest.mark.parametrize("is_inside", [False, True], ids=["before Run", "inside Run"])
def test_a_split_resumes_if_it_is_drawn_alike_and_is_refused_if_not(tmp_path, is_inside):
    def run_with(seed, folder, dies_at=None):
        def split():
            return DataLoader(random_split(TensorDataset(torch.arange(20)), [12, 8])[0], 4)

        torch.manual_seed(seed)
        loader, seen = None if is_inside else split(), {"seen": []}
        with ft.Run(tmp_path / folder, {"seen": seen}, save_every=1) as run:
            loader = loader or split()
            for _ in run.epochs(3):
                for (x,) in run.batches(loader):
                    if run.step == dies_at:
                        raise InterruptedError
                    seen["seen"] += x.tolist()
        return seen

    with contextlib.suppress(InterruptedError):
        run_with(0, "broken", 6)
    with pytest.raises(ft.CheckpointError, match=r"dataset\.indices has other content.*unseeded"):
        run_with(1, "broken")
    assert run_with(0, "broken") == run_with(0, "clean")


def test_data_that_each_epoch_draws_anew_resume_exact_and_are_refused_if_they_differ(tmp_path):
    def run_with(folder, dies_at=None, draw=lambda: torch.randperm(20)[:12].tolist()):
        torch.manual_seed(0)
        seen = {"seen": []}
        with ft.Run(tmp_path / folder, {"seen": seen}, save_every=1) as run:
            for _ in run.epochs(3):
                for x in run.batches(DataLoader(Subset(range(20), draw()), 4, shuffle=True)):
                    if run.step == dies_at:
                        raise InterruptedError
                    seen["seen"] += [*x.tolist(), torch.rand(1).item()]
        return seen

    for dies_at in (3, 4, 5, 7):
        with contextlib.suppress(InterruptedError):
            run_with("broken", dies_at)
    with pytest.raises(ft.CheckpointError, match="the data differ"):
        run_with("broken", draw=lambda: random.Random(1).sample(range(20), 12))
    assert run_with("broken") == run_with("clean")


class Files(Dataset):
    def __init__(self, root, **attributes):
        self.root, self.samples = str(root), [(str(each), 1) for each in sorted(Path(root).iterdir())]
        vars(self).update(attributes)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        pytest.fail("an item was loaded")


def differs(one, other):
    return datasets.difference(datasets.fingerprint(one), datasets.fingerprint(other))


def test_data_are_known_by_their_content_and_not_by_their_place(tmp_path):
    for folder, text in (("a", "one"), ("moved", "one"), ("other", "two")):
        (tmp_path / folder).mkdir()
        for index in range(40):
            (tmp_path / folder / f"{index}.txt").write_text(f"{text} {index}")
    first = Files(tmp_path / "a", fold=1, pid=1, num_workers=1, cache={}, began=1.7e9)
    assert not differs(first, Files(tmp_path / "moved", fold=1, pid=2, num_workers=8, cache={1: 2}, began=1.8e9, new=1))
    assert "samples has other content" in differs(first, Files(tmp_path / "other", fold=1))
    assert "fold's value is 2, but it was 1" in differs(Files(tmp_path / "a", fold=2), first)
    assert differs(ConcatDataset([first, first]), ConcatDataset([first, Files(tmp_path / "other", fold=1)]))


def test_floats_may_differ_in_their_last_bits_and_no_more(tmp_path):
    x = torch.randn(50_000, 8)
    x[0, 0], x[0, 1] = math.nan, math.inf
    assert not differs(TensorDataset(x), TensorDataset(x * (1 + 1.2e-7)))
    assert differs(TensorDataset(x), TensorDataset(x * 1.01))
    assert differs(TensorDataset(x.bfloat16().T), TensorDataset(x.bfloat16().flip(1).T))
    tokens = np.memmap(tmp_path / "tokens", np.uint16, "w+", shape=(10**8,))
    before = datasets.fingerprint(tokens)
    tokens[-1] = 1
    assert datasets.difference(datasets.fingerprint(tokens), before)


def test_paths_names_limits_and_secrets_are_no_hyperparameters():
    hyper = {"lr": 0.1, "lora_rank": 8, "out_features": 2, "loss": "l1", "model": {"hiddenSize": 3}}
    others = {"data_dir": "d", "corpus": "a/b.txt", "max_epochs": 3, "num_workers": 2, "hf_token": "FAKE", "rank": 1}
    others |= {"start": time.time(), "git_sha": "abc"}
    strict, options = hyperparameters.sort(argparse.Namespace(**hyper, **others))
    assert (set(strict), set(options)) == ({*hyper, "model.hiddenSize"} - {"model"}, set(others))
    assert "FAKE" not in str(options)
