"""The global random generators. Each rank seeds them anew, which would undo a seed that a library had set."""

import random
import sys

State = tuple[int, ...]

MODULES = ("random", "numpy.random", "torch")
_WORDS = 624  # in a Mersenne Twister's state, which changes once for that many draws
_MOST_TWISTS = 256


def state_of(name: str) -> State:
    module = sys.modules[name]
    if name == "torch":
        return (module.default_generator.initial_seed(),)
    if name == "random":
        return tuple(module.getstate()[1][:_WORDS])
    return tuple(map(int, module.get_state(legacy=False)["state"].get("key", ())))


def was_seeded(name: str, before: State) -> bool:
    """Say whether the generator is in a state to which drawing from it would not have led."""
    now = state_of(name)
    if now == before or len(before) != _WORDS:
        return now != before
    twister = random.Random()
    twister.setstate((twister.VERSION, (*before, _WORDS), None))
    for _ in range(_MOST_TWISTS):
        twister.getrandbits(32 * _WORDS)
        if twister.getstate()[1][:_WORDS] == now:
            return False
    return True


def reseed() -> None:
    """Python's `random` does this by itself at a fork. `torch.seed` would also queue a seed for CUDA."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
