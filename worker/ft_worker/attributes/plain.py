"""Finds whether many values are plain data, such as a history of losses, by looking at each level of them as a whole.

Plain data is numbers, text, tensors, and dicts, lists and tuples of them. It can stand for itself in the state.
"""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from ft_worker.attributes import kinds

_MAX_DEPTH = 8
_NUMPY_NUMBERS = {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
_PLAIN = kinds.SCALARS | _NUMPY_NUMBERS | {dict, list, tuple, torch.Tensor}


class Inventory(NamedTuple):
    """What plain data holds. Equal data gives each list in the same order."""

    containers: list[Any]  # the dicts and lists
    tuples: list[tuple[Any, ...]]
    tensors: list[torch.Tensor]
    texts: set[str]
    keys: set[Any]


def inventory_of(values: list[Any]) -> Inventory | None:
    """Return None unless all of them are plain data."""
    found = Inventory([], [], [], set(), set())
    for _ in range(_MAX_DEPTH):
        if not _PLAIN.issuperset(types := set(map(type, values))):
            return None
        dicts, lists, tuples, tensors, texts = (
            _of_type(values, types, kind) for kind in (dict, list, tuple, torch.Tensor, str)
        )
        found.containers.extend([*dicts, *lists])
        found.tuples.extend(tuples)
        found.tensors.extend(tensors)
        found.texts.update(texts)
        found.keys.update(chain.from_iterable(dicts))
        if not (values := list(chain.from_iterable(chain(map(dict.values, dicts), lists, tuples)))):
            return found if kinds.SCALARS.issuperset(map(type, found.keys)) else None
    return None


def _of_type(values: list[Any], types: set[type], kind: type) -> list[Any]:
    if kind not in types:
        return []
    return values if len(types) == 1 else [each for each in values if type(each) is kind]
