"""A fit gets the state of its own training and no other. Launches and attempts are played in the test's own process."""

import copy
import csv
import errno
import itertools
import logging
import os
import shutil
import signal
import sys
import tarfile
import time
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, csv_logs
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from ft_worker import CheckpointError
from ft_worker.adapters import places
from ft_worker.adapters.lightning import fit_patch, loggers
from ft_worker.checkpoint import disk as disk_errors
from ft_worker.errors import DiskError
from ft_worker.protocol import client, env_vars
from ft_worker.training.coordinator import stop_signals
from support.disks import Disk
from support.harness import DATA
from support.lightning_fits import Model, Stop, make_trainer, outcome

pytestmark = pytest.mark.slow

STEPS = []


class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.line, self.best, self.losses = torch.nn.Linear(2, 1), 9e9, []

    def training_step(self, batch):
        STEPS.append(self.global_step)
        self.log("loss", loss := (self.line(batch[0]) - batch[1]).square().mean())
        self.losses.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.best = min(self.best, torch.stack(self.losses).mean().item())
        self.losses.clear()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(target=1.0, seed=1, stop=None, model=None, **options):
    """Return what it ends with. It has six steps."""
    if seed is not None:
        torch.manual_seed(seed)
    model, data = model or Line(), TensorDataset(torch.arange(12.0).view(6, 2).sin(), torch.full((6, 1), target))
    trainer = make_trainer(".", [Stop(stop)] * bool(stop), log_every_n_steps=1, **options)
    trainer.fit(model, DataLoader(data, 2, shuffle=True))
    return model.line.bias.item(), model.best


class Launches:
    def __init__(self, monkeypatch):
        self._patch = monkeypatch

    def launch(self, script, *, goes_on=False):
        self._patch.setattr(places, "_process", f"{places._process}+")
        self._patch.setattr(env_vars, "goes_on", lambda: goes_on)
        return self.restart(script)

    def restart(self, script):
        """Return None if the script is stopped."""
        self._patch.setenv(env_vars.ATTEMPT, str(int(os.environ.get(env_vars.ATTEMPT, 0)) + 1))
        handlers = {number: signal.getsignal(number) for number in stop_signals()}
        for each in STEPS, loggers._made, loggers._continued, client._noticed:
            each.clear()
        try:
            result = script()
        except SystemExit:
            return None
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        Path("state/finished").touch()
        return result

    def alone(self, script):
        with places.inside_fit():
            return script()


@pytest.fixture
def played(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ | {env_vars.RUN_FOLDER: str(tmp_path / "state")})
    monkeypatch.setattr(fit_patch.subprocess_ranks, "adapt", lambda _: None)
    patched = [(L.Trainer, "fit"), (CSVLogger, "__init__"), (CSVLogger, "experiment"), (TensorBoardLogger, "__init__")]
    for owner, name in (
        *patched,
        *[(csv_logs.ExperimentWriter, each) for each in ("log_metrics", "_check_log_dir_exists")],
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    for name in "ft_rows", "ft_doubtful":
        monkeypatch.setattr(csv_logs.ExperimentWriter, name, None, raising=False)
    fit_patch.adapt(L.pytorch)
    logging.disable(logging.INFO)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield Launches(monkeypatch)
    logging.disable(logging.NOTSET)


def logged():
    files = sorted(Path("logs").glob("*/*/metrics.csv"))
    return [[int(row["step"]) for row in csv.DictReader(each.read_text().splitlines())] for each in files]


def contents(folder):
    return {each: each.read_bytes() for each in Path(folder).rglob("*") if each.is_file()}


@pytest.mark.parametrize("skips", [True, False], ids=["skipped", "repeated"])
@pytest.mark.parametrize("key", ["target", pytest.param("seed", marks=pytest.mark.long)])
def test_each_fold_finds_its_own_state_and_log(played, key, skips):
    done = {}

    def folds(stop=None):
        for fold in 1, 2, 3:
            if not (skips and fold in done):
                done[fold] = fit(**{key: fold}, stop=stop if fold == 2 else None, logger=CSVLogger("logs"))
        return done

    expected = {fold: played.alone(lambda fold=fold: fit(**{key: fold})) for fold in (1, 2, 3)}
    played.launch(lambda: folds(stop=4))
    assert played.restart(folds) == expected
    assert [4, 5, *range(6)] == STEPS
    assert logged() == [[*range(6)]] * 3


def test_members_of_an_ensemble_are_told_apart_by_the_scripts_loop(played):
    done = {}

    def ensemble(stop=None):
        torch.manual_seed(0)
        for member in {"number": 0}, {"number": 1}:
            if (number := member["number"]) not in done:
                done[number] = fit(seed=None, stop=stop if number else None)
        return done.copy()

    expected = played.alone(ensemble)
    done.clear()
    played.launch(lambda: ensemble(stop=4))
    assert (played.restart(ensemble), STEPS) == (expected, [4, 5])


def test_a_fold_that_differs_only_in_its_sampler_is_another_training(played):
    def script(indices, *extra):
        torch.manual_seed(1)
        data = TensorDataset(torch.arange(12.0).view(6, 2).sin(), torch.ones(6, 1))
        make_trainer(".", extra).fit(model := Line(), DataLoader(data, 2, sampler=SubsetRandomSampler(indices)))
        return model.best

    played.launch(lambda: script([0, 1, 2, 3], Stop(3)))
    assert played.launch(lambda: script([2, 3, 4, 5])) == played.alone(lambda: script([2, 3, 4, 5]))


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.later, self.scale = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9), lambda rate: rate / 2
        super().__init__(optimizer)

    def get_lr(self):
        self.later.step()
        return [*map(self.scale, self.later.get_last_lr())]


class Elaborate(Line):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedulers = WarmUp(optimizer), torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
        return [optimizer], [{"scheduler": each, "interval": "step"} for each in schedulers]

    def on_train_start(self):
        self.average, self.began, self.epochs = copy.deepcopy(self.line), time.time(), self.trainer.max_epochs

    def on_train_batch_end(self, *_):
        self.line.bias.data.lerp_(self.average.bias.data.lerp_(self.line.bias.data, 0.5), 0.5)
        if self.global_step == 2:
            swapped = torch.optim.lr_scheduler.ExponentialLR(self.trainer.optimizers[0], 0.5)
            self.trainer.lr_scheduler_configs[1].scheduler = swapped


def test_a_longer_relaunch_has_the_schedulers_and_copies_of_the_first_but_its_own_timer_and_totals(played):
    def script(**options):
        torch.manual_seed(1)
        began, result = time.time(), fit(model=(model := Elaborate()), **options)
        return result, model.epochs, model.began >= began

    played.launch(lambda: script(stop=4))
    found = played.launch(lambda: script(max_epochs=3), goes_on=True), STEPS.copy()
    assert found == (played.alone(lambda: script(max_epochs=3)), [4, 5, 6, 7, 8])


def test_the_next_seed_after_a_finished_one_is_new_although_the_script_has_skipped_that(played):
    played.launch(lambda: [fit(seed=1), sys.exit()])
    assert played.restart(lambda: fit(seed=2)) == played.alone(lambda: fit(seed=2))


@pytest.mark.parametrize(("first", "second", "steps"), [("fold1", "fold2", 6), ("at/10-15-00", "at/10-15-09", 0)])
def test_after_a_finished_fit_another_name_is_the_next_fold_and_another_time_is_not(played, first, second, steps):
    played.launch(lambda: [fit(logger=CSVLogger(first)), sys.exit()])
    played.restart(lambda: fit(logger=CSVLogger(second)))
    assert len(STEPS) == steps


def test_equal_fits_and_one_that_goes_on_from_another_resume_in_their_order(played):
    def script(stop=None):
        torch.manual_seed(0)
        return [fit(seed=None), fit(seed=None, model=(model := Line())), fit(seed=None, model=model, stop=stop)]

    expected = played.alone(script)
    played.launch(lambda: script(stop=2))
    assert (played.launch(script, goes_on=True), STEPS) == (expected, [2, 3, 4, 5])


def test_another_training_is_refused_in_a_restart_and_in_a_launch_that_goes_on(played, monkeypatch):
    played.launch(lambda: fit(stop=4))
    before = contents("state/lightning/fit-0")
    for start in played.restart, lambda script: played.launch(script, goes_on=True):
        with pytest.raises(CheckpointError, match=r"the data differ .* use another --ft-run-id"):
            start(lambda: fit(5.0))
    assert contents("state/lightning/fit-0").keys() == before.keys()
    assert played.launch(fit, goes_on=True) == played.alone(fit)
    with pytest.raises(CheckpointError, match="the data differ"):
        played.launch(lambda: fit(5.0), goes_on=True)
    monkeypatch.setenv(env_vars.RESUME_ANYWAY, "1")
    played.launch(lambda: fit(5.0, max_epochs=3), goes_on=True)
    assert STEPS == [6, 7, 8]


@pytest.mark.parametrize("change", [{"target": 5.0}, {"seed": 2}, {"accumulate_grad_batches": 2}])
def test_any_other_launch_leaves_another_trainings_state_and_files_alone(played, capsys, monkeypatch, change):
    def script(name, **options):
        best = ModelCheckpoint(name, every_n_train_steps=1)
        return fit(logger=CSVLogger("logs"), callbacks=[best], enable_checkpointing=True, **options)

    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    played.launch(lambda: script("first", stop=4))
    folders = "first", "logs/lightning_logs/version_0", "state/lightning/fit-0"
    before = list(map(contents, folders))
    played.launch(lambda: script("second", stop=1, **change))
    assert "run its command with --ft-run-id 1." in capsys.readouterr().err
    assert played.restart(lambda: script("second", **change)) == played.alone(lambda: fit(**change))
    assert (list(map(contents, folders)), Path("second").is_symlink()) == (before, False)
    played.launch(lambda: script("first"), goes_on=True)
    assert (STEPS, logged()[0]) == ([4, 5], [*range(6)])


def test_any_other_launch_resumes_the_very_same_training_and_keeps_its_rows(played):
    played.launch(lambda: fit(stop=4, logger=CSVLogger("logs", version="one")))
    found = played.launch(lambda: fit(logger=CSVLogger("logs", version="one")))
    assert (STEPS, logged()) == ([4, 5], [[*range(6)]])
    assert found == played.alone(fit)


def test_a_log_folder_whose_number_has_gone_to_another_experiment_is_left_alone(played):
    played.launch(lambda: fit(stop=4, logger=CSVLogger("logs")))
    shutil.rmtree("logs")
    played.alone(lambda: fit(5.0, logger=CSVLogger("logs")))
    played.launch(lambda: fit(logger=CSVLogger("logs")), goes_on=True)
    assert logged() == [[*range(6)], [4, 5]]


@pytest.mark.parametrize("goes_on", [True, False])
def test_the_state_of_the_last_release_resumes(played, monkeypatch, goes_on):
    def script():
        L.seed_everything(1, verbose=False)
        (trainer := make_trainer(".")).fit(model := Model())
        return outcome(trainer) | {"trained": None}, len(model.trained)

    with tarfile.open(DATA / "adapters-08153d1.tar.xz") as archive:
        archive.extractall(filter="data")
    shutil.move("ft_logs/1/state", "state")
    monkeypatch.setattr("sys.argv", ["older.py", "fit", *["--more"] * goes_on])
    assert played.launch(script, goes_on=goes_on) == (played.alone(script)[0], 3)


def test_records_that_cannot_be_read_do_not_send_a_fit_back_to_step_0(played, tmp_path, monkeypatch):
    with Disk(tmp_path / "state") as disk:
        played.launch(lambda: fit(stop=4))
        disk.fail(errno.EIO, "read", pattern="*/.ft-records/*")
        with monkeypatch.context() as patch, pytest.raises(DiskError, match="ft-records"):
            patch.setattr(disk_errors, "PATIENCE", 0.05)
            played.restart(fit)
        disk.heal()
        for operation in ("read", "readdir", "lookup"):
            disk.fail(errno.EIO, operation, pattern="*/.ft-records*", times=2)
        played.restart(fit)
        assert STEPS == [4, 5]


def test_an_unchanged_fit_runs_all_the_same_in_a_bucket_and_says_that_it_cannot_resume(played, tmp_path, capsys):
    with Disk(tmp_path / "state", kind="fuse.gcsfuse") as bucket:
        bucket.fail(errno.EMFILE, "rename", pattern="*.ft-partial-*")
        played.launch(fit)
    assert len(STEPS) == 6 and "cannot rename a directory" in capsys.readouterr().err


class Tuned(Line):
    def __init__(self, lr=0.1, kind="ExponentialLR", gamma=0.5, interval="step"):
        super().__init__()
        self.save_hyperparameters("lr", "gamma")
        self.kind, self.interval, self.rates = getattr(torch.optim.lr_scheduler, kind), interval, []

    def on_train_batch_start(self, *_):
        self.rates.append(self.optimizers().param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr)
        return [optimizer], [{"scheduler": self.kind(optimizer, self.hparams.gamma), "interval": self.interval}]


def rates(stop=None, **settings):
    fit(model=(model := Tuned(**settings)), stop=stop)
    return model.rates


@pytest.mark.parametrize(
    ("change", "step"),
    [
        ({"lr": 0.01, "gamma": 0.9}, 2),
        pytest.param({"kind": "LinearLR"}, 2, marks=pytest.mark.long),
        pytest.param({"kind": "LinearLR", "interval": "epoch"}, 3, marks=pytest.mark.long),
        pytest.param({"kind": "LinearLR", "interval": "epoch"}, 4, marks=pytest.mark.long),
    ],
)
def test_a_launch_that_goes_on_takes_its_new_rate_and_schedule(played, change, step):
    played.launch(lambda: rates(stop=step))
    played.launch(lambda: rates(stop=5, **change), goes_on=True)
    found = played.restart(lambda: rates(**change))
    assert found == played.alone(rates)[:step] + played.alone(lambda: rates(**change))[step:]


@pytest.mark.long
@pytest.mark.parametrize("is_exact", [True, False], ids=["the script resumes too", "Lightning's own checkpoints"])
def test_a_checkpoint_that_lightning_loads_does_not_undo_a_new_rate(played, capsys, is_exact):
    def script(stop, rate):
        model, last = Tuned(rate), ModelCheckpoint("own", "last", every_n_train_steps=1, enable_version_counter=False)
        model.batches = None if is_exact else itertools.cycle([1])
        trainer = make_trainer(".", [last, Stop(stop)], enable_checkpointing=True, max_epochs=3)
        path = "own/last.ckpt" if is_exact and Path("own/last.ckpt").exists() else None
        try:
            trainer.fit(model, DataLoader(TensorDataset(torch.ones(6, 2), torch.ones(6, 1)), 2), ckpt_path=path)
        finally:
            seen.append(model.rates[-1])

    seen = []
    for stop, rate in (2, 0.1), (4, 0.01), (5, 0.01):
        played.launch(lambda stop=stop, rate=rate: script(stop, rate), goes_on=True)
    assert seen == [0.1 * 0.5, 0.01 * 0.5**3, 0.01 * 0.5**4]
    said = capsys.readouterr().err
    assert (said.count("new hyperparameters"), "own checkpoints" in said) == (1, not is_exact)


@pytest.mark.long
def test_a_trial_with_another_rate_never_gets_a_finished_fits_weights(played):
    def sweep(first, stop=None):
        return rates(lr=first)[0], rates(lr=0.2, stop=stop)[0]

    played.launch(lambda: sweep(0.1, stop=2))
    with pytest.raises(CheckpointError, match=r"had finished.*the learning rate is 0\.3, and was 0\.1"):
        played.launch(lambda: sweep(0.3), goes_on=True)
    assert (played.launch(lambda: sweep(0.1), goes_on=True), STEPS) == ((0.1, 0.2), [2, 3, 4, 5])
    assert (played.launch(lambda: sweep(0.3)), len(STEPS)) == ((0.3, 0.2), 6)
