"""`Run`'s loops pass over the batches that rollbacks ask for, and the same ones from whichever state they resume."""

import contextlib
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import ft_worker as ft
from ft_worker.protocol import client
from support.skips import plan_skips

pytestmark = pytest.mark.slow


class Killed(Exception):
    pass


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(10))


def train(folder, *, dies_at=None, accumulate=1, data=range(10), **loader_options):
    """Three epochs of five batches, with a validation before and after each. Return the batches of each step."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout())
    optimizer, seen = torch.optim.Adam(model.parameters()), {"steps": [], "validated": []}
    loader, moments = DataLoader(data, 2, **loader_options), itertools.count()

    def validate():
        model.eval()
        seen["validated"] = [*seen["validated"], len(list(run.batches(DataLoader(range(3)))))]
        model.train()

    with ft.Run(folder, {"model": model, "optimizer": optimizer, "seen": seen}, save_every=1, keep=1) as run:
        validate()
        for epoch in run.epochs(3):
            batches = []
            for index, x in run.enumerate(run.batches(loader)):
                model(x.float()[:, None]).sum().backward()
                batches.append(5 * epoch + int(x[0]) // 2)
                if next(moments) == dies_at:
                    raise Killed
                if (index + 1) % accumulate == 0 or index == 4:
                    optimizer.step()
                    optimizer.zero_grad()
                    seen["steps"], batches = [*seen["steps"], batches], []
            validate()
    assert seen["validated"] == [3] * 4
    return seen["steps"], [each.tolist() for each in model.parameters()]


def singly(*batches):
    return [[each] for each in batches]


CASES = {
    "at the start, and over an epoch's end": ({0: 2, 2: 3}, {}, singly(2, 3, *range(7, 15))),
    "a whole epoch, and past the end": ({5: 6, 7: 9}, {}, singly(0, 1, 2, 3, 4, 11, 12)),
    "whole steps": ({1: 1, 2: 3}, {"accumulate": 2}, [[0, 1], [4], [9], [10, 11], [12, 13], [14]]),
    "a stream": ({3: 3}, {"data": Stream()}, singly(0, 1, 2, *range(6, 15))),
    "workers": ({3: 3}, {"num_workers": 1}, singly(0, 1, 2, *range(6, 15))),
}


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.long] * bool(at)) for at, each in enumerate(CASES)]
)
def test_the_same_batches_are_skipped_after_a_kill_at_any_step(tmp_path, monkeypatch, name):
    counts, options, expected = CASES[name]
    plan_skips(monkeypatch, counts)
    whole = train(tmp_path / "whole", **options)
    assert whole[0] == expected
    for _ in range(20):
        with contextlib.suppress(Killed):
            found = train(tmp_path / "pieces", dies_at=options.get("accumulate", 1), **options)
            break
    assert found == whole


def test_a_skip_is_logged_with_its_samples(tmp_path, monkeypatch, capsys):
    sent = []
    plan_skips(monkeypatch, {4: 3})
    monkeypatch.setattr(client, "send", sent.append)
    train(tmp_path)
    assert [each for each in sent if each["kind"] == "skipped"] == [
        {"kind": "skipped", "step": 4, "count": 1, "epoch": 0, "batch": 4, "samples": [8, 9]},
        {"kind": "skipped", "step": 4, "count": 2, "epoch": 1, "batch": 0, "samples": [0, 1, 2, 3]},
    ]
    assert "ft: skipped batches 0 to 1 of epoch 1, after step 4.\n" in capsys.readouterr().err


def test_a_script_that_draws_its_own_batches_draws_others_after_a_skip(tmp_path, monkeypatch):
    def draw(folder):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        own, drawn = torch.Generator().manual_seed(1), {}
        with ft.Run(tmp_path / folder, {"own": own}) as run:
            for turn in run.steps(5):
                tensors = torch.rand(1), torch.rand(1, generator=own)
                drawn[turn] = {random.random(), np.random.rand(), *map(float, tensors)}
        return drawn

    plain = draw("plain")
    plan_skips(monkeypatch, {2: 1})
    skipping = draw("skipping")
    assert list(skipping) == [0, 1, 3, 4] and skipping[1] == plain[1] and skipping == draw("again")
    assert skipping[3].isdisjoint(set.union(*plain.values()))
