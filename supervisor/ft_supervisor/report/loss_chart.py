"""The page's chart of the loss over the steps, with what each rollback has abandoned beside what took its place."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from markupsafe import Markup

from ft_supervisor.report.charts import FOOT, RIGHT, WIDTH, chart, rollback_mark, round_up
from ft_supervisor.report.losses import Point, coarsened
from ft_supervisor.report.markup import tag
from ft_supervisor.report.model import Report

_LEFT, _TOP, _BOTTOM = 64, 34.0, 214.0
_MAX_ROLLBACKS = 100  # the latest
_HEADROOM = 1.0  # above the kept means, as a share of their range. A spike beyond it would flatten the curve


@dataclass(frozen=True)
class _Plane:
    steps: range
    levels: list[float]

    def x(self, step: int) -> float:
        return _LEFT + (step - self.steps.start) / (self.steps.stop - self.steps.start) * (WIDTH - _LEFT - RIGHT)

    def y(self, loss: float) -> float:
        share = (loss - self.levels[0]) / (self.levels[-1] - self.levels[0])
        return _BOTTOM - min(max(share, 0.0), 1.0) * (_BOTTOM - _TOP)

    def grid(self) -> Iterator[Markup]:
        for level in self.levels:
            yield tag("line", x1=_LEFT, x2=WIDTH - RIGHT, y1=self.y(level), y2=self.y(level), class_="grid")
            yield tag("text", f"{level:g}", x=_LEFT - 10, y=self.y(level) + 4, text_anchor="end")
        for step in range(self.steps.start, self.steps.stop + 1, self.steps.step):
            x = self.x(step)
            yield tag("line", x1=x, x2=x, y1=_TOP, y2=_BOTTOM + 4, class_="grid")
            yield tag("text", f"{step:,}", x=x, y=_BOTTOM + 17, text_anchor="end" if x > WIDTH - 30 else "middle")

    def line(self, points: Sequence[Point], kind: str) -> Markup:
        corners = [f"{self.x(each.step):.1f} {self.y(each.mean):.1f}" for each in points if each.mean is not None]
        return tag("path", d=f"M{'L'.join(corners)}h0" if corners else "", class_=kind)

    def band(self, points: Sequence[Point]) -> Markup:
        boxes = (
            f"M{self.x(each.first_step - 1):.1f} {self.y(each.mean):.1f}H{self.x(each.step):.1f}"
            f"V{self.y(each.highest):.1f}H{self.x(each.first_step - 1):.1f}Z"
            for each in points
            if each.mean is not None and each.highest is not None and each.highest > each.mean
        )
        return tag("path", d="".join(boxes), class_="band")


def draw(report: Report) -> str:
    """Return "" if no finite loss is known."""
    kept, rollbacks = coarsened(report.losses, WIDTH // 2), list(report.rollbacks.latest(_MAX_ROLLBACKS))
    every = [*kept, *(point for _, each in rollbacks for point in each.losses)]
    if not (means := _means(kept) or _means(every)):
        return ""
    steps = [step for _, each in rollbacks for step in (each.from_step, each.to_step)]
    steps += [step for each in every for step in (each.first_step, each.step)]
    peak = max(each for point in every for each in (point.mean, point.highest) if each is not None)
    peak = min(peak, max(means) + _HEADROOM * (max(means) - min(means) or abs(means[0])))
    plane = _Plane(_ticks(min(steps), max(steps)), _levels(min(means + _means(every)), peak))

    shapes = [*plane.grid(), plane.band(kept), plane.line(kept, "median")]
    not_finite = [each.step for each in every if each.highest is None]
    marks = {round(plane.x(each.to_step) / 4): (number, each) for number, each in rollbacks}
    for _, each in rollbacks:
        fork = kept[: bisect.bisect_right(kept, each.to_step, key=attrgetter("step"))][-1:]
        shapes.append(plane.line([*fork, *each.losses], "abandoned"))
        not_finite += [each.from_step] * (each.cause == "non_finite")  # though rank 0's loss may have been finite
    for number, each in marks.values():
        x = plane.x(each.to_step)
        shapes += [tag("line", x1=x, x2=x, y1=12, y2=_BOTTOM, class_="went-back"), rollback_mark(number, each, x, 12)]
    crosses = (f"M{x - 4} {_TOP - 4:g}l8 8m0 -8l-8 8" for x in sorted({round(plane.x(each)) for each in not_finite}))
    return chart("loss", "Loss", _BOTTOM + FOOT, [*shapes, tag("path", d="".join(crosses), class_="not-finite")])


def _means(points: Sequence[Point]) -> list[float]:
    return [each.mean for each in points if each.mean is not None]


def _ticks(first: int, last: int) -> range:
    """Return the first tick, the axis's end, and the ticks' distance."""
    pitch = int(round_up(max((last - first) / 10, 1)))
    start = first // pitch * pitch
    return range(start, max(last, start + 1), pitch)


def _levels(low: float, high: float) -> list[float]:
    pitch = round_up(max(high - low, abs(low) * 1e-3, 1e-30) / 4)
    first = math.floor(low / pitch)
    return [pitch * each for each in range(first, max(math.ceil(high / pitch), first + 1) + 1)]
