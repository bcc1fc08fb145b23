"""Makes the job's status from those of its nodes, or from the event log where no launcher can be asked."""

import statistics
import time

from ft_supervisor.control.remote import Remote, Unreachable
from ft_worker.protocol.messages import Message

_UNHEARD = 5.0  # ten of a node's samples. They go out with its beats, which a longer node timeout makes rarer
_KEYS = (
    *("state", "attempt", "restarts", "max_restarts", "uses_run", "world_size", "step", "total_steps", "step_time"),
    *("seconds_left", "checkpoint", "failed_save", "exit_code", "summary"),
)
_STATES = ("stopping", "restarting", "running", "starting")


def status(remote: Remote) -> Message:
    try:
        known = _of_nodes(remote.ask("status")["nodes"])
    except Unreachable as error:
        known = _of_log(remote, str(error))
    return {"run": remote.run, **dict.fromkeys(_KEYS), "ranks": [], "idle_nodes": [], **known}


def _of_nodes(nodes: dict[str, Message]) -> Message:
    now, newest = time.time(), max(nodes.values(), key=lambda each: (_attempt(each), each["time"]))
    members = {name: each for name, each in nodes.items() if each["attempt"] == newest["attempt"] and each["ranks"]}
    heard = {name for name, each in nodes.items() if now - each["time"] < max(_UNHEARD, each["node_timeout"])}
    ranks = [
        {"rank": rank["rank"], "node": name, **rank, **({} if name in heard else {"state": "unheard"})}
        for name, each in members.items()
        for rank in each["ranks"]
    ]
    step = min((each["step"] for each in ranks if each["step"] is not None), default=None)
    total = max((each["total_steps"] for each in members.values()), default=0) or None
    times = [each["step_time"] for each in ranks if each["step_time"]]
    step_time = statistics.median(times) if times else None
    states = [each["state"] for name, each in members.items() if name in heard] or [newest["state"]]
    return {
        **{key: newest[key] for key in ("attempt", "restarts", "max_restarts")},
        "world_size": max(newest["world_size"], len(ranks)),
        "state": min(states, key=_STATES.index),
        "uses_run": any(each["uses_run"] for each in nodes.values()),
        "step": step,
        "total_steps": total,
        "step_time": step_time,
        "seconds_left": max(total - step, 0) * step_time if total and step_time and step is not None else None,
        "checkpoint": _latest(nodes, "checkpoint"),
        "failed_save": _latest(nodes, "failed_save"),
        "ranks": sorted(ranks, key=lambda each: each["rank"]),
        "idle_nodes": sorted(heard - set(members)) if members else [],
    }


def _attempt(node: Message) -> int:
    return -1 if node["attempt"] is None else int(node["attempt"])


def _latest(nodes: dict[str, Message], key: str) -> object:
    """Each node has the last that it has heard of, after the time when it did."""
    return max((each[key] for each in nodes.values()), key=lambda noted: noted[0])[1]


def _of_log(remote: Remote, reason: str) -> Message:
    ending, last = remote.ending, remote.events[-1] if remote.events else {}
    return {
        "state": "ended" if ending else "elsewhere" if remote.other_hosts else "gone",
        "attempt": last.get("attempt"),
        "checkpoint": next(filter(None, map(checkpoint_in, reversed(remote.events))), None),
        "exit_code": ending and ending.get("exit_code"),
        "summary": str(ending.get("summary")) if ending else f"{reason}.",
    }


def checkpoint_in(event: Message) -> Message | None:
    if event["kind"] not in ("saved", "resumed") or not event.get("path"):
        return None
    saved_at = event["time"] if event["kind"] == "saved" else None
    return {"step": event.get("step"), "path": event["path"], "time": saved_at}
