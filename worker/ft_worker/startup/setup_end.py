"""Lets `Run` and the adapters say where the script's set-up ends, to a warm rank that may leave a fork of itself there.

Each call may return a second time, in that fork, when it has become the same rank of a later attempt. So a caller must
not have read the attempt or the pid before.
"""

from collections.abc import Callable
from typing import Protocol


class Listener(Protocol):
    def reach(self) -> bool: ...

    def reach_fit(self, checkpoint: object) -> None: ...

    def fork_before(self, what: str) -> None: ...


listener: Listener | None = None
in_later_attempt: list[Callable[[], None]] = []  # called first in each rank that comes from the fork


def reach() -> None:
    """Training is about to begin."""
    if listener is not None:
        listener.reach()


def reach_fit(checkpoint: object) -> None:
    """A framework's training is about to begin. `checkpoint` is the one that the script has named, if any."""
    if listener is not None:
        listener.reach_fit(checkpoint)


def fork_before(what: str) -> None:
    """The script is about to do `what`, which each attempt must do for itself."""
    if listener is not None:
        listener.fork_before(what)
