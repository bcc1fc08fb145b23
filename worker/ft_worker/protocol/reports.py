"""What `Run` tells the user. Under `ft_launcher` the launcher logs and prints it; elsewhere the rank prints it."""

import sys
from typing import Any

from ft_worker.protocol import link

LINES = {
    "began": "no checkpoint in {folder}: starting from step 0.",
    "resumed": "resumed from step {step} (checkpoint {path}).",
    "saved": "saved step {step} to {path} in {seconds:.2f} s.",
    "warning": "{text}",
}


def report(kind: str, **fields: Any) -> None:
    if link.is_supervised():
        link.tell(kind, **fields)
    elif kind != "saved":
        say(LINES[kind].format(**fields))


def say(line: str) -> None:
    sys.stderr.write(f"ft: {line}\n")
    sys.stderr.flush()
