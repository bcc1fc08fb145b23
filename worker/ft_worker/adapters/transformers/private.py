"""Every use of a private name of transformers, and of the order of things inside `Trainer`'s loop.

`train` sets up its counters, calls `on_train_begin`, and then for each epoch `on_epoch_begin` and `_run_epoch`. That
sets the loader's epoch, iterates over it, and calls `_maybe_log_save_evaluate` after each step and once more after
`on_epoch_end`. `_finalize_training` ends it. A test notices a change to any of these.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ft_worker.adapters import patching
from ft_worker.adapters.releases import Releases

if TYPE_CHECKING:
    from ft_worker.adapters.transformers.driver import TrainerDriver

SAVE, LOAD_OPTIMIZER = "_save_checkpoint", "_load_optimizer_and_scheduler"
_LOOPS = ("_inner_training_loop", "_run_epoch")
_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")
_STARTS = ("_initial_num_input_tokens_seen", "_initial_global_step")  # older versions lack the second
_OF_AN_EPOCH = "model epoch train_dataloader trial ignore_keys_for_eval start_time resume_from_checkpoint"
_OF_AN_EPOCH += " epochs_trained steps_trained_in_current_epoch"  # all are passed by name

RELEASES = Releases(
    oldest=(5, 3),
    newest=(5, 27),
    names={
        "trainer:Trainer": f"""{" ".join(_SUMS)} {SAVE} _evaluate _load_rng_state(checkpoint) _eval_dataloaders
            {LOAD_OPTIMIZER}
            _maybe_log_save_evaluate(tr_loss,grad_norm,model,trial,epoch,ignore_keys_for_eval,start_time,learning_rate)
            """,
        "trainer:Trainer._inner_training_loop": f"""
            _init_training_state on_train_begin on_epoch_begin _run_epoch _finalize_training {_OF_AN_EPOCH}""",
        "trainer:Trainer._run_epoch": f"""{_OF_AN_EPOCH} get_batch_samples on_step_begin
            on_step_end on_substep_end on_epoch_end
            _maybe_log_save_evaluate learning_rate _load_rng_state get_resumed_dataloader ignore_data_skip""",
        "trainer:Trainer._maybe_log_save_evaluate": f"_evaluate {SAVE}",
        "trainer_callback:CallbackHandler.on_step_end": "call_event",
    },
)

Call = Callable[[], Any]


class StepMetrics(NamedTuple):
    """Of the last step. The loop keeps them in local variables, and logs them again at the epoch's end."""

    grad_norm: Any = None
    learning_rate: Any = None


def has_own_loop(trainer: Any) -> bool:
    """By a subclass, or by a library that patches Trainer."""
    module = sys.modules["transformers.trainer"]
    methods = [getattr(trainer, name, None) for name in _LOOPS]
    return any(getattr(each, "__globals__", None) is not vars(module) for each in methods)


def savers_of(trainer: Any) -> list[str]:
    """Return the methods that write or read Trainer's own checkpoints during a training."""
    return [name for name in (SAVE, "_load_best_model") if hasattr(trainer, name)]


def add_listener(undo: contextlib.ExitStack, trainer: Any, listener: "TrainerDriver") -> None:
    def init_training_state(original: Call) -> tuple[int, int]:
        listener.choose_start(*original())
        return 0, 0

    def follow_step(original: Any) -> None:
        listener.follow_step(original, StepMetrics(original.args[1], original.keywords["learning_rate"]))

    patching.wrap(undo, trainer, "_init_training_state", init_training_state)
    patching.wrap(undo, trainer, "_run_epoch", lambda original: listener.run_epoch(Epoch(trainer, original)))
    patching.wrap(undo, trainer, "_maybe_log_save_evaluate", follow_step)
    patching.wrap(undo, trainer, "_evaluate", listener.evaluate)
    patching.wrap(undo, trainer, SAVE, listener.save)
    patching.wrap(undo, trainer, "_finalize_training", listener.finalize)


def with_metrics(original: Any, metrics: StepMetrics) -> Call:
    """Return a call of `follow_step`'s that logs these metrics."""
    keywords = original.keywords | {"learning_rate": metrics.learning_rate}
    return functools.partial(original.func, original.args[0], metrics.grad_norm, *original.args[2:], **keywords)


class Epoch:
    """A call of `_run_epoch` that has yet to be made."""

    def __init__(self, trainer: Any, original: Any) -> None:
        self._trainer, self._original, self._given = trainer, original, original.keywords
        self.number: int = self._given["epoch"]
        self.loader: Any = self._given["train_dataloader"]
        # Where Trainer has no method for skipping batches, it calls Accelerate's function.
        self._skipper = (trainer, "get_resumed_dataloader")
        if not hasattr(*self._skipper):
            self._skipper = (sys.modules["transformers.trainer"], "skip_first_batches")

    def begin_next(self) -> "Epoch":
        """Begin an epoch that Trainer has not planned."""
        trainer = self._trainer
        trainer.control = trainer.callback_handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
        return Epoch(trainer, functools.partial(self._original.func, **self._given | {"epoch": self.number + 1}))

    def run_original(self, start: tuple[int, int]) -> None:
        self._original(epochs_trained=start[0], steps_trained_in_current_epoch=start[1])

    def run(self, batches: Any, start: tuple[int, int]) -> None:
        """Train on `batches`, from which those that `start` skips have been left out already."""

        def skip(original: Any) -> Any:
            return batches if original.args[0] is batches else original()

        with contextlib.ExitStack() as undo:
            patching.wrap(undo, *self._skipper, skip)
            self._original(train_dataloader=batches, epochs_trained=start[0], steps_trained_in_current_epoch=start[1])

    def resume(self, make_batches: Callable[[Call], Any], trained: int) -> None:
        """Go on after `trained` batches. `make_batches` gets what to call once the loop has begun to iterate."""
        trainer = self._trainer
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as until_iteration:
            until_iteration.callback(setattr, trainer.args, "ignore_data_skip", trainer.args.ignore_data_skip)
            trainer.args.ignore_data_skip = False
            patching.wrap(undo, trainer, "_load_rng_state", lambda _: None)
            self._original = functools.partial(self._original, resume_from_checkpoint="")
            self.run(make_batches(until_iteration.close), (self.number, trained))

    def loader_after(self, count: int) -> Any:
        """Return the loader with which Trainer resumes from one of its own checkpoints."""
        return getattr(*self._skipper)(self.loader, count) if count else self.loader

    def follow_step(self, metrics: StepMetrics) -> None:
        given, trainer = self._given, self._trainer
        arguments = (given[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time"))
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss, metrics.grad_norm, *arguments, learning_rate=metrics.learning_rate
        )


def sums(trainer: Any) -> dict[str, Any]:
    """Return what the logged and the final loss are worked out from."""
    return {name: getattr(trainer, name) for name in (*_SUMS, *_STARTS) if hasattr(trainer, name)}


def undo_final_sum(trainer: Any) -> None:
    """The end of a training adds the loss that has not been logged, which the next log would add again."""
    trainer._total_loss_scalar -= trainer._tr_loss.item()


def kept_loaders(trainer: Any) -> dict[str, Any]:
    """Return the evaluation loaders that Trainer keeps for their persistent workers."""
    return dict(getattr(trainer, "_eval_dataloaders", {}))


def kept_loader(trainer: Any, key: str) -> Any:
    """Return it, or None if it was for a dataset that the script gave to `evaluate`."""
    datasets = trainer.eval_dataset
    if isinstance(datasets, dict):
        return trainer.get_eval_dataloader(key) if key in datasets else None
    return None if datasets is None else trainer.get_eval_dataloader()


def fill_caches() -> None:
    """Do the slow work that is the same in each attempt. In the template, that is once for all of them."""
    stock_attributes()
    # The first `from_pretrained` compiles over a thousand patterns, for the names of all models' weights.
    if find := getattr(sys.modules.get("transformers.conversion_mapping"), "get_checkpoint_conversion_mapping", None):
        find("")


def stock_attributes() -> frozenset[str]:
    """Return the names that Trainer has or sets on itself, so that what is left of its attributes is a subclass's."""
    kind = sys.modules["transformers.trainer"].Trainer
    return frozenset(dir(kind)).union(*map(_set_on_self, filter(inspect.isfunction, vars(kind).values())))


@functools.cache
def _set_on_self(function: Any) -> set[str]:
    names = set()
    for load, store in itertools.pairwise(_instructions(function)):
        # From Python 3.13 on, one instruction may load two variables.
        loaded = load.argval[-1:] if isinstance(load.argval, tuple) else (load.argval,)
        if store.opname == "STORE_ATTR" and loaded == ("self",):
            names.add(store.argval)
    return names


def _instructions(function: Any) -> Iterator[dis.Instruction]:
    return (each for each in dis.get_instructions(inspect.unwrap(function)) if each.opname != "EXTENDED_ARG")
