"""All that a Trainer's next steps and its results depend on, besides its position, data and random generators."""

import itertools
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ft_worker.adapters.extra_state import FitState, StateFilter, describe
from ft_worker.adapters.transformers import private, trl
from ft_worker.attributes.changes import model_state_members
from ft_worker.attributes.tracker import AttributeTracker
from ft_worker.errors import CheckpointError
from ft_worker.protocol.client import notice_inexact
from ft_worker.state import quantized, tree
from ft_worker.state.implicit_state import Modes, restore_generator
from ft_worker.state.packing import Packed, pack
from ft_worker.state.serialize import deserialize, serialize
from ft_worker.state.stateful import Stateful, unwrapped

# Of `trainer.state`. The rest comes from the arguments, and is as the restarted script has them.
_PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_BLOCK = 500  # entries of the log
_OPEN_ENTRIES = 8  # the last of the log's, to which a callback may still add


class TrainingState(FitState):
    def __init__(self, trainer: Any, on_unsaved: Callable[[str], None]) -> None:
        """Make it after `on_train_begin`, and before anything is restored."""
        model, optimizer = unwrapped(trainer.model), unwrapped(trainer.optimizer)
        self._describe, self._settings = partial(describe, model, type(optimizer).__name__), vars(trainer.args)
        script_attributes = _ScriptAttributes(trainer, on_unsaved)
        self.attributes = script_attributes.owner
        # They are loaded in this order.
        super().__init__(
            {
                "attributes": script_attributes,
                "model": quantized.without_weights(model),
                **({"repacked": quantized.RepackedWeights(model)} if quantized.layers_of(model) else {}),
                "optimizer": optimizer,
                "trainer": _TrainerParts(trainer, self.attributes, lambda each: id(each) in self.new_schedulers),
                "log": _LogHistory(trainer),
            }
        )


class _TrainerParts(Stateful):
    """Counters, the sums of the loss, the scheduler, the scaler, and what callbacks have done to the model's set-up."""

    def __init__(self, trainer: Any, attributes: AttributeTracker, is_new: Callable[[object], bool]) -> None:
        super().__init__(trainer)
        self._modes, self._is_new = Modes(trainer.model), is_new
        self._filter = StateFilter(attributes)
        self._filter.is_training = True

    def state_dict(self) -> Any:
        trainer = self.owner
        return {
            "state": {name: getattr(trainer.state, name) for name in _PROGRESS},
            "sums": private.sums(trainer),
            "states": {name: self._filter.capture(each.state_dict, name) for name, each in self._stateful().items()},
            **self._modes.state_dict(),
        }

    def load_state_dict(self, state: Any) -> None:
        vars(self.owner.state).update(state["state"])
        vars(self.owner).update(state["sums"])
        for name, each in self._stateful().items():
            if self._is_new(each):
                continue
            if state["states"].get(name):
                self._filter.load(each, state["states"][name], name)
            elif name not in state["states"]:
                notice_inexact(f"the state that resumes has nothing for {name}")
        self._modes.load_state_dict(state)

    def _stateful(self) -> dict[str, Any]:
        found = self.owner.lr_scheduler, self.owner.accelerator.scaler
        return {type(each).__name__: each for each in found if each is not None}


class _LogHistory(Stateful):
    """`log_history` grows without end and goes into every snapshot, so its older entries are encoded once.

    The state is a list of blocks of entries. Each is packed, or else a text with a line for each entry.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._blocks: list[Packed | str] = []
        self._lines: list[str] = []  # of the closed entries after those
        self._last: object = None

    def state_dict(self) -> Any:
        entries = self.owner.state.log_history
        count = _BLOCK * len(self._blocks) + len(self._lines)
        if count and (len(entries) < count or entries[count - 1] is not self._last):
            self._blocks, self._lines = [], []
        closed = max(len(entries) - _OPEN_ENTRIES, count if self._blocks or self._lines else 0)
        while (start := _BLOCK * len(self._blocks)) + _BLOCK <= closed:
            self._blocks.append(_block(entries[start : start + _BLOCK]))
            self._lines = []
        self._lines += map(_line, entries[start + len(self._lines) : closed])
        self._last = entries[closed - 1] if closed else None
        return [*self._blocks, "".join([*self._lines, *map(_line, entries[closed:])])]

    def load_state_dict(self, state: Any) -> None:
        blocks = [state] if isinstance(state, str) else state  # older releases kept one text
        parts = (map(tree.from_text, each.splitlines()) if isinstance(each, str) else each for each in blocks)
        self.owner.state.log_history[:] = itertools.chain.from_iterable(parts)


def _block(entries: list[dict[str, Any]]) -> Packed | str:
    return packed if isinstance(packed := pack(entries), Packed) else "".join(map(_line, entries))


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


class _ScriptAttributes(Stateful):
    """The attributes of the model, of the script's callbacks and those that export a state, and of a subclass."""

    def __init__(self, trainer: Any, on_unsaved: Callable[[str], None]) -> None:
        model = unwrapped(trainer.model)
        names = "args", "state", "control", "model", "model_wrapped", "optimizer", "lr_scheduler", "callback_handler"
        elsewhere = [
            *model_state_members(model),
            ("trainer", trainer),
            ("real optimizer", unwrapped(trainer.optimizer)),
        ]
        elsewhere += [(name, getattr(trainer, name)) for name in (*names, "train_dataset", "eval_dataset")]
        self._owners, seen = {"": trainer}, Counter[str]()
        exportable = sys.modules["transformers.trainer_callback"].ExportableState
        for each in trainer.callback_handler.callbacks:
            if isinstance(each, exportable) or not type(each).__module__.startswith("transformers."):
                seen[name := type(each).__name__] += 1
                self._owners[f"{name} {seen[name]}"] = each
        elsewhere += [(name, each) for name, each in self._owners.items() if name]
        attributes = AttributeTracker([each for each in elsewhere if each[1] is not None], on_unsaved)
        super().__init__(attributes)
        attributes.add_model("model", model)
        attributes.add("trainer", trainer, ignored=private.stock_attributes() | trl.unsaved_attributes(trainer))
        for name, each in list(self._owners.items())[1:]:
            # Trainer may have loaded these from a checkpoint, and from a later one in a later attempt.
            always = each.state().get("attributes", ()) if isinstance(each, exportable) else ()
            attributes.add(name, each, always=[key for key in always if key in vars(each)])
        attributes.add_held_objects()

    def load_state_dict(self, state: Any) -> None:
        if "tables" in state:
            self.owner.load_state_dict(state)
        else:
            self.owner.load_state_dict({"tables": {}, "lost": ""})
            _load_older_attributes(self._owners, state)


def _load_older_attributes(owners: dict[str, Any], saved: dict[str, Any]) -> None:
    """Load the attributes of callbacks and of a subclass of Trainer as older releases saved them."""
    for name in owners.keys() & saved.keys():
        table = vars(owners[name])
        for key, (kind, state, places) in (saved[name] or {}).items():
            current = table.get(key)
            if kind == "stateful":
                table[key].load_state_dict(state)
            elif kind == "generator":
                table[key] = restore_generator(current, *state)
            elif places:
                table[key] = _into_own_tensors(state, places, serialize(current)[1])
            elif type(current) is type(state) and isinstance(current, list | dict | set):
                current.clear()
                (current.extend if isinstance(current, list) else current.update)(state)
            else:
                table[key] = state


def _into_own_tensors(state: Any, places: list[int | None], own: list[torch.Tensor]) -> Any:
    """A tensor that an attribute has had from the start stays the same object, since it may be one of the model's."""
    data, tensors = serialize(state)

    def tensor(number: int) -> torch.Tensor:
        place, saved = places[number], tensors[number]
        if place is None or place >= len(own) or own[place].shape != saved.shape:
            return saved
        with torch.no_grad():
            return own[place].copy_(saved)

    return deserialize(data, tensor)
