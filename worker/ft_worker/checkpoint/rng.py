"""This rank's random streams: Python's, NumPy's, torch's and CUDA's."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from ft_worker.memory.freeze import freeze


def capture_host() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy(),
    }


def capture() -> dict[str, Any]:
    return capture_host() | capture_cuda()


def capture_cuda() -> dict[str, Any]:
    if not torch.cuda.is_initialized():
        return {}
    # Reading a generator makes no context on its device.
    return {"cuda": states_of(torch.cuda.default_generators), "cuda_device": torch.cuda.current_device()}


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(map(int, words)), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.from_numpy(state["torch"]))
    if "cuda" in state and torch.cuda.is_available():
        for device, stream in enumerate(state["cuda"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.from_numpy(stream), device)
        # The rank may have another device number than it had, and its stream goes with it.
        torch.cuda.set_rng_state(torch.from_numpy(state["cuda"][state["cuda_device"]]), torch.cuda.current_device())


def branch(state: dict[str, Any], rank: int) -> dict[str, Any]:
    """Return streams for a rank that the saving job did not have: unlike `state`, and the same each time."""
    seed = xxhash.xxh3_64_intdigest(state["torch"].tobytes(), seed=rank) >> 32
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return capture()


def digest() -> int:
    return xxhash.xxh3_64_intdigest(freeze(capture(), is_canonical=True)[0])


def states_of(generators: Sequence[torch.Generator]) -> list[Any]:
    return [each.get_state().numpy() for each in generators]


def set_states(generators: Sequence[torch.Generator], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(torch.from_numpy(state))
