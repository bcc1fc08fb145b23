"""Text for people: counts, lists and times as messages spell them, and a job's text made safe for a terminal."""

import itertools
import os
import shlex
import time
import unicodedata
from collections.abc import Iterable, Sequence

_MAX_NAMED = 16


def plural(number: int, noun: str) -> str:
    return noun + ("es" if noun.endswith("ch") else "s") * (number != 1)


def count(number: int, noun: str) -> str:
    return f"{number} {plural(number, noun)}"


def listed(things: Sequence[object], limit: int) -> str:
    return ", ".join(map(str, things[:limit])) + f" and {len(things) - limit} more" * (len(things) > limit)


def name_ranks(numbers: Sequence[int]) -> str:
    return f"{plural(len(numbers), 'rank')} {listed(numbers, _MAX_NAMED)}"


def name_nodes(names: Sequence[str]) -> str:
    return f"{plural(len(names), 'node')} {listed(names, _MAX_NAMED)}"


def seconds(amount: float) -> str:
    return f"{amount:.2f} s" if amount < 1 else f"{amount:.1f} s"


def clock(unix_time: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))
    except (OverflowError, OSError, ValueError):
        return "?"


def printable(text: str) -> str:
    """Spell out control characters, but for line ends and tabs."""
    if text.isprintable():
        return text
    return "".join(each if _is_harmless(each) or each in "\n\t" else ascii(each)[1:-1] for each in text)


def shell_join(words: Iterable[str]) -> str:
    """Return one printable line from which a shell makes these words again."""
    return " ".join(
        "".join(_quoted("".join(run), is_plain) for is_plain, run in itertools.groupby(word, _is_harmless)) or "''"
        for word in words
    )


def _is_harmless(character: str) -> bool:
    return character.isprintable() or unicodedata.category(character) == "Zs"  # a wide or a no-break space


def _quoted(text: str, is_plain: bool) -> str:
    if is_plain:
        return shlex.quote(text)
    codes = "".join(f"\\{byte:03o}" for byte in os.fsencode(text))
    # Every shell has printf, but drops a line end from its output. An old dash has no $'...'.
    return f"$'{codes}'" if "\n" in text else f"\"$(printf '{codes}')\""
