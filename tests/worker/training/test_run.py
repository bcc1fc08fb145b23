"""`Run` in one process with no launcher, where an exception stands for the kill."""

import collections
import contextlib
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ft_worker as ft

pytestmark = pytest.mark.filterwarnings("error:Detected call of")


class Killed(Exception):
    pass


class Noisy(TensorDataset):
    fetched = 0

    def __getitem__(self, index):
        Noisy.fetched += 1
        return super().__getitem__(index)


def train(folder, *, dies_at=None, accumulate=1, sampler=True, epochs=3, **loader_options):
    """Return the final weights and the counts of what ran. `dies_at` counts batches and validations in this attempt."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    data = Noisy(torch.randn(10, 3))
    order = {"sampler": ft.ResumableDistributedSampler(data)} if sampler else {"shuffle": True}
    loader = DataLoader(data, 3, **order, **loader_options)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    counts, moments = {"batches": 0, "validations": 0}, iter(range(1000))

    def moment():
        if next(moments) == dies_at:
            raise Killed

    with ft.Run(
        folder, {"model": model, "optimizer": optimizer, "scheduler": scheduler, "counts": counts}, save_every=1
    ) as run:
        for _ in run.epochs(epochs):
            for (x,) in run.batches(loader):
                (model(x).sum() * random.random() * np.random.rand()).backward()
                moment()
                counts["batches"] += 1
                if counts["batches"] % accumulate == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            counts["validations"] += 1
            torch.rand(1)
            scheduler.step()
            moment()
    return [each.tolist() for each in model.parameters()], counts, scheduler.last_epoch, run.step


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.long),
        pytest.param({"sampler": False}, marks=pytest.mark.long),
        {"accumulate": 3},
        {"num_workers": 1, "persistent_workers": True, "epochs": 2},
    ],
    ids=str,
)
def test_a_kill_at_any_moment_ends_exact_and_runs_each_epochs_tail_once(tmp_path, options):
    expected = train(tmp_path / "clean", **options)
    for moment in range(5 * options.get("epochs", 3)):
        with pytest.raises(Killed):
            train(tmp_path / str(moment), dies_at=moment, **options)
        with contextlib.suppress(Killed):
            train(tmp_path / str(moment), dies_at=1, **options)
        assert train(tmp_path / str(moment), **options) == expected, moment


def test_a_resume_fetches_no_skipped_sample_and_a_finished_run_trains_no_more(tmp_path):
    with pytest.raises(Killed):
        train(tmp_path, dies_at=2, epochs=1)
    Noisy.fetched = 0
    result = train(tmp_path, epochs=1)
    assert Noisy.fetched == 4
    assert (train(tmp_path, epochs=1), Noisy.fetched) == (result, 4)


@pytest.mark.slow
def test_more_epochs_go_on_from_a_finished_run(tmp_path):
    train(tmp_path / "longer", epochs=1)
    assert train(tmp_path / "longer") == train(tmp_path / "clean")


def count(folder, until, total=10, **options):
    state = {"seen": []}
    with ft.Run(folder, {"state": state}, **options) as run:
        for step in run.steps(total):
            if step == until:
                raise Killed
            state["seen"].append(step)
    return state["seen"]


def steps_in(folder):
    return sorted(int(path.name[5:13]) for path in folder.glob("step-*"))


def test_steps_serves_a_loop_with_no_loader_and_keep_checkpoints_stay(tmp_path):
    with pytest.raises(Killed):
        count(tmp_path, 7, save_every=2, keep=2)
    assert steps_in(tmp_path) == [4, 6]
    assert count(tmp_path, None, 9, save_every=2, keep=2) == list(range(9))
    assert steps_in(tmp_path) == [8, 9]


def test_save_every_may_be_a_duration(tmp_path, monkeypatch):
    now = [1.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    with ft.Run(tmp_path, {}, save_every="10m", keep=9) as run:
        for _ in run.steps(7):
            now[0] += 240
    assert steps_in(tmp_path) == [3, 6, 7]


def test_save_saves_now_and_the_batch_under_way_is_not_redone(tmp_path):
    state = {"seen": []}
    with pytest.raises(Killed), ft.Run(tmp_path, {"state": state}) as run:
        for step in run.steps(10):
            state["seen"].append(step)
            if step == 3:
                assert ft.load_checkpoint(run.save(wait=True)) == {"state": {"seen": [0, 1, 2, 3]}}
                raise Killed
    assert count(tmp_path, None) == list(range(10))


def test_every_kind_of_plain_value_comes_back_as_it_was(tmp_path):
    values = {
        1: (None, True, 2**80, float("inf"), "é", b"\0", 1j),
        "1": {(1, 2): {3}, "empty": [{}, [], ()]},
        "a.b": torch.arange(3)[1:],
        "a": {"b": torch.tensor(2.0, dtype=torch.bfloat16), "none": torch.empty(0, 2)},
        "numpy": [np.arange(4.0).reshape(2, 2), np.float32(1)],
        "collections": [collections.Counter("aab"), collections.deque([1], 3), collections.defaultdict(list)],
        "sparse": torch.eye(2).to_sparse(),
    }
    with ft.Run(tmp_path, {"values": values}):
        pass
    restored = {"stale": 1}
    with ft.Run(tmp_path, {"values": restored}):
        assert repr(restored) == repr(values) == repr(ft.load_checkpoint(tmp_path)["values"])


@pytest.mark.parametrize(
    ("state", "options", "cause"),
    [
        ({"step": 3}, {}, "cannot be restored in place"),
        ({"config": {"function": print}}, {}, "'config.function' is a builtins.builtin_function"),
        ({}, {"save_every": 0}, "save_every is 0"),
        ({}, {"save_every": "100"}, "a duration with a unit"),
        ({}, {"keep": 0}, "keep is 0"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(tmp_path, state, options, cause):
    with pytest.raises((TypeError, ValueError, ft.CheckpointError), match=cause), ft.Run(tmp_path, state, **options):
        pytest.fail("it was entered")


def test_a_checkpoint_of_another_model_is_refused_and_left_as_it_is(tmp_path):
    with ft.Run(tmp_path, {"model": nn.Linear(2, 2)}):
        pass
    for state, cause in ({"model": nn.Linear(3, 2)}, "size mismatch"), ({"net": nn.Linear(2, 2)}, "it holds the state"):
        with pytest.raises(ft.CheckpointError, match=cause), ft.Run(tmp_path, state):
            pass
    assert ft.load_checkpoint(tmp_path)["model"]["weight"].shape == (2, 2)
