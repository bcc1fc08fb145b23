"""This rank's random streams: Python's, NumPy's, torch's, a loader's own and CUDA's."""

import random
from typing import Any

import numpy as np
import torch


def capture_host(loader_generator: torch.Generator | None = None) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    return {
        "python": (version, np.array(words, dtype=np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy(),
        "loader": loader_generator.get_state().numpy() if loader_generator is not None else None,
    }


def capture(loader_generator: torch.Generator | None = None) -> dict[str, Any]:
    state = capture_host(loader_generator)
    if torch.cuda.is_initialized():  # reading a generator makes no context on its device
        state["cuda"] = [generator.get_state().numpy() for generator in torch.cuda.default_generators]
        state["cuda_device"] = torch.cuda.current_device()
    return state


def restore(state: dict[str, Any], loader_generator: torch.Generator | None = None) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.from_numpy(state["torch"]))
    if loader_generator is not None and state["loader"] is not None:
        loader_generator.set_state(torch.from_numpy(state["loader"]))
    if "cuda" in state and torch.cuda.is_available():
        for device, stream in enumerate(state["cuda"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.from_numpy(stream), device)
        # The rank may have another device number than it had, and its stream goes with it.
        torch.cuda.set_rng_state(torch.from_numpy(state["cuda"][state["cuda_device"]]), torch.cuda.current_device())
