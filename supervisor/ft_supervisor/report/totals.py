"""The sums over a run that the launcher's summary, the metrics and the report's remarks are made from."""

from collections import Counter
from dataclasses import dataclass, field

from ft_supervisor.report.entries import FaultEntry, Report
from ft_supervisor.report.timeline import USES, Use


@dataclass
class Totals:
    seconds: dict[Use, float] = field(default_factory=lambda: dict.fromkeys(USES, 0.0))
    wall_time: float = 0.0
    has_steps: bool = False
    has_many_nodes: bool = False
    has_unread_nodes: bool = False
    faults: int = 0
    detection: float = 0.0  # these three are the faults' costs
    restart: float = 0.0
    redone: float = 0.0
    is_redone_unknown: bool = False  # an attempt has made steps after a fault, and nothing says from which it began
    blamed_nodes: Counter[str] = field(default_factory=Counter)
    blamed_ranks: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, report: Report) -> "Totals":
        has_steps, has_many_nodes = report.goodput is not None, len(report.nodes) > 1
        totals = cls(dict(report.seconds), report.wall_time, has_steps, has_many_nodes, bool(report.unread_nodes))
        for fault in report.faults:
            totals.add_fault(fault)
        return totals

    @property
    def goodput(self) -> float | None:
        return self.seconds["kept"] / self.wall_time if self.has_steps and self.wall_time else None

    @property
    def repeat_offenders(self) -> list[tuple[str, int]]:
        """The nodes, or in a job on one node the ranks, that were the culprit more than once."""
        noun, blamed = ("node", self.blamed_nodes) if self.has_many_nodes else ("rank", self.blamed_ranks)
        return [(f"{noun} {who}", times) for who, times in blamed.most_common(3) if times > 1]

    def add_fault(self, fault: FaultEntry) -> None:
        self.faults += 1
        self.detection += fault.detection
        self.restart += fault.restart
        self.redone += fault.redone
        self.is_redone_unknown |= fault.steps_redone is None and fault.recovery is not None
        if fault.is_certain:
            self.blamed_nodes[fault.node] += 1
            self.blamed_ranks.update([] if fault.rank is None else [fault.rank])
