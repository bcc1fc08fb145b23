"""A long history comes back exactly as it was, and takes little more room than `torch.save` needs."""

import collections
import json
import pathlib
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ft_worker as ft
from ft_worker.errors import CheckpointError
from ft_worker.state import tree
from ft_worker.state.packing import LONG, Packed, pack

HISTORIES = {
    "floats": lambda steps: [each / 7 for each in steps],
    "by step": lambda steps: {each: each / 7 for each in steps},
    "dicts": lambda steps: [{"step": each, "loss": each / 7} if each % 9 else {"phase": "test"} for each in steps],
    "tuples": lambda steps: collections.deque(((each, each / 7) for each in steps), 10**6),
    "arrays": lambda steps: [(np.float32(each), np.array(each), np.ones(each % 3)) for each in steps],
    "tensors": lambda steps: collections.defaultdict(list, loss=[torch.tensor(each / 7) for each in steps]),
    "dicts of tensors": lambda steps: [{"step": each, "loss": torch.full((2,), each).bfloat16()} for each in steps],
}
KEYS = st.sampled_from([0, 1, True, 1.0, "a", "1", None, (1, "a"), 2**70])
ODD = [torch.tensor(True), torch.ones(2, 1), torch.tensor([1j]).conj(), np.int8(3), np.eye(2), torch.Size([1])]
LEAVES = KEYS | st.floats() | st.integers() | st.text(max_size=2) | st.binary(max_size=2) | st.complex_numbers()
VALUES = st.recursive(
    LEAVES | st.sampled_from([*ODD, pathlib.Path("a"), torch.int8, frozenset([1])]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=3).map(collections.OrderedDict)
    ),
    max_leaves=6,
)


def exactly(value):
    """Return what is equal only for the same types, order and bits."""
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", None), [*map(exactly, value.items())]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), [*map(exactly, value)]
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    return type(value), struct.pack("dd", value.real, value.imag) if isinstance(value, float | complex) else value


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(VALUES, min_size=1, max_size=5), st.sampled_from([list, tuple, lambda each: dict(enumerate(each))]))
def test_any_mixture_comes_back_with_its_types_and_bits(values, container):
    assert type(packed := pack(history := container(values * LONG))) is Packed
    assert exactly(tree.join(json.loads(json.dumps(tree.outline(packed))))) == exactly(history)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", HISTORIES)
def test_a_history_resumes_and_takes_at_most_three_times_torch_saves_bytes(tmp_path, kind):
    def save(count):
        with ft.Run(tmp_path / str(count), {"log": (log := {"history": None})}) as run:
            for _ in run.steps(1):
                log["history"] = HISTORIES[kind](range(count))
                path = run.save(wait=True)
        return path, sum(each.stat().st_size for each in path.iterdir())

    (_, empty), (path, size), expected = save(0), save(1500), HISTORIES[kind](range(1500))
    torch.save(expected, plain := tmp_path / "plain.pt")
    assert size - empty <= 3 * plain.stat().st_size
    with ft.Run(path.parent, {"log": (log := {})}):
        assert exactly(log["history"]) == exactly(expected) == exactly(ft.load_checkpoint(path)["log"]["history"])
    dcp_to_torch_save(path, plain)
    seen_by_dcp = torch.load(plain, weights_only=False)["log"]["history"]
    assert exactly(seen_by_dcp) == exactly(dict(expected) if kind == "tensors" else expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_tools_read_a_short_history_of_any_dtype(tmp_path):
    dtypes = torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.bool, torch.float16
    log = {str(each): [torch.ones(()).to(each)] * LONG for each in dtypes}
    with ft.Run(tmp_path / "checkpoints", {"log": log}) as run:
        for _ in run.steps(1):
            path = run.save(wait=True)
    dcp_to_torch_save(path, plain := tmp_path / "plain.pt")
    assert exactly(torch.load(plain, weights_only=False)["log"]) == exactly(log)


def test_each_tensor_of_a_history_has_memory_of_its_own():
    first, *_ = pack([torch.ones(2)] * LONG).unpack(lambda _: "cpu")
    assert first.untyped_storage().nbytes() == 8


def test_weights_and_an_optimizers_state_keep_their_keys():
    weights = [torch.ones(1, requires_grad=True) for _ in range(LONG)]
    state = {
        "by hand": weights,
        "by name": {str(number): each.detach() for number, each in enumerate(weights)},
        "optimizer": {"state": {number: {"step": torch.ones(())} for number in range(LONG)}, "param_groups": []},
        "large": [torch.ones(1000)] * LONG,
    }
    assert pack(state) is state


def test_what_cannot_be_saved_in_a_history_is_refused_by_its_key(tmp_path):
    refusal = pytest.raises(CheckpointError, match=r"'log\.history\.500' is a builtins\.object")
    with refusal, ft.Run(tmp_path, {"log": (log := {})}) as run:
        for _ in run.steps(1):
            log["history"] = [*[0.5] * 500, object()]
            run.save()
