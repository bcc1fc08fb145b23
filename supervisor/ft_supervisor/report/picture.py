"""What the page's charts are drawn from. Their scale is known only at the end of the log."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ft_supervisor.report.history import Attempt
from ft_supervisor.report.spool import Spool
from ft_supervisor.report.steps import Stretch
from ft_supervisor.report.timeline import Span, Use

MOST_ROWS = 32


class Bar(NamedTuple):
    start: float
    end: float
    use: Use
    ranks: int | None  # None for as many as any attempt has


class Start(NamedTuple):
    time: float
    launch: int
    attempt: int
    nodes: str


class Picture:
    def __init__(self) -> None:
        self.bars, self.starts = Spool[Bar](), Spool[Start]()
        self.stretches = Spool[tuple[Stretch, bool]]()  # with whether it continues the one before
        self.ranks = 1  # the most of any attempt
        self.nodes_of: dict[int, set[str]] = {}  # for the ranks that may have a row of their own

    def add_attempt(self, launch: int, attempt: Attempt, stretches: Sequence[Stretch]) -> None:
        self.ranks = max(self.ranks, _size(attempt))
        self.starts.append(Start(attempt.started, launch, attempt.number, ", ".join(attempt.nodes[:16])))
        self.stretches.extend(
            (each, bool(last.seconds)) for last, each in itertools.pairwise(stretches) if each.seconds
        )
        for rank, node in attempt.ranks.items():
            if rank < MOST_ROWS:
                self.nodes_of.setdefault(rank, set()).add(node)

    def add_spans(self, spans: Iterable[Span]) -> None:
        for (use, attempt), alike in itertools.groupby(spans, lambda each: (each.use, each.attempt)):
            neighbours = list(alike)
            self.bars.append(Bar(neighbours[0].start, neighbours[-1].end, use, attempt and _size(attempt)))


def _size(attempt: Attempt) -> int:
    return max(max(attempt.ranks, default=-1) + 1, attempt.size)
