"""What `Run` tells the user. Under `ft_launcher` the launcher logs and prints it; elsewhere the rank prints it."""

import os
import sys
from typing import Any

from ft_worker.protocol import link

LINES = {
    "began": "no checkpoint in {folder}: starting from step 0.",
    "resumed": "resumed from step {step} ({origin}).",
    "saved": "saved step {step} to {path} in {seconds:.2f} s.",
    "warning": "{text}",
    "notice": "{text}",
}
_noticed: set[str] = set()


def report(kind: str, **fields: Any) -> None:
    if link.is_supervised():
        link.tell(kind, **fields)
    elif kind != "saved" and fields.get("text") not in _noticed:
        _noticed.update([fields["text"]] if kind == "notice" else [])
        say(LINES[kind].format(**fields))


def notice_inexact(cause: str, *, if_drawn: bool = False) -> None:
    """`if_drawn`: it matters only if random numbers are used there, which cannot be seen."""
    if link.is_supervised() or os.environ.get("RANK", "0") == "0":
        report("notice", text=f"a resume {'may not be' if if_drawn else 'is not'} exact: {cause}.")


def say(line: str) -> None:
    sys.stderr.write(f"ft: {line}\n")
    sys.stderr.flush()
