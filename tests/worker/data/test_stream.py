"""Streams with a `state_dict` resume exactly and in bounded time, in one process, where an exception is the kill."""

import contextlib
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import ft_worker as ft
from support.streams import PIPELINES

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")

LOADERS = {
    "no workers": lambda stream: DataLoader(stream, 4),
    "workers": lambda stream: DataLoader(stream, 4, num_workers=2),
    "persistent workers": lambda stream: DataLoader(stream, 4, num_workers=2, persistent_workers=True),
    "stateful": lambda stream: StatefulDataLoader(stream, 4),
    "stateful with workers": lambda stream: StatefulDataLoader(stream, 4, num_workers=3),
    "stateful with persistent workers": lambda stream: StatefulDataLoader(
        stream, 4, num_workers=2, persistent_workers=True
    ),
}


def train(folder, make_loader, dies_after=None, epochs=2):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    loader, state, moments = make_loader(), {"seen": []}, itertools.count()
    with ft.Run(folder, {"state": state}, save_every=None) as run:
        for epoch in run.epochs(epochs):
            for batch in run.batches(loader):
                if run.batch == 30:
                    break
                state["seen"].append((epoch, batch["id"].tolist(), random.random()))
                if dies_after == next(moments):
                    run.save(wait=True)
                    raise InterruptedError
    return state["seen"]


def train_with_kills(folder, make_loader, gaps):
    for gap in gaps:
        with contextlib.suppress(InterruptedError):
            return train(folder, make_loader, gap)
    return train(folder, make_loader)


@pytest.mark.long
@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("loader", LOADERS)
def test_a_stream_goes_on_from_its_state_through_many_resumes(tmp_path, capsys, pipeline, loader):
    def make_loader():
        return LOADERS[loader](PIPELINES[pipeline](tmp_path))

    expected = train(tmp_path / "clean", make_loader)
    assert train_with_kills(tmp_path / "broken", make_loader, [0, 0, 4, 0, 6, 1, 7, 0, 3, 5, 0, 8, 2, 9]) == expected
    assert "the stream" not in capsys.readouterr().err
