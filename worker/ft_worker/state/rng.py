"""This rank's random number generators: Python's, NumPy's, torch's and CUDA's."""

import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from ft_worker.state.serialize import Serialized, serialize


def capture_host() -> dict[str, object]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.default_generator.get_state().numpy(),
    }


def capture() -> dict[str, object]:
    state = capture_host()
    if torch.cuda.is_initialized():  # reading a generator makes no context on its device
        state |= {"cuda": states_of(torch.cuda.default_generators), "cuda_device": torch.cuda.current_device()}
    return state


class RngStateCache:
    """A quicker `capture`, only for `serialize`. Python's state is slow to pickle, and seldom changes."""

    def __init__(self) -> None:
        self._python: object = None
        self._serialized: Serialized | None = None

    def capture(self) -> dict[str, object]:
        state = capture()
        if state["python"] != self._python:
            self._python, self._serialized = state["python"], Serialized(*serialize(state["python"]))
        state["python"] = self._serialized
        return state


def restore(state: Mapping[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(map(int, words)), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.from_numpy(state["torch"]))
    if "cuda" in state and torch.cuda.is_available():
        for device, each in enumerate(state["cuda"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.from_numpy(each), device)
        # The rank may have another device number than it had, and its generator's state goes with it.
        torch.cuda.set_rng_state(torch.from_numpy(state["cuda"][state["cuda_device"]]), torch.cuda.current_device())


def derive_for_rank(state: Mapping[str, Any], rank: int) -> dict[str, object]:
    """Return a state for a rank that the saving job did not have: unlike `state`, and the same each time."""
    seed = xxhash.xxh3_64_intdigest(state["torch"].tobytes(), seed=rank) >> 32
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return capture()


def seed_anew(others: Iterable[object]) -> None:
    """Seed the global generators, and torch's among `others`, each from its own state. Equal ones stay equal."""
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    random.seed(random.getrandbits(64))
    np.random.seed(list(np.random.bytes(8)))
    for each in (torch.default_generator, *on_gpus, *others):
        if isinstance(each, torch.Generator):
            each.manual_seed(xxhash.xxh3_64_intdigest(each.get_state().numpy().data) >> 1)


def digest() -> int:
    return xxhash.xxh3_64_intdigest(serialize(capture(), is_canonical=True)[0])


def states_of(generators: Sequence[torch.Generator]) -> list[NDArray[np.uint8]]:
    return [each.get_state().numpy() for each in generators]


def set_states(generators: Sequence[torch.Generator], states: Sequence[NDArray[np.uint8]]) -> None:
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(torch.from_numpy(state))
