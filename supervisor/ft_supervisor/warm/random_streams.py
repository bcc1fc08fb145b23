"""What a library draws from the global generators on import. A warm rank draws as much, to stay like a cold one."""

import random
import sys

State = tuple[int, ...]

MODULES = ("random", "numpy.random", "torch")
_WORDS = 624  # in a Mersenne Twister's state, which changes once for that many draws. The position in it comes last
_MOST_TWISTS = 256


def state_of(name: str) -> State:
    module = sys.modules[name]
    if name == "torch":
        return (hash(tuple(module.default_generator.get_state().tolist())),)
    if name == "random":
        return tuple(module.getstate()[1])
    state = module.get_state(legacy=False)["state"]
    return (*map(int, state.get("key", ())), state.get("pos", 0))


def words_drawn(name: str, before: State) -> int | None:
    """Return None if drawing does not explain the generator's state, or cannot be repeated."""
    now = state_of(name)
    if now == before or not len(before) == len(now) > _WORDS:
        return 0 if now == before else None
    twister = random.Random()
    twister.setstate((twister.VERSION, (*before[:_WORDS], _WORDS), None))
    for twists in range(_MOST_TWISTS):
        if twister.getstate()[1][:_WORDS] == now[:_WORDS]:
            return words if (words := twists * _WORDS + now[-1] - before[-1]) >= 0 else None
        twister.getrandbits(32 * _WORDS)
    return None


def draw(name: str, words: int) -> None:
    if name == "random":
        random.getrandbits(32 * words)
    else:
        sys.modules[name].bytes(4 * words)
