"""Puts a fault or a stall into words: the culprit, where it was, and who suffered."""

import signal

from ft_supervisor.events.log import Event
from ft_supervisor.events.phrases import name_nodes, name_ranks, seconds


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
