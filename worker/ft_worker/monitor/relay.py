"""A client's heartbeats and sections under NVIDIA's launcher.

Their monitor judges each rank alone, and its heartbeat timeout runs on inside a section. So while any rank is in a
section that is within its limit, a thread on every rank restarts their clocks. Ranks tell each other through a counter
in the process group's store. Once the limit has passed the thread keeps still, and their timeouts end the job.
"""

import math
import threading
from time import monotonic
from typing import Any

from ft_worker.monitor.nvidia_line import NvidiaLine
from ft_worker.monitor.pulse import Pulse
from ft_worker.monitor.timeouts import HeartbeatTimeouts, SectionTimeouts
from ft_worker.protocol.slot import Slot

_COUNTER = "ft/excuses"
_TURNS_PER_TIMEOUT = 10
_LONGEST_TURN = 5.0


class Relay(Pulse):
    def __init__(self, line: NvidiaLine) -> None:
        super().__init__(Slot())
        self.line = line
        self._passed_on: set[str] = set()
        self._attached_at = self._excused_at = monotonic()
        self._store: Any = None
        self._count = 0
        self._has_news = self._has_ended = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._keep_watch, name="ft-relay", daemon=True)
        self._thread.start()

    def beat(self) -> None:
        super().beat()
        self.line.beat()

    def excuse(self) -> None:
        super().excuse()
        self._has_news = True
        self._restart_clocks()

    def open(self, name: str, limit: float | None) -> None:
        super().open(name, limit)
        # Their monitor fails on a section that it has no entry for, and would apply its own limit to a longer one.
        if name in self.line.section_limits and (limit or math.inf) <= (self.line.section_limits[name] or math.inf):
            with self.line.lock:
                self._passed_on.add(name)
                self.line.open(name)

    def close(self, name: str) -> None:
        is_limited = name in self.open_sections and self.open_sections[name].is_limited
        super().close(name)
        with self.line.lock:
            if name in self._passed_on:
                self._passed_on.remove(name)
                self.line.close(name)
            else:
                self.line.restart_outside()
        if is_limited and name != "step":
            self.excuse()

    def set_calculated(self, heartbeat: HeartbeatTimeouts, sections: SectionTimeouts) -> None:
        self.line.set_calculated(heartbeat, sections)
        self._wake.set()  # a turn may now have to be shorter

    def detach(self) -> None:
        self._has_ended = True
        self._wake.set()
        self._thread.join(_LONGEST_TURN)  # a thread that comes back from torch while Python exits aborts the process
        super().detach()
        with self.line.lock:
            while self._passed_on:
                self.line.close(self._passed_on.pop())
            self.line.release()

    def _keep_watch(self) -> None:
        while not self._has_ended:
            turn = min(self.line.shortest_limit / _TURNS_PER_TIMEOUT, _LONGEST_TURN)
            self._wake.wait(turn)
            self._wake.clear()
            if not self._has_ended and self.line.shortest_limit < math.inf:
                self._take_turn(turn)

    def _take_turn(self, turn: float) -> None:
        now, reading = monotonic(), self._slot.read()
        limited = [each for each in reading.sections if each.limit]
        is_excused = any(each.name != "step" for each in limited)
        if any(now > each.since + (each.limit or 0) for each in limited if each.name != "step"):
            return
        has_news, self._has_news = self._has_news or is_excused, False
        is_silent = now - (reading.last_heartbeat or self._attached_at) > turn  # else it is waiting for nobody
        if ((has_news or is_silent) and self._exchange(has_news)) or is_excused:
            self._restart_clocks()
        elif limited and self._has_beaten and now < limited[0].since + (limited[0].limit or 0):
            self.line.beat()
        if reading.sections or reading.outside_limit is None:  # they know neither the section nor the warm-up
            self.line.restart_outside()
        initial = reading.initial_limit
        # Their first heartbeat starts the shorter timeout, so none is sent until the longer one has been eaten into.
        if not self._has_beaten and initial and self._attached_at + initial / 4 < self._excused_at > now - initial:
            self.line.beat()

    def _restart_clocks(self) -> None:
        self._excused_at = monotonic()
        with self.line.lock:
            if self._has_beaten:
                self.line.beat()
            if self._slot.read().step is not None:  # only under `Run` do these rest too
                self.line.restart_outside()
                if "step" in self._passed_on:
                    self.line.restart("step")

    def _exchange(self, is_excused: bool) -> bool:
        """Tell the other ranks if this one is excused, and return whether any of them has been since the last time."""
        from ft_worker import collectives, torch_private

        try:
            if self._store is None and collectives.has_group() and collectives.world_size() > 1:
                self._store = torch_private.default_store().clone()  # type: ignore[attr-defined]
            if self._store is not None:
                expected, self._count = self._count + is_excused, self._store.add(_COUNTER, int(is_excused))
                return bool(self._count != expected)
        except (RuntimeError, ValueError):  # the group is gone, which is the script's to deal with
            self._store = None
        return False
