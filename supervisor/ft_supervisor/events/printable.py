"""Keeps text from a job from acting on a terminal."""

import itertools
import os
import shlex
import unicodedata
from collections.abc import Iterable


def printable(text: str) -> str:
    """Spell out control characters, but for line ends and tabs."""
    if text.isprintable():
        return text
    return "".join(each if _is_harmless(each) or each in "\n\t" else ascii(each)[1:-1] for each in text)


def pastable(words: Iterable[str]) -> str:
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
