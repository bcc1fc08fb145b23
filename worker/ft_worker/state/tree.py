"""Splits nested state into its tensors and a JSON outline, and joins them again with every type as it was.

In the outline, JSON's own values stand for themselves and any other value is `{tag: content}`. Only the types named
here can be built from it, so reading an outline runs no code of its author's choice.
"""

import base64
import collections
import json
import pathlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray

from ft_worker.errors import CheckpointError
from ft_worker.state.packing import Packed, Place

Path = tuple[object, ...]  # the keys and indices that lead to a value

_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": collections.OrderedDict, "counter": collections.Counter}
_FACTORIES: dict[str, type] = {each.__name__: each for each in (int, float, list, dict, set, str, bool)}
_SCALARS = {type(None), bool, int, float, str}
_TAGS = {kind: tag for tag, kind in (_COLLECTIONS | _MAPPINGS).items()}


class _MemoryOrder(TypedDict, total=False):
    dim_order: list[int]  # of a tensor that is not contiguous, such as a channels-last one: the outermost first


class TensorInfo(_MemoryOrder):
    shape: list[int]
    dtype: str
    device: str
    sharding: str | None  # of a DTensor
    requires_grad: bool


class TensorSpec(TensorInfo):
    """A tensor's entry in the outline of a snapshot or a checkpoint."""

    key: str


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def outline(value: Any, on_tensor: Callable[[Path, torch.Tensor], object] = lambda *_: None, path: Path = ()) -> object:
    """Return the outline of `value`, with what `on_tensor` returns in place of each tensor."""

    def items(mapping: Mapping[object, object]) -> list[object]:
        return [
            [outline(key, on_tensor, path), outline(item, on_tensor, (*path, key))] for key, item in mapping.items()
        ]

    def members(collection: Collection[object]) -> list[object]:
        if _SCALARS.issuperset(map(type, collection)):  # such as the 625 words of Python's random generator
            return list(collection)
        return [outline(item, on_tensor, (*path, index)) for index, item in enumerate(collection)]

    kind = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return {"tensor": on_tensor(path, value)}
    if kind is list:
        return members(value)
    if kind is collections.OrderedDict and hasattr(value, "_metadata"):  # a module's, with its layers' versions
        return {"module_state": [items(value), outline(value._metadata, on_tensor, path)]}
    if kind in _TAGS:
        return {_TAGS[kind]: items(value) if isinstance(value, dict) else members(value)}
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return {"default_dict": [value.default_factory.__name__, items(value)]}
    if kind is collections.deque:
        return {"deque": [members(value), value.maxlen]}
    if kind is Packed:
        return {"packed": outline([value.empty, value.columns], on_tensor, path)}
    return _outline_leaf(value, path)


def _outline_leaf(value: object, path: Path) -> object:
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUMm":
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {tag: [value.dtype.str, list(value.shape), base64.b64encode(value.tobytes()).decode()]}
    if type(value) is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if type(value) is complex:
        return {"complex": [value.real, value.imag]}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, pathlib.PosixPath):
        return {"path": str(value)}
    raise CheckpointError(
        f"state {key_of(path)!r} is a {type(value).__module__}.{type(value).__qualname__}, which cannot be loaded "
        "without running pickled code. Keep tensors, arrays, numbers, strings and plain containers of them in the state"
    )


def join(node: object, tensor: Callable[[Any], object] = lambda _: None, place: Place = lambda _: "cpu") -> Any:
    """Return the value that `node` outlines, with what `tensor` returns for each of `on_tensor`'s results.

    The tensors in a packed container are part of the outline, and are made on the device that `place` returns.
    """

    def items(pairs: list[list[object]]) -> dict[object, object]:
        return {join(key, tensor): join(item, tensor, place) for key, item in pairs}

    if isinstance(node, list):
        return list(node) if _SCALARS.issuperset(map(type, node)) else [join(item, tensor, place) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    if tag == "tensor":
        return tensor(content)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](items(content))
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](join(content, tensor, place))
    if tag == "packed":
        return Packed(*join(content)).unpack(place)
    if tag == "module_state":
        state = collections.OrderedDict(items(content[0]))
        vars(state)["_metadata"] = join(content[1], tensor)
        return state
    if tag == "default_dict":
        return collections.defaultdict(_FACTORIES[content[0]], items(content[1]))
    if tag == "deque":
        return collections.deque(join(content[0], tensor, place), content[1])
    return _LEAVES[tag](content)


def items_in(node: object) -> dict[str, object]:
    """Return the outlines of a dict's values, by its string keys. The outline of anything else has none."""
    pairs = node.get("dict", ()) if isinstance(node, dict) else ()
    return {key: item for key, item in pairs if isinstance(key, str)}


def specs_in(node: object) -> list[TensorSpec]:
    if isinstance(node, dict):
        ((tag, content),) = node.items()
        return [content] if tag == "tensor" else specs_in(content)
    members = node if isinstance(node, list) else ()
    return [spec for each in members if type(each) not in _SCALARS for spec in specs_in(each)]


def specs_in_modules(state: object) -> list[TensorSpec]:
    """Return the tensors of those parts of a state's outline that are modules."""
    return specs_in([each for each in items_in(state).values() if isinstance(each, dict) and "module_state" in each])


def as_text(value: object) -> str:
    """Return JSON that holds the tensors too. It is for a loader's state, in which they are few and small."""

    def with_values(_: Path, tensor: torch.Tensor) -> object:
        data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return [dtype_name(tensor.dtype), list(tensor.shape), base64.b64encode(data).decode()]

    return json.dumps(outline(value, with_values))


def from_text(text: str) -> Any:
    def tensor(content: tuple[str, list[int], str]) -> torch.Tensor:
        data = np.frombuffer(base64.b64decode(content[2]), np.uint8).copy()
        return torch.from_numpy(data).view(dtype_named(content[0])).reshape(content[1])

    return join(json.loads(text), tensor)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"this torch has no dtype {name!r}")
    return dtype


def _array(dtype: str, shape: list[int], data: str) -> NDArray[np.generic]:
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()


_LEAVES: dict[str, Callable[..., object]] = {
    "array": lambda content: _array(*content),
    "scalar": lambda content: _array(*content)[()],
    "bytes": base64.b64decode,
    "complex": lambda content: complex(*content),
    "dtype": dtype_named,
    "device": torch.device,
    "path": pathlib.Path,
}
