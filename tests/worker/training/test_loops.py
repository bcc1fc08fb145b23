"""However a script arranges its loops, each piece of its code counts once."""

import contextlib
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ft_worker as ft


def before_and_between_loops(run, train, mark, loader):
    for _ in run.epochs(2):
        mark("before")
        for _ in run.batches(loader):
            train()
        mark("between")
        for _ in run.batches(loader):
            train()


def a_plain_range_of_epochs(run, train, mark, loader):
    for _ in range(3):
        for _ in run.batches(loader):
            train()
        mark("tail")


def a_validation_loop_and_a_save(run, train, mark, loader):
    for _ in run.epochs(3):
        for _ in run.batches(loader):
            train()
        mark("scheduler")
        for _ in run.batches(loader):
            break
        run.save()


def a_save_before_the_rest_of_the_tail(run, train, mark, loader):
    for _ in run.epochs(3):
        for _ in run.batches(loader):
            train()
        run.save()
        mark("tail")


def a_validation_inside_a_batch_that_shares_the_generator(run, train, mark, _):
    generator = torch.Generator().manual_seed(1)
    loader, validation = (DataLoader(range(4), shuffle=True, generator=generator) for _ in "12")
    for _ in run.epochs(3):
        for batch in run.batches(loader):
            mark(batch.item())
            train()
            list(validation)


def accumulation_by_the_index(run, train, mark, loader):
    for _ in run.epochs(3):
        for _ in run.batches(loader):
            train(steps=run.batch % 2 == 1 or run.batch + 1 == len(loader))


def two_optimizers_at_two_rates(run, train, mark, loader):
    for turn in run.steps(8):
        train(second_steps=turn % 3 == 2)


def execute(folder, script, dies_at=None):
    torch.manual_seed(0)
    models = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])
    first, second = (torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in models)
    marks, moments = {"marks": []}, iter(range(99))

    def mark(name):
        if next(moments) == dies_at:
            raise InterruptedError
        marks["marks"].append(name)

    def train(steps=True, second_steps=None):
        mark(run.step)
        for model, optimizer, is_due in ((models[0], first, steps), (models[1], second, second_steps)):
            if is_due is not None:
                model(torch.randn(2)).square().backward()
            if is_due:
                optimizer.step()
                optimizer.zero_grad()

    # A state_dict() too, whose tensors are the model's own.
    with ft.Run(folder, {"models": models.state_dict(), "a": first, "b": second, "marks": marks}, save_every=1) as run:
        script(run, train, mark, DataLoader(range(3), shuffle=True))
    return marks, [each.tolist() for each in models.parameters()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        before_and_between_loops,
        a_plain_range_of_epochs,
        a_validation_loop_and_a_save,
        a_save_before_the_rest_of_the_tail,
        a_validation_inside_a_batch_that_shares_the_generator,
        accumulation_by_the_index,
        two_optimizers_at_two_rates,
    ],
)
def test_kills_all_along_the_script_change_nothing(tmp_path, script):
    for dies_at in (1, 2, 3, 3, 4, 3, 5):
        with contextlib.suppress(InterruptedError):
            execute(tmp_path / "broken", script, dies_at)
    assert execute(tmp_path / "broken", script) == execute(tmp_path / "clean", script)


def test_more_epochs_train_on_although_a_test_loop_had_followed(tmp_path):
    def script(run, train, mark, loader):
        for _ in run.epochs(epochs):
            for _ in run.batches(loader):
                train()
        list(run.batches(loader))

    for epochs in (1, 2):
        assert execute(tmp_path, script)[0]["marks"] == list(range(3 * epochs))


def test_a_stop_in_the_epoch_that_ends_early_does_not_make_the_next_command_train_on(tmp_path):
    def stops_early(run, train, mark, loader):
        for epoch in run.epochs(9):
            for _ in run.batches(loader):
                train()
            mark("tail")
            if epoch == 1:
                signal.raise_signal(signal.SIGUSR1)
                break

    handler = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)
    with pytest.raises(SystemExit, match="75"):
        execute(tmp_path, stops_early)
    for number, each in zip((signal.SIGTERM, signal.SIGUSR1), handler, strict=True):
        signal.signal(number, each)
    assert execute(tmp_path, stops_early)[0]["marks"] == [0, 1, 2, "tail", 3, 4, 5, "tail"]


def test_a_change_that_torch_does_not_count_is_saved_on_leaving_even_by_sys_exit(tmp_path):
    model = nn.Linear(1, 1)
    with pytest.raises(SystemExit), ft.Run(tmp_path, {"model": model}) as run:
        path = run.save(wait=True)
        model.weight.data.fill_(7)
        raise SystemExit(0)
    assert ft.load_checkpoint(tmp_path)["model"]["weight"] == 7
    assert ft.load_checkpoint(path)["model"]["weight"] != 7
