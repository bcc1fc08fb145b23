"""Every kind of loader resumes on the batch that came next, in one process, where an exception stands for the kill."""

import contextlib
import os
import random
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

import ft_worker as ft

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")


class Items(Dataset):
    fetched = 0

    def __init__(self, size=6, is_augmented=True):
        self.size, self.is_augmented = size, is_augmented

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        Items.fetched += 1
        return index + self.is_augmented * (random.random() + np.random.rand() + torch.rand(1).item()) / 4


class OwnShuffle(Sampler):
    """Its state holds no position, only how many passes it has made."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(6), 6))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class Positioned:
    """Its state is its position, and loading it moves the start of the next pass."""

    start = position = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < 6:
            self.position += 1
            Items.fetched += isinstance(self, IterableDataset)
            yield self.position - 1

    def state_dict(self):
        return {"position": torch.tensor(self.position)}

    def load_state_dict(self, state):
        self.start = int(state["position"])


class PositionedStream(Positioned, IterableDataset):
    pass


class Stream(IterableDataset):
    def __iter__(self):
        return (index + random.random() for index in range(6))


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def resumable(**options):
    return DataLoader(Items(), 2, sampler=ft.ResumableDistributedSampler(Items()), **options)


LOADERS = {
    "workers": lambda: resumable(num_workers=2, prefetch_factor=8),
    "persistent workers": lambda: resumable(num_workers=2, persistent_workers=True),
    "shuffle and persistent workers": lambda: DataLoader(Items(), 2, True, num_workers=1, persistent_workers=True),
    "a loader's generator": lambda: DataLoader(
        Items(), 2, True, num_workers=1, persistent_workers=True, generator=torch.Generator().manual_seed(1)
    ),
    "a sampler's generator": lambda: DataLoader(
        Items(), 2, sampler=RandomSampler(range(6), generator=torch.Generator().manual_seed(1))
    ),
    "a batch sampler": lambda: DataLoader(Items(), batch_sampler=BatchSampler(RandomSampler(range(6)), 2, False)),
    "a sampler that counts passes": lambda: DataLoader(Items(), 2, sampler=OwnShuffle()),
    "a sampler with a position": lambda: DataLoader(Items(), 2, sampler=Positioned(), num_workers=1),
    "a stream": lambda: DataLoader(Stream(), 2, num_workers=1),
    "a stream with a position": lambda: DataLoader(PositionedStream(), 2),
    "StatefulDataLoader": lambda: StatefulDataLoader(Items(is_augmented=False), 2, shuffle=True),
    "tqdm": resumable,
    "a wrapper": lambda: Wrapper(resumable()),
}


def train(folder, kind, dies_after=None):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    loader, state, moments = LOADERS[kind](), {"seen": []}, iter(range(99))
    with ft.Run(folder, {"state": state}, save_every=1) as run:
        for epoch in run.epochs(3):
            if dies_after == next(moments):
                raise InterruptedError
            for batch in run.batches(tqdm(loader, disable=True) if kind == "tqdm" else loader):
                if dies_after == next(moments):
                    raise InterruptedError
                state["seen"].append((epoch, run.batch, batch.tolist(), torch.rand(1).item()))
            run.save()
    return state["seen"]


# "a loader's generator" also has a shuffle and persistent workers.
LONG = ("persistent workers", "shuffle and persistent workers")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [pytest.param(each, marks=[pytest.mark.long] * (each in LONG)) for each in LOADERS])
def test_a_kill_after_every_batch_and_straight_after_loading_ends_exact(tmp_path, capsys, kind):
    expected = train(tmp_path / "clean", kind)
    assert len(expected) == 9
    for dies_after in (2, 0, 2, 2, 3, 2, 2, 3, 2):
        with pytest.raises(InterruptedError):
            train(tmp_path / "broken", kind, dies_after)
    assert train(tmp_path / "broken", kind) == expected
    assert "is not exact" not in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["a batch sampler", "a sampler that counts passes", "StatefulDataLoader"])
def test_a_resume_fetches_no_skipped_item(tmp_path, kind):
    with pytest.raises(InterruptedError):
        train(tmp_path, kind, 11)
    Items.fetched = 0
    assert (len(train(tmp_path, kind)), Items.fetched) == (9, 2)


def test_a_resume_fetches_of_a_streams_skipped_batches_only_the_one_that_it_compares(tmp_path):
    with pytest.raises(InterruptedError):
        train(tmp_path, "a stream with a position", 11)
    Items.fetched = 0
    assert (len(train(tmp_path, "a stream with a position")), Items.fetched) == (9, 2 + 2)


@pytest.mark.slow
def test_a_resume_at_sample_900_000_fetches_none_before_it(tmp_path):
    def first_batch(size, stops_at):
        data = Items(1_000_000, is_augmented=False)
        loader = DataLoader(
            range(len(data)) if stops_at else data, size, sampler=ft.ResumableDistributedSampler(data, shuffle=False)
        )
        with contextlib.suppress(SystemExit), ft.Run(tmp_path, {}, save_every=9) as run:
            for batch in run.batches(loader):
                if run.step >= stops_at:
                    return batch[0].item() if stops_at == 0 else sys.exit(1)
        return None

    first_batch(100_000, stops_at=9)
    Items.fetched = 0
    assert (first_batch(10, stops_at=0), Items.fetched) == (900_000, 10)


@pytest.mark.slow
def test_the_workers_augmentation_does_not_depend_on_their_number(tmp_path, monkeypatch):
    monkeypatch.setitem(LOADERS, "one worker", lambda: resumable(num_workers=1))
    seen = train(tmp_path / "two", "workers")
    assert seen == train(tmp_path / "one", "one worker")
    assert len({round(value % 1, 9) for _, _, batch, _ in seen for value in batch}) == 18


def test_a_sampler_that_cannot_be_replayed_is_refused_unless_the_user_insists(tmp_path, capsys, monkeypatch):
    class Unseeded(Sampler):
        def __iter__(self):
            return (int.from_bytes(os.urandom(4), "big") for _ in range(6))

    monkeypatch.setitem(LOADERS, "unseeded", lambda: DataLoader(Items(), 2, sampler=Unseeded()))
    with pytest.raises(InterruptedError):
        train(tmp_path, "unseeded", 2)
    with pytest.raises(ft.CheckpointError, match="the sampler gives other indices"):
        train(tmp_path, "unseeded")
    monkeypatch.setenv("FT_RESUME_ANYWAY", "1")
    assert len(train(tmp_path, "unseeded")) == 9
    assert capsys.readouterr().err.count("as asked, although the sampler gives other indices") == 1


def test_a_stream_that_has_changed_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InterruptedError):
        train(tmp_path, "a stream", 2)
    monkeypatch.setattr(Stream, "__iter__", lambda _: iter(range(9, 15)))
    with pytest.raises(ft.CheckpointError, match="the loader gives other batches"):
        train(tmp_path, "a stream")


@pytest.mark.parametrize("dies_after", [2, 8])
@pytest.mark.parametrize("is_resumable", [True, False])
def test_a_changed_dataset_length_is_refused_with_both_values(tmp_path, monkeypatch, dies_after, is_resumable):
    def use(size):
        sampler = ft.ResumableDistributedSampler(Items(size)) if is_resumable else None
        monkeypatch.setitem(LOADERS, "sized", lambda: DataLoader(Items(size), 2, sampler=sampler))

    use(6)
    with pytest.raises(InterruptedError):
        train(tmp_path, "sized", dies_after)
    before = sorted(tmp_path.rglob("*"))
    use(8)
    with pytest.raises(ft.CheckpointError, match=r"length is 8, but .* 6"):
        train(tmp_path, "sized")
    assert sorted(tmp_path.rglob("*")) == before
