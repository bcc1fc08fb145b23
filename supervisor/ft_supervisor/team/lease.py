"""For how long this node can be sure that no other has taken it for lost."""

import time
from collections.abc import Callable

from ft_supervisor.config.rendezvous import Rendezvous
from ft_supervisor.policy import vigil
from ft_supervisor.processes.loop import Loop


class Lease:
    def __init__(self, rendezvous: Rendezvous, loop: Loop, give_up: Callable[[str], None]) -> None:
        self.on_change: Callable[[bool], None] = lambda _: None  # with False when it lapses, and True when it is back
        self._rendezvous, self._loop, self._give_up = rendezvous, loop, give_up
        self._length = vigil.LEASE * rendezvous.node_timeout
        self._period = rendezvous.node_timeout / vigil.BEATS_IN_A_TIMEOUT
        self._until = 0.0
        self._lapsed_for: float | None = None  # counted in ticks, so that a suspension does not count
        self._waiting: list[Callable[[], None]] = []
        self._is_ticking = False

    @property
    def is_valid(self) -> bool:
        return time.monotonic() < self._until

    def begin(self) -> None:
        self._until, self._lapsed_for, self._waiting = time.monotonic() + self._length, None, []
        if not self._is_ticking:
            self._is_ticking = True
            self._tick()

    def end(self) -> None:
        self._is_ticking = False

    def renew(self, beat_sent_at: float) -> None:
        self._until = beat_sent_at + self._length
        if self.is_valid:
            if self._lapsed_for is not None:
                self._lapsed_for = None
                self.on_change(True)
            while self._waiting:
                self._waiting.pop(0)()

    def when_valid(self, then: Callable[[], None]) -> None:
        if self.is_valid:
            then()
        else:
            self._waiting.append(then)

    def _tick(self) -> None:
        if not self._is_ticking:
            return
        self._loop.after(self._period, self._tick)
        if self.is_valid:
            return
        if self._lapsed_for is None:
            self._lapsed_for = self._length
            self.on_change(False)
        elif (waited := self._lapsed_for + self._period) < self._rendezvous.store_timeout:
            self._lapsed_for = waited
        else:
            self._give_up(f"it has not answered for {self._rendezvous.store_timeout:g} s")
