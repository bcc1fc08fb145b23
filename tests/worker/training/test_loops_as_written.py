"""The loops that people write are exact after a resume, or are refused at their first start."""

import contextlib
import gc
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import ft_worker as ft


class Script:
    """One start of a script. It dies at the first of its moments that is `dies_at`."""

    def __init__(self, folder, dies_at=None, **options):
        torch.manual_seed(0)
        self.model, self.loader = nn.Linear(2, 1), DataLoader(torch.randn(4, 2), shuffle=True)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
        self.state = {"model": self.model, "optimizer": self.optimizer, "notes": (notes := {"seen": []})}
        self.notes, self._folder, self._dies_at, self._options = notes, folder, dies_at, {"save_every": 1} | options

    def moment(self, name):
        if name == self._dies_at:
            raise InterruptedError

    def step(self, x=None, optimizer=None):
        self.moment(self.run.step)
        self.model.zero_grad()
        self.model(torch.randn(2) if x is None else x).square().sum().backward()
        (optimizer or self.optimizer).step()

    def execute(self, loops):
        with ft.Run(self._folder, self.state, **self._options) as self.run:
            loops(self, self.run)
        return self.run.step, self.notes, self.model.weight.tolist()


def assert_exact(folder, loops, *moments, before=lambda script: None, **options):
    def start(name, dies_at=None):
        script = Script(folder / name, dies_at, **options)
        script.kept = before(script)
        return script.execute(loops)

    for moment in moments:
        with pytest.raises(InterruptedError):
            start("broken", moment)
    outcome = start("broken")
    assert outcome == start("clean")
    return outcome


@pytest.mark.parametrize(
    ("wrap", "advice"),
    [
        (lambda run, loader: enumerate(run.batches(loader)), "Write run.enumerate"),
        (lambda run, loader: enumerate(tqdm(run.batches(loader), disable=True)), "Write run.enumerate"),
        (lambda run, loader: tqdm(enumerate(run.steps(9), 1), disable=True), "Write run.enumerate"),
        (lambda run, loader: itertools.islice(run.batches(loader), 3), "if run.batch >= limit: break"),
        (lambda run, loader: zip(range(3), run.batches(loader), strict=False), "write run.batch"),
        (lambda run, loader: zip(run.steps(3), itertools.cycle(loader), strict=False), r"run.batches\(loader\)"),
    ],
)
def test_an_iterator_that_would_count_from_0_again_is_refused_before_anything_is_saved(tmp_path, wrap, advice):
    def loops(script, run):
        for _ in wrap(run, script.loader):
            script.step()

    with pytest.raises(ft.CheckpointError, match=advice):
        Script(tmp_path).execute(loops)
    assert not list(tmp_path.glob("step-*"))


def test_run_enumerate_goes_on_counting_and_plain_enumerate_stays_for_what_never_resumes(tmp_path):
    def loops(script, run):
        for number, _ in run.enumerate(run.epochs(3), 1):
            for index, x in run.enumerate(tqdm(run.batches(script.loader), disable=True)):
                script.step(x)
                script.notes["seen"].append((number, index, [at for at, _ in run.enumerate(run.steps(2))]))
            assert [index for index, _ in enumerate(run.batches(script.loader))] == [0, 1, 2, 3]

    def trials():
        yield assert_exact(tmp_path, loops, 2, 4, 9)

    ((_, (_, notes, _)),) = enumerate(trials())
    assert notes["seen"] == [(number, index, [0, 1]) for number in (1, 2, 3) for index in range(4)]


def test_a_loader_in_an_iterator_resumes_exact(tmp_path):
    def loops(script, run):
        for _ in run.epochs(3):
            for _, x in run.batches(enumerate(script.loader)):
                script.step(x)

    assert_exact(tmp_path, loops, 2, 6, 7)


def break_after_a_step(script, run):
    for _ in run.steps(100):
        script.step()
        if run.step == 5:
            run.save(wait=True)
            script.moment("before the break")
            break
    script.moment("after the break")


def break_after_an_epoch(script, run):
    for epoch in run.epochs(100):
        for x in run.batches(script.loader):
            script.step(x)
        script.notes["seen"].append(epoch)
        run.save(wait=True)
        if epoch == 1:
            script.moment("before the break")
            break
    script.moment("after the break")


@pytest.mark.slow
@pytest.mark.parametrize("loops", [break_after_a_step, break_after_an_epoch])
def test_a_break_that_follows_a_save_is_not_missed_by_a_restart_or_by_the_same_command(tmp_path, loops):
    outcome = assert_exact(tmp_path, loops, "before the break", "after the break")
    assert Script(tmp_path / "broken").execute(loops) == outcome
    assert not list(tmp_path.glob("*/.ft-unfinished-*"))


def test_a_save_stands_once_its_body_has_ended(tmp_path):
    with contextlib.suppress(InterruptedError):
        Script(tmp_path, 6, save_every=None).execute(break_after_an_epoch)
    assert Script(tmp_path).execute(lambda *_: None)[0] == 4


@pytest.mark.slow
def test_other_arguments_train_on_after_a_break(tmp_path, monkeypatch):
    def loops(script, run):
        for _ in run.steps(100):
            script.step()
            if run.step >= limit:
                break

    for limit in (3, 3, 7):
        monkeypatch.setattr("sys.argv", ["train.py", f"--steps={limit}"])
        assert Script(tmp_path).execute(loops)[0] == limit


@pytest.mark.slow
def test_early_stopping_that_finished_epochs_would_set_off_again_is_refused(tmp_path):
    def loops(script, run):
        for _ in range(9):
            for x in run.batches(script.loader):
                script.step(x)
            script.notes["seen"].append("no better")
            if len(script.notes["seen"]) == 4:
                break

    with pytest.raises(InterruptedError):
        Script(tmp_path, 13).execute(loops)
    with pytest.raises(ft.CheckpointError, match=r"for epoch in run\.epochs"):
        Script(tmp_path).execute(loops)


@pytest.mark.parametrize("is_put_in_state", [True, False])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_a_replaced_optimizer_is_refused_and_what_came_before_is_kept(tmp_path, kind, is_put_in_state):
    def loops(script, run):
        for epoch in run.epochs(3):
            if epoch == 1:
                script.optimizer = kind(script.model.parameters(), 0.001)
                script.state.update({"optimizer": script.optimizer} if is_put_in_state else {})
            for x in run.batches(script.loader):
                script.step(x)

    with pytest.raises(ft.CheckpointError, match="Keep one optimizer"):
        Script(tmp_path).execute(loops)
    assert ft.load_checkpoint(tmp_path)["optimizer"]["state"][0]["step"] == 4


@pytest.mark.slow
def test_an_optimizer_that_lives_for_one_batch_is_redone_with_it(tmp_path):
    def loops(script, run):
        for _ in run.steps(5):
            inner = torch.optim.Adam(script.model.parameters())
            script.step(optimizer=inner)
            script.step(optimizer=inner)
            script.step()

    assert_exact(tmp_path, loops, 3)


@pytest.mark.slow
def test_a_scheduler_and_a_scaler_that_the_state_lacks_are_saved_all_the_same(tmp_path):
    def make(script):
        return torch.optim.lr_scheduler.StepLR(script.optimizer, 2), torch.amp.GradScaler("cpu", growth_interval=3)

    def loops(script, run):
        scheduler, scaler = script.kept
        for _ in run.epochs(4):
            script.optimizer.step()
            scheduler.step()
            for x in run.batches(script.loader):
                script.moment(len(script.notes["seen"]))
                scaler.scale(script.model(x).sum()).backward()
                scaler.step(script.optimizer)
                scaler.update()
                script.optimizer.zero_grad()
                script.notes["seen"].append((scaler.get_scale(), scheduler.get_last_lr()))

    assert_exact(tmp_path, loops, 2, 5, 10, before=make)


def test_an_optimizer_that_the_state_lacks_and_a_scheduler_that_comes_too_late_are_refused(tmp_path):
    def loops(script, run):
        script.kept = torch.optim.lr_scheduler.StepLR(script.optimizer, 2)
        list(run.steps(1))

    with pytest.raises(ft.CheckpointError, match="makes its StepLR inside Run"):
        Script(tmp_path).execute(loops)
    del (script := Script(tmp_path)).state["optimizer"]
    with pytest.raises(ft.CheckpointError, match=r'lacks the script\'s Adam.*"optimizer": optimizer'):
        script.execute(lambda script, run: [script.step() for _ in run.steps(1)])


@pytest.mark.slow
def test_a_batch_that_is_fetched_ahead_resumes_exact_from_a_dict_in_the_state(tmp_path):
    def make(script):
        script.state["ahead"] = ahead = {"batch": torch.randn(2)}
        return ahead

    def loops(script, run):
        ahead = script.kept
        for _ in run.steps(6):
            x, ahead["batch"] = ahead["batch"], torch.randn(2)
            script.step(x)

    assert_exact(tmp_path, loops, 2, 4, before=make)


def with_persistent_validation(script):
    return DataLoader(range(2), num_workers=1, persistent_workers=True)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: tqdm(loader, disable=True)], ids=["", "tqdm"])
def test_a_persistent_validation_loader_that_run_is_given_resumes_exact(tmp_path, capsys, wrap):
    def loops(script, run):
        for _ in run.epochs(3):
            for x in run.batches(script.loader):
                script.step(x)
            list(run.batches(wrap(script.kept)))

    assert_exact(tmp_path, loops, 6, before=with_persistent_validation)
    assert "exact" not in capsys.readouterr().err


def alone(make_loaders):
    """A real restart does not have the loaders of earlier starts lying about."""
    return lambda script: [gc.collect(), make_loaders(script)][1]


def validating_by_itself(script, run):
    for _ in run.epochs(3):
        for x in run.batches(script.loader):
            script.step(nn.functional.dropout(x))
        list(script.kept)


@pytest.mark.slow
@pytest.mark.parametrize("moments", [[2], [4], [6], [2, 5, 6, 9]], ids=str)
def test_a_persistent_loader_that_the_script_iterates_itself_resumes_exact(tmp_path, capsys, moments):
    assert_exact(tmp_path, validating_by_itself, *moments, before=alone(with_persistent_validation))
    assert "exact" not in capsys.readouterr().err


@pytest.mark.slow
def test_such_a_loader_draws_as_it_would_without_run_and_keeps_no_generator(tmp_path):
    def start(name, dies_at=None):
        script = Script(tmp_path / name, dies_at)
        script.kept = alone(with_persistent_validation)(script)
        with contextlib.suppress(InterruptedError):
            script.execute(validating_by_itself)
        assert script.kept.generator is None
        return torch.rand(1)

    start("broken", 5)
    start("broken", 6)  # it ends before the loader has used the generator that it was lent
    with_run = start("broken")

    script = Script(tmp_path)
    script.kept = with_persistent_validation(script)
    script.run = SimpleNamespace(step=0, epochs=range, batches=iter)
    validating_by_itself(script, script.run)
    assert torch.rand(1) == with_run


@pytest.mark.slow
@pytest.mark.parametrize("are_twins", [False, True])
def test_a_zip_of_persistent_shuffled_loaders_resumes_exact(tmp_path, capsys, are_twins):
    def before(script):
        first, second = torch.randn(2, 4, 2)
        data = first, first if are_twins else second
        return [DataLoader(each, shuffle=True, num_workers=1, persistent_workers=True) for each in data]

    def loops(script, run):
        for _ in run.epochs(3):
            for x, y in run.batches(zip(*script.kept, strict=True)):
                script.step(x + 2 * y)

    assert_exact(tmp_path, loops, 2, 6, before=alone(before))
    assert "exact" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_started_persistent_loader_that_has_changed_by_the_resume_is_reported(tmp_path, capsys):
    for dies_at, workers in (6, 1), (None, 2):
        script = Script(tmp_path, dies_at)
        script.kept = DataLoader(range(2), num_workers=workers, persistent_workers=True)
        with contextlib.suppress(InterruptedError):
            script.execute(validating_by_itself)
        del script
        gc.collect()
    assert "may not be exact: a loader with persistent workers is not as it was" in capsys.readouterr().err


def test_the_heap_is_walked_at_the_entry_the_first_loop_and_the_first_boundary_and_not_again(tmp_path, monkeypatch):
    walks, get_objects = [], gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda: walks.append(None) or get_objects())
    script = Script(tmp_path, save_every=None)
    script.kept = torch.optim.lr_scheduler.StepLR(script.optimizer, 2)  # the state lacks it, so it may be garbage
    script.execute(lambda script, run: [script.step() for _ in run.epochs(3) for _ in run.steps(2)])
    assert len(walks) == 3


def test_a_carried_batch_and_a_metric_before_the_step_are_each_told_once(tmp_path, capsys):
    def loops(script, run):
        ahead = torch.randn(2)
        for _ in run.steps(3):
            run.save(metric=1.0)
            output, ahead = script.model(ahead), torch.randn(2)
            script.step(output.detach().expand(2))

    Script(tmp_path).execute(loops)
    said = capsys.readouterr().err
    assert said.count("depends on `ahead`, which the loop at test_loops_as_written.py:") == 1
    assert said.count("run.save(metric=...) was called in a batch whose optimizer had not stepped") == 1


def test_a_call_outside_the_block_is_named(tmp_path):
    with pytest.raises(RuntimeError, match=r"^run\.steps\(\) works inside its `with` block only"):
        ft.Run(tmp_path, {}).steps(3)
