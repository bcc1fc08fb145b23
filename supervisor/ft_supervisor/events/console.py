"""The console's view of the event log. A line says what happened, what it cost and what comes next."""

import os
import sys
from collections.abc import Callable
from logging import DEBUG, ERROR, INFO, WARNING

from ft_supervisor.events.faults import describe_fault, describe_injection, describe_stall
from ft_supervisor.events.log import Event
from ft_supervisor.events.outlet import OUTLET
from ft_supervisor.events.phrases import count, name_nodes, seconds
from ft_supervisor.events.printable import printable
from ft_worker.protocol import exit_codes
from ft_worker.protocol.reports import LINES


def say(line: str) -> None:
    """It never blocks. Drain `OUTLET` before the process exits."""
    OUTLET.write(f"ft: {printable(line)}\n".encode(sys.getfilesystemencoding(), "backslashreplace"))


def view(least_level: int, shows_echoes: bool = True) -> Callable[[Event], None]:
    """Where all nodes write to one console, as under Slurm, what they all log is shown once."""
    faults: list[Event] = []  # the first and the last

    def show(event: Event) -> None:
        if event["kind"] == "fault":
            faults[1:] = [event]
        if event["kind"] == "job_ended" and event["exit_code"] in (exit_codes.OUT_OF_RESTARTS, exit_codes.HOPELESS):
            for which, fault in zip(("first", "last"), faults, strict=False):
                say(f"the {which} fault, in attempt {fault['attempt']}: {describe_fault(fault)}")
        level, line = describe(event)
        if (level >= least_level and (shows_echoes or not event.get("is_echo"))) or event["kind"] == "job_ended":
            say(line)

    return show


def describe(event: Event) -> tuple[int, str]:
    """Return the event's level and its line."""
    match event["kind"]:
        case "job_started":
            logs = "" if event["logs"] == os.devnull else f" Logs: {event['logs']}"
            return INFO, f"run {event['run']}: starting {count(event['ranks'], 'rank')} on {event['node']}.{logs}"
        case "attempt_started" if event["after_fault"] is not None and not event["expects_resume"]:
            how = "warm" if event["is_warm"] else "cold"
            return INFO, f"started the ranks again ({how}) in {seconds(event['after_fault'])}.{_restart(event)}"
        case "resumed" | "began" if event["after_fault"] is not None:
            start = LINES[event["kind"]].format(**event).removesuffix(".")
            lost = f"{count(event['steps_lost'], 'step')} lost."
            return INFO, f"{start} in {seconds(event['after_fault'])}. {lost}{_restart(event)}"
        case "resumed" | "began" | "saved":
            is_routine = event["kind"] == "saved" and "is_from_launcher" not in event
            return DEBUG if is_routine else INFO, LINES[event["kind"]].format(**event)
        case "fault":
            return ERROR, describe_fault(event) + _stacks(event) * (event["cause"] == "hang")
        case "stall":
            return WARNING, describe_stall(event) + _stacks(event)
        case "backing_off":
            left = f"{max(event['limit'] - event['waited'], 0):.0f} s more"
            return WARNING, f"this may be an outage: restarting in {event['seconds']:.0f} s, and trying for {left}."
        case "waiting":
            have = f"{event['have']} of {count(event['most'], 'node')}"
            return INFO, f"waiting at {event['endpoint']}: {have}, with {event['least']} needed."
        case "joined":
            return INFO, f"{name_nodes(event['nodes'])} joined."
        case "node_lost":
            return WARNING, f"lost {name_nodes(event['nodes'])}: silent for {seconds(event['limit'])}."
        case "node_left":
            return INFO, f"{name_nodes(event['nodes'])} left."
        case "membership":
            spares = f" Spare: {name_nodes(event['spares'])}." * bool(event["spares"])
            return INFO, f"{count(event['ranks'], 'rank')} on {name_nodes(event['members'])}.{spares}"
        case "straggler":
            own, others = (f"{event[key] * 1000:,.0f} ms" for key in ("busy", "others_busy"))
            times = f"it spends {own} of a step outside collectives, and they {others}"
            return WARNING, f"rank {event['rank']} ({event['culprit_node']}) holds the others up: {times}."
        case "straggler_recovered":
            return INFO, f"rank {event['rank']} ({event['culprit_node']}) keeps up again."
        case "serving_metrics":
            return INFO, f"serving metrics on {event['address']}, port {event['port']}."
        case "injected":
            return WARNING, describe_injection(event)
        case "cold_start":
            return WARNING, f"ranks start cold: {event['reason']}."
        case "not_preloaded":
            start = "ranks start cold, and later ones" if event["is_cold"] else "ranks"
            return WARNING, f"{start} will import {event['module']} themselves: {event['reason']}."
        case "stop_requested":
            source = f" to node {event['source']}" if event.get("source") else ""
            source = source if event["rank"] is None else f" to rank {event['rank']}"
            again = " Press Ctrl-C again to kill them." if event["signal"] == "SIGINT" else ""
            cause = event.get("command") or event["signal"] + source
            return INFO, f"{cause}: the ranks have {event['grace']:g} s to save and stop.{again}"
        case "time_limit":
            return INFO, f"Slurm job {event['job']} has {event['seconds_left']:.0f} s left: stopping, as on SIGUSR1."
        case "requeue" if not event["is_requeued"]:
            return WARNING, f"Slurm job {event['job']} is not requeued: {event['reason']}."
        case "warning":
            return WARNING, event["text"] + _stacks(event)
        case "job_ended":
            return INFO if event["exit_code"] == 0 else ERROR, event["summary"]
    fields = " ".join(f"{key}={value}" for key, value in list(event.items())[6:])
    return DEBUG, f"{event['kind']} {fields}"


def _stacks(event: Event) -> str:
    return f" Stacks: {event['stacks']}" if event.get("stacks") else ""


def _restart(event: Event) -> str:
    """A lost node uses up none."""
    return f" Restart {event['restart']} of {event['max_restarts']}." * bool(event["restart"])
