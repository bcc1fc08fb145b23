"""Reaches one of a run's launchers on this machine, through the socket that its event log names."""

import socket
import statistics
import time
from collections import deque
from pathlib import Path
from typing import Any

import psutil

from ft_supervisor.control import protocol
from ft_supervisor.errors import BadInput
from ft_supervisor.events.log import Event
from ft_supervisor.events.reader import log_files, stream_events
from ft_worker.protocol import ipc
from ft_worker.protocol.ipc import Message

_TIME_TO_START = 120.0  # a launcher listens once it has imported torch
_TIME_TO_ANSWER = 20.0
_TIME_TO_MEND = 3.0
_MOST_KEPT = 4096  # events of each kind


class Unreachable(BadInput):
    """No launcher of the run lives on this machine."""


class ControlClient:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: object = None
        self._reread()

    @property
    def ending(self) -> Event | None:
        """The job's last line. A node also writes one when it leaves a job that goes on."""
        endings = [each for each in self._current if each["kind"] == "job_ended"]
        closing = [each for each in endings if each.get("closes_job")]
        return next(iter(closing), endings[-1] if endings and endings[-1] is self.events[-1] else None)

    @property
    def other_hosts(self) -> list[str]:
        hosts = {str(each.get("host")) for each in self._current if each["kind"] == "listening"}
        return sorted(hosts - {socket.gethostname()})

    def ask(self, kind: str, **fields: Any) -> Message:
        """Raise Unreachable if no launcher answers, and BadInput if one refuses."""
        began = time.monotonic()
        while (answer := self._ask_any({"kind": kind, **fields})) is None:
            if not self._reread():
                if not self._may_yet_listen(time.monotonic() - began):
                    raise Unreachable(self._why_unreachable())
                time.sleep(0.1)
        if "refusal" in answer:
            raise BadInput(answer["refusal"])
        return answer

    def _may_yet_listen(self, waited: float) -> bool:
        """A launcher may be starting, or about to make a socket again that has been removed."""
        starts = [each for each in self._current if each["kind"] == "job_started" and _is_alive(each)]
        return any(waited < _TIME_TO_MEND or time.time() < each["time"] + _TIME_TO_START for each in starts)

    def _reread(self) -> bool:
        """Return whether there is news. Only the run that started last counts, of those that share the folder."""
        if (sizes := {path: path.stat().st_size for path in log_files(self._folder)}) == self._sizes:
            return False
        self._sizes, (run, events) = sizes, _of_last_run(self._folder)
        self.run = str(run or self._folder.name)
        self.events: list[Event] = events
        self._current: list[Event] = []  # the comings and goings of launchers, since the last requeue
        is_closed = False
        for each in self.events:
            if each["kind"] == "job_started" and is_closed:
                self._current, is_closed = [], False
            if each["kind"] in ("job_started", "listening", "job_ended"):
                self._current.append(each)
                is_closed |= bool(each.get("closes_job"))
        # Not chosen by the host's name, which a container may change. A path is random, and exists on one machine.
        self._sockets = [str(each.get("socket")) for each in self.events if each["kind"] == "listening"]
        return True

    def _ask_any(self, request: Message) -> Message | None:
        """Prefer a launcher that is in touch with the job. Raise BadInput if all that live are silent."""
        is_silent = False
        for is_last_resort in (False, True):
            for path in list(self._sockets):
                try:
                    answer = self._ask_at(path, request | {"is_last_resort": is_last_resort})
                except TimeoutError:
                    self._sockets.remove(path)
                    is_silent, self._sizes = True, None
                    continue
                if answer is not None and not answer.get("is_cut_off"):
                    return answer
        if is_silent:
            raise BadInput(f"the launcher of run {self.run} does not answer. Is it suspended?")
        return None

    def _ask_at(self, path: str, request: Message) -> Message | None:
        others = BadInput(f"run {self.run} is another user's, and only its owner can control it")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(_TIME_TO_ANSWER)
            try:
                connection.connect(path)
                if not protocol.is_own_user(connection):
                    raise others
                ipc.send(connection, request)
                return protocol.receive_answer(connection)
            except PermissionError:
                raise others from None
            except TimeoutError:
                raise
            except (OSError, EOFError, ValueError):
                return None

    def _why_unreachable(self) -> str:
        if ending := self.ending:
            return f"run {self.run} has ended, with exit code {ending.get('exit_code')}"
        if hosts := self.other_hosts:
            return f"run {self.run} has no launcher on this machine. Run this on {' or '.join(hosts[:3])}"
        return f"run {self.run} is not running: its launcher has gone without a last line"


def _of_last_run(folder: Path) -> tuple[object, list[Event]]:
    """Return the run that started last, and those of its events that a command needs. A log may be of any length."""
    run, has_started = None, False
    for event in stream_events(folder):
        if event["kind"] == "job_started" or not has_started:
            run, has_started = event.get("run"), event["kind"] == "job_started"
    launchers, injected = deque[Event](maxlen=_MOST_KEPT), deque[Event](maxlen=_MOST_KEPT)
    checkpoint = last = None
    for event in stream_events(folder):
        if event.get("run") == run:
            last = event
            if event["kind"] in ("job_started", "listening", "job_ended"):
                launchers.append(event)
            elif event["kind"] == "injected":
                injected.append(event)
            elif event["kind"] in ("saved", "resumed") and event.get("path"):
                checkpoint = event
    kept = [*injected, *filter(None, [checkpoint]), *launchers]
    return run, [each for each in kept if each is not last] + ([last] if last else [])


def _is_alive(event: Event) -> bool:
    """Its pid alone could by now be another process's, or be from another machine."""
    try:
        process = psutil.Process(int(event["pid"]))
        return process.status() != psutil.STATUS_ZOMBIE and -2 < event["time"] - process.create_time() < _TIME_TO_START
    except (psutil.Error, LookupError, TypeError, ValueError, OverflowError):
        return False


# Makes the job's status from those of its nodes, or from the event log where no launcher can be asked.


_UNHEARD = 5.0  # ten of a node's samples. They go out with its beats, which a longer node timeout makes rarer
_KEYS = (
    *("state", "attempt", "restarts", "max_restarts", "uses_run", "world_size", "step", "total_steps", "step_time"),
    *("seconds_left", "checkpoint", "failed_save", "exit_code", "summary"),
)
_STATES = ("stopping", "restarting", "running", "starting")


def status(remote: ControlClient) -> Message:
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


def _of_log(remote: ControlClient, reason: str) -> Message:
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
