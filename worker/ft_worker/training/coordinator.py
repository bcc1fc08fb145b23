"""Lets any rank have all ranks save, stop or change pace at one boundary. Until one asks, it costs nothing.

A side thread on each rank waits for a round to be called. It then holds its rank at the next boundary and proposes
that one. The latest proposal wins, since no rank has passed it, and the ranks behind it run on until they reach it.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ft_worker import torch_private
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError
from ft_worker.training.schedule import SnapshotInterval


@dataclass(frozen=True)
class BoundaryRequest:
    save: bool = False
    stop_signal: int = 0
    interval: SnapshotInterval | None = None

    def __or__(self, other: "BoundaryRequest") -> "BoundaryRequest":
        return BoundaryRequest(
            self.save or other.save, self.stop_signal or other.stop_signal, other.interval or self.interval
        )


_NOTHING = BoundaryRequest()
_FIRST_PATIENCE, _LONGEST_PATIENCE = 1.0, 8.0  # with the other ranks at a save, before asking where they are


class Coordinator:
    def __init__(self, peers: Peers) -> None:
        self._caller = peers.for_another_thread("rounds") if peers.size > 1 else None
        self._changed = threading.Condition()
        # A signal handler sets these two, and it may interrupt the holder of any lock.
        self._save = False
        self._stop_signal = 0
        self._interval: SnapshotInterval | None = None
        self._passed = 0  # boundaries behind this rank
        self._saves = 0  # calls of `run.save()`
        self._is_meeting = self._has_ended = False
        self._absent: list[Any] = []  # as of the last round: a rank that will not come to a save, and whether for sure
        self._round = 0
        self._is_holding = False
        self._is_over = False
        self._agreed: dict[int, BoundaryRequest] = {}  # by boundary
        self._thread: threading.Thread | None = None
        if peers.size > 1:
            listener = peers.for_another_thread("rounds")
            self._thread = threading.Thread(target=self._listen, args=[listener], name="ft-agreement", daemon=True)
            self._thread.start()

    def ask_to_save(self) -> None:
        self._save = True

    def ask_for(self, interval: SnapshotInterval) -> None:
        self._interval = interval

    def ask_to_stop(self, signal: int) -> None:
        """Safe in a signal handler. The round is called at once, before the other ranks pass another boundary."""
        self._stop_signal = self._stop_signal or signal
        with contextlib.suppress(RuntimeError):
            self._call_round()

    def at_boundary(self) -> BoundaryRequest:
        """Return what all ranks do at this boundary."""
        if self._caller is None:
            wish, self._save, self._interval = (
                BoundaryRequest(self._save, self._stop_signal, self._interval),
                False,
                None,
            )
            return wish
        with self._changed:
            while not self._is_over and (self._is_holding or self._has_unheard_wish()):
                if not self._is_holding:
                    self._call_round()
                self._changed.wait()
            self._passed += 1
            agreed = self._agreed.pop(self._passed, _NOTHING)
            if agreed is not _NOTHING:
                self._save, self._interval = self._save and not agreed.save, None if agreed.interval else self._interval
            return agreed

    def meet_to_save(self) -> None:
        """Return once all ranks have called it, or raise CheckpointError if one has gone on without."""
        if self._caller is None:
            return
        with self._changed:
            self._saves, self._is_meeting, self._absent = self._saves + 1, True, []
        self._caller.arrive(meeting := f"save/{self._saves}")
        patience, suspected = _FIRST_PATIENCE, list[Any]()
        try:
            while not self._caller.have_all_arrived(meeting, patience):
                with self._changed:
                    number = self._round
                    self._call_round()
                    self._changed.wait_for(lambda: self._round > number or self._is_over)  # noqa: B023
                    absent = self._absent
                if absent and (absent[1] or absent == suspected):
                    raise CheckpointError(
                        f"run.save() was called on rank {self._caller.rank}, and not on rank {absent[0]}. Call it on "
                        "all ranks, outside any `if rank == 0:`. If one rank decides, broadcast its decision first"
                    )
                patience, suspected = _FIRST_PATIENCE if absent else min(2 * patience, _LONGEST_PATIENCE), absent
        finally:
            self._is_meeting = False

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

    def _has_unheard_wish(self) -> bool:
        if self._stop_signal:
            return not any(wish.stop_signal for wish in self._agreed.values())
        return bool(self._save or self._interval) and not self._agreed

    def _call_round(self) -> None:
        if self._caller is not None:
            self._caller.post(f"call/{self._round}", True)

    def _listen(self, peers: Peers) -> None:
        try:
            while peers.wait_for(f"call/{self._round}") and not peers.is_posted("over"):
                with self._changed:
                    self._is_holding = True
                    proposal = [self._passed + 1, self._save, self._stop_signal, list(self._interval or ())]
                    where = _Whereabouts(
                        self._saves, self._is_meeting, self._has_ended, self._passed, torch_private.collectives_begun()
                    )
                (boundary, save, stop_signal, interval), absent = peers.decide([proposal, where], _conclude)
                with self._changed:
                    self._absent = absent
                    if save or stop_signal or interval:
                        wish = BoundaryRequest(save, stop_signal, SnapshotInterval(*interval) if interval else None)
                        self._agreed[boundary] = self._agreed.get(boundary, _NOTHING) | wish
                    self._round += 1
                    self._is_holding = False
                    self._changed.notify_all()
        except RuntimeError:
            pass  # the store is gone, and the rank will learn of it in its own way
        finally:
            with self._changed:
                self._is_over = True
                self._changed.notify_all()


class _Whereabouts(NamedTuple):
    saves: int
    is_meeting: bool
    has_ended: bool
    boundaries: int
    collectives: int


def _conclude(by_rank: list[Any]) -> list[Any]:
    latest = [max(column) for column in zip(*(proposal for proposal, _ in by_rank), strict=True)]
    return [latest, _absent([_Whereabouts(*where) for _, where in by_rank])]


def _absent(ranks: list[_Whereabouts]) -> list[Any]:
    """One collective ahead, a rank waits for the one that saves. It may also be on its way, since sends count too."""
    if saver := next((each for each in ranks if each.is_meeting), None):
        for rank, each in enumerate(ranks):
            is_past = each.has_ended or each.boundaries > saver.boundaries
            if each.saves < saver.saves and (is_past or each.collectives == saver.collectives + 1):
                return [rank, is_past]
    return []


# Turns the signals that mean "stop" into a request, for as long as a `Run` lasts.


class StopSignals:
    def __init__(self, on_stop: Callable[[int], None]) -> None:
        self.received = 0
        self._on_stop = on_stop
        self._was_interrupted = False
        self._previous: dict[int, Any] = {}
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


def stop_signals() -> set[signal.Signals]:
    forwarded = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "").replace(" ", "").split(",")
    named = {signal.Signals[name] for name in forwarded if name in signal.Signals.__members__}
    return ({signal.SIGTERM, signal.SIGUSR1, signal.SIGINT} | named) - {signal.SIGKILL, signal.SIGSTOP}


def _restore_in_child() -> None:
    # A forked helper must still die of SIGTERM: `multiprocessing.Pool` ends its workers that way.
    for signals in reversed(_installed.copy()):
        signals.restore()


_installed: list[StopSignals] = []
os.register_at_fork(after_in_child=_restore_in_child)
