"""A Lightning fit that is stopped at any boundary goes on to the same bits. These run in the test's own process."""

import copy
import logging
import multiprocessing
import os
import pickle
import signal
import warnings

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import ft_worker as ft
from ft_worker.adapters import places, releases
from ft_worker.adapters.lightning import fit_patch, private
from support.disks import bytes_added
from support.lightning_fits import (
    TRAINED,
    Compiles,
    Growing,
    Hooked,
    Manual,
    Model,
    Points,
    Remembers,
    SemiSupervised,
    Stop,
    Stream,
    Thaw,
    Unscheduled,
    make_trainer,
    outcome,
    shuffled,
)
from support.skips import plan_skips

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Lightning leaves its seed there
    logging.disable(logging.INFO)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
    logging.disable(logging.NOTSET)


def fit(folder, setup, *extra, ckpt_path=None, **more):
    """Return the trainer, and whether it has finished."""
    L.seed_everything(1, verbose=False)
    model, options = setup()
    trainer = make_trainer(folder, extra, **options | more)
    try:
        trainer.fit(model, ckpt_path=ckpt_path)
    except SystemExit as stop:
        assert stop.code == 75
        return trainer, False
    return trainer, True


def fit_in_pieces(folder, setup, **more):
    """Stop at every boundary. Return the last trainer, and the batches of all."""
    trained = []
    for _ in range(40):
        trainer, is_finished = fit(folder, setup, ft.LightningCallback(folder / "state"), Stop(), **more)
        trained += TRAINED
        if is_finished:
            return trainer, trained
    raise AssertionError("the fit gets nowhere")


def scaler():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=2))


def with_workers():
    return shuffled(4, noise=0, num_workers=1, persistent_workers=True)


def packed(kind=DataLoader, **options):
    from support.streams import Packed, rows

    def collate(samples):
        return torch.stack([each["id"][:4] for each in samples]).sin() + torch.rand(4)

    return kind(Packed(rows(22).shuffle(1, buffer_size=8)), 4, collate_fn=collate, **options)


def with_batch_norm(model):
    optimizer = torch.optim.SGD(model.body.append(torch.nn.BatchNorm1d(4)).parameters(), lr=0.05, momentum=0.9)
    model.configure_optimizers = lambda: ([optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)])
    return model


LOCALLY = {"use_global_unstructured": False, "use_lottery_ticket_hypothesis": False, "make_pruning_permanent": False}
SETUPS = {
    "accumulation, validation in the epoch, schedulers": lambda: (
        Model(loader=lambda: shuffled(10)),
        {"accumulate_grad_batches": 2, "val_check_interval": 2},
    ),
    "hooks with effects": lambda: (Hooked(), {"limit_val_batches": 0}),
    "plain attributes": lambda: (Remembers(), {"reload_dataloaders_every_n_epochs": 1}),
    "manual optimisation": lambda: (Manual(), {}),
    "max_steps, and a scaler that skips steps": lambda: (Unscheduled(), {"max_steps": 6, "plugins": scaler()}),
    "early stopping": lambda: (
        Model(loader=lambda: shuffled(4)),
        {"max_epochs": 9, "callbacks": [callbacks.EarlyStopping("mean", min_delta=99, patience=2)]},
    ),
    "fine-tuning and averaged weights": lambda: (
        Unscheduled(loader=lambda: shuffled(4)),
        {"callbacks": [Thaw(), callbacks.EMAWeightAveraging(decay=0.5)], "max_epochs": 3, "limit_val_batches": 0},
    ),
    "groups that hooks add": lambda: (Growing(), {"limit_val_batches": 0}),
    "stochastic weight averaging": lambda: (
        Unscheduled(loader=lambda: shuffled(4)),
        {"callbacks": [callbacks.StochasticWeightAveraging(0.01, 2)], "max_epochs": 3, "limit_val_batches": 0},
    ),
    "stochastic weight averaging with BatchNorm": lambda: (
        with_batch_norm(Unscheduled(loader=lambda: shuffled(4))),
        {"callbacks": [callbacks.StochasticWeightAveraging(0.01, 2)], "max_epochs": 3, "limit_val_batches": 0},
    ),
    "pruning": lambda: (
        Unscheduled(loader=lambda: shuffled(4)),
        {"callbacks": [callbacks.ModelPruning("l1_unstructured", amount=0.2)], "max_epochs": 3, "limit_val_batches": 0},
    ),
    "pruning of each layer, for good": lambda: (
        Unscheduled(loader=lambda: shuffled(4)),
        {"callbacks": [callbacks.ModelPruning("random_unstructured", amount=0.2, **LOCALLY)], "max_epochs": 3},
    ),
    "an average of layers that are compiled later": lambda: (
        Compiles(loader=lambda: shuffled(4)),
        {"callbacks": [callbacks.EMAWeightAveraging(decay=0.5)], "limit_val_batches": 0},
    ),
    "layers that are compiled later": lambda: (Compiles(loader=lambda: shuffled(4)), {"limit_val_batches": 0}),
    "two loaders, made anew each second epoch": lambda: (
        Unscheduled(loader=lambda: [shuffled(6), shuffled(random_size())]),
        {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 3, "limit_val_batches": 0},
    ),
    "second loaders": lambda: (SemiSupervised(), {"limit_val_batches": 0}),
    "second loaders, and generators in persistent workers": lambda: (
        SemiSupervised(num_workers=2, persistent_workers=True),
        {"limit_val_batches": 0, "max_epochs": 3},
    ),
    "a stream": lambda: (Model(loader=lambda: DataLoader(Stream(), batch_size=2)), {}),
    "a shuffled stream": lambda: (Unscheduled(loader=packed), {"limit_val_batches": 0}),
    "a shuffled stream in persistent workers": lambda: (
        Unscheduled(loader=lambda: packed(StatefulDataLoader, num_workers=2, persistent_workers=True)),
        {"limit_val_batches": 0},
    ),
    "a stateful loader": lambda: (
        Unscheduled(loader=lambda: StatefulDataLoader(Points(6), batch_size=2, shuffle=True)),
        {"limit_val_batches": 0},
    ),
    "persistent workers": lambda: (
        Unscheduled(loader=with_workers, val_loader=with_workers),
        {"num_sanity_val_steps": 0},
    ),
}


def random_size():
    return 3 + int(torch.randint(2, ()))


LONG = ("groups that hooks add", "max_steps, and a scaler that skips steps", "two loaders, made anew each second epoch")
LONG += ("a shuffled stream", "a shuffled stream in persistent workers")
LONG += (
    "stochastic weight averaging with BatchNorm",
    "pruning of each layer, for good",
    "layers that are compiled later",
    "an average of layers that are compiled later",
)
LONG += ("second loaders, and generators in persistent workers",)


@pytest.mark.parametrize("name", [pytest.param(each, marks=[pytest.mark.long] * (each in LONG)) for each in SETUPS])
def test_a_fit_that_stops_at_every_boundary_ends_as_lightning_alone_does(tmp_path, name, capsys):
    alone, _ = fit(tmp_path, SETUPS[name])
    expected = outcome(alone)
    trainer, trained = fit_in_pieces(tmp_path, SETUPS[name])
    assert outcome(trainer) == expected
    assert trained == alone.lightning_module.trained
    doubts = [each for each in capsys.readouterr().err.splitlines() if "exact" in each]
    # At the first epoch's end, an iterator that is made on first use might be one of each epoch's.
    assert all("second loaders" in name and "wrong if each epoch begins it anew" in each for each in doubts)


def plain():
    return Unscheduled(), {"limit_val_batches": 0}


def resumable(folder):
    return ft.LightningCallback(folder / "state")


def stopped_once(folder, setup, step, **more):
    assert not fit(folder, setup, resumable(folder), Stop(step), **more)[1]
    return fit(folder, setup, resumable(folder), **more)[0]


def streamed():
    return DataLoader(Stream(), batch_size=2)


# The batches to skip after each step, the fit, and the batches that it trains on. An epoch has four.
SKIPS = {
    "the first, and over an epoch's end": ({0: 1, 2: 2}, lambda: (Model(), {}), [1, 2, 5, 6, 7]),
    "a whole epoch, and the last": ({4: 4, 6: 9}, lambda: (Model(), {"max_epochs": 3}), [0, 1, 2, 3, 8, 9]),
    "whole steps": ({1: 1}, lambda: (Model(), {"accumulate_grad_batches": 2}), [0, 1, 4, 5, 6, 7]),
    "up to max_steps": ({2: 3}, lambda: (Model(), {"max_epochs": -1, "max_steps": 6}), [0, 1, 5, 6, 7, 8]),
    "a stream": ({0: 1, 2: 2}, lambda: (Model(loader=streamed), {}), [1, 2, 5, 6, 7]),
    "after a step that is no boundary": ({3: 2}, lambda: (Manual(), {}), [0, 1, 2, 3, 6, 7]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.long] * bool(at)) for at, each in enumerate(SKIPS)]
)
def test_a_fit_skips_the_same_batches_wherever_it_is_stopped(tmp_path, monkeypatch, name):
    counts, setup, expected = SKIPS[name]
    plan_skips(monkeypatch, counts)
    whole, _ = fit(tmp_path / "whole", setup, ft.LightningCallback(tmp_path / "whole" / "state"))
    result, epochs = outcome(whole), whole.current_epoch - (name == "up to max_steps")
    assert [4 * epoch + index for epoch, index in result["trained"]] == expected
    assert whole.fit_loop.epoch_loop._batches_that_stepped == len(expected) // whole.accumulate_grad_batches
    assert [each.scheduler.last_epoch for each in whole.lr_scheduler_configs[:2]] in ([], [whole.global_step, epochs])
    pieces, trained = fit_in_pieces(tmp_path / "pieces", setup)
    assert outcome(pieces) == result and trained == result["trained"]


@pytest.mark.long
def test_a_validation_that_falls_among_skipped_batches_runs_once_after_them(tmp_path, monkeypatch):
    steps = []
    plan_skips(monkeypatch, {1: 3, 4: 1})
    note = callbacks.LambdaCallback(on_validation_end=lambda trainer, _: steps.append(trainer.global_step))
    options = {"val_check_interval": 2, "num_sanity_val_steps": 0}
    fit(tmp_path, lambda: (Model(), options), ft.LightningCallback(tmp_path / "state"), note)
    assert steps == [1, 3, 4]


def test_random_numbers_in_workers_resume_exactly(tmp_path):
    def setup():
        return Unscheduled(loader=lambda: shuffled(num_workers=1)), {"limit_val_batches": 0}

    before = multiprocessing.active_children()
    expected = outcome(fit(tmp_path, setup, ft.LightningCallback(tmp_path / "clean"))[0])
    assert outcome(stopped_once(tmp_path, setup, 6)) == expected
    assert multiprocessing.active_children() == before


def test_a_ckpt_path_is_where_the_first_attempt_starts(tmp_path):
    fit(tmp_path, plain, max_epochs=1)[0].save_checkpoint(path := tmp_path / "start.ckpt")
    expected = outcome(fit(tmp_path, plain, ckpt_path=path)[0])
    trainer = stopped_once(tmp_path, plain, 6, ckpt_path=path)
    assert TRAINED == [(1, 2), (1, 3)]
    assert outcome(trainer) == expected


def test_a_finished_fit_goes_on_if_it_is_given_more_epochs(tmp_path):
    expected = outcome(fit(tmp_path, plain)[0])
    fit(tmp_path, plain, resumable(tmp_path), max_epochs=1)
    assert outcome(fit(tmp_path, plain, resumable(tmp_path))[0]) == expected


def test_a_tuner_finds_the_same_and_leaves_no_state(tmp_path):
    def tune(*extra):
        L.seed_everything(1, verbose=False)
        model, trainer = Unscheduled(), make_trainer(tmp_path, extra, limit_val_batches=0)
        return Tuner(trainer).lr_find(model, num_training=6, update_attr=False).results

    assert tune(resumable(tmp_path)) == tune()
    assert not (tmp_path / "state").exists()


def test_with_another_batch_size_the_rest_of_the_epoch_is_dealt_anew(tmp_path):
    def setup(size):
        data = Points(12, noise=0)
        loader = DataLoader(data, size, sampler=DistributedSampler(data, 1, 0))
        return lambda: (Model(loader=lambda: loader), {"max_epochs": 1})

    fit(tmp_path, setup(2), resumable(tmp_path), Stop(4))
    trainer, _ = fit(tmp_path, setup(4), resumable(tmp_path))
    assert TRAINED == [(0, 2)]
    assert "val" in trainer.callback_metrics


def test_the_state_of_another_model_or_hyperparameter_is_refused(tmp_path):
    def setup(width, rate):
        (model := Unscheduled(width)).hparams["rate"] = rate
        return lambda: (model, {"max_steps": 1})

    fit(tmp_path, setup(4, 0.1), resumable(tmp_path))
    with pytest.raises(ft.CheckpointError, match=r"the model has 59 parameters .* and had 48"):
        fit(tmp_path, setup(5, 0.1), resumable(tmp_path))
    with pytest.raises(ft.CheckpointError, match=r"rate is 0.2, and was 0.1"):
        fit(tmp_path, setup(4, 0.2), resumable(tmp_path))


def test_a_callback_whose_state_is_late_or_odd_gets_it_back(tmp_path, capsys):
    class Counts(L.Callback):
        def on_train_start(self, *_):
            self.count = 0

        def on_train_batch_end(self, *_):
            self.count += 1

        def state_dict(self):
            return {"count": self.count, "span": range(self.count)}

        def load_state_dict(self, state):
            self.count, self.span = state["count"], state["span"]

    trainer = stopped_once(tmp_path, lambda: (Unscheduled(), {"callbacks": [Counts()]}), 3)
    assert trainer.callbacks[0].count == 8
    assert (trainer.callbacks[0].span, "exact" in capsys.readouterr().err) == (range(3), False)


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return shuffled()


class Copies(Unscheduled):
    def on_train_batch_end(self, *_):
        data = self.trainer.datamodule
        for each in copy.deepcopy(data), pickle.loads(pickle.dumps(data)):
            assert type(each.trainer.fit_loop) is type(make_trainer(".").fit_loop)
            assert each.trainer.global_step == self.global_step


def test_a_trainer_can_be_copied_and_pickled_during_its_fit(tmp_path):
    trainer, model = make_trainer(tmp_path, [resumable(tmp_path)], max_steps=2, limit_val_batches=0), Copies()
    del model.val_dataloader  # a lambda
    trainer.fit(model, Data())
    assert trainer.global_step == 2


class SumsUp(Unscheduled):
    def on_train_epoch_end(self):
        assert self.trained
        self.trained.clear()


@pytest.mark.parametrize("limit", [{}, {"max_steps": 3}])
def test_a_resumed_epoch_has_a_batch_for_the_hook_that_sums_it_up(tmp_path, limit):
    def setup():
        return SumsUp(), {"max_epochs": 1} | limit

    expected = outcome(fit(tmp_path, setup)[0])
    assert outcome(stopped_once(tmp_path, setup, limit.get("max_steps", 4))) == expected


@pytest.fixture
def adapted(tmp_path, monkeypatch):
    """`Trainer.fit` as it is under the launcher."""
    monkeypatch.setattr(places.env_vars, "run_folder", lambda: str(tmp_path))
    monkeypatch.setenv(places.env_vars.GOES_ON, "1")
    monkeypatch.setattr(L.Trainer, "fit", L.Trainer.fit)
    for module in (fit_patch.loggers, fit_patch.subprocess_ranks):
        monkeypatch.setattr(module, "adapt", lambda _: None)
    fit_patch.adapt(L.pytorch)


def test_after_a_fit_the_callbacks_are_the_scripts_own(tmp_path, adapted):
    trainer, _ = fit(tmp_path, plain, own := L.Callback(), max_steps=1)
    assert trainer.callbacks == [own]
    assert list(tmp_path.glob("lightning/**/fit-0/step-*"))


def test_with_lightnings_own_checkpoints_tuners_and_folds_keep_apart(tmp_path, adapted, monkeypatch):
    monkeypatch.setattr(L.pytorch, "__version__", "2.3.0")
    monkeypatch.setattr(places, "_process", "")
    begun = []

    class Tuned(L.LightningModule):
        def __init__(self, fold, lr=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Linear(1, 1)

        def training_step(self, batch, _index):
            if self.trainer.max_epochs == 2 and self.trainer.max_steps == -1:
                begun.append((self.hparams.fold, self.global_step))
                if begun.count((1, 4)) == 1 and begun[-1] == (1, 4):
                    signal.raise_signal(signal.SIGTERM)
            return (self.net(batch) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.lr)

    def script():
        places._process += "+"
        for fold in range(2):
            L.seed_everything(fold, verbose=False)
            model, loader, trainer = Tuned(fold), DataLoader(torch.ones(3, 1)), make_trainer(tmp_path, [], max_epochs=2)
            Tuner(trainer).lr_find(model, loader, num_training=30)
            trainer.fit(model, loader)
            yield model.net.weight.item()

    handler, first = signal.getsignal(signal.SIGTERM), script()
    weight = next(first)
    with pytest.raises(SystemExit, match="75"):
        next(first)
    signal.signal(signal.SIGTERM, handler)
    assert [each == weight for each in script()] == [True, False]
    assert begun == [(fold, step) for fold in range(2) for step in range(6)]


def test_a_fit_inside_a_hook_never_gets_the_state_of_an_earlier_one(tmp_path, adapted, monkeypatch):
    trained = []

    class Probes(L.Callback):
        def on_train_epoch_end(self, *_):
            make_trainer(tmp_path, max_steps=1, limit_val_batches=0).fit(probe := Unscheduled())
            trained.append(len(probe.trained))

    assert not fit(tmp_path, plain, Probes(), Stop(6))[1]
    monkeypatch.setattr(places, "_process", "another")
    fit(tmp_path, plain, Probes())
    assert trained == [1, 1]


def test_the_state_of_another_command_does_not_resume_in_silence(tmp_path, monkeypatch, capsys):
    for seed in "112":
        assert "arguments" not in capsys.readouterr().err
        monkeypatch.setattr("sys.argv", ["train.py", "--seed", seed])
        fit(tmp_path, plain, resumable(tmp_path), max_steps=1)
    assert "changed since the state was saved: the script's arguments" in capsys.readouterr().err


class Lazy(Unscheduled):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.LazyLinear(4)


class Renews(Unscheduled):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.strategy.setup_optimizers(self.trainer)


@pytest.mark.parametrize(
    ("kind", "version", "line"),
    [
        (Unscheduled, "2.3.0", "not saved or resumed: lightning.pytorch 2.3.0 is older than 2.4"),
        (Lazy, L.__version__, "not saved or resumed: the module has lazy parameters"),
        (Renews, L.__version__, "has replaced its optimizers by step 5"),
    ],
)
def test_a_fit_that_cannot_be_saved_runs_with_one_line(tmp_path, monkeypatch, capsys, kind, version, line):
    monkeypatch.setattr(L.pytorch, "__version__", version)
    trainer, is_finished = fit(tmp_path, lambda: (kind(), {}), resumable(tmp_path))
    assert (is_finished, trainer.global_step) == (True, 8)
    assert capsys.readouterr().err.count(line) == 1


def test_the_callback_is_of_both_packages_and_checks_its_arguments(tmp_path):
    callback = pickle.loads(pickle.dumps(resumable(tmp_path)))  # as `ddp_spawn` does
    assert all(isinstance(callback, each) for each in (L.Callback, pytorch_lightning.Callback, ft.LightningCallback))
    with pytest.raises(ValueError, match="needs a folder"):
        ft.LightningCallback()
    with pytest.raises(ValueError, match="save_every"):
        ft.LightningCallback(tmp_path, save_every=0)


def test_a_callback_that_an_earlier_release_has_pickled_saves_in_its_folder(tmp_path):
    make, arguments, state = resumable(tmp_path).__reduce__()
    earlier = {"_schedule": state["_schedule"], "_folder": tmp_path / "old", "_fits": 0, "_place": None}

    class Pickled:
        def __reduce__(self):
            return make, arguments, earlier | {"_is_unasked": False, "_monitor": None, "_undo": None}

    make_trainer(tmp_path, [pickle.loads(pickle.dumps(Pickled()))], max_steps=2).fit(Unscheduled(), Data())
    assert [each.name for each in (tmp_path / "old" / "fit-0").glob("step-*")][-1].startswith("step-00000002")


def test_lightning_has_no_counter_or_field_that_a_resume_does_not_know(tmp_path):
    """The tests above call the other private names."""
    trainer, _ = fit(tmp_path, lambda: (Model(), {"max_steps": 1, "enable_checkpointing": True}))
    assert [
        name for each in (L.pytorch, pytorch_lightning) for name in releases.changed_names(each, private.RELEASES)
    ] == []

    def trackers(path, node):
        if "ready" in node:
            return [path]
        return [
            each for key, item in node.items() if isinstance(item, dict) for each in trackers(f"{path}.{key}", item)
        ]

    known = trackers("", trainer.fit_loop.state_dict())
    assert sorted(each[1:] for each in known) == sorted(private.counters(trainer)["trackers"])
    assert len(private.unsaved_fields(trainer.checkpoint_callback)) == 4
    spawning = L.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", logger=False)
    assert private.only_waits_for_ranks(spawning) and not private.only_waits_for_ranks(trainer)


def test_a_frozen_backbone_is_written_once(tmp_path):
    model = Model()
    model.backbone = torch.nn.Linear(1024, 1024).requires_grad_(False)
    make_trainer(tmp_path, [ft.LightningCallback(tmp_path / "saves", save_every=2, keep=9)]).fit(model)
    assert [size >> 20 for size in bytes_added(tmp_path / "saves" / "fit-0").values()] == [4, 0, 0, 0]
    assert torch.equal(
        ft.load_checkpoint(tmp_path / "saves" / "fit-0")["model"]["backbone.weight"], model.backbone.weight
    )
