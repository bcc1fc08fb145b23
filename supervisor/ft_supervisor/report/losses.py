"""The loss over the steps, as far as no restart or rollback has undone them. It holds a bounded number of points."""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from ft_supervisor.events import schema

_MAX_POINTS, _KEPT_IN_DETAIL = 2048, 512


@dataclass(frozen=True)
class Point:
    """The loss in a stretch of steps."""

    first_step: int
    step: int  # the last
    mean: float | None  # of the finite losses. None if there were none
    highest: float | None  # None if any loss was not finite


class Curve:
    def __init__(self) -> None:
        self.points: list[Point] = []

    def extend(self, points: Iterable[Point]) -> None:
        """A step that comes again takes the place of all from there on."""
        for each in points:
            self.cut_after(each.first_step - 1)
            self.points.append(each)
            if len(self.points) > _MAX_POINTS:
                self.points[:-_KEPT_IN_DETAIL] = coarsened(self.points[:-_KEPT_IN_DETAIL], _MAX_POINTS // 2)

    def cut_after(self, step: int) -> list[Point]:
        """Remove and return the points that end after this step."""
        at = bisect.bisect_right(self.points, step, key=attrgetter("step"))
        later, self.points[at:] = self.points[at:], []
        return later


def points_in(event: schema.Losses) -> Iterator[Point]:
    first = event.first_step
    for step, mean, highest in zip(event.steps, event.means, event.highest, strict=False):
        yield Point(min(first, step), step, _usable(mean), _usable(highest))
        first = step + 1


def coarsened(points: Sequence[Point], count: int) -> list[Point]:
    """Return at most `count` points, of about equal length."""
    groups: dict[int, list[Point]] = {}
    for each in points:
        place = (each.step - points[0].step) * count // (points[-1].step - points[0].step + 1)
        groups.setdefault(place, []).append(each)
    return [_joined(each) for each in groups.values()]


def _joined(points: Sequence[Point]) -> Point:
    finite = [(each.step - each.first_step + 1, each.mean) for each in points if each.mean is not None]
    mean = sum(steps * loss for steps, loss in finite) / sum(steps for steps, _ in finite) if finite else None
    highest = [each.highest for each in points if each.highest is not None]
    return Point(points[0].first_step, points[-1].step, mean, max(highest) if len(highest) == len(points) else None)


def _usable(loss: float | None) -> float | None:
    """A loss beyond the range of float32 counts as infinite, so that sums of them stay finite."""
    return loss if loss is not None and math.fabs(loss) < 2.0**128 else None
