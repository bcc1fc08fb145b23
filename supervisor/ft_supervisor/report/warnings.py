"""What went wrong and is no fault: a failed save, a damaged checkpoint, a rank that spins."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from ft_supervisor.events.faults import describe_stall
from ft_supervisor.events.log import Event
from ft_supervisor.report.history import MALFORMED

_KINDS = ("warning", "stall", "stop_requested")


@dataclass
class WarningEntry:
    time: float  # of the first with this text
    node: str
    text: str
    count: int = 0


def warnings_in(events: Iterable[Event], since: float) -> list[WarningEntry]:
    found: dict[str, WarningEntry] = {}
    for event in events:
        if event["kind"] in _KINDS and event["time"] >= since and not event.get("is_echo"):
            with contextlib.suppress(*MALFORMED, StopIteration):
                if text := _text(event):
                    found.setdefault(text, WarningEntry(event["time"], event["node"], text)).count += 1
    return list(found.values())


def _text(event: Event) -> str:
    if event["kind"] == "stop_requested":
        return "" if event["rank"] is None else f"rank {event['rank']} got {event['signal']}, which stops the job."
    return describe_stall(event) if event["kind"] == "stall" else str(event["text"])
