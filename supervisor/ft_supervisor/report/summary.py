"""The view of the event log that prints the report's summary, just before the launcher's last line."""

import contextlib
import os
import shlex
from collections.abc import Callable

from ft_supervisor.events import console, reader
from ft_supervisor.events.log import Event
from ft_supervisor.report import words
from ft_supervisor.report.accounts import accounts_of
from ft_supervisor.report.tally import Tally

_MOST_BYTES = 4 << 20  # about 0.1 s of a grace period. Of a longer log, only this node's launch is summed up


def view(folder: str, shows_echoes: bool = True) -> Callable[[Event], None]:
    """Where all nodes write to one console, as under Slurm, only the one that closes the job sums it up."""
    own: Tally | None = None

    def show(event: Event) -> None:
        nonlocal own
        own = own or Tally(event)
        own.take(event)
        if event["kind"] == "job_ended" and (shows_echoes or event["closes_job"]):
            accounts = accounts_of(_whole_run(folder, event))
            totals = accounts.totals if accounts else own.totals()
            lines = words.summary(totals)
            if totals.faults and folder != os.devnull:
                lines[-1] += f" More: ftctl report {shlex.quote(folder)}"
            for line in lines:
                console.say(line)

    return show


def _whole_run(folder: str, last: Event) -> list[Event]:
    """Return nothing if the logs are long, or this launcher's last event is not in them, as on a full disk."""
    with contextlib.suppress(OSError):
        if sum(each.stat().st_size for each in reader.log_files(folder)) <= _MOST_BYTES:
            events = reader.read_events(folder)
            return events if any(each["time"] == last["time"] for each in reversed(events)) else []
    return []
