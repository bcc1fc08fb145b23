"""Lets any rank have all ranks save, stop or change pace at one boundary. Until one asks, it costs nothing.

A side thread on each rank waits for a round to be called. It then holds its rank at the next boundary and proposes
that one. The latest proposal wins, since no rank has passed it, and the ranks behind it run on until they reach it.
"""

import contextlib
import threading
from dataclasses import dataclass
from typing import Any

from ft_worker.memory.pace import Pace
from ft_worker.peers import Peers


@dataclass(frozen=True)
class Wish:
    save: bool = False
    stop_signal: int = 0
    pace: Pace | None = None

    def __or__(self, other: "Wish") -> "Wish":
        return Wish(self.save or other.save, self.stop_signal or other.stop_signal, other.pace or self.pace)


_NOTHING = Wish()


class Agreement:
    def __init__(self, peers: Peers) -> None:
        self._caller = peers.for_another_thread("rounds") if peers.size > 1 else None
        self._changed = threading.Condition()
        # A signal handler sets these two, and it may interrupt the holder of any lock.
        self._save = False
        self._stop_signal = 0
        self._pace: Pace | None = None
        self._passed = 0  # boundaries behind this rank
        self._round = 0
        self._is_holding = False
        self._is_over = False
        self._agreed: dict[int, Wish] = {}  # by boundary
        self._thread: threading.Thread | None = None
        if peers.size > 1:
            listener = peers.for_another_thread("rounds")
            self._thread = threading.Thread(target=self._listen, args=[listener], name="ft-agreement", daemon=True)
            self._thread.start()

    def ask_to_save(self) -> None:
        self._save = True

    def ask_for(self, pace: Pace) -> None:
        self._pace = pace

    def ask_to_stop(self, signal: int) -> None:
        """Safe in a signal handler. The round is called at once, before the other ranks pass another boundary."""
        self._stop_signal = self._stop_signal or signal
        with contextlib.suppress(RuntimeError):
            self._call_round()

    def at_boundary(self) -> Wish:
        """Return what all ranks do at this boundary."""
        if self._caller is None:
            wish, self._save, self._pace = Wish(self._save, self._stop_signal, self._pace), False, None
            return wish
        with self._changed:
            while not self._is_over and (self._is_holding or self._has_unheard_wish()):
                if not self._is_holding:
                    self._call_round()
                self._changed.wait()
            self._passed += 1
            agreed = self._agreed.pop(self._passed, _NOTHING)
            if agreed is not _NOTHING:
                self._save, self._pace = self._save and not agreed.save, None if agreed.pace else self._pace
            return agreed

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
        return bool(self._save or self._pace) and not self._agreed

    def _call_round(self) -> None:
        if self._caller is not None:
            self._caller.post(f"call/{self._round}", True)

    def _listen(self, peers: Peers) -> None:
        try:
            while peers.take(f"call/{self._round}") and not peers.is_posted("over"):
                with self._changed:
                    self._is_holding = True
                    proposal = [self._passed + 1, self._save, self._stop_signal, list(self._pace or ())]
                boundary, save, stop_signal, pace = peers.decide(proposal, _latest)
                with self._changed:
                    if save or stop_signal or pace:
                        wish = Wish(save, stop_signal, Pace(*pace) if pace else None)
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


def _latest(proposals: list[Any]) -> list[Any]:
    return [max(column) for column in zip(*proposals, strict=True)]
