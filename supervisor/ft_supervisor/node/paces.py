"""Keeps the latest steps of this node's ranks, for `policy.stragglers`."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from ft_supervisor.node.rank import Rank
from ft_supervisor.policy.stragglers import WINDOW, Pace, pace_of
from ft_supervisor.processes import linux
from ft_worker.protocol.laps import Lap, Laps

_STEPS_IN_WINDOW = 3 * WINDOW


@dataclass
class _Track:
    seen: int = 0
    last: Lap | None = None
    steps: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=WINDOW))
    queueing: deque[tuple[int, float]] = field(default_factory=deque)  # a count of steps, and the time queued by then

    def read(self, laps: Laps, pid: int) -> Pace | None:
        self.seen, fresh = laps.since(self.seen)
        if fresh:
            pairs = itertools.pairwise([self.last, *fresh] if self.last else fresh)
            self.steps += [(b.at - a.at, b.waited) for a, b in pairs if b.step == a.step + 1 and b.waited]
            self.last = fresh[-1]
            self.queueing.append((self.seen, linux.time_queued(pid)))
            while len(self.queueing) > 2 and self.queueing[1][0] <= self.seen - _STEPS_IN_WINDOW:
                self.queueing.popleft()
        if len(self.steps) < WINDOW:
            return None
        (first, before), (last, after) = self.queueing[0], self.queueing[-1]
        return pace_of(self.seen, self.steps, max(after - before, 0.0) / max(last - first, 1))


class Paces:
    def __init__(self) -> None:
        self._tracks: dict[Laps, _Track] = {}

    def read(self, trainers: Sequence[Rank]) -> dict[int, Pace]:
        """Leave out the ranks that have not made enough steps, or whose waits cannot be seen."""
        ranks = {rank.probe.laps: rank for rank in trainers if rank.probe}
        self._tracks = {laps: self._tracks.get(laps) or _Track() for laps in ranks}
        return {rank.number: pace for laps, rank in ranks.items() if (pace := self._tracks[laps].read(laps, rank.pid))}
