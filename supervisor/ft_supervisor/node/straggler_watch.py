"""Each node shows the others its ranks' paces. The chair judges them, and tells all nodes of a straggler."""

import time
from dataclasses import asdict
from typing import TYPE_CHECKING

from ft_supervisor.policy.stragglers import Judge, Pace
from ft_worker.protocol.messages import Message

if TYPE_CHECKING:
    from ft_supervisor.node.node import Node


class StragglerWatch:
    def __init__(self, node: "Node") -> None:
        self._node, self._settings = node, node.spec.settings
        self._judge: Judge | None = None  # while an attempt runs
        self._named: set[int] = set()  # in this attempt
        self._replaced: set[int] = set()
        self._step: int | None = None
        self._is_showing = self._has_given_way = False
        node.team.on("straggler", self._hear)
        node.team.on("straggler_recovered", self._hear_of_recovery)

    def begin(self) -> None:
        self._judge, self._named = Judge(self._settings.straggler_threshold / 100), set()
        self._has_given_way = False

    def end(self) -> None:
        self._judge = None

    def look(self, paces: dict[int, Pace], step: int | None) -> None:
        team, self._step = self._node.team, step
        if paces or self._is_showing:
            rows = [[rank, *pace] for rank, pace in paces.items()]
            team.publish("paces", {"attempt": self._node.log.attempt, "ranks": rows})
        self._is_showing = bool(paces)
        if paces and team.is_chair:
            team.read_all("paces", self._compare)

    def _compare(self, shown: dict[str, Message]) -> None:
        team, attempt = self._node.team, self._node.log.attempt
        if self._judge is None:
            return
        rows = [(node, row) for node, each in shown.items() if each["attempt"] == attempt for row in each["ranks"]]
        nodes = {row[0]: node for node, row in rows}
        found, recovered = self._judge.look({row[0]: Pace(*row[1:]) for _, row in rows}, time.monotonic())
        for each in found:
            # A rank that is slow on a spare too is slow for what it does, such as logging, and would use up all spares.
            is_replaced = self._settings.stragglers == "replace" and each.rank not in self._replaced
            fields = {"culprit_node": nodes[each.rank], "step": self._step, "is_replaced": is_replaced}
            team.tell("straggler", attempt=attempt, **asdict(each), **fields)
        for rank in recovered:
            team.tell("straggler_recovered", attempt=attempt, rank=rank, culprit_node=nodes[rank])

    def _hear(self, news: Message) -> None:
        if news["is_replaced"]:
            self._replaced.add(news["rank"])
        if self._is_current(news) and news["rank"] not in self._named:  # else a new chair has found it again
            self._named.add(news["rank"])
            if self._log("straggler", news) and news["is_replaced"] and not self._has_given_way:
                self._has_given_way = True  # once for all the ranks of a slow node
                self._node.team.give_way(f"rank {news['rank']} holds the others up")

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
