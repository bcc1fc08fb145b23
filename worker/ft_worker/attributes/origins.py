"""The origins: the objects that attributes held before the training, by their paths, and whether they have changed.

A restarted script makes them all again. So saved state refers to those that are unchanged, and is put into the others
in place, since the script may hold them under other names too. A path that begins with "@" is that of an object
that is saved elsewhere, and one that begins with "+" of an object that a hook has made.
"""

import copy
import itertools
import operator
import pickle
import time
import weakref
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.distributed.tensor import DTensor

from ft_worker import torch_private
from ft_worker.attributes import holders, kinds
from ft_worker.errors import CheckpointError
from ft_worker.state import quantized
from ft_worker.state.implicit_state import is_generator
from ft_worker.state.placement import QuickDigest, is_plain, leading_bytes_by_device
from ft_worker.state.serialize import fingerprint

_MAX_DEPTH, _MAX_MEMBERS, _SAMPLES = 8, 256, 16
_MAX_COMPARED, _MAX_HASHED = 200_000, 32 << 20  # members of a container, and bytes of an array
_SMALL = 4096
_TENSORS = torch.Tensor, torch.nn.Parameter


@dataclass
class Contents:
    """What one attribute held."""

    views: list[Collection[Any]] = field(default_factory=list)  # live views of its containers
    members: list[Any] = field(default_factory=list)  # what those held
    lengths: list[tuple[Collection[Any], int]] = field(default_factory=list)
    writable: set[str] = field(default_factory=set)  # the paths of what changes in other ways

    def is_unchanged(self, written: set[str]) -> bool:
        now = [*itertools.chain.from_iterable(self.views)]
        is_same = len(now) == len(self.members) and all(map(operator.is_, now, self.members))
        return is_same and self.writable.isdisjoint(written) and all(len(each) == size for each, size in self.lengths)


class _Waiting(NamedTuple):
    """The objects that have yet to be written to, by their paths."""

    tensors: dict[str, torch.Tensor]
    others: dict[str, Any]
    digest: QuickDigest
    written: int  # how many had been, when it was made


class Origins:
    def __init__(self, elsewhere: Iterable[tuple[str, Any]]) -> None:
        """`elsewhere` has the objects that are saved in another way, such as the model's parameters."""
        self.objects: dict[str, Any] = {}
        self.paths: dict[int, str] = {}
        self.tables: dict[str, dict[Any, Any]] = {}  # copies of the dicts, and of the objects' attributes
        self.written: set[str] = set()
        self.modules: dict[str, torch.nn.Module] = {}  # that only an attribute holds
        self.holders: dict[str, Any] = {}  # whose attributes are yet to be tracked
        self.add_elsewhere(elsewhere)
        self._signatures: dict[str, object] = {}
        self._uncounted: set[str] = set()
        self._of_tensors: object = None
        self._waiting: _Waiting | None = None
        self._pickles: dict[str, int | None] = {}
        self._originals: dict[int, str | None] = {}
        self._layouts: set[object] = set()
        self.made_at = time.monotonic()

    def add_elsewhere(self, objects: Iterable[tuple[str, Any]]) -> None:
        for path, value in objects:
            self._name(f"@{path}", value)

    def add(self, path: str, value: Any, *, is_written: bool = False, is_broadcast: bool = False) -> Contents:
        """Track `value` and its members. `is_broadcast` is for a buffer that DDP rewrites, unchanged, at each step."""
        contents, seen, self._waiting = Contents(), set[int](), None

        def visit(path: str, value: Any, depth: int) -> None:
            if type(value) in kinds.SCALARS or id(value) in seen or kinds.is_leaf(value):
                return
            seen.add(id(value))
            is_new = id(value) not in self.paths
            if (path := self._name(path, value)).startswith("@"):
                return
            if isinstance(value, kinds.CONTAINERS):
                members = self._watch(path, value, contents, is_new)
            elif kinds.is_handle(value):
                return
            elif is_generator(value) or kinds.is_array(value) or kinds.is_stateful(value):
                contents.writable.add(path)
                if is_new:
                    self._note(path, value, is_written, is_broadcast)
                return
            elif kinds.is_record(type(value)):
                if not is_new and kinds.names_in_own_code(type(value)) is None:  # a config, which each layer holds
                    return
                members = self._watch(path, vars(value), contents, is_new)
            else:
                if is_new and holders.is_holder(value):
                    self.holders[path] = value
                return
            for key, member in members if depth < _MAX_DEPTH else ():
                visit(f"{path}/{key}", member, depth + 1)

        visit(path, value, 0)
        return contents

    def find_writes(self) -> None:
        """Add the paths of the objects that have changed to `written`. A path is never taken out again."""
        if self._waiting is None or self._waiting.written != len(self.written):
            others = {path: self.objects[path] for path in sorted(self._signatures.keys() - self.written)}
            tensors = {path: others.pop(path) for path in list(others) if _has_leading_bytes(others[path])}
            self._waiting = _Waiting(tensors, others, QuickDigest(), len(self.written))
        tensors, waiting, digest, _ = self._waiting
        now = tensors and ([*map(self._count, tensors, tensors.values())], digest.of([*tensors.values()]))
        if now != self._of_tensors:
            self._of_tensors, waiting = now, waiting | tensors
        self.written |= {at for at, each in waiting.items() if self._signature(at, each) != self._signatures[at]}

    def has_changed_unseen(self, path: str) -> bool:
        """Say whether it is a library's object whose pickle has changed since the first call. This is slow."""
        value = self.objects[path]
        if path.startswith("@") or callable(value) or kinds.is_array(value) or kinds.is_handle(value):
            return False
        return self._pickles.setdefault(path, digest := pickle_digest(value)) != digest

    def can_make_again(self, array: Any) -> bool:
        """A tensor of a subclass would need pickle, and a DTensor needs a live one that is laid out alike."""
        if not isinstance(array, DTensor):
            return isinstance(array, np.ndarray) or (type(array) in _TENSORS and not array.is_meta)
        if (layout := _layout_of(array)) not in self._layouts:
            self._layouts = {_layout_of(each) for each in self.objects.values() if isinstance(each, DTensor)}
        return layout in self._layouts

    def model_like(self, module: torch.nn.Module) -> str | None:
        """Return the path of the model or the layer of which this may be a copy."""
        if (key := id(module)) not in self._originals:
            outline, kind = _outline(module), type(module)
            alike = (path for path, each in self.objects.items() if path[0] == "@" and type(each) is kind)
            self._originals[key] = next((path for path in alike if _outline(self.objects[path]) == outline), None)
            weakref.finalize(module, self._originals.pop, key)
        return self._originals[key]

    def copy_of(self, path: str, device: str | None) -> Any:
        original = self.objects.get(path)
        return None if original is None else copy.deepcopy(original).to(device)

    def _name(self, path: str, value: Any) -> str:
        if id(value) not in self.paths:
            if (earlier := self.objects.get(path)) is not None:
                del self.paths[id(earlier)]
                self.tables.pop(path, None)
            self.paths[id(value)], self.objects[path] = path, value
        return self.paths[id(value)]

    def _note(self, path: str, value: Any, is_written: bool, is_broadcast: bool) -> None:
        if isinstance(value, torch.nn.Module):
            self.modules[path] = value
        if is_written or is_generator(value):
            self.written.add(path)
        else:
            if is_broadcast and isinstance(value, torch.Tensor) and value.numel() > _SMALL:
                self._uncounted.add(path)
            self._signatures[path] = self._signature(path, value)

    def _watch(self, path: str, container: Any, contents: Contents, is_new: bool) -> Iterable[tuple[Any, Any]]:
        """Return the members to look into, which in a large container are a few."""
        is_dict = isinstance(container, dict)
        view = dict.values(container) if is_dict else container
        is_vocabulary = len(view) > _SMALL and type(next(iter(view))) is str
        if is_vocabulary or len(view) > _MAX_COMPARED:
            contents.lengths.append((view, len(view)))
        else:
            contents.views += [view, dict.keys(container)] if is_dict else [view]
            contents.members += [*view, *dict.keys(container)] if is_dict else view
        if len(view) > _MAX_MEMBERS:
            return enumerate(itertools.islice(view, _SAMPLES))
        if is_dict and is_new:
            self.tables[path] = dict(dict.items(container))
        is_named = is_dict and all(type(each) in (str, int) for each in dict.keys(container))
        return dict.items(container) if is_named else enumerate(view)

    def _count(self, path: str, tensor: torch.Tensor) -> object:
        return tensor.shape, path in self._uncounted or torch_private.write_count(tensor)

    def _signature(self, path: str, value: Any) -> object:
        if _has_leading_bytes(value):
            return self._count(path, value), leading_bytes_by_device([value])
        if isinstance(value, np.ndarray):
            is_small = value.nbytes <= _MAX_HASHED
            sample = value if is_small else value.flat[np.linspace(0, value.size - 1, _SMALL, dtype=np.int64)]
            return xxhash.xxh3_64_intdigest(np.ascontiguousarray(sample).reshape(-1).view(np.uint8).data)
        try:
            state = value if isinstance(value, torch.Tensor) else quantized.without_weights(value).state_dict()
            return _fingerprint_of_saveable(state)
        except Exception:  # a `state_dict` that the script never calls itself may fail in any way
            return None


def _fingerprint_of_saveable(state: object) -> object:
    """An entry that no checkpoint can hold, such as a function, must not hide the changes of the other entries."""
    try:
        return fingerprint(state)
    except CheckpointError:
        return [*map(_fingerprint_of_saveable, state.values())] if isinstance(state, Mapping) else None


def pickle_digest(value: Any) -> int | None:
    """Return a digest, or None if the framework could not save it either."""
    try:
        return xxhash.xxh3_64_intdigest(pickle.dumps(value))
    except Exception:
        return None


def device_of(module: torch.nn.Module) -> str | None:
    return next((str(each.device) for each in module.parameters()), None)


def _layout_of(tensor: DTensor) -> object:
    return tensor.shape, tensor.device_mesh, tensor.placements


def _outline(module: torch.nn.Module) -> object:
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return repr(module), [(name, type(each), each.shape, each.dtype) for name, each in tensors]


def _has_leading_bytes(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and is_plain(value) and not value.is_meta
    return is_dense and value.numel() > 0 and 0 not in value.stride()
