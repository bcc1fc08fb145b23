"""The stored samples, and the figures that follow from them."""

import statistics
from typing import Any, NamedTuple

from contest.contenders import EVERYONE


class Spread(NamedTuple):
    median: float
    least: float
    most: float


class Results:
    def __init__(self, parts: dict[str, Any]) -> None:
        self._parts = parts
        self.machine = " or ".join(sorted({each["machine"] for each in parts.values()}))
        self.absent = {name: why for each in parts.values() for name, why in each["absent"].items()}

    def samples(self, part: str, name: str, measure: str) -> list[float | None]:
        return self._parts.get(part, {}).get("samples", {}).get(name, {}).get(measure, [])

    def spread(self, part: str, name: str, measure: str) -> Spread | None:
        """Of the tries that got there."""
        values = [each for each in self.samples(part, name, measure) if each is not None]
        return Spread(statistics.median(values), min(values), max(values)) if values else None

    def median(self, part: str, name: str, measure: str) -> float:
        """Return NaN for what has not been measured."""
        spread = self.spread(part, name, measure)
        return spread.median if spread else float("nan")

    def is_sound(self, part: str, name: str, measure: str) -> bool:
        """Whether it has tried, and got there each time."""
        samples = self.samples(part, name, measure)
        return bool(samples) and None not in samples

    def best(self, part: str, measure: str, *kinds: str, pick=min) -> str | None:
        names = [each.name for each in EVERYONE if each.kind in kinds and self.is_sound(part, each.name, measure)]
        return pick(names, key=lambda name: self.median(part, name, measure), default=None)

    def step_ratio(self, name: str, base: str, model: str) -> tuple[float, float] | None:
        """Return the ratio of mean step times, and its standard error, from the jobs that ran side by side."""
        own, other = self.samples("steps", name, model), self.samples("steps", base, model)
        if not own or not other:
            return None
        error = statistics.stdev(a - b for a, b in zip(own, other, strict=True)) / len(own) ** 0.5
        return statistics.mean(own) / statistics.mean(other), error / statistics.mean(other)
