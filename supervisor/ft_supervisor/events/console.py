"""The console's view of the event log. A line says what happened, what it cost and what comes next."""

import contextlib
import os
import signal
from collections.abc import Callable
from logging import DEBUG, ERROR, INFO, WARNING

from ft_supervisor.events.log import Event
from ft_worker.protocol.reports import LINES


def say(line: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not end the job
        os.write(2, f"ft: {line}\n".encode(errors="backslashreplace"))


def view(least_level: int) -> Callable[[Event], None]:
    def show(event: Event) -> None:
        level, line = describe(event)
        if level >= least_level or event["kind"] == "job_ended":
            say(line)

    return show


def describe(event: Event) -> tuple[int, str]:
    """Return the event's level and its line."""
    match event["kind"]:
        case "job_started":
            logs = "" if event["logs"] == os.devnull else f" Logs: {event['logs']}"
            return INFO, f"run {event['run']}: starting {_count(event['ranks'], 'rank')} on {event['node']}.{logs}"
        case "attempt_started" if event["after_fault"] is not None and not event["expects_resume"]:
            how = "warm" if event["is_warm"] else "cold"
            return INFO, f"started the ranks again ({how}) in {_seconds(event['after_fault'])}. {_restart(event)}"
        case "resumed" | "began" if event["after_fault"] is not None:
            start = LINES[event["kind"]].format(**event).removesuffix(".")
            lost = f"{_count(event['steps_lost'], 'step')} lost."
            return INFO, f"{start} in {_seconds(event['after_fault'])}. {lost} {_restart(event)}"
        case "resumed" | "began" | "saved":
            return DEBUG if event["kind"] == "saved" and "is_from_launcher" not in event else INFO, LINES[
                event["kind"]
            ].format(**event)
        case "fault":
            return ERROR, _fault(event)
        case "cold_start":
            return WARNING, f"ranks start cold: {event['reason']}."
        case "not_preloaded":
            start = "ranks start cold, and later ones" if event["is_cold"] else "ranks"
            return WARNING, f"{start} will import {event['module']} themselves: {event['reason']}."
        case "stop_requested":
            source = "" if event["rank"] is None else f" to rank {event['rank']}"
            again = " Press Ctrl-C again to kill them." if event["signal"] == "SIGINT" else ""
            return INFO, f"{event['signal']}{source}: the ranks have {event['grace']:g} s to save and stop.{again}"
        case "warning":
            return WARNING, event["text"]
        case "job_ended":
            return INFO if event["exit_code"] == 0 else ERROR, event["summary"]
    fields = " ".join(f"{key}={value}" for key, value in list(event.items())[6:])
    return DEBUG, f"{event['kind']} {fields}"


def _fault(event: Event) -> str:
    who = f"rank {event['rank']} ({event['node']}, pid {event['pid']})"
    when = "" if event["step"] is None else f" in step {event['step'] + 1}"
    others = ", ".join(map(str, event["others"]))
    ranks = f"Rank{'s' * (len(event['others']) > 1)} {others}"
    match event["cause"]:
        case "hang" if event["is_certain"]:
            return f"{who} hung{when}: {_overdue(event)}." + (f" {ranks} waited for it." if others else "")
        case "hang":
            return f"the ranks hung{when}, and any may be the culprit. The first late was {who}: {_overdue(event)}."
        case "signal":
            return f"{who} was ended by {_signal_name(-event['status'])}{when}."
        case "exception":
            error = event["error"]
            place = f", at {error['place']}" if error["place"] else ""
            text = next(iter(error["text"].strip().splitlines()), "")[:500].removesuffix(".")
            return f"{who} raised {error['type']}{when}{place}{': ' * bool(text)}{text}."
    return f"{who} exited with code {event['error']['exit_code'] if event['error'] else event['status']}{when}."


def _overdue(event: Event) -> str:
    timeout = event["timeout"]
    what = {
        "first_heartbeat": "no first heartbeat after",
        "heartbeat": "silent for",
        "section": f"in section {timeout['section']!r} for",
        "out_of_section": "outside all sections for",
        "stopped": "frozen for",
    }["stopped" if event["is_stopped"] else timeout["kind"]]
    return f"{what} {_seconds(timeout['limit'])}"


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _restart(event: Event) -> str:
    return f"Restart {event['restart']} of {event['max_restarts']}."


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.1f} s"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
