"""Hugging Face's Trainer, unchanged, in the test's own process. Only the `hf` fixture imports transformers."""

import ast
import gc
import inspect
import os
import shutil
import signal
import sys
import tarfile
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

import ft_worker as ft
from ft_worker import torch_private
from ft_worker.adapters import places, releases
from ft_worker.adapters.transformers import private
from ft_worker.adapters.transformers.state import _LogHistory
from ft_worker.errors import CheckpointError
from ft_worker.protocol import client
from ft_worker.state import tree
from ft_worker.training.coordinator import stop_signals
from support.charts import chart_in
from support.disks import bytes_added
from support.ftctl import ftctl
from support.harness import DATA
from support.skips import plan_skips

pytestmark = pytest.mark.slow


@pytest.fixture
def hf(tmp_path, monkeypatch):
    """The module of trainings, with `Trainer.train` as it is under the launcher."""
    monkeypatch.setattr(os, "environ", dict(os.environ))  # Accelerate keeps its settings there
    from ft_worker.adapters.transformers import train_patch
    from support import hf_trainings

    monkeypatch.setattr(places.env_vars, "run_folder", lambda: str(tmp_path))
    monkeypatch.setattr(places, "_process", "")
    monkeypatch.setenv(places.env_vars.GOES_ON, "1")
    monkeypatch.setattr(client, "_noticed", set())
    monkeypatch.setattr(hf_trainings.Trainer, "train", hf_trainings.Trainer.train)
    train_patch.adapt(hf_trainings.Trainer)
    gc.freeze()  # Accelerate collects garbage at each `train`
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # for tensors this small, more only wait for each other
    yield hf_trainings
    torch.set_num_threads(threads)


def attempt(hf, folder, stop=None, script=lambda trainer: trainer.train(), **options):
    """Run a script as a new process would. Return its outcome, or None if it stops, at the event and step `stop`."""
    places._process += "+"
    handlers = {number: signal.getsignal(number) for number in stop_signals()}
    trainer = hf.make_trainer(folder, lambda *at: at == stop and signal.raise_signal(signal.SIGTERM), **options)
    try:
        return hf.outcome(trainer, script(trainer))
    except SystemExit as error:
        if error.code != 75:
            raise
        return None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        # As the process's exit would. The collector closes their queues first, and then waits for them.
        for loader in trainer.callback_handler.train_dataloader, *private.kept_loaders(trainer).values():
            if torch_private.has_live_workers(loader):
                torch_private.end_workers(loader.base_dataloader)


def left_alone(hf, folder, **options):
    with places.inside_fit():
        return attempt(hf, folder / "clean", **options)


def steps(*numbers):
    return [("step", each) for each in numbers]


def early_stopping():
    from transformers import EarlyStoppingCallback

    return EarlyStoppingCallback(2, early_stopping_threshold=10)


def twice(trainer):
    trainer.train()
    trainer.args.num_train_epochs = 2
    return trainer.train()


def masked_stream(hf):
    return {"data": hf.shuffled_stream(), "collator": hf.Masker(), "max_steps": 11}


WORKERS = {"dataloader_num_workers": 2, "gradient_accumulation_steps": 1}
EACH_EPOCH = {"logging_strategy": "epoch", "eval_strategy": "epoch", "metric_for_best_model": "loss"}
# The options, made anew for each attempt, and where the attempts stop.
CASES = {
    "early stopping and the best model": (
        lambda hf: hf.BEST | {"callbacks": [early_stopping()], "num_train_epochs": 4, "eval_on_start": True},
        [*steps(2), ("evaluation", 4), ("evaluation", 6)],
    ),
    "logs and a plateau scheduler by the epoch": (
        lambda hf: EACH_EPOCH | {"lr_scheduler_type": "reduce_lr_on_plateau", "collator": hf.Masker(5)},
        steps(3, 5),
    ),
    "a callback with state": (lambda hf: {"callbacks": [hf.Meddler()], "ignore_data_skip": True}, steps(2, 4)),
    "groups that a callback adds": (lambda hf: {"callbacks": [hf.Unfreezer()]}, steps(2, 3, 4, 5)),
    "AdaLoRA": (lambda hf: {"kind": hf.with_adalora, "remove_unused_columns": False}, steps(2, 5)),
    "layers that are pruned and compiled": (lambda hf: {"callbacks": [hf.Rebuilder()]}, steps(2, 4)),
    "a subclass": (
        lambda hf: hf.EVALUATES | {"kind": hf.Annealing, "collator": hf.Masker(), "max_steps": 5},
        steps(3, 4),
    ),
    "float32 moments for bfloat16 weights": (lambda hf: {"dtype": torch.bfloat16, "optim": "adafactor"}, steps(2)),
    "a stream": (lambda hf: {"data": hf.Stream(), "max_steps": 7}, steps(3, 5)),
    "a shuffled stream": (lambda hf: masked_stream(hf), steps(1, 3, 5, 6, 7, 10)),
    "a shuffled stream in persistent workers": (
        lambda hf: masked_stream(hf) | WORKERS | {"dataloader_persistent_workers": True, "max_steps": 20},
        steps(1, 5, 12, 13, 14, 18),
    ),
    "a shuffled stream that is not dispatched": (
        lambda hf: masked_stream(hf) | {"accelerator_config": {"dispatch_batches": False}},
        steps(3, 6, 9),
    ),
    "a shuffled stream with no Accelerate": (lambda hf: masked_stream(hf) | {"kind": hf.Streaming}, steps(1, 3, 6, 9)),
    "random numbers in workers": (lambda hf: WORKERS | {"collator": hf.Masker(), "data": hf.Texts(14)}, steps(6)),
    "persistent workers": (
        lambda hf: hf.EVALUATES | {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        steps(5),
    ),
    "second loaders": (lambda hf: {"kind": hf.Replaying, "data": hf.Jittered(16)}, steps(1, 2, 3, 4, 6, 7)),
    "random numbers in persistent workers": (
        lambda hf: WORKERS | {"collator": hf.Masker(3), "data": hf.Jittered(16), "dataloader_persistent_workers": True},
        steps(6, 8, 9, 14),
    ),
    "two calls": (lambda hf: {"script": twice, "num_train_epochs": 1}, steps(2, 4)),
}


LONG = (
    "second loaders",
    "random numbers in persistent workers",
    "logs and a plateau scheduler by the epoch",
    "a subclass",
    "float32 moments for bfloat16 weights",
)
LONG += ("groups that a callback adds",)
LONG += tuple(each for each in CASES if "shuffled stream" in each)
LONG += ("AdaLoRA", "layers that are pruned and compiled")


@pytest.mark.parametrize("name", [pytest.param(each, marks=[pytest.mark.long] * (each in LONG)) for each in CASES])
def test_a_training_that_is_stopped_and_resumed_ends_as_one_that_is_left_alone(hf, tmp_path, capsys, name):
    options, stops = CASES[name]
    clean = left_alone(hf, tmp_path, **options(hf))
    for stop in stops:
        assert attempt(hf, tmp_path / "out", stop, **options(hf)) is None
    assert attempt(hf, tmp_path / "out", **options(hf)) == clean
    assert attempt(hf, tmp_path / "out", steps(1)[0], **options(hf)) == clean, "a finished one returns at once"
    assert "exact" not in capsys.readouterr().err


def test_a_resume_loads_only_the_first_and_the_last_batches_of_a_stream_with_a_state(hf, tmp_path, monkeypatch):
    def options():
        return {"data": hf.shuffled_stream(200), "max_steps": 9, "gradient_accumulation_steps": 4}

    monkeypatch.setattr("ft_worker.data.stream_reader._SHARE_OF_TIME", float("inf"))
    clean = left_alone(hf, tmp_path, **options())
    assert attempt(hf, tmp_path / "out", ("step", 8), **options()) is None
    hf.LOADED.clear()
    assert attempt(hf, tmp_path / "out", **options()) == clean
    assert len(hf.LOADED) <= 2 * (1 + 6 + 2 + 4), "the first, those compared, those read ahead, and the last step's"


IN_ORDER = {"train_sampling_strategy": "sequential"}
SAVES = {"save_strategy": "steps", "save_steps": 9}
# The batches to skip after each step, the options, and the batches of each step. An epoch has five.
SKIPS = {
    "up to max_steps": ({0: 2, 1: 1, 2: 5}, lambda _: {"max_steps": 4}, [[2, 3], [5, 6], [12, 13], [14]]),
    "a whole epoch": ({3: 5}, lambda _: {"num_train_epochs": 3}, [[0, 1], [2, 3], [4], [10, 11], [12, 13], [14]]),
    "past the end": ({4: 9}, lambda _: SAVES, [[0, 1], [2, 3], [4], [5, 6]]),
    "a stream": ({1: 2}, lambda hf: {"data": hf.Stream(10), "max_steps": 3}, None),
}


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.long] * bool(at)) for at, each in enumerate(SKIPS)]
)
def test_a_training_skips_the_same_batches_wherever_it_is_stopped(hf, tmp_path, monkeypatch, name):
    counts, options, expected = SKIPS[name]
    seen = {}

    class Noting(hf.Trainer):
        def training_step(self, model, inputs, *arguments):
            row = hf.ROWS.tolist().index(inputs["input_ids"][0].tolist())
            seen.setdefault(self.state.global_step, []).append(row)
            return super().training_step(model, inputs, *arguments)

    def run(folder, stop=None):
        monkeypatch.setattr(places.env_vars, "run_folder", lambda: str(tmp_path / folder))
        return attempt(hf, tmp_path / folder / "out", stop, kind=Noting, **IN_ORDER, **options(hf))

    plan_skips(monkeypatch, counts)
    whole = run("whole")
    rows = [[2 * (batch % 5) for batch in each] for each in expected] if expected else [[1, 3], [9], [2, 4]]
    assert list(seen.values()) == rows
    assert whole["checkpoints"] == ["checkpoint-4"] * (name == "past the end")
    seen.clear()
    assert not any(run("pieces", stop) for stop in steps(*range(1, len(rows) + 1)))
    assert run("pieces") == whole and list(seen.values()) == rows


def test_a_resume_loads_few_of_the_batches_that_it_skips(hf, tmp_path):
    options = {"data": hf.Texts(40), "num_train_epochs": 1, "collator": hf.Masker()}
    clean = left_alone(hf, tmp_path, **options)
    attempt(hf, tmp_path, ("step", 9), **options)
    hf.LOADED.clear()
    assert attempt(hf, tmp_path, **options) == clean
    assert len(hf.LOADED) == 2 * (3 + 2)


def test_resume_from_checkpoint_says_where_the_first_attempt_starts(hf, tmp_path, capsys):
    options = {"save_strategy": "steps", "save_steps": 1, "collator": hf.Masker()}
    left_alone(hf, tmp_path, **options)
    for step in range(2, 7):
        shutil.rmtree(tmp_path / "clean" / f"checkpoint-{step}")
    out = shutil.copytree(tmp_path / "clean", tmp_path / "out")
    options["script"] = lambda trainer: trainer.train(resume_from_checkpoint=True)
    clean = left_alone(hf, tmp_path, **options)
    assert attempt(hf, out, ("step", 2), **options) is None
    (out / "checkpoint-2").mkdir(exist_ok=True)  # as a kill in Trainer's save leaves it
    shutil.copytree(tmp_path / "clean" / "checkpoint-5", out / "checkpoint-5")  # from steps that were then lost
    assert attempt(hf, out, ("step", 5), **options) is None
    (out / "checkpoint-5" / "trainer_state.json").unlink()
    assert attempt(hf, out, **options) == clean
    assert "checkpoint-5 or left it unfinished" in capsys.readouterr().err


def test_a_checkpoint_that_trainer_had_begun_to_delete_is_passed_over(tmp_path):
    from ft_worker.adapters.transformers.own_checkpoints import OwnCheckpoints

    trainer = SimpleNamespace(args=SimpleNamespace(output_dir=tmp_path), state=SimpleNamespace(global_step=3))
    for step in 1, 2:
        (tmp_path / f"checkpoint-{step}").mkdir()
        for name in "trainer_state.json", "model.safetensors", "optimizer.pt":
            (tmp_path / f"checkpoint-{step}" / name).touch()

    def die_in_deleting():
        (tmp_path / "checkpoint-2" / "optimizer.pt").unlink(missing_ok=True)
        raise KeyboardInterrupt

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            OwnCheckpoints(trainer, tmp_path / "state").write(die_in_deleting)
        assert OwnCheckpoints(trainer, tmp_path / "state").choose_intact(True) == str(tmp_path / "checkpoint-1")


def test_another_model_or_dataset_is_refused_and_other_changes_are_said(hf, tmp_path, capsys):
    attempt(hf, tmp_path, ("step", 2))
    with pytest.raises(CheckpointError, match=r"the model has .* and had 1208 parameters"):
        attempt(hf, tmp_path, width=4)
    with pytest.raises(CheckpointError, match=r"length is 12, \w+( it)? was 10"):
        attempt(hf, tmp_path, data=hf.Texts(12))
    assert attempt(hf, tmp_path, per_device_train_batch_size=1)["result"][0] == 10
    said = capsys.readouterr().err
    assert "is not exact: the ranks or the batches have changed" in said


def test_an_attribute_that_cannot_be_saved_is_named_at_once_and_refuses_the_resume(hf, tmp_path, capsys):
    class Lazy(hf.TrainerCallback):
        steps = 0

        def on_step_end(self, *_, **__):
            if not self.steps:
                self.write = lambda: None
            self.steps += 1
            self.write()

    attempt(hf, tmp_path, ("step", 2), callbacks=[Lazy()])
    assert capsys.readouterr().err.count("Lazy.write holds a function, which cannot be saved") == 1
    with pytest.raises(CheckpointError, match=r"Lazy\.write holds a function, which could not be saved"):
        attempt(hf, tmp_path, callbacks=[Lazy()])


def test_another_batch_is_refused_unless_the_loader_never_gives_the_same_twice(hf, tmp_path, capsys):
    def collate(row):
        return lambda samples: hf.default_data_collator(samples) | {"input_ids": hf.ROWS[row() % 61 :][:2]}

    attempt(hf, tmp_path, ("step", 2), collator=collate(lambda: 0))
    with pytest.raises(CheckpointError, match="the loader gives another batch"):
        attempt(hf, tmp_path, collator=collate(lambda: 1))
    assert attempt(hf, tmp_path, collator=collate(lambda: len(hf.LOADED)))
    assert capsys.readouterr().err.count("the loader gave another batch") == 1


def test_a_finished_training_goes_on_if_it_is_given_more_steps(hf, tmp_path):
    options = {"lr_scheduler_type": "constant", "data": hf.Texts(20)}
    clean = left_alone(hf, tmp_path, max_steps=7, **options)
    attempt(hf, tmp_path, max_steps=3, **options)
    (tmp_path / "finished").touch()
    found = attempt(hf, tmp_path, max_steps=7, **options)
    assert (found["weights"], found["result"]) == (clean["weights"], pytest.approx(clean["result"]))


def test_a_training_that_cannot_be_resumed_says_why_and_has_the_same_result(hf, tmp_path, capsys, monkeypatch):
    class Looping(hf.Trainer):
        def _run_epoch(self, **arguments):
            return super()._run_epoch(**arguments)

    class Opaque(hf.TrainerCallback):
        def on_optimizer_step(self, *_, model, optimizer, **__):
            optimizer.state[model.lm_head.weight]["projector"] = object()

    def train(**options):
        found = attempt(hf, tmp_path, max_steps=2, **options)
        (line,) = [each for each in capsys.readouterr().err.splitlines() if "saved" in each or "exactly" in each]
        shutil.rmtree(tmp_path / "transformers", ignore_errors=True)
        assert found == left_alone(hf, tmp_path, max_steps=2, **options)
        return line

    assert "Looping has a training loop of its own" in train(kind=Looping)
    assert "auto_find_batch_size" in train(auto_find_batch_size=True)
    assert "hyperparameter search" in train(script=lambda trainer: search(trainer, monkeypatch))
    assert "nothing is saved from step 1 on" in train(callbacks=[Opaque()])
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    assert "transformers 4.57.1 is older than 5.3" in train()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "6.0.0")
    monkeypatch.setattr(hf.Trainer, "_load_rng_state", lambda self, folder, rank: None)
    assert "transformers 6.0.0 has changed Trainer._load_rng_state" in train()


OWN_LOOP = {"auto_find_batch_size": True, "num_train_epochs": 3}


@pytest.mark.parametrize(
    "options",
    [{}, {"save_strategy": "steps", "save_steps": 2, "save_only_model": True}, "BEST", {"eval_strategy": "epoch"}],
    ids=["no saves", "only the model", "the best", "evaluations"],
)
def test_with_trainers_own_checkpoints_a_stop_loses_no_step_and_leaves_the_output_alone(hf, tmp_path, options):
    options, begun = OWN_LOOP | (hf.BEST if options == "BEST" else options), []

    class Counts(hf.TrainerCallback):
        def on_step_begin(self, _args, state, *_, **__):
            begun.append(state.global_step + 1)

    for stop in steps(2, 6):
        assert attempt(hf, tmp_path / "out", stop, callbacks=[Counts()], **options) is None
    found = attempt(hf, tmp_path / "out", callbacks=[Counts()], **options)
    assert begun == list(range(1, 10))
    clean = left_alone(hf, tmp_path, **options)
    assert found["best"][1] == clean["best"][1]
    assert found["checkpoints"] == clean["checkpoints"]
    assert [each["step"] for each in found["log"] if "eval_loss" in each] == [
        each["step"] for each in clean["log"] if "eval_loss" in each
    ]
    assert len(list(tmp_path.glob("transformers/train-0/framework/step-*"))) <= 2


def test_trainers_own_checkpoint_is_passed_over_if_damaged_and_refused_if_of_another_training(hf, tmp_path, capsys):
    for stop in steps(1, 4):
        attempt(hf, tmp_path, stop, **OWN_LOOP)
    with pytest.raises(ft.CheckpointError, match="another training: optim is"):
        attempt(hf, tmp_path, optim="sgd", **OWN_LOOP)
    _, newer = sorted(tmp_path.glob("transformers/train-0/framework/step-*/*/optimizer.pt"))
    newer.write_bytes(b"cut short")
    capsys.readouterr()
    attempt(hf, tmp_path, ("step", 2))  # nothing rules an exact resume out now, but the state is Trainer's
    assert "resumed from step 1 (Trainer's own checkpoint" in capsys.readouterr().err
    for each in tmp_path.glob("transformers/train-0/framework/step-*/*/optimizer.pt"):
        each.unlink()
    with pytest.raises(ft.CheckpointError, match="is whole"):
        attempt(hf, tmp_path, **OWN_LOOP)


def test_state_that_needs_an_exact_resume_is_not_dropped_by_a_set_up_that_has_none(hf, tmp_path):
    attempt(hf, tmp_path, ("step", 2))
    with pytest.raises(ft.CheckpointError, match="needs an exact resume, and auto_find_batch_size"):
        attempt(hf, tmp_path, auto_find_batch_size=True)
    assert attempt(hf, tmp_path) == left_alone(hf, tmp_path)


def test_a_save_that_the_script_has_not_asked_for_cannot_fail_it(hf, tmp_path, capsys):
    class Unsaveable(hf.Trainer):
        def save_model(self, *_, **__):
            raise RuntimeError("some tensors share memory")

    found = attempt(hf, tmp_path, kind=Unsaveable, **OWN_LOOP)
    assert "some tensors share memory" in capsys.readouterr().err
    assert found == left_alone(hf, tmp_path, kind=Unsaveable, **OWN_LOOP)


def search(trainer, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers.integrations"], "hp_params", dict, raising=False)
    return trainer.train(trial={})


def test_trainers_loop_has_the_private_names_and_the_order_that_the_adapter_relies_on(hf):
    def calls(method, *names):
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method))))
        found = [each for each in nodes if isinstance(each, ast.Call)]
        called = [ast.unparse(each.func).rpartition(".")[2] for each in sorted(found, key=lambda each: each.lineno)]
        return tuple(each for each in called if each in names)

    assert list(releases.changed_names(sys.modules["transformers"], private.RELEASES)) == []
    outer = "_init_training_state", "on_train_begin", "_evaluate", "on_epoch_begin", "_run_epoch", "_finalize_training"
    assert calls(hf.Trainer._inner_training_loop, *outer) == outer
    follow = "_maybe_log_save_evaluate"
    inner = (
        "iter",
        "get_batch_samples",
        "on_step_begin",
        "on_step_end",
        follow,
        "on_substep_end",
        "on_epoch_end",
        follow,
    )
    assert calls(hf.Trainer._run_epoch, *inner) == inner
    assert list(inspect.signature(getattr(hf.Trainer, follow)).parameters)[1:] == [
        *("tr_loss", "grad_norm", "model", "trial", "epoch", "ignore_keys_for_eval", "start_time", "learning_rate")
    ]
    assert private.savers_of(hf.Trainer) == ["_save_checkpoint", "_load_best_model"]
    assert {*private._SUMS, "_eval_dataloaders", "_load_rng_state"} <= private.stock_attributes()
    stored = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(hf.Trainer._inner_training_loop))))
    counters = {each.attr for each in stored if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)}
    assert counters <= {*private._SUMS, *private._STARTS, "control"}, "the loop has state that is not saved"


def test_the_state_of_the_last_release_resumes(hf, tmp_path, monkeypatch):
    with tarfile.open(DATA / "adapters-08153d1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.move(tmp_path / "ft_logs" / "2" / "state" / "transformers", tmp_path)
    stored, steps_begun, models = ft.load_checkpoint(tmp_path / "transformers" / "train-0"), [], []

    def train(trainer):
        models.append(trainer.model)
        return trainer.train()

    def compare(_callback, _args, state, *_, model, optimizer, **__):
        steps_begun.append(state.global_step)
        live = model.state_dict(), optimizer.state_dict()["state"]
        torch.testing.assert_close(live, (stored["model"], stored["optimizer"]["state"]), rtol=0, atol=0)

    with monkeypatch.context() as patch:
        patch.setattr(hf.Striker, "on_step_begin", compare)
        found = attempt(hf, tmp_path / "out", script=train, callbacks=[hf.Meddler()])
    assert steps_begun == [4]
    # The CPU that trained the first four steps may have rounded differently from this one.
    clean = left_alone(hf, tmp_path, script=train, callbacks=[hf.Meddler()])
    torch.testing.assert_close(*(each.state_dict() for each in models), rtol=0, atol=1e-4)
    assert tree_leaves(found | {"weights": 0}) == pytest.approx(tree_leaves(clean | {"weights": 0}))


def test_the_plain_attributes_of_a_model_and_its_layers_resume(hf, tmp_path):
    def scale(layer, _inputs, output):
        layer.calls = getattr(layer, "calls", 0) + 1
        return output / layer.calls

    def script(trainer):
        trainer.model.transformer.ln_f.register_forward_hook(scale)
        return trainer.train()

    attempt(hf, tmp_path, ("step", 2), script)
    assert attempt(hf, tmp_path, None, script) == left_alone(hf, tmp_path, script=script)


def test_a_launch_that_has_not_asked_to_go_on_trains_other_text_as_if_alone(hf, tmp_path, monkeypatch, capsys):
    def text(first):
        return [{"input_ids": row, "labels": row} for row in hf.ROWS[first:][:10]]

    monkeypatch.delenv(places.env_vars.GOES_ON)
    attempt(hf, tmp_path, ("step", 2), data=text(0))
    assert attempt(hf, tmp_path, data=text(10)) == left_alone(hf, tmp_path, data=text(10))
    assert "It starts anew, and leaves that state alone" in capsys.readouterr().err
    assert attempt(hf, tmp_path, ("step", 1), data=text(0)) == left_alone(hf, tmp_path, data=text(0))


def test_trainers_own_checkpoint_is_not_rotated_away_for_a_diverged_one(hf, tmp_path):
    class Spoiler(hf.TrainerCallback):
        def on_step_end(self, _args, state, *_, model, **__):
            if state.global_step == 3:
                model.transformer.ln_f.bias.data[0] = torch.nan

    with pytest.raises(FloatingPointError, match="is not finite"):
        attempt(hf, tmp_path / "own", callbacks=[Spoiler()], save_strategy="steps", save_steps=2, save_total_limit=1)
    assert os.listdir(tmp_path / "own") == ["checkpoint-2"]


def test_a_later_checkpoint_of_a_lora_model_adds_at_most_twice_trainers_own(hf, tmp_path, monkeypatch):
    import peft
    import transformers

    from ft_worker.adapters.transformers import train_patch

    monkeypatch.setattr(train_patch, "_SAVE_EVERY", 2)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    arguments = transformers.TrainingArguments(str(tmp_path / "out"), use_cpu=True, max_steps=4, report_to="none")
    hf.Trainer(model, arguments, train_dataset=hf.Texts(64)).train()
    first, later = bytes_added(next(tmp_path.rglob("step-00000002")).parent).values()
    assert first < 1.1 * sum(each.nbytes for each in model.parameters())
    assert later <= 2 * sum(each.stat().st_size for each in (tmp_path / "out" / "checkpoint-4").iterdir())


def test_a_long_log_history_comes_back_whatever_a_callback_does_to_its_end():
    def trainer_with(entries):
        return SimpleNamespace(state=SimpleNamespace(log_history=entries))

    part = _LogHistory(trainer_with(entries := []))
    for count in (3, 507, 508, 509, 1700, 1697, 600, 1100):
        entries[count:] = []
        entries += [{"step": step, "loss": step / 7} for step in range(len(entries), count)]
        entries[-1]["added"] = count
        text = tree.as_text(part.state_dict())
        _LogHistory(trainer_with(back := [])).load_state_dict(tree.from_text(text))
        assert back == entries
    assert len(text) < 40 * len(entries)


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, **options))


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    return MixtralForCausalLM(MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=2))


def with_own_head():
    model = llama()

    class Own(type(model)):
        def __init__(self, config):
            super().__init__(config)
            self.lm_head = torch.nn.Sequential(torch.nn.Linear(8, 32))
            self.post_init()

    return Own(model.config)


def pretrained(**options):
    llama(**options).save_pretrained("base")
    return type(llama()).from_pretrained("base")


def with_lora(model, **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **options))


def with_more_tokens_and_a_thawed_norm():
    (model := pretrained()).resize_token_embeddings(40)
    (model := with_lora(model)).get_base_model().model.norm.requires_grad_()
    return model


def with_soft_prompt():
    import peft

    return peft.get_peft_model(pretrained(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def with_added_adapter():
    import peft

    (model := pretrained()).add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return model


EXPORTED = {
    "tied weights": lambda: llama(tie_word_embeddings=True).bfloat16(),
    "LoRA and a head": lambda: with_lora(pretrained(), modules_to_save=["lm_head"], task_type="CAUSAL_LM"),
    "experts that are fused and renamed": mixtral,
    "the script's own class": with_own_head,
    "LoRA and tied tokens": lambda: with_lora(pretrained(tie_word_embeddings=True), trainable_token_indices=[1, 2]),
    "LoRA and changes to the base": with_more_tokens_and_a_thawed_norm,
    "a soft prompt": with_soft_prompt,
    "add_adapter": with_added_adapter,
}


def stopped_with(hf, folder, make_model, **options):
    """Return the live model, as it is after a stop."""
    models = []

    def train(trainer):
        models.append(make_model())
        callbacks = [trainer.pop_callback(hf.Striker)]
        return hf.Trainer(models[0], trainer.args, train_dataset=hf.Texts(10), callbacks=callbacks, **options).train()

    assert attempt(hf, folder / "out", ("step", 3), train) is None
    return models[0].eval()


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.long] * (at > 1)) for at, each in enumerate(EXPORTED)]
)
def test_an_exported_folder_loads_as_the_live_model(hf, tmp_path, monkeypatch, name):
    import peft
    import tokenizers
    import transformers

    monkeypatch.chdir(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    live = stopped_with(hf, tmp_path, EXPORTED[name], processing_class=tokenizer, data_collator=hf.Masker())
    umask = os.umask(0o027)
    try:
        ftctl("export", "transformers", "model-1.5")
        ftctl("export", "transformers", "all.safetensors")
    finally:
        os.umask(umask)
    if os.path.exists("base"):
        (base := type(llama()).from_pretrained("base")).resize_token_embeddings(live.config.vocab_size)
        loaded = peft.PeftModel.from_pretrained(base, "model-1.5")
    else:
        loaded = type(live).from_pretrained("model-1.5")
    assert torch.equal(loaded.eval()(hf.ROWS).logits, live(hf.ROWS).logits)
    assert transformers.AutoTokenizer.from_pretrained("model-1.5")("a").input_ids == [1]
    written = [*tmp_path.glob("model-1.5/*"), tmp_path / "all.safetensors"]
    assert {each.stat().st_mode & 0o777 for each in written} == {0o640}

    live.save_pretrained("own")
    ours, theirs = (load_file(next(tmp_path.glob(f"{each}/*.safetensors"))).keys() for each in ("model-1.5", "own"))
    assert {*ours} - {*theirs} == ({"base_model.model.model.norm.weight"} if "changes" in name else set())
    assert {*theirs} <= {*ours}
    assert "is there already" in ftctl("export", "transformers", "own", exit_code=2).stderr


def test_a_model_that_no_library_can_load_trains_and_is_exported_only_as_a_file(hf, tmp_path):
    class Plain(torch.nn.Embedding):
        def forward(self, input_ids, labels):
            return {"loss": super().forward(input_ids).sum()}

    stopped_with(hf, tmp_path, lambda: Plain(32, 2))
    assert "Plain is neither" in ftctl("export", tmp_path / "transformers", tmp_path / "it", exit_code=2).stderr
    assert not (tmp_path / "it").exists()
    ftctl("export", tmp_path / "transformers", tmp_path / "it.pt")


@pytest.mark.parametrize("cause", ["vLLM", "quantized"])
def test_a_training_with_state_that_cannot_be_reached_says_so(hf, tmp_path, capsys, cause):
    def train(trainer):
        trainer.args.use_vllm, trainer.model.is_quantized = cause == "vLLM", cause == "quantized"
        return trainer.train()

    attempt(hf, tmp_path / "out", script=train, max_steps=1)
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.rglob("step-*"))


def test_a_resumed_training_goes_on_in_its_tensorboard_log_and_leaves_another_alone(hf, tmp_path, monkeypatch):
    from torch.utils.tensorboard import SummaryWriter

    def logging_in(name, *stop, run=attempt):
        monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / name))
        return run(hf, tmp_path, *stop, **EACH_EPOCH, report_to="tensorboard")

    def end_epoch_and_fail(trainer, *arguments, **options):
        original(trainer, *arguments, **options)
        raise InterruptedError

    logging_in("clean log", run=left_alone)
    logging_in("first", ("step", 3))
    original = hf.Trainer.evaluate
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(hf.Trainer, "evaluate", end_epoch_and_fail)
        logging_in("second")
    with SummaryWriter(tmp_path / "first") as other:
        other.add_scalar("other", 1, 99)
    logging_in("third")
    logging_in("after the end")
    assert [each for each in chart_in(tmp_path / "first") if each[0] != "other"] == chart_in(tmp_path / "clean log")
    assert ("other", 99, 1) in chart_in(tmp_path / "first")
    assert {each.parent.name for each in tmp_path.glob("*/events.*")} == {"first", "clean log"}


def test_with_trainers_own_checkpoints_tensorboard_has_one_run_too(hf, tmp_path, monkeypatch):
    for name, stop, run in ("clean log", (), left_alone), ("first", [("step", 4)], attempt), ("second", (), attempt):
        monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / name))
        run(hf, tmp_path, *stop, **OWN_LOOP, report_to="tensorboard")
    points = [[each[:2] for each in chart_in(tmp_path / name)] for name in ("first", "clean log")]
    assert (points[0] == points[1], (tmp_path / "second").exists()) == (True, False)


def resuming(trainer):
    return trainer.train(resume_from_checkpoint=any(Path(trainer.args.output_dir).glob("checkpoint-*")))


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [{}, {"script": resuming, "save_strategy": "steps", "save_steps": 1}, {"auto_find_batch_size": True}],
    ids=["exact", "the script resumes too", "Trainer's own checkpoints"],
)
def test_new_arguments_for_the_optimizer_and_the_schedule_take_effect(hf, tmp_path, capsys, options):
    def rates(outcome):
        return [each["learning_rate"] for each in outcome["log"] if "learning_rate" in each]

    old = options | {"logging_steps": 1}
    new = old | {"learning_rate": 0.01, "weight_decay": 0.1, "lr_scheduler_type": "cosine", "warmup_steps": 2}
    attempt(hf, tmp_path / "out", ("step", 2), **old)
    attempt(hf, tmp_path / "out", ("step", 4), **new)
    found, said = attempt(hf, tmp_path / "out", **new), capsys.readouterr().err
    assert (
        rates(found)
        == rates(left_alone(hf, tmp_path / "a", **old))[:2] + rates(left_alone(hf, tmp_path / "b", **new))[2:]
    )
    assert said.count("from step 2 on: the learning rate is 0.01, and was 0.05; weight_decay of optimizer 0") == 1
    (tmp_path / "finished").touch()  # as the launcher does
    with pytest.raises(CheckpointError, match=r"the learning rate is 0\.02|learning_rate is 0\.02"):
        attempt(hf, tmp_path / "out", **new | {"learning_rate": 0.02})
