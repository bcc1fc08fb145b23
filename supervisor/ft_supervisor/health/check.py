"""What a health check is, and what it answers."""

from typing import Literal, NamedTuple, Protocol


class Answer(NamedTuple):
    verdict: Literal["healthy", "unhealthy", "unknown"]
    reason: str = ""


HEALTHY = Answer("healthy")


class Check(Protocol):
    name: str

    def start(self) -> None:
        """Never blocks."""

    def answer(self) -> Answer | None:
        """Return None until there is one. Its arrival wakes the event loop."""

    def abandon(self) -> None:
        """Nobody waits for the answer any more."""
