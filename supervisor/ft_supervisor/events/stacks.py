"""The view of the event log that holds the ranks' stacks, for people to read."""

import contextlib
from collections.abc import Iterator

from ft_supervisor.events import console
from ft_supervisor.events.log import Event
from ft_supervisor.events.private_files import opener
from ft_supervisor.text import clock

FILE_NAME = "stacks.txt"


def handler(event: Event) -> None:
    if event.get("stacks"):
        with contextlib.suppress(OSError), open(event["stacks"], "a", errors="backslashreplace", opener=opener) as file:
            file.writelines(f"{line}\n" for line in _lines(event))


def _lines(event: Event) -> Iterator[str]:
    when = clock(event["time"])
    yield f"=== {when}, attempt {event['attempt']}: {console.describe(event | {'stacks': None})[1]}"
    for rank in event["ranks"]:
        yield f"\n{_heading(rank)}"
        if error := rank["error"]:
            yield f"{error['stack']}  {error['type']}: {error['text']}"
        for each in rank["pending"]:
            shapes = each["shapes"] and f" on {each['shapes']}"
            yield f"  Pending: {each['name'].rstrip(':')}{shapes}, number {each['number']} of group {each['group']}"
        for thread in rank["threads"]:
            yield f"  Thread {thread['name']}"
            yield from ('    File "{}", line {}, in {}'.format(*frame) for frame in thread["frames"])
    yield ""


def _heading(rank: Event) -> str:
    who = "The parent of the ranks" if rank["is_host"] else f"Rank {rank['rank']}"
    facts = [f"pid {rank['pid']}"]
    if rank["optimizer_steps"] is not None:
        facts.append(f"{rank['optimizer_steps']} optimizer steps in this attempt")
    if rank["status"] is not None:
        facts.append(f"ended with status {rank['status']}")
    elif not rank["threads"]:
        facts.append("no stack to be had")
    return ", ".join([who, *facts, *["stopped"] * rank["is_stopped"]])
