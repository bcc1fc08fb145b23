"""Lets any rank have all ranks save, stop, roll back or change the snapshot interval at one boundary.

Until a rank asks, it costs nothing. A side thread on each rank waits in the store for a round to be called. It then
holds its rank at the next boundary and proposes that one. The latest proposal wins, since no rank has passed it, and
the ranks behind it run on until they reach it. `StopSignals` turns SIGTERM and its like into such a request.
"""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import msgspec

from ft_worker import torch_private
from ft_worker.checkpoint.rollbacks import Rollback, earliest
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError
from ft_worker.training import submitit_task
from ft_worker.training.schedule import SnapshotInterval

_FIRST_WAIT, _LONGEST_WAIT = 1.0, 8.0  # seconds, for the other ranks at a `run.save()`, before asking where they are


class BoundaryRequest(NamedTuple):
    save: bool = False
    stop_signal: int = 0
    interval: SnapshotInterval | None = None
    rollback: Rollback | None = None
    compare: bool = False  # the replicas

    def merge(self, later: "BoundaryRequest") -> "BoundaryRequest":
        return BoundaryRequest(
            self.save or later.save,
            self.stop_signal or later.stop_signal,
            later.interval or self.interval,
            earliest([self.rollback, later.rollback]),
            self.compare or later.compare,
        )


_NO_REQUEST = BoundaryRequest()


class _RankStatus(NamedTuple):
    """What a rank brings to a round."""

    request: BoundaryRequest
    boundaries: int  # that it has passed
    saves: int  # its calls of `run.save()`
    is_in_save: bool
    has_ended: bool
    collectives: int  # that it has begun


class _Absentee(NamedTuple):
    """A rank that will not come to the `run.save()` in which another waits."""

    rank: int
    is_certain: bool


class Coordinator:
    def __init__(self, peers: Peers) -> None:
        self._caller = peers.with_own_keys("rounds") if peers.size > 1 else None  # for the main thread
        self._changed = threading.Condition()
        # A signal handler sets these two, and it may interrupt the holder of any lock.
        self._save = False
        self._stop_signal = 0
        self._interval: SnapshotInterval | None = None
        self._compare = False
        self.rollback: Rollback | None = None  # that this rank has asked for
        self._boundaries = self._saves = self._round = 0
        self._is_in_save = self._has_ended = False
        self._absentee: _Absentee | None = None  # as of the last round
        self._is_holding = False  # whether a round is under way, during which this rank passes no boundary
        self._is_over = False
        self._failure: Exception | None = None  # that has ended the side thread
        self._agreed: dict[int, BoundaryRequest] = {}  # by boundary
        self._thread: threading.Thread | None = None
        if peers.size > 1:
            listener = peers.for_another_thread("rounds")
            self._thread = threading.Thread(target=self._listen, args=[listener], name="ft-coordinator", daemon=True)
            self._thread.start()

    def ask_to_save(self) -> None:
        self._save = True

    def ask_to_compare(self) -> None:
        self._compare = True

    def ask_for_interval(self, interval: SnapshotInterval) -> None:
        self._interval = interval

    def ask_to_roll_back(self, rollback: Rollback) -> None:
        """If several are asked for, the one that goes furthest back wins. Until then this rank saves nothing."""
        self.rollback = earliest([self.rollback, rollback])

    def ask_to_stop(self, signal: int) -> None:
        """Safe in a signal handler. The round is called at once, before the other ranks pass another boundary."""
        self._stop_signal = self._stop_signal or signal
        with contextlib.suppress(RuntimeError):  # the next boundary tries again, where an error can be raised
            self._call_round()

    def at_boundary(self) -> BoundaryRequest:
        """Return what all ranks do at this boundary."""
        if self._caller is None:
            return self._grant(self._own_request()) if self._needs_round() else _NO_REQUEST
        with self._changed:
            while not self._is_over and (self._is_holding or self._needs_round()):
                if not self._is_holding:
                    self._call_round()
                self._changed.wait()
            if self._failure and self._needs_round():  # or the job would train on, and never again save by the clock
                raise RuntimeError(f"the ranks cannot agree on a save or a stop: {self._failure}") from self._failure
            self._boundaries += 1
            return self._grant(self._agreed.pop(self._boundaries)) if self._boundaries in self._agreed else _NO_REQUEST

    def meet_to_save(self) -> None:
        """Return once all ranks have called it, or raise CheckpointError if one has gone on without."""
        if self._caller is None:
            return
        with self._changed:
            self._saves, self._is_in_save, self._absentee = self._saves + 1, True, None
        self._caller.arrive(barrier := f"save/{self._saves}")
        wait, suspect = _FIRST_WAIT, None
        try:
            while not self._caller.have_all_arrived(barrier, wait):
                absentee = self._look_for_absentee()
                if absentee and (absentee.is_certain or absentee == suspect):
                    raise CheckpointError(
                        f"run.save() was called on rank {self._caller.rank}, and not on rank {absentee.rank}. Call it "
                        "on all ranks, outside any `if rank == 0:`. If one rank decides, broadcast its decision first"
                    )
                wait, suspect = _FIRST_WAIT if absentee else min(2 * wait, _LONGEST_WAIT), absentee
        finally:
            self._is_in_save = False
        if self._caller.rank == 0:
            self._caller.delete_barrier(f"save/{self._saves - 1}")

    def pass_last_boundary(self) -> None:
        self._has_ended = True

    def close(self) -> None:
        """End the side threads of all ranks. One left waiting in the store could abort Python's shutdown."""
        if self._caller is not None and self._thread is not None:
            with contextlib.suppress(RuntimeError):  # the store is gone, which ends the thread too
                self._caller.post("over", True)
                for number in (self._round, self._round + 1):
                    self._caller.post(f"call/{number}", True)
            self._thread.join(timeout=1.0)  # it may be in a round with a rank that has died

    def _own_request(self) -> BoundaryRequest:
        return BoundaryRequest(self._save, self._stop_signal, self._interval, self.rollback, self._compare)

    def _grant(self, request: BoundaryRequest) -> BoundaryRequest:
        """Stop asking for what is about to be done."""
        if request.save:
            self._save = False
        if request.interval:
            self._interval = None
        if request.compare:
            self._compare = False
        return request

    def _needs_round(self) -> bool:
        if self.rollback:
            return not any(each.rollback for each in self._agreed.values())
        if self._stop_signal:
            return not any(each.stop_signal for each in self._agreed.values())
        return bool(self._save or self._interval or self._compare) and not self._agreed

    def _call_round(self) -> None:
        if self._caller is not None:
            self._caller.post(f"call/{self._round}", True)

    def _look_for_absentee(self) -> _Absentee | None:
        with self._changed:
            number = self._round
            self._call_round()
            self._changed.wait_for(lambda: self._round > number or self._is_over)
            return self._absentee

    def _listen(self, peers: Peers) -> None:
        try:
            while peers.wait_for(f"call/{self._round}") and not peers.is_posted("over"):
                self._take_part(peers)
        except Exception as error:  # as a rule, the store is gone
            self._failure = error
        finally:
            with self._changed:
                self._is_over = True
                self._changed.notify_all()

    def _take_part(self, peers: Peers) -> None:
        with self._changed:
            self._is_holding = True
            counts = self._boundaries, self._saves, self._is_in_save, self._has_ended, torch_private.collectives_begun()
            status = _RankStatus(self._own_request(), *counts)
        boundary, request, absentee = msgspec.convert(peers.decide(status, _conclude), _Conclusion)
        with self._changed:
            self._absentee = absentee
            if request != _NO_REQUEST:
                self._agreed[boundary] = self._agreed.get(boundary, _NO_REQUEST).merge(request)
            self._round += 1
            self._is_holding = False
            self._changed.notify_all()
        if peers.rank == 0:
            peers.delete(f"call/{self._round - 2}")  # a slower rank may yet call the round that has just ended


_Conclusion = tuple[int, BoundaryRequest, _Absentee | None]  # at which boundary the ranks do what


def _conclude(by_rank: object) -> _Conclusion:
    ranks = msgspec.convert(by_rank, list[_RankStatus])
    request = functools.reduce(BoundaryRequest.merge, (each.request for each in ranks))
    request = request._replace(stop_signal=max(each.request.stop_signal for each in ranks))
    return max(each.boundaries for each in ranks) + 1, request, _find_absentee(ranks)


def _find_absentee(ranks: list[_RankStatus]) -> _Absentee | None:
    """Find a rank that has skipped the `run.save()` in which another waits.

    That is certain if it has passed a later boundary. It is only likely if it is one collective ahead, since sends
    count as collectives too.
    """
    if saver := next((each for each in ranks if each.is_in_save), None):
        for rank, each in enumerate(ranks):
            is_past = each.has_ended or each.boundaries > saver.boundaries
            if each.saves < saver.saves and (is_past or each.collectives == saver.collectives + 1):
                return _Absentee(rank, is_past)
    return None


class StopSignals:
    """Handles the signals that mean "stop" in place of the script, until `restore`."""

    def __init__(self, on_stop: Callable[[int], None]) -> None:
        self.received = 0
        self._on_stop = on_stop
        self._was_interrupted = False
        self.submitit_task = submitit_task.Task.of_this_process()
        self._previous: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                if signal.getsignal(number) is not signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._handle)
        _installed.append(self)

    @property
    def numbers(self) -> set[int]:
        return set(self._previous)

    def restore(self) -> None:
        _installed.remove(self)
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def ignore_from_now_on(self) -> None:
        """The rank has saved and is leaving. A second copy of the signal must not cut its clean-up short."""
        self._previous |= {number: signal.SIG_IGN for number in self._previous if number != signal.SIGINT}

    def _handle(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if self._was_interrupted:
                raise KeyboardInterrupt
            self._was_interrupted = True
        if not self.received:
            self.received = number
            self._on_stop(number)
        elif self.submitit_task and number == signal.SIGTERM:
            self.submitit_task.requeue_if_out_of_time()


def stop_signals() -> set[signal.Signals]:
    forwarded = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "").replace(" ", "").split(",")
    named = {signal.Signals[name] for name in forwarded if name in signal.Signals.__members__}
    named |= submitit_task.warning_signals()
    return ({signal.SIGTERM, signal.SIGUSR1, signal.SIGINT} | named) - {signal.SIGKILL, signal.SIGSTOP}


def _restore_in_child() -> None:
    # A forked helper must still die of SIGTERM: `multiprocessing.Pool` ends its workers that way.
    for signals in reversed(_installed.copy()):
        signals.restore()


_installed: list[StopSignals] = []
os.register_at_fork(after_in_child=_restore_in_child)
