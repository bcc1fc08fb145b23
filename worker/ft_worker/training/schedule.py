"""When a checkpoint is due, and how it is labelled."""

import math
import time
from typing import Any, Literal

from ft_worker.checkpoint.retention import Retention
from ft_worker.protocol.durations import parse_duration


class Schedule:
    def __init__(
        self,
        save_every: int | str | None,
        keep: int,
        keep_best: int = 0,
        best: Literal["min", "max"] = "min",
        keep_every: int | None = None,
    ) -> None:
        """Raise ValueError for an argument of `Run` that makes no sense."""
        if best not in ("min", "max"):
            raise ValueError(f'best is {best!r}, and must be "min" or "max"')
        self.retention = Retention(_count("keep", keep, 1), _count("keep_best", keep_best, 0), best)
        self._keep_every = 0 if keep_every is None else _count("keep_every", keep_every, 1)
        self._every_steps, self._every_seconds = _interval(save_every)
        self.begin(0, 0.0)

    def begin(self, saved_step: int, seconds_ago: float) -> None:
        self.saved_at = time.monotonic() - seconds_ago
        self.has_deferred = False
        self._saved_step = saved_step
        self._metric: float | None = None

    def is_due(self, step: int) -> bool:
        return (
            self.has_deferred or self._has_passed(self._every_steps, step) or self._has_passed(self._keep_every, step)
        )

    def is_due_by_clock(self) -> bool:
        return time.monotonic() - self.saved_at >= self._every_seconds

    def defer(self, metric: float | None) -> None:
        self.has_deferred, self._metric = True, metric

    def labels_for(self, step: int, metric: float | None) -> dict[str, Any]:
        """Note that `step` is being saved, and return what its manifest says of it."""
        metric = self._metric if metric is None else metric
        labels = {"metric": metric if metric is not None and math.isfinite(metric) else None}
        is_permanent = self._has_passed(self._keep_every, step)
        self.begin(step, 0.0)
        return labels | {"is_permanent": is_permanent}

    def _has_passed(self, every: int, step: int) -> bool:
        return bool(every) and step // every > self._saved_step // every


def _count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} is {value!r}, and must be a count of at least {least}")
    return value


def _interval(save_every: int | str | None) -> tuple[int, float]:
    """Return the steps between saves, or 0, and the seconds between saves, or infinity."""
    if save_every is None:
        return 0, math.inf
    if isinstance(save_every, int) and not isinstance(save_every, bool) and save_every > 0:
        return save_every, math.inf
    if isinstance(save_every, str) and save_every.strip()[-1:].isalpha():
        return 0, parse_duration(save_every)
    raise ValueError(
        f"save_every is {save_every!r}, and must be a count of steps, such as 500, or a duration with a unit, "
        'such as "10m"'
    )
