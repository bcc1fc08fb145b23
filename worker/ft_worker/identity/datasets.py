"""A fingerprint of a dataset, from what it holds and from the files that it names.

No item is loaded, since that runs the script's code: it may draw random numbers, count, or open a file that the
loader's workers would then share. Of anything large, only samples are read.
"""

import collections
import contextlib
import math
import os
import re
import stat
import weakref
from collections.abc import Sequence, Sized
from pathlib import PurePath
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset, IterableDataset

from ft_worker.identity.hyperparameters import format_value, is_option
from ft_worker.protocol import user_code
from ft_worker.state.stateful import is_instance

T = TypeVar("T")
# For each attribute: its size, or its value if it has no size; a digest; and the projection and norm of its floats.
Fingerprint = dict[str, list[Any]]

_WINDOWS, _WINDOW = 16, 4096  # samples of a large array in elements, and of a file in bytes
_ITEMS, _SCALARS = 16, 4096  # samples of a long list
_FEW, _MAX_PARTS, _MAX_VISITS, _MAX_DEPTH = 8, 64, 2000, 8
_WHOLE = "the dataset"
_TOLERANCE = 1e-5  # data that were normalised with another number of threads differ in their last bits
_NOT_DATA = re.compile(
    r"cache|buffer|state_dict|config|cfg|args|opts|option|param|logf|(^|_)log(s?$|_|g)|output_?(file|path)",
    re.IGNORECASE,
)

_first_seen: dict[int, Fingerprint] = {}  # the attributes of each living object, by its id


def fingerprint(dataset: object, *, is_in_use: bool = False) -> Fingerprint:
    """`is_in_use` leaves out attributes that have changed since they were first seen, such as a count of reads.

    A resumed script skips the work that has changed them.
    """
    walk = _Walk(is_in_use)
    is_indexed = isinstance(dataset, Dataset) or _length_of(dataset) is not None
    if is_indexed and isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset):
        with contextlib.suppress(Exception):  # it may be abstract, or not set up yet
            walk.parts[_WHOLE] = [f"length is {len(dataset)}", "", 0.0, 0.0]
    walk.split(dataset, "dataset", 0)
    return walk.parts


def most_similar(candidates: Sequence[Fingerprint], saved: Fingerprint) -> list[Fingerprint]:
    """Return the candidates that are built most like `saved`, the most similar first."""
    most = max((len(each.keys() & saved.keys()) for each in candidates), default=0)
    alike = [each for each in candidates if len(each.keys() & saved.keys()) == most]
    return sorted(alike, key=lambda each: -sum(each.get(key) == saved[key] for key in saved))


def difference(now: Fingerprint, saved: Fingerprint, *, is_resized: bool = False) -> str | None:
    """With another number of ranks, a rank's share of the data may differ, so another size does not count."""
    common = [name for name in saved if name in now]
    if saved and now and not common:
        return "it is another kind of dataset"
    for name in common:
        (size, digest, projection, norm), before = now[name], saved[name]
        if size != before[0]:
            if not is_resized:
                return f"{name}'s {size}, but it was {before[0].partition(' is ')[2]}"
        elif digest != before[1] or not abs(projection - before[2]) <= _TOLERANCE * norm:
            return f"{name} has other content"
    return None


class _Summary:
    def __init__(self) -> None:
        self.exact, self.projection, self.norm, self._floats = xxhash.xxh3_64(), 0.0, 0.0, 0

    def add_text(self, value: object) -> None:
        self.exact.update(ascii(value).encode())

    def add_array(self, array: np.ndarray) -> None:
        if array.dtype.kind != "f":
            self.exact.update(np.ascontiguousarray(array).tobytes())
            return
        flat = array.ravel()
        for start in range(0, len(flat), _WINDOW):  # in pieces, since a new rank pays for each page that it touches
            values = flat[start : start + _WINDOW].astype(np.float64)
            values[~(np.abs(values) < 1e100)] = 0
            weights = np.arange(self._floats, self._floats + len(values)) * 0.6180339887
            self._floats += len(values)
            self.projection += float((values * (weights - np.floor(weights) - 0.4)).sum())
            self.norm = math.hypot(self.norm, math.sqrt((values * values).sum()))


class _Walk:
    def __init__(self, is_in_use: bool) -> None:
        self.parts: Fingerprint = {}
        self._is_in_use = is_in_use
        self._outer: set[int] = set()
        self._splits = self._visits = 0

    def split(self, value: object, name: str, depth: int) -> None:
        """Give each attribute a part of its own, so that one which a bug fix has added makes no difference."""
        self._splits += 1
        if depth > _MAX_DEPTH or len(self.parts) >= _MAX_PARTS or self._splits > _MAX_VISITS:
            return
        if (members := _members(value)) is not None:
            if id(value) not in self._outer:
                self._outer.add(id(value))
                for key, member in members:
                    if not _NOT_DATA.search(key):
                        self.split(member, f"{name}.{key}", depth + 1)
                        self._drop_if_changed(value, key, f"{name}.{key}")
                self._outer.remove(id(value))
        elif isinstance(value, str | PurePath) and (size := _size_of_file(value)) is not None:
            self._add(value, name, f"size is {size} bytes")
        elif isinstance(value, str) and len(value) > 255:
            self._add(value, name, f"length is {len(value)}")
        elif isinstance(value, int | float | str):
            is_path = isinstance(value, str) and ("/" in value or "." in value)
            is_time = not isinstance(value, str) and value > 1e9
            if not (is_path or is_time or is_option(name.rpartition(".")[2])):
                self.parts[name] = [f"value is {format_value(value)}", "", 0.0, 0.0]
        elif (length := _length_of(value)) is not None:
            self._add(value, name, f"length is {length}")

    def _drop_if_changed(self, owner: object, key: str, name: str) -> None:
        if not (self._is_in_use and name in self.parts and hasattr(owner, "__weakref__")):
            return
        if id(owner) not in _first_seen:
            _first_seen[id(owner)] = {}
            weakref.finalize(owner, _first_seen.pop, id(owner))
        if _first_seen[id(owner)].setdefault(key, self.parts[name]) != self.parts[name]:
            del self.parts[name]

    def _add(self, value: object, name: str, size: str) -> None:
        summary, self._visits = _Summary(), 0
        with contextlib.suppress(Exception):  # what cannot be read, such as an array of a rare type, counts by its size
            self._summarize(value, summary, 0)
        self.parts[name] = [size, summary.exact.hexdigest(), summary.projection, summary.norm]

    def _summarize(self, value: object, summary: _Summary, depth: int) -> None:
        self._visits += 1
        if depth > _MAX_DEPTH or self._visits > _MAX_VISITS:
            return
        if isinstance(value, str | PurePath):
            _add_text_or_file(value, summary)
        elif isinstance(value, float | np.floating):
            summary.add_array(np.array([value]))
        elif isinstance(value, int | range | np.integer):
            summary.add_text(value)
        elif isinstance(value, bytes):
            summary.exact.update(value[: _WINDOWS * _WINDOW])
        elif _is_array(value):
            summary.add_text(tuple(value.shape))
            summary.add_array(_sample_of(value, _WINDOW >> (4 if depth else 0)))
        elif isinstance(value, list | tuple) and all(type(each) is int for each in _evenly_spread(value, _ITEMS)):
            sample = _evenly_spread(value, _SCALARS >> (6 if depth else 0))
            summary.add_text([each for each in sample if type(each) is int])
        else:
            for item in _items(value):
                self._summarize(item, summary, depth + 1)


def _members(value: object) -> list[tuple[str, object]] | None:
    """Return the named parts of a dataset, of one of the script's objects, or of a small container of large things."""
    if isinstance(value, collections.UserDict):  # a tokenizer's output
        value = value.data
    if isinstance(value, dict):
        is_record = len(value) <= _MAX_PARTS and all(type(key) is str for key in value)
        return sorted(dict.items(value), key=lambda pair: pair[0]) if is_record else None
    if isinstance(value, list | tuple):
        is_few = 0 < len(value) <= _FEW and all(_is_array(each) or isinstance(each, Dataset) for each in value)
        return [(str(index), each) for index, each in enumerate(value)] if is_few else None
    if type(value).__module__ == "datasets.iterable_dataset":  # a chain of steps, whose first has the files in `kwargs`
        return [("source" if key == "kwargs" else key, each) for key, each in getattr(value, "__dict__", {}).items()]
    is_whole = isinstance(value, torch.nn.Module | torch.Tensor) or _is_table(value)
    if (user_code.is_user_class(type(value)) or isinstance(value, Dataset)) and not is_whole:
        return list(getattr(value, "__dict__", {}).items())
    return None


def _is_table(value: object) -> bool:
    # The script may have a `datasets.py` of its own, which imports torch's Dataset.
    is_arrow = is_instance(value, "datasets.arrow_dataset", "Dataset")
    return is_arrow or is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series")


def _is_array(value: object) -> TypeGuard[torch.Tensor | np.ndarray]:
    if isinstance(value, torch.Tensor):
        is_dense = value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)
        return is_dense and type(value) is torch.Tensor
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def _length_of(value: object) -> int | None:
    if _is_array(value):
        return int(value.shape[0]) if value.ndim else 1
    is_objects = isinstance(value, np.ndarray) and value.ndim > 0
    is_known = _is_table(value) or is_objects or isinstance(value, list | tuple | dict | range | bytes)
    return len(value) if is_known and isinstance(value, Sized) else None


def _items(value: Any) -> list[object]:
    if (members := _members(value)) is not None:
        return [
            member
            for key, member in members
            if isinstance(value, dict) or not (_NOT_DATA.search(key) or (isinstance(member, int) and is_option(key)))
        ]
    # A large dict counts by its length alone. Its order may be that of a set, which differs between processes.
    if isinstance(value, dict) or not (length := _length_of(value)):
        return []
    rows = _evenly_spread(range(length), _ITEMS)
    if is_instance(value, "datasets.arrow_dataset", "Dataset"):  # this format runs no transform and no decoding
        return list(value.with_format("arrow")[rows].to_pylist())
    if _is_table(value):
        return list(value.iloc[rows].to_numpy().tolist())
    return [value[row] for row in rows]


def _evenly_spread(items: Sequence[T], count: int) -> list[T]:
    """Return at most `count`, evenly spread, with the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[index * (len(items) - 1) // (count - 1)] for index in range(count)]


def _sample_of(array: Any, window: int) -> np.ndarray:
    """Read a few stretches, since the array may be a file's map."""
    array = array.reshape(1) if array.ndim == 0 else array
    rows = max(window // max(math.prod(array.shape[1:]), 1), 1)
    starts = _evenly_spread(range(0, len(array), rows), _WINDOWS)
    pieces = [array[start : start + rows].reshape(-1)[:window] for start in starts]
    if not isinstance(array, torch.Tensor):
        return np.asarray(np.concatenate(pieces or [np.empty(0)]))
    sample = torch.cat(pieces or [array.reshape(-1)]).detach().cpu().resolve_conj()
    return (sample.float() if sample.is_floating_point() else sample).numpy()


def _size_of_file(path: str | PurePath) -> int | None:
    text = str(path)
    with contextlib.suppress(OSError, ValueError):
        if len(text) < 4096 and ("/" in text or "." in text) and stat.S_ISREG((status := os.stat(path)).st_mode):
            return status.st_size
    return None


def _add_text_or_file(value: str | PurePath, summary: _Summary) -> None:
    """Data that have been moved are the same data, so a path counts by its file's content, or else by its last part."""
    text = str(value)
    if (size := _size_of_file(text)) is not None and os.access(text, os.R_OK):
        with open(text, "rb", buffering=0) as file:
            summary.add_text(size)
            for start in _evenly_spread(range(0, size, _WINDOW), _FEW):
                summary.exact.update(os.pread(file.fileno(), _WINDOW, start))
    elif " " in text or "\n" in text:
        starts = _evenly_spread(range(0, len(text), _WINDOW), _WINDOWS)
        summary.add_text([len(text), *(text[start : start + _WINDOW] for start in starts)])
    else:
        summary.add_text(os.path.basename(text.partition("?")[0])[:_WINDOW])  # a signed URL's query expires
