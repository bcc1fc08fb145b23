"""Counts, lists and times, as messages spell them."""

import time
from collections.abc import Sequence

_MOST_NAMED = 16


def plural(number: int, noun: str) -> str:
    return noun + ("es" if noun.endswith("ch") else "s") * (number != 1)


def count(number: int, noun: str) -> str:
    return f"{number} {plural(number, noun)}"


def listed(things: Sequence[object], most: int) -> str:
    return ", ".join(map(str, things[:most])) + f" and {len(things) - most} more" * (len(things) > most)


def name_ranks(numbers: Sequence[int]) -> str:
    return _name("rank", numbers)


def name_nodes(names: Sequence[str]) -> str:
    return _name("node", names)


def _name(noun: str, things: Sequence[object]) -> str:
    return f"{noun}{'s' * (len(things) > 1)} {listed(things, _MOST_NAMED)}"


def seconds(amount: float) -> str:
    return f"{amount:.2f} s" if amount < 1 else f"{amount:.1f} s"


def clock(unix_time: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))
    except (OverflowError, OSError, ValueError):
        return "?"
