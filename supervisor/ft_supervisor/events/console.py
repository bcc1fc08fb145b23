"""The console's view of the event log. A line says what happened, what it cost and what comes next."""

import os
import signal
import sys
from collections.abc import Callable
from logging import DEBUG, ERROR, INFO, WARNING

from ft_supervisor.events.log import Event
from ft_supervisor.events.stderr import STDERR
from ft_supervisor.text import count, name_nodes, name_ranks, printable, seconds
from ft_worker.protocol import exit_codes
from ft_worker.protocol.client import CONSOLE_LINES


def say(line: str) -> None:
    """It never blocks. Drain `OUTLET` before the process exits."""
    STDERR.write(f"ft: {printable(line)}\n".encode(sys.getfilesystemencoding(), "backslashreplace"))


def handler(least_level: int, shows_echoes: bool = True) -> Callable[[Event], None]:
    """Where all nodes write to one console, as under Slurm, what they all log is shown once."""
    faults: list[Event] = []  # the first and the last

    def show(event: Event) -> None:
        if event["kind"] == "fault":
            faults[1:] = [event]
        if event["kind"] == "job_ended" and event["exit_code"] in (
            exit_codes.OUT_OF_RESTARTS,
            exit_codes.UNRECOVERABLE,
        ):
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
            start = CONSOLE_LINES[event["kind"]].format(**event).removesuffix(".")
            lost = f"{count(event['steps_lost'], 'step')} lost."
            return INFO, f"{start} in {seconds(event['after_fault'])}. {lost}{_restart(event)}"
        case "resumed" | "began" | "saved":
            is_routine = event["kind"] == "saved" and "is_from_launcher" not in event
            return DEBUG if is_routine else INFO, CONSOLE_LINES[event["kind"]].format(**event)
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


# Puts a fault or a stall into words: the culprit, where it was, and who suffered.


def describe_fault(event: Event) -> str:
    """Events of earlier releases lack `diagnosis`, `place` and `ranks`."""
    if event["cause"] == "node_lost":
        return f"{name_nodes(event['lost_nodes'])} took {name_ranks(event['lost_ranks'])} out of the attempt."
    who = f"rank {event['rank']} ({event.get('culprit_node', event['node'])}, pid {event['pid']})"
    when = "" if event["step"] is None else f" in step {event['step'] + 1}"
    where, diagnosis, others = _at(event.get("place")), event.get("diagnosis"), event["others"]
    if event["cause"] == "hang":
        return _hang(event, who, when, where)
    were = "was a victim" if len(others) == 1 else "were victims"
    victims = f" {name_ranks(others).capitalize()} {were}." * bool(others)
    memory = " Out of memory: its cgroup counts an OOM kill." * (diagnosis == "out_of_memory")
    if event["cause"] == "signal":
        return f"{who} was ended by {_signal_name(-event['status'])}{when}.{memory}{victims}"
    error = event["error"]
    if event["cause"] == "exit":
        return f"{who} exited with code {error['exit_code'] if error else event['status']}{when}.{memory}{victims}"
    text = next(iter(error["text"].strip().splitlines()), "")[:500].removesuffix(".")
    what = f"had a CUDA error ({error['type']})" if diagnosis == "cuda_error" else f"raised {error['type']}"
    stuck = f" It had not exited {seconds(event['timeout']['limit'])} later." if event["timeout"] else ""
    return f"{who} {what}{when}{_at(error['place'])}{': ' * bool(text)}{text}.{memory}{stuck}{victims}"


def describe_stall(event: Event) -> str:
    time = seconds(event["seconds"])
    what = "no progress, and no CPU use or I/O" if event["is_idle"] else "busy, but no step, forward pass or collective"
    ranks = [each for each in event["ranks"] if not each["is_host"]]
    waiting = [each["rank"] for each in ranks if each["waits_in"]]
    if event["rank"] is None or not waiting:
        return f"{what} for {time}. {_whereabouts(event)}".strip()
    place = next(each["place"] for each in ranks if each["rank"] == event["rank"])
    who = f"{name_ranks(waiting).capitalize()} wait{'s' * (len(waiting) == 1)}"
    return f"{what} for {time}. {who} for rank {event['rank']}{_at(place)}."


def describe_injection(event: Event) -> str:
    who = f"node {event['node']}" if event["fault"] == "lost-node" else f"rank {event['rank']}"
    when = "" if event["step"] is None else f" in{' a save after' * bool(event['path'])} step {event['step']}"
    where = f", in {event['path']}" if event["fault"] == "damaged-checkpoint" else when
    return f"injected {event['fault']} into {who}{where}."


def _hang(event: Event, who: str, when: str, where: str) -> str:
    others, overdue = event["others"], _overdue(event)
    if event.get("diagnosis") == "mismatch":
        culprit = f"{who} is the odd one out" if event["is_certain"] else "any may be the culprit"
        return f"the ranks' collectives do not match{when}, and {culprit}: {overdue}. {_whereabouts(event)}"
    if not event["is_certain"]:
        line = f"the ranks hung{when}, and any may be the culprit. The first late was {who}: {overdue}."
        return f"{line} {_whereabouts(event)}".strip()
    waited = f" {name_ranks(others).capitalize()} waited for it." * bool(others)
    if event["status"] == 0:
        return f"{who} finished too early: {overdue}.{waited}"
    return f"{who} hung{when}: {overdue}{where}.{waited}"


def _whereabouts(event: Event) -> str:
    groups: dict[str, list[int]] = {}
    for each in event.get("ranks", ()):
        if each["place"] and each["status"] is None and not each["is_host"]:
            shapes = "".join(f" on {first['shapes']}" for first in each["pending"][:1] if first["shapes"])
            doing = f"in {each['waits_in']}{shapes} " if each["waits_in"] else ""
            groups.setdefault(f"{doing}at {each['place']}", []).append(each["rank"])
    rarest = sorted(groups.items(), key=lambda group: len(group[1]))[:4]
    return " ".join(f"{name_ranks(ranks).capitalize()}: {doing}." for doing, ranks in rarest)


def _overdue(event: Event) -> str:
    timeout = event["timeout"]
    what = {
        "first_heartbeat": "no first heartbeat after",
        "heartbeat": "silent for",
        "section": f"in section {timeout['section']!r} for",
        "out_of_section": "outside all sections for",
        "stopped": "frozen for",
        "collective": "no collective was finished in",
        "idle": "no progress, CPU use or I/O for",
        "gave_up": "a collective timed out after",
    }.get("stopped" if event["is_stopped"] and timeout["kind"] != "gave_up" else timeout["kind"], "stuck for")
    return f"{what} {seconds(timeout['limit'])}"


def _at(place: str | None) -> str:
    return f", at {place}" if place else ""


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
