"""Datasets, schedules and sweeps as people write them resume, or are refused for a true reason."""

import contextlib
import gc

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, Subset

import ft_worker as ft
from ft_worker.identity import datasets
from ft_worker.protocol import env_vars
from ft_worker.training import folder_choice

X = torch.arange(16.0).reshape(8, 2) / 16


class Counting(Dataset):
    def __init__(self, outputs=X):
        self.outputs, self.reads, self.loaded = outputs, 0, [None] * len(outputs)

    def __len__(self):
        return len(self.outputs)

    def __getitem__(self, index):
        self.reads, self.loaded[index] = self.reads + 1, self.outputs[index]
        return self.loaded[index]


def make():
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1)}


def step(state, x):
    state["optimizer"].zero_grad()
    state["model"](x).square().sum().backward()
    state["optimizer"].step()


def train(folder, loader_of, dies_at=None, state=None, epochs=2, after_step=lambda: None):
    state = state or make()
    with ft.Run(folder, state, save_every=None if dies_at is None else dies_at) as run:
        for _ in run.epochs(epochs):
            for x in run.batches(loader_of()):
                if run.step == dies_at:
                    raise InterruptedError
                step(state, x)
                after_step()
    return state["model"].weight.tolist()


def test_what_reading_changes_in_a_dataset_is_no_difference(tmp_path):
    def folds(name, dies_at=None):
        data = Counting()
        train(tmp_path / name / "0", lambda: DataLoader(Subset(data, range(4)), 4))
        return train(tmp_path / name / "1", lambda: DataLoader(Subset(data, range(8)), 4), dies_at)

    with pytest.raises(InterruptedError):
        folds("broken", 3)
    assert folds("broken") == folds("clean")
    assert datasets.difference(datasets.fingerprint(Counting()), datasets.fingerprint(Counting(-X)))


@pytest.mark.parametrize("wrap", [lambda loader: (x for x in loader), lambda loader: map(abs, loader)])
def test_other_data_inside_a_wrapper_are_refused_at_the_end_too(tmp_path, wrap):
    loader = DataLoader(X, 4)
    train(tmp_path, lambda: wrap(loader))
    loader = DataLoader(-X, 4)
    with pytest.raises(ft.CheckpointError, match="the data differ"):
        train(tmp_path, lambda: wrap(loader), epochs=3)


def test_a_schedule_that_counts_batches_keeps_its_place_when_an_epoch_has_fewer(tmp_path):
    def rates(size, dies_at=None):
        state, loader, seen = make(), DataLoader(X, size), []
        state["scheduler"] = scheduler = lr_scheduler.CosineAnnealingLR(state["optimizer"], 4 * len(loader))
        with contextlib.suppress(InterruptedError):
            train(
                tmp_path,
                lambda: loader,
                dies_at,
                state,
                4,
                lambda: seen.append(scheduler.step() or scheduler.last_epoch),
            )
        return seen

    rates(2, dies_at=10)
    gc.collect()  # a new launch would not have the first one's loader
    assert rates(4) == [6, 7, 8]


@pytest.mark.slow
def test_schedulers_that_earlier_phases_have_left_over_do_no_harm(tmp_path):
    def phases(name, dies_at=None):
        state, kept = make(), []
        for phase in range(3):
            kept.append(lr_scheduler.StepLR(state["optimizer"], 1, 0.9))
            dies = dies_at if phase == 2 else None
            weights = train(tmp_path / name / str(phase), lambda: [X] * 2, dies, state, after_step=kept[-1].step)
        return weights

    with pytest.raises(InterruptedError):
        phases("broken", 3)
    assert phases("broken") == phases("clean")


def test_two_like_schedulers_that_the_state_lacks_are_refused_once_they_step(tmp_path):
    state = make()
    both = [lr_scheduler.StepLR(state["optimizer"], size) for size in (1, 2)]
    with pytest.raises(ft.CheckpointError, match="lacks the script's StepLR"):
        train(tmp_path, lambda: [X], state=state, after_step=both[0].step)


def test_an_optimizer_that_only_a_scheduler_holds_must_be_in_the_state(tmp_path):
    optimizer = (state := make()).pop("optimizer")
    given = {"model": state["model"], "scheduler": lr_scheduler.StepLR(optimizer, 1)}
    with pytest.raises(ft.CheckpointError, match="lacks the script's Adam"), ft.Run(tmp_path, given) as run:
        for _ in run.steps(2):
            optimizer.step()


@pytest.mark.parametrize(
    ("names", "is_taken"),
    [
        (["seed-123456", "seed-654321"], False),
        (["until-2019-01-01", "until-2019-02-01"], False),
        (["2019-01-01/10-00-00", "2019-01-01/10-00-07"], True),
    ],
)
def test_the_next_of_a_sweep_does_not_get_the_folder_of_one_that_a_restart_skips(
    tmp_path, monkeypatch, names, is_taken
):
    monkeypatch.setattr(folder_choice, "_records_folder", lambda: tmp_path / "records")
    (tmp_path / "records").mkdir()
    first, second = (tmp_path / each for each in names)
    folder_choice.remember(first, is_finished=True)
    monkeypatch.setenv(env_vars.ATTEMPT, "1")
    assert folder_choice.choose(second) == (first if is_taken else second)


def test_a_loader_that_is_its_own_iterator_resumes_exact(tmp_path):
    class Loader:
        at = 0

        def __iter__(self):
            self.order, self.at = torch.randperm(8), 0
            return self

        def __next__(self):
            if self.at == 8:
                raise StopIteration
            self.at += 2
            return X[self.order[self.at - 2 : self.at]]

    with pytest.raises(InterruptedError):
        train(tmp_path / "broken", Loader, 6)
    assert train(tmp_path / "broken", Loader) == train(tmp_path / "clean", Loader)


def test_code_before_the_first_loop_has_its_effect_once_unless_the_script_has_changed(tmp_path, monkeypatch):
    def rate(dies_at=None):
        state = make()
        with contextlib.suppress(InterruptedError), ft.Run(tmp_path, state, save_every=1) as run:
            state["optimizer"].param_groups[0]["lr"] /= 2
            for turn in run.steps(4):
                if turn == dies_at:
                    raise InterruptedError
                step(state, X)
        return state["optimizer"].param_groups[0]["lr"]

    assert (rate(1), rate(2)) == (0.05, 0.05)
    monkeypatch.setattr("sys.argv", ["train.py", "--halve"])
    assert rate() == 0.025


def test_options_and_caches_of_many_joined_datasets_are_no_difference():
    def joined(**attributes):
        parts = [Counting() for _ in range(20)]
        for each in parts:
            vars(each).update(attributes)
        return datasets.fingerprint(torch.utils.data.ConcatDataset(parts))

    assert not datasets.difference(joined(num_workers=1, cache=[1]), joined(num_workers=8, cache=[2]))
    assert datasets.difference(joined(fold=1), joined(fold=2))
