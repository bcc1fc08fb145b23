"""Learns how long this job's saves take, and keeps a stop going for as long as a save on any node makes progress."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

import msgspec
import psutil

from ft_supervisor.events.log import EventLog
from ft_supervisor.node.stop_request import StopRequest
from ft_supervisor.policy import stops
from ft_supervisor.processes.loop import Loop
from ft_supervisor.ranks.message_server import Request
from ft_supervisor.ranks.rank import Rank
from ft_supervisor.rendezvous.handler import RendezvousHandler
from ft_supervisor.snapshot_store.service import SnapshotService
from ft_worker.protocol import messages

_POLL_INTERVAL = 0.25
_RENEW_AFTER = 0.25  # of the grace period. Ranks may be killed after half of it, and all nodes must have heard by then
_SAVES_KEPT = 3
_MORE_THAN_LOGS = 1 << 20  # bytes


class _StillBusy(msgspec.Struct):
    """A node has work that the stop waits for. The others, which may only wait for that node, must wait too."""

    is_saving: bool


class SaveWatch:
    def __init__(
        self,
        stop: StopRequest,
        rdzv: RendezvousHandler,
        snapshots: SnapshotService,
        living_ranks: Callable[[], list[Rank]],
        loop: Loop,
        log: EventLog,
    ) -> None:
        self._stop, self._rdzv, self._snapshots, self._living_ranks = stop, rdzv, snapshots, living_ranks
        self._loop, self._log = loop, log
        self._timed: dict[int, float] = {}  # the seconds of the last saves, by step
        self._inherited = self._longest_step = 0.0  # the first is the time of a save in an earlier attempt or launch
        self._writers: dict[int, messages.Saving] = {}  # by pid. One that is killed stays until the next attempt
        self._progress_at = 0.0
        self._bytes_written: dict[int, int] = {}  # by pid, as of its last progress
        self._is_saving_here = self._is_polling = False
        self._limits: list[tuple[float, str, str]] = []
        self._said: set[str] = set()
        if stop.is_grace_given:
            self.warn_of_saves_over(stop.grace, "--shutdown-timeout gives a stop", "Raise it, or leave it out")
        rdzv.subscribe(_StillBusy, self._on_still_busy)
        rdzv.listeners.append(lambda *_: self._begin_polling())
        stop.listeners.append(self._begin_polling)

    @property
    def pace(self) -> stops.Pace:
        """A save that is under way counts as soon as it has taken longer than the others."""
        save = max([self._last_save, *(each["seconds"] for each in self._writers.values())])
        files = (fd for cache in self._snapshots.caches for each in cache.own_files() for fd in each)
        return stops.Pace(save, self._longest_step, sum(os.fstat(fd).st_size for fd in files))

    @property
    def has_seen_a_save(self) -> bool:
        return bool(self._timed or self._writers)

    @property
    def is_writing(self) -> bool:
        """Whether one of our saves is under way on this node, and makes progress."""
        return bool(self._writers or self._is_saving_here) and not self._is_silent()

    @property
    def has_stalled(self) -> bool:
        return bool(self._writers or self._is_saving_here) and self._is_silent()

    def is_any_rank_in_a_step(self) -> bool:
        """Ranks that are saving, or have left `Run`, are in none."""
        return any(since is None for _, since in self._ranks_in_run())

    def begin_attempt(self) -> None:
        self._writers, self._bytes_written = {}, {}

    def handle_message(self, message: messages.SaveMessage, request: Request) -> None:
        if message["kind"] == "advise_on_save":
            request.send_reply(self.advice())
        elif message["kind"] == "longest_step":
            self._longest_step = max(self._longest_step, message["seconds"])
        elif message["kind"] == "earlier_save":
            self._inherited = message["seconds"]
        elif message["kind"] == "saving":
            self.note_progress()
            self._writers[request.sender_pid] = message
            if message["state"] != "writing":
                del self._writers[request.sender_pid]
            if message["state"] == "saved":
                self._timed = dict([*(self._timed | {message["step"]: message["seconds"]}).items()][-_SAVES_KEPT:])
        save = self._last_save
        for seconds, what_gives, advice in self._limits:
            if save > seconds and not self._stop:
                text = f"a save takes {save:.1f} s, and {what_gives} {seconds:g} s, so steps may be lost. {advice}."
                self._say_once(what_gives, text)

    def advice(self) -> messages.SaveAdvice:
        """Say whether a stop should drop the save that is under way, going by this node's slowest rank."""
        if not self._writers:
            return {"done": 1.0, "should_abandon": False}
        slowest, stop = min(self._writers.values(), key=lambda each: each["done"]), self._stop
        seconds, done, pace = slowest["seconds"], slowest["done"], stops.Pace(self._last_save)
        return {"done": done, "should_abandon": stops.should_abandon(seconds, done, pace, stop.time_left, stop.grace)}

    def warn_of_saves_over(self, seconds: float, what_gives: str, advice: str) -> None:
        """Have it said once, as soon as that is known, if a save does not fit into `seconds`."""
        self._limits.append((seconds, what_gives, advice))

    def note_progress(self, _bytes: int = 0) -> None:
        """Any thread may call it."""
        self._progress_at = time.monotonic()

    @contextlib.contextmanager
    def saving_here(self) -> Iterator[None]:
        """The launcher itself saves. Where the ranks' save has stalled, this one must first show that it does not."""
        if not self.has_stalled:
            self.note_progress()
        self._is_saving_here = True
        try:
            self._keep_stop_going()
            yield
        finally:
            self._is_saving_here = False

    def renew_everywhere(self, is_saving: bool = False) -> None:
        if not self._stop.is_grace_given:
            self._stop.renew()  # at once, since the store may be slow
            self._rdzv.broadcast(_StillBusy(is_saving))

    @property
    def _last_save(self) -> float:
        return max(self._timed.values(), default=self._inherited)

    def _on_still_busy(self, message: _StillBusy) -> None:
        self._stop.renew()
        if message.is_saving and self._stop:
            self._say_once("waiting", "the stop waits for a save, for as long as that makes progress.")

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._log.warn(text, is_echo=not self._rdzv.is_leader)

    def _is_silent(self) -> bool:
        return time.monotonic() - self._progress_at > stops.longest_stall(self._stop.grace, stops.Pace(self._last_save))

    def _begin_polling(self) -> None:
        if not self._is_polling:
            self._poll()

    def _poll(self) -> None:
        """A node that leaves the job has its own stop, and depends on the others' part of the save."""
        self._is_polling = bool(self._stop or self._rdzv.job_state.leaving)
        if self._is_polling:
            self._loop.after(_POLL_INTERVAL, self._poll)
            self._loop.after(0, self._keep_stop_going)  # not amid the update that has brought us here

    def _keep_stop_going(self) -> None:
        stop, now = self._stop, time.monotonic()
        if not self._is_polling or stop.is_grace_given or now < stop.grace_began + _RENEW_AFTER * stop.grace:
            return
        if self._has_live_section() or self.is_writing:
            self.renew_everywhere(is_saving=True)
        elif stop.is_kill_known and self._may_yet_reach_a_boundary():
            self.renew_everywhere()

    def _may_yet_reach_a_boundary(self) -> bool:
        waited, longest = (
            time.monotonic() - self._stop.since,
            stops.longest_wait_for_boundary(self._stop.grace, self.pace),
        )
        return waited < longest and self.is_any_rank_in_a_step()

    def _has_live_section(self) -> bool:
        """A framework's own save tells of no progress, so what its rank writes is measured from outside."""
        sections = [(rank.pid, since) for rank, since in self._ranks_in_run() if since is not None]
        for pid, since in sections:
            self._progress_at = max(self._progress_at, since)
            with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # not every kernel keeps count
                written = psutil.Process(pid).io_counters().write_chars
                if written - self._bytes_written.setdefault(pid, written) >= _MORE_THAN_LOGS:
                    self._bytes_written[pid] = written
                    self.note_progress()
        return bool(sections) and not self._is_silent()

    def _ranks_in_run(self) -> Iterator[tuple[Rank, float | None]]:
        """Yield each with the moment at which it began to save or to wait for a save, if it does."""
        for rank in self._living_ranks():
            for reading in rank.readings():
                if reading.attached_at and reading.step is not None:
                    yield rank, next((each.since for each in reading.sections if each.name == "checkpoint"), None)
