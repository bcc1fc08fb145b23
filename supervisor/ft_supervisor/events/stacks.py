"""Writes the ranks' stacks from the events that have them into `stacks.txt`, for people to read."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from msgspec.structs import replace

from ft_supervisor.events import console, schema
from ft_supervisor.text import clock
from ft_worker.protocol.files import open_private

FILE_NAME = "stacks.txt"


def handler(event: schema.Event) -> None:
    if isinstance(event, schema.Fault | schema.Stall | schema.Warning) and event.stacks:
        _, line = console.describe(replace(event, stacks=None))
        lines = [f"=== {clock(event.time)}, attempt {event.attempt}: {line}"]
        lines += [*chain.from_iterable(map(_lines, event.ranks)), ""]
        # The event log has the stacks too, and warns of a disk that is full.
        with suppress(OSError), open(event.stacks, "a", errors="backslashreplace", opener=open_private) as file:
            file.writelines(f"{line}\n" for line in lines)


def _lines(rank: schema.RankEvidence) -> Iterator[str]:
    facts = ["The parent of the ranks" if rank.is_host else f"Rank {rank.rank}", f"pid {rank.pid}"]
    if rank.optimizer_steps is not None:
        facts.append(f"{rank.optimizer_steps} optimizer steps in this attempt")
    if rank.status is not None:
        facts.append(f"ended with status {rank.status}")
    elif not rank.threads:
        facts.append("no stack to be had")
    yield "\n" + ", ".join(facts + ["stopped"] * rank.is_stopped)
    if error := rank.error:
        yield f"{error.stack}  {error.type}: {error.text}"
    for each in rank.pending:
        shapes = each.shapes and f" on {each.shapes}"
        yield f"  Pending: {each.name.rstrip(':')}{shapes}, number {each.number} of group {each.group}"
    for thread in rank.threads:
        yield f"  Thread {thread.name}"
        yield from ('    File "{}", line {}, in {}'.format(*frame) for frame in thread.frames)
        yield from (f"    {line}" for line in console.native_lines(thread))
