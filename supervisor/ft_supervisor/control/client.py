"""Reaches one of a run's launchers on this machine, through the socket that its event log names.

`status` makes the job's status from those of its nodes, or from the event log where no launcher can be asked.
"""

import math
import socket
import statistics
import time
from collections import deque
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from ft_supervisor.control import protocol
from ft_supervisor.control.protocol import Answer, Checkpoint, NodeStatus, RankStatus, Request, Resume, checkpoint_in
from ft_supervisor.errors import BadInput
from ft_supervisor.events.reader import log_files, stream_events, stream_records
from ft_supervisor.events.schema import Drained, Event, Injected, JobEnded, JobStarted, Listening
from ft_worker.protocol import ipc

_START_TIMEOUT = 120.0  # a launcher listens once it has imported torch
_ANSWER_TIMEOUT = 20.0
_REPAIR_TIMEOUT = 3.0  # for a launcher to make its socket again, if that was removed
_MAX_KEPT_EVENTS = 4096  # of each kind
_STALE_AFTER = 5.0  # ten of a node's statuses. They go out with its keep-alives, so a longer node timeout replaces this
_STATES = ("stopping", "restarting", "running", "starting")  # the job is in the first that any of its nodes is in


class Unreachable(BadInput):
    """No launcher of the run lives on this machine."""


class JobStatus(msgspec.Struct):
    """What `ftctl status --json` prints."""

    run: str
    state: str
    attempt: int | None
    restarts: int | None = None
    max_restarts: int | None = None
    uses_run: bool | None = None
    world_size: int | None = None
    step: int | None = None
    total_steps: int | None = None
    step_time: float | None = None
    seconds_left: float | None = None
    folder: str | None = None
    checkpoint: Checkpoint | None = None
    failed_save: str | None = None
    resumed: Resume | None = None
    exit_code: int | None = None
    summary: str | None = None  # None exactly while a launcher answers
    ranks: list[RankStatus] = []
    idle_nodes: list[str] = []
    draining_nodes: list[str] = []
    drained_nodes: list[str] = []


class ControlClient:
    """Of the runs that share a log folder, it reaches the one that started last."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: dict[Path, int] | None = None
        self._reread()

    @property
    def end(self) -> JobEnded | None:
        """The job's last event. A node also writes `job_ended` when it leaves a job that goes on."""
        ends = [each for each in self._current if isinstance(each, JobEnded)]
        closing = (each for each in ends if each.closes_job)
        return next(closing, ends[-1] if ends and ends[-1] is self.events[-1] else None)

    @property
    def other_hosts(self) -> list[str]:
        return sorted({each.host for each in self._current if isinstance(each, Listening)} - {socket.gethostname()})

    def ask(self, request: Request) -> Answer:
        """Raise Unreachable if no launcher answers, and BadInput if one refuses."""
        began = time.monotonic()
        while (answer := self._ask_any(request)) is None:
            if not self._reread():
                if not self._may_yet_listen(time.monotonic() - began):
                    raise Unreachable(self._why_unreachable())
                time.sleep(0.1)
        if answer.refusal:
            raise BadInput(answer.refusal)
        return answer

    def _may_yet_listen(self, waited: float) -> bool:
        starts = [each for each in self._current if is_launcher_alive(each, _START_TIMEOUT)]
        return any(waited < _REPAIR_TIMEOUT or time.time() < each.time + _START_TIMEOUT for each in starts)

    def _reread(self) -> bool:
        """Return whether the log has grown."""
        if (sizes := {path: path.stat().st_size for path in log_files(self._folder)}) == self._sizes:
            return False
        self._sizes, self.events = sizes, _events_of_last_run(self._folder)
        self.run = (self.events and self.events[-1].run) or self._folder.name
        self._current: list[Event] = []  # the starts and ends of launchers, since the last requeue
        is_closed = False
        for each in self.events:
            if isinstance(each, JobStarted) and is_closed:
                self._current, is_closed = [], False
            if isinstance(each, JobStarted | Listening | JobEnded):
                self._current.append(each)
                is_closed |= isinstance(each, JobEnded) and each.closes_job
        # Not chosen by the host's name, which a container may change. A path is random, and exists on one machine.
        self._sockets = [each.socket for each in self.events if isinstance(each, Listening)]
        return True

    def _ask_any(self, request: Request) -> Answer | None:
        """Prefer a launcher that is in touch with the job. Raise BadInput if all that live are silent."""
        is_silent = False
        for is_last_resort in (False, True):
            for path in list(self._sockets):
                try:
                    answer = self._ask_at(path, replace(request, is_last_resort=is_last_resort))
                except TimeoutError:
                    self._sockets.remove(path)
                    is_silent, self._sizes = True, None
                    continue
                if answer is not None and not answer.is_cut_off:
                    return answer
        if is_silent:
            raise BadInput(f"the launcher of run {self.run} does not answer. Is it suspended?")
        return None

    def _ask_at(self, path: str, request: Request) -> Answer | None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(_ANSWER_TIMEOUT)
            try:
                connection.connect(path)
                if not protocol.is_own_user(connection):
                    raise PermissionError
                ipc.send(connection, msgspec.to_builtins(request))
                return protocol.receive_answer(connection)
            except PermissionError:
                raise BadInput(f"run {self.run} is another user's, and only its owner can control it") from None
            except msgspec.ValidationError as error:
                raise BadInput(f"the launcher of run {self.run} may be of another release: {error}") from None
            except TimeoutError:
                raise
            except (OSError, EOFError, ValueError):
                return None

    def _why_unreachable(self) -> str:
        if end := self.end:
            drained = [each.target for each in self.events if isinstance(each, Drained) and not each.hosts_store]
            if end.node in drained and not end.closes_job:
                return f"node {end.node} has been drained from run {self.run}. Run this on one of its other nodes"
            return f"run {self.run} has ended, with exit code {end.exit_code}"
        if hosts := self.other_hosts:
            return f"run {self.run} has no launcher on this machine. Run this on {' or '.join(hosts[:3])}"
        return f"run {self.run} is not running: its launcher has gone without a last line"


def is_launcher_alive(start: Event, max_startup: float = math.inf) -> bool:
    """Say whether the process of a `job_started` event lives. By now, its pid alone could be another process's."""
    if not isinstance(start, JobStarted):
        return False
    try:
        process = psutil.Process(start.pid)
        return process.status() != psutil.STATUS_ZOMBIE and -2 < start.time - process.create_time() < max_startup
    except psutil.Error:
        return False


def _events_of_last_run(folder: Path) -> list[Event]:
    """Return the run's events that a command needs, with its very last one at the end. A log may be of any length."""
    run, has_started = None, False
    for record in stream_records(folder):
        if record["kind"] == "job_started" or not has_started:
            run, has_started = record.get("run", ""), record["kind"] == "job_started"
    launchers, outcomes = deque[Event](maxlen=_MAX_KEPT_EVENTS), deque[Event](maxlen=_MAX_KEPT_EVENTS)
    checkpoint = last = None
    for event in stream_events(folder):
        if event.run == run:
            last = event
            if isinstance(event, JobStarted | Listening | JobEnded):
                launchers.append(event)
            elif isinstance(event, Injected | Drained):
                outcomes.append(event)
            elif checkpoint_in(event):
                checkpoint = event
    kept = [*outcomes, *filter(None, [checkpoint]), *launchers]
    return [each for each in kept if each is not last] + ([last] if last else [])


def status(client: ControlClient) -> JobStatus:
    try:
        answer = client.ask(protocol.GetStatus())
    except Unreachable as error:
        end = client.end
        return JobStatus(
            client.run,
            state="ended" if end else "elsewhere" if client.other_hosts else "gone",
            attempt=client.events[-1].attempt if client.events else None,
            checkpoint=next(filter(None, map(checkpoint_in, reversed(client.events))), None),
            exit_code=end.exit_code if end else None,
            summary=end.summary if end else f"{error}.",
        )
    now = _status_of_nodes(client.run, answer.nodes)
    return replace(now, draining_nodes=answer.draining, drained_nodes=answer.drained)


def _status_of_nodes(run: str, nodes: dict[str, NodeStatus]) -> JobStatus:
    newest = max(nodes.values(), key=lambda each: (-1 if each.attempt is None else each.attempt, each.time))
    members = {name: each for name, each in nodes.items() if each.attempt == newest.attempt and each.ranks}
    fresh = {name for name, each in nodes.items() if time.time() - each.time < max(_STALE_AFTER, each.node_timeout)}
    ranks = [
        replace(rank, node=name, state=rank.state if name in fresh else "unheard")
        for name, each in members.items()
        for rank in each.ranks
    ]
    step = min((each.step for each in ranks if each.step is not None), default=None)
    total = max((each.total_steps for each in members.values()), default=0) or None
    times = [each.step_time for each in ranks if each.step_time]
    step_time = statistics.median(times) if times else None
    states = [each.state for name, each in members.items() if name in fresh] or [newest.state]
    return JobStatus(
        run,
        state=min(states, key=_STATES.index),
        attempt=newest.attempt,
        restarts=newest.restarts,
        max_restarts=newest.max_restarts,
        uses_run=any(each.uses_run for each in nodes.values()),
        world_size=max(newest.world_size, len(ranks)),
        step=step,
        total_steps=total,
        step_time=step_time,
        seconds_left=max(total - step, 0) * step_time if total and step_time and step is not None else None,
        folder=next((each.folder for each in members.values() if each.folder), None),
        checkpoint=max((each.checkpoint for each in nodes.values()), key=lambda latest: latest[0])[1],
        failed_save=max((each.failed_save for each in nodes.values()), key=lambda latest: latest[0])[1],
        resumed=next((each.resumed for each in members.values() if each.resumed), None),
        ranks=sorted(ranks, key=lambda each: each.rank),
        idle_nodes=sorted(fresh - set(members)) if members else [],
    )
