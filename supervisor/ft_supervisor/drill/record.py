"""What one of a drill's runs has left behind."""

import statistics
from itertools import pairwise
from pathlib import Path

from ft_worker.protocol import traces
from ft_worker.protocol.traces import Row

Key = tuple[int, int, str]  # step, rank, optimizer


class Record:
    def __init__(self, folder: Path) -> None:
        self.rows = {rank: traces.read(traces.path(folder, rank)) for rank in traces.ranks_in(folder)}
        self.kept: dict[Key, Row] = {}  # the steps that the run's result comes from
        self.undone: dict[Key, list[Row]] = {}
        for rank, rows in self.rows.items():
            for row in rows:
                step = row["step"]
                while (key := (step, rank, row["optimizer"])) in self.kept:  # a resume undoes all that came after
                    self.undone.setdefault(key, []).append(self.kept.pop(key))
                    step += 1
                self.kept[row["step"], rank, row["optimizer"]] = row

    @property
    def steps(self) -> int:
        return max((step for step, _, _ in self.kept), default=0)

    @property
    def step_time(self) -> float:
        ends = {row["step"]: row["time"] for rows in list(self.rows.values())[:1] for row in rows}
        return float(statistics.median([b - a for a, b in pairwise(ends.values())] or [0.0]))

    @property
    def saves(self) -> list[int]:
        """The steps after which rank 0 wrote a file."""
        return sorted({row["step"] - 1 for row in self.rows.get(0, ()) if row["has_saved"] and row["step"] > 1})

    @property
    def has_seen_samples(self) -> bool:
        return any(row["inputs"] for row in self.kept.values())

    def resume_before(self, key: Key) -> Row | None:
        """Return the first row of the attempt that made this step, unless that is the job's first attempt."""
        attempt, (_, rank, optimizer) = self.kept[key]["attempt"], key
        rows = (row for row in self.rows[rank] if (row["attempt"], row["optimizer"]) == (attempt, optimizer))
        return next(rows) if attempt else None
