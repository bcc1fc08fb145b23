"""One node's steps in one attempt, in a size that does not grow with them."""

from typing import NamedTuple


class Stretch(NamedTuple):
    """Steps in a row. An attempt's first step has no known start, and so no `seconds`."""

    ended: float
    step: int  # the last of them
    steps: int
    seconds: float | None
    median: float
    longest: float
    paused: float
    counted_by: str


class Series:
    """Once it has `most` stretches, the older ones are joined into some of equal length."""

    def __init__(self, most: int) -> None:
        self.stretches: list[Stretch] = []
        self.logged = 0
        self._most = most

    def append(self, stretch: Stretch) -> None:
        self.stretches.append(stretch)
        self.logged += 1
        if len(self.stretches) >= self._most:
            self._coarsen(self._most // 4)

    def _coarsen(self, count: int) -> None:
        first, *older = self.stretches[:-count]
        longest = sum(each.steps for each in older) / count
        joined, ended = [first], first.ended
        for each in older:
            if (stretch := each).seconds is None:  # another count begins, as in a sweep
                gap = max(each.ended - ended, 0.0)
                stretch = each._replace(seconds=gap, paused=gap)
            ended = each.ended
            if len(joined) > 1 and joined[-1].steps + stretch.steps <= longest:
                stretch = _joined(joined.pop(), stretch)
            joined.append(stretch)
        self.stretches[:-count] = joined


def _joined(first: Stretch, second: Stretch) -> Stretch:
    return second._replace(
        steps=first.steps + second.steps,
        seconds=(first.seconds or 0.0) + (second.seconds or 0.0),
        median=first.median if first.steps >= second.steps and first.median else second.median or first.median,
        longest=max(first.longest, second.longest),
        paused=first.paused + second.paused,
    )
