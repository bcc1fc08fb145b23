"""The stored samples, and the figures that follow from them."""

import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypedDict

from benchmarks.systems import SYSTEMS

Samples = dict[str, dict[str, list[float | None]]]  # by row, which is a system or a case, and by measure


class PartResult(TypedDict):
    machine: str
    absent: dict[str, str]  # why, by the name of each system that could not run
    samples: Samples


class Spread(NamedTuple):
    median: float
    least: float
    most: float


class Results:
    def __init__(self, parts: dict[str, PartResult]) -> None:
        self.parts = parts

    @classmethod
    def read(cls, path: Path) -> "Results":
        return cls(json.loads(path.read_text()))

    def write(self, path: Path) -> None:
        """Each part has a line to itself, so that a diff shows which parts have run."""
        lines = [f"{json.dumps(name)}: {json.dumps(result)}" for name, result in self.parts.items()]
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")

    def merge(self, part: str, result: PartResult) -> None:
        """Replace the rows that the result has, and keep the part's other rows."""
        old = self.parts.get(part, result)
        if old["machine"] != result["machine"]:  # one table never compares figures of two machines
            old = result
        samples = old["samples"] | result["samples"]
        absent = {name: why for name, why in (old["absent"] | result["absent"]).items() if name not in samples}
        self.parts[part] = PartResult(machine=result["machine"], absent=absent, samples=samples)

    def rows(self, part: str) -> Samples:
        return self.parts[part]["samples"] if part in self.parts else {}

    def samples(self, part: str, row: str, measure: str) -> list[float | None]:
        return self.rows(part).get(row, {}).get(measure, [])

    def spread(self, part: str, row: str, measure: str) -> Spread | None:
        """Tries that got stuck are left out."""
        values = [each for each in self.samples(part, row, measure) if each is not None]
        return Spread(statistics.median(values), min(values), max(values)) if values else None

    def median(self, part: str, row: str, measure: str) -> float:
        """Return NaN for what has not been measured."""
        spread = self.spread(part, row, measure)
        return spread.median if spread else float("nan")

    def is_reliable(self, part: str, row: str, measure: str) -> bool:
        """Say whether it was measured, and never got stuck."""
        samples = self.samples(part, row, measure)
        return bool(samples) and None not in samples

    def best(self, part: str, measure: str, *kinds: str, pick: Callable = min) -> str | None:
        """Return the name of the best reliable system of these kinds."""
        names = [each.name for each in SYSTEMS if each.kind in kinds and self.is_reliable(part, each.name, measure)]
        return pick(names, key=lambda name: self.median(part, name, measure), default=None)

    def paired_ratio(self, part: str, row: str, base: str, measure: str) -> tuple[float, float] | None:
        """Return the ratio of two rows' means, and its standard error, for samples that were taken side by side."""
        own, other = self.samples(part, row, measure), self.samples(part, base, measure)
        if len(own) < 2 or len(other) != len(own):
            return None
        error = statistics.stdev(a - b for a, b in zip(own, other, strict=True)) / len(own) ** 0.5
        return statistics.mean(own) / statistics.mean(other), error / statistics.mean(other)
