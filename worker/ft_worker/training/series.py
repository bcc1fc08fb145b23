"""Says whether a value is a spike, by the values before it alone.

The *level* is the median of the latest values. A spike rises above the level by more than `threshold` times the
*usual rise*. That is the largest of three amounts, each of which a healthy training has been seen to need:

- the furthest that earlier values have strayed from their level, fading as the training gets older;
- a multiple of the typical change from one step to the next, which stands in for that while values are few;
- a part of the size of the levels so far, since a series that is smooth, or near zero, has no scale of its own.

Positive values that change by large factors, as the losses of small batches do, have a long tail. Among those a spike
must stand out on a logarithmic scale too.
"""

import itertools
import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

_WINDOW = 16  # values
_FEWEST, _FEW = 4, 16  # values: with which any is judged, and with which their typical change counts double
_HIGHEST_EXPONENT = 100.0
_LOSS_PART = 1 / 15  # with the default threshold, a loss must rise by a fifth of its highest level


class Series(NamedTuple):
    """It is stored with the state."""

    latest: tuple[float, ...] = ()
    seen: int = 0
    strayed: float = 0.0
    peak: float = 0.0  # the highest level, or zero

    @property
    def level(self) -> float:
        return statistics.median(self.latest)

    def loss_limit(self, threshold: float) -> float:
        return self._limit(threshold, _LOSS_PART)

    def norm_limit(self, threshold: float) -> float:
        """A healthy gradient's norm is often several times its level."""
        return self._limit(threshold, 1.0)

    def with_value(self, value: float) -> "Series":
        """One that is not finite is left out. A `GradScaler` may have skipped its step."""
        if not math.isfinite(value):
            return self
        after = self._replace(latest=(*self.latest, value)[-_WINDOW:], seen=self.seen + 1)
        if after.seen < _FEWEST:
            return after
        # The middle value, so that a spike which takes some steps to build up does not raise its own limit.
        level, middle = after.level, after.latest[len(after.latest) // 2]
        faded = self.strayed * math.sqrt(self.seen / after.seen)
        return after._replace(strayed=max(faded, abs(middle - level)), peak=max(self.peak, level))

    def _limit(self, threshold: float, part: float) -> float:
        if self.seen < _FEWEST:
            return math.inf
        level, doubt = self.level, 1 + _FEW / self.seen
        usual = max(self.strayed, 2 * doubt * _typical_change(self.latest), part * (self.peak - min(level, 0)))
        limit = level + threshold * usual if usual else math.inf
        if min(self.latest) > 0:
            exponent = threshold * 1.5 * _typical_change(map(math.log, self.latest))
            limit = max(limit, level * math.exp(min(exponent, _HIGHEST_EXPONENT)))
        return limit


def _typical_change(values: Iterable[float]) -> float:
    return statistics.median(abs(after - before) for before, after in itertools.pairwise(values))
