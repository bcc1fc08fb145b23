"""Notes when each step of an unchanged script ends, and which step it is."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from ft_worker.protocol.laps import Laps

_MOST_OPTIMIZERS = 4096  # there may be one for each parameter


class Stopwatch:
    take_wait: Callable[[], float] = float  # returns the time that was spent in collectives since the last call

    def __init__(self) -> None:
        self._laps: Laps | None = None  # until the launcher has sent a slot
        self._step = 0
        self._is_absolute = False
        self._stepped: set[int] = set()

    def move_to(self, laps: Laps) -> None:
        self._laps = laps

    def note(self, optimizer: object) -> None:
        """With several optimizers, a step is a round of them all."""
        key, stepped = id(optimizer), self._stepped
        if not stepped:
            count = _steps_of(optimizer)
            self._step, self._is_absolute = max(count - 1, 0), count > 0
        elif key not in stepped and len(stepped) < _MOST_OPTIMIZERS:
            stepped.add(key)
            return
        self._stepped = {key}
        self._step += 1
        if (laps := self._laps) is not None:
            if self._is_absolute:
                self._is_absolute = False
                laps.mark_as_absolute()
            laps.add(self._step, Stopwatch.take_wait())


def _steps_of(optimizer: Any) -> int:
    """Adam and its kin keep a count, which says where a script has resumed. Return 0 for one that keeps none."""
    with contextlib.suppress(Exception):  # an optimizer may keep anything
        count = next(iter(optimizer.state.values()))["step"]
        if not (getattr(count, "is_cuda", False) and sys.modules["torch"].cuda.is_current_stream_capturing()):
            return int(count)
    return 0
