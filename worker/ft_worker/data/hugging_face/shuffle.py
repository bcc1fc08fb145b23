"""Hugging Face's shuffle buffer, with the same order and a small state that is complete.

The buffer works in *rounds*: it fills up, is permuted, and gives out all but half of its size. So a row stays for one
more round with a chance of a half, and a buffer of n rows holds none that is much older than log2(n) rounds. The state
is that of the source and of the generator at the start of the oldest such round, and a resume does those rounds again.
To make them fewer, the state also holds the oldest rows themselves, as far as they fit.
"""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from ft_worker.data.digest import digest_of
from ft_worker.data.hugging_face import PREFIX
from ft_worker.errors import CheckpointError
from ft_worker.state import tree

_KEY = f"{PREFIX}shuffle"
_HELD_BYTES = 128 << 10  # of rows in the states of a rank's readers, which are copied at every step
_REDONE_ROUNDS, _REDONE_ROWS = 3, 2000  # rows are held only if they are older than both
_COMPARED_ROWS = 64


class _Start(NamedTuple):
    """Of a round."""

    source: dict[str, Any]
    generator: dict[str, Any]
    kept: int  # rows from earlier rounds


@dataclass(frozen=True)
class _Round:
    source: dict[str, Any]  # its state at the start of the first round to do again
    state: dict[str, Any]

    def __deepcopy__(self, _memo: object) -> "_Round":
        """The stages after the buffer may copy its state for every row."""
        return self


def complete(state: Any) -> Any:
    """Return a stage's state as plain data, with each buffer's source put back to where a resume needs it."""
    if isinstance(state, list):
        return [*map(complete, state)]
    if not isinstance(state, dict):
        return state
    for key, value in reversed(state.items()):  # a buffer adds its key to its source's state, so the last is outermost
        if key.startswith(_KEY) and isinstance(value, tuple):
            return value[0].source | {key: value[0].state | {"given": value[1]}}
    # A stage that has a previous state loads that into its source, in the place of the source's own.
    unused = "examples_iterable" if state.get("previous_state") else None
    return {key: each if key.startswith(PREFIX) else complete(each) for key, each in state.items() if key != unused}


def patch(module: Any) -> None:
    """A release that shuffles in another way is left alone. A resume then finds that its state does not do."""
    kind = module.BufferShuffledExamplesIterable
    if not (hasattr(kind, "_iter_arrow") and _gives_the_same_order(module)):
        return
    plain_init, plain_load = kind._init_state_dict, kind.load_state_dict

    def init_state(stage: Any) -> object:
        state = plain_init(stage)
        stage.ft_key = f"{_KEY}_{sum(key.startswith(_KEY) for key in state)}"
        state[stage.ft_key] = stage._original_state_dict[stage.ft_key] = None
        return state

    def load_state(stage: Any, state_dict: dict[str, Any]) -> object:
        is_complete = any(key.startswith(_KEY) for key in state_dict)
        return (kind.__base__.load_state_dict if is_complete else plain_load)(stage, state_dict)  # that one warns

    kind._init_state_dict, kind.load_state_dict = init_state, load_state
    kind.__iter__ = functools.partialmethod(_shuffled, _Rows)
    kind._iter_arrow = functools.partialmethod(_shuffled, _Tables)


class _Rows:
    """A buffer of `(key, row)`. After a resume, rows that will have left by the saved round are None."""

    def __init__(self, source: Any, missing: int) -> None:
        self._source, self._rows = iter(source), list[Any]([None] * missing)

    def fill(self, size: int) -> int:
        for each in self._source:
            self._rows.append(each)
            if len(self._rows) >= size:
                break
        return len(self._rows)

    def permute(self, order: NDArray[np.int64]) -> None:
        self._rows = [self._rows[each] for each in order.tolist()]

    def give(self, count: int) -> list[Any]:
        given, self._rows = self._rows[:count], self._rows[count:]
        return given

    def sample(self, step: int) -> list[object]:
        return [row for _, row in self._rows[::step]]

    def text_of(self, index: int) -> str | None:
        try:
            return tree.as_text(self._rows[index][1])
        except CheckpointError:
            return None

    def put(self, index: int, text: str) -> None:
        self._rows[index] = 0, tree.from_text(text)


class _Tables:
    """A buffer of Arrow's tables. Those are quick to read again, so no rows are held."""

    def __init__(self, source: Any, missing: int) -> None:
        self._source, self._missing = source.iter_arrow(), missing
        self._tables, self._key = list[Any](), None

    def fill(self, size: int) -> int:
        count = self._missing + sum(map(len, self._tables))
        for self._key, table in self._source:  # noqa: B020
            self._tables.append(table)
            if (count := count + len(table)) >= size:
                break
        return count

    def permute(self, order: NDArray[np.int64]) -> None:
        import pyarrow

        # Any row can stand in for a missing one.
        self._tables = [pyarrow.concat_tables(self._tables).take(np.maximum(order - self._missing, 0))]
        self._missing = 0

    def give(self, count: int) -> list[Any]:
        (table,) = self._tables
        self._tables = [table.slice(count)]
        return [(self._key, table.slice(0, count))]

    def sample(self, step: int) -> list[object]:
        (table,) = self._tables
        return list(table.take(np.arange(0, len(table), step)).to_pylist())

    def text_of(self, index: int) -> str | None:
        return None

    def put(self, index: int, text: str) -> None:
        raise CheckpointError("the stream had another format")


def _shuffled(stage: Any, kind: type[_Rows | _Tables]) -> Iterator[object]:
    state, key, size = stage._state_dict or {}, getattr(stage, "ft_key", _KEY), stage.buffer_size
    generator, saved = copy.deepcopy(stage.generator), state[key] if isinstance(state.get(key), dict) else {}
    if saved:
        generator.bit_generator.state = saved["generator"]
    buffer, to_redo = kind(stage.ex_iterable, saved.get("kept", 0)), saved.get("rounds", 0)
    ages = np.zeros(saved.get("kept", 0), np.int64)  # in rounds, for each row
    starts: list[_Start] = []  # by age
    is_last = False
    while not is_last:
        source = complete(_of_source(stage.ex_iterable.state_dict(), key)) if stage._state_dict else {}
        starts.insert(0, _Start(source, generator.bit_generator.state, len(ages)))
        if not (count := buffer.fill(size)):
            break
        order, is_last = generator.permutation(count), count < size
        buffer.permute(order)
        ages = np.concatenate([ages + 1, np.zeros(count - len(ages), np.int64)])[order]
        del starts[ages.max() + 1 :]
        to_redo, to_give = to_redo - 1, count if is_last else count - size // 2
        if to_redo == 0:
            for index, text in saved["held"].items():
                buffer.put(index, text)
        this = _note_round(buffer, ages, starts, size) if to_redo <= 0 else None
        if to_redo == 0 and this and this.state["digest"] != saved["digest"]:
            break
        ages, given = ages[to_give:], buffer.give(to_give)
        if this:
            first = saved["given"] if to_redo == 0 else 0
            for number in range(first, len(given)):
                state[key] = this, number + 1
                yield given[number]
            state[key], saved = (this, len(given)), {}
    if saved:
        raise CheckpointError("the shuffle buffer has been filled with other rows than before")


def _note_round(buffer: _Rows | _Tables, ages: NDArray[np.int64], starts: list[_Start], size: int) -> _Round:
    """Return the state of a buffer that has just been permuted."""
    worker = get_worker_info()
    room, held = _HELD_BYTES // (worker.num_workers if worker else 1), dict[int, str]()
    redone = int(ages.max()) + 1
    while redone > min(len(starts), max(_REDONE_ROUNDS, 2 * _REDONE_ROWS // size)):
        oldest = {}
        for index in np.flatnonzero(ages == redone - 1).tolist():
            text = buffer.text_of(index)
            # Rows from before the first known start were held by the loaded state, and have to be held again.
            if text is None or ((room := room - len(text)) < 0 and redone <= len(starts)):
                break
            oldest[index] = text
        else:
            held, redone = held | oldest, redone - 1
            continue
        break
    sample = buffer.sample(max(len(ages) // _COMPARED_ROWS + 1, 8))
    source, generator, kept = starts[redone - 1]
    return _Round(
        source, {"generator": generator, "kept": kept, "rounds": redone, "held": held, "digest": digest_of(sample)}
    )


def _of_source(state: dict[str, Any], own_key: str) -> dict[str, Any]:
    return {key: each for key, each in state.items() if not (key.startswith(_KEY) and key >= own_key)}


def _gives_the_same_order(module: Any) -> bool:
    import pyarrow

    tables = [(at, pyarrow.table({"n": range(at, at + 3)})) for at in range(0, 30, 3)]
    source = module.ArrowExamplesIterable(lambda: iter(tables), {})
    stage = module.BufferShuffledExamplesIterable(source, buffer_size=7, generator=np.random.default_rng(0))
    return list(stage) == list(_shuffled(stage, _Rows)) and list(stage._iter_arrow()) == list(_shuffled(stage, _Tables))
