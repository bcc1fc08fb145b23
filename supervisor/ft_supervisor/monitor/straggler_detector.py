"""Each node shows the others its ranks' paces. The chair judges them, and tells all nodes of a straggler."""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from ft_supervisor.policy.stragglers import WINDOW, StepStats, StragglerTracker, step_stats
from ft_supervisor.processes import linux
from ft_supervisor.ranks.rank import Rank
from ft_worker.protocol.ipc import Message
from ft_worker.protocol.slot import StepTiming, StepTimings

if TYPE_CHECKING:
    from ft_supervisor.node.node import Node


class StragglerDetector:
    def __init__(self, node: "Node") -> None:
        self._node, self._settings = node, node.spec.settings
        self._judge: StragglerTracker | None = None  # while an attempt runs
        self._named: set[int] = set()  # in this attempt
        self._replaced: set[int] = set()
        self._step: int | None = None
        self._is_showing = self._has_given_way = False
        node.rdzv.subscribe("straggler", self._hear)
        node.rdzv.subscribe("straggler_recovered", self._hear_of_recovery)

    def begin(self) -> None:
        self._judge, self._named = StragglerTracker(self._settings.straggler_threshold / 100), set()
        self._has_given_way = False

    def end(self) -> None:
        self._judge = None

    def look(self, paces: dict[int, StepStats], step: int | None) -> None:
        rdzv, self._step = self._node.rdzv, step
        if paces or self._is_showing:
            rows = [[rank, *pace] for rank, pace in paces.items()]
            rdzv.publish_status("paces", {"attempt": self._node.log.attempt, "ranks": rows})
        self._is_showing = bool(paces)
        if paces and rdzv.is_leader:
            rdzv.read_statuses("paces", self._compare)

    def _compare(self, shown: dict[str, Message]) -> None:
        rdzv, attempt = self._node.rdzv, self._node.log.attempt
        if self._judge is None:
            return
        rows = [(node, row) for node, each in shown.items() if each["attempt"] == attempt for row in each["ranks"]]
        nodes = {row[0]: node for node, row in rows}
        found, recovered = self._judge.look({row[0]: StepStats(*row[1:]) for _, row in rows}, time.monotonic())
        for each in found:
            # A rank that is slow on a spare too is slow for what it does, such as logging, and would use up all spares.
            is_replaced = self._settings.stragglers == "replace" and each.rank not in self._replaced
            fields = {"culprit_node": nodes[each.rank], "step": self._step, "is_replaced": is_replaced}
            rdzv.broadcast("straggler", attempt=attempt, **asdict(each), **fields)
        for rank in recovered:
            rdzv.broadcast("straggler_recovered", attempt=attempt, rank=rank, culprit_node=nodes[rank])

    def _hear(self, news: Message) -> None:
        if news["is_replaced"]:
            self._replaced.add(news["rank"])
        if self._is_current(news) and news["rank"] not in self._named:  # else a new chair has found it again
            self._named.add(news["rank"])
            if self._log("straggler", news) and news["is_replaced"] and not self._has_given_way:
                self._has_given_way = True  # once for all the ranks of a slow node
                self._node.rdzv.cordon(f"rank {news['rank']} holds the others up")

    def _hear_of_recovery(self, news: Message) -> None:
        if self._is_current(news):
            self._named.discard(news["rank"])
            self._log("straggler_recovered", news)

    def _is_current(self, news: Message) -> bool:
        return self._judge is not None and news["attempt"] == self._node.log.attempt

    def _log(self, kind: str, news: Message) -> bool:
        """Return whether it is about this node."""
        log = self._node.log
        is_mine = bool(news["culprit_node"] == log.node)
        fields = {key: value for key, value in news.items() if key not in ("attempt", "is_replaced")}
        log.emit(kind, **fields, **({} if is_mine else {"is_echo": True}))
        return is_mine


# Keeps the latest steps of this node's ranks, for `policy.stragglers`.


_STEPS_IN_WINDOW = 3 * WINDOW


@dataclass
class _Track:
    seen: int = 0
    last: StepTiming | None = None
    steps: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=WINDOW))
    queueing: deque[tuple[int, float]] = field(default_factory=deque)  # a count of steps, and the time queued by then

    def read(self, laps: StepTimings, pid: int) -> StepStats | None:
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
        return step_stats(self.seen, self.steps, max(after - before, 0.0) / max(last - first, 1))


class Paces:
    def __init__(self) -> None:
        self._tracks: dict[StepTimings, _Track] = {}

    def read(self, trainers: Sequence[Rank]) -> dict[int, StepStats]:
        """Leave out the ranks that have not made enough steps, or whose waits cannot be seen."""
        ranks = {rank.probe.timings: rank for rank in trainers if rank.probe}
        self._tracks = {laps: self._tracks.get(laps) or _Track() for laps in ranks}
        return {rank.number: pace for laps, rank in ranks.items() if (pace := self._tracks[laps].read(laps, rank.pid))}
