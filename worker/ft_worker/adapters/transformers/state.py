"""All that a Trainer's next steps and its results depend on, besides its position, data and random streams."""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset

from ft_worker import torch_private
from ft_worker.adapters.about import About, describe
from ft_worker.adapters.modes import Modes
from ft_worker.adapters.sieve import Sieve, load
from ft_worker.adapters.transformers import private
from ft_worker.adapters.transformers.attributes import Attributes
from ft_worker.checkpoint import tree
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.checkpoint.parts import Part
from ft_worker.checkpoint.state import State
from ft_worker.protocol.reports import notice_inexact

# Of `trainer.state`. The rest comes from the arguments, and is as the restarted script has them.
_PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_PER_PROCESS = ("local_rank", "dataloader_num_workers")  # among the arguments
_OPEN_ENTRIES = 8  # the last of the log's, to which a callback may still add


class TrainingState(State):
    def __init__(self, trainer: Any) -> None:
        """Make it after `on_train_begin`, and before anything is restored."""
        model, optimizer = torch_private.unwrap(trainer.model), private.real_optimizer(trainer)
        settings = {
            key: value for key, value in vars(trainer.args).items() if key not in _PER_PROCESS and key[0] != "_"
        }
        name = describe(model, type(optimizer).__name__)
        self._about = About(name, settings, is_first_rank=trainer.is_world_process_zero())
        # They are loaded in this order.
        super().__init__(
            {
                "about": self._about,
                "model": model,
                "optimizer": optimizer,
                "trainer": _Belongings(trainer),
                "log": _Log(trainer),
                "attributes": _Bystanders(trainer),
            }
        )

    def check(self, saved: Mapping[str, Any]) -> None:
        self._about.check(saved)
        super().check(saved)


class _Belongings(Part):
    """Counters, the sums of the loss, the scheduler, the scaler, and what callbacks have done to the model's set-up."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._modes = Modes(trainer.model)
        self._sieve = Sieve()
        self._sieve.is_training = True

    def give(self) -> Any:
        trainer = self.owner
        return {
            "state": {name: getattr(trainer.state, name) for name in _PROGRESS},
            "sums": private.sums(trainer),
            "states": {name: self._sieve.sift(each.state_dict, name) for name, each in self._stateful().items()},
            **self._modes.give(),
        }

    def take(self, state: Any) -> None:
        vars(self.owner.state).update(state["state"])
        vars(self.owner).update(state["sums"])
        for name, each in self._stateful().items():
            if state["states"].get(name):
                load(each, state["states"][name])
            elif name not in state["states"]:
                notice_inexact(f"the state that resumes has nothing for {name}")
        self._modes.take(state)

    def _stateful(self) -> dict[str, Any]:
        found = self.owner.lr_scheduler, self.owner.accelerator.scaler
        return {type(each).__name__: each for each in found if each is not None}


class _Log(Part):
    """`log_history` grows without end and goes into every snapshot, so its older entries are encoded once."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._text, self._count = "", 0
        self._last: object = None

    def give(self) -> Any:
        entries = self.owner.state.log_history
        if self._count and (len(entries) < self._count or entries[self._count - 1] is not self._last):
            self._text, self._count = "", 0
        if closed := entries[self._count : -_OPEN_ENTRIES]:
            self._text += "".join(map(_line, closed))
            self._count, self._last = self._count + len(closed), closed[-1]
        return self._text + "".join(map(_line, entries[self._count :]))

    def take(self, state: Any) -> None:
        self.owner.state.log_history[:] = map(tree.from_text, state.splitlines())


def _line(entry: dict[str, Any]) -> str:
    try:
        return tree.as_text(entry) + "\n"
    except CheckpointError:  # such as an image for a logger
        return tree.as_text({key: value for key, value in entry.items() if _can_encode(key, value)}) + "\n"


def _can_encode(key: str, value: Any) -> bool:
    try:
        tree.as_text(value)
    except CheckpointError:
        notice_inexact(f"log_history's {key!r} cannot be saved, and is left out", if_drawn=True)
        return False
    return True


class _Bystanders(Part):
    """The attributes of the script's callbacks, of those that export a state, and of a subclass of Trainer."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        stock, seen = private.stock_attributes(), Counter[str]()
        self._all = {"": Attributes(trainer, lambda key, value: key in stock or self._is_elsewhere(key, value))}
        for each in trainer.callback_handler.callbacks:
            exports = isinstance(each, sys.modules["transformers.trainer_callback"].ExportableState)
            if exports or not type(each).__module__.startswith("transformers."):
                seen[name := type(each).__name__] += 1
                # Trainer may have loaded these from a checkpoint, and from a later one in a later attempt.
                always = each.state().get("attributes", ()) if exports else ()
                self._all[f"{name} {seen[name]}"] = Attributes(each, self._is_elsewhere, always)

    def give(self) -> Any:
        return {name: each.give() for name, each in self._all.items()}

    def take(self, state: Any) -> None:
        for name in self._all.keys() & state.keys():
            self._all[name].take(state[name])

    def _is_elsewhere(self, _key: str, value: Any) -> bool:
        trainer = self.owner
        saved = (
            *(trainer, trainer.args, trainer.state, trainer.control, trainer.model, trainer.model_wrapped),
            *(trainer.optimizer, private.real_optimizer(trainer), trainer.lr_scheduler),
            *(trainer.train_dataset, trainer.eval_dataset),
        )
        return value is not None and (any(value is each for each in saved) or isinstance(value, Dataset | DataLoader))
