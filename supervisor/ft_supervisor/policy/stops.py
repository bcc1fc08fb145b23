"""Fits a stop into the time that there is: how early it begins, how long it waits, and which save it finishes."""

import math
from typing import NamedTuple

_SLOW_DISK = 100e6  # bytes a second
_SAVE_OVERHEAD = 3.0
_BEYOND_THE_GRACE = 30.0  # seconds of the margin that are for the launcher's own save and the requeue
_LEEWAY = 1.2  # a save may take this much longer than it is expected to


class Pace(NamedTuple):
    """How long things take in this job, in seconds. Zero is unknown."""

    save: float = 0.0
    step: float = 0.0  # the longest time between two boundaries, so with validation and a framework's own checkpoints
    bytes_in_memory: int = 0

    @property
    def expected_save(self) -> float:
        return self.save or self.bytes_in_memory / _SLOW_DISK


def least_margin(grace: float) -> float:
    return grace + _BEYOND_THE_GRACE


def margin(grace: float, limit: float, pace: Pace, has_trained: bool) -> float:
    """Return how long before its time limit a job stops: time for a step, a save that is under way, and the last one.

    It keeps half of the limit for training, or a short job would be requeued again and again without a step. Only steps
    that one more save would not get to disk otherwise take more.
    """
    wanted = least_margin(grace) + pace.step + 2 * pace.expected_save
    return max(min(wanted, limit / 2), _LEEWAY * pace.save * has_trained)


def longest_wait_for_boundary(grace: float, pace: Pace) -> float:
    """It applies where the time is known to be there. A rank that takes longer is probably hung."""
    return grace + 2 * pace.step


def longest_stall(grace: float, pace: Pace) -> float:
    """Return how long a save may show no progress and still count as alive. It does not show all of its work."""
    return 1.5 * max(grace, pace.save)


def time_to_save(available: float, pace: Pace, is_final: bool) -> float:
    """Return the end of the `available` time that is kept for the rescue and for the launcher's own save.

    The ranks get at least half to reach a boundary, unless no more time will come and only an earlier start fits.
    """
    guess = 2 * pace.save or pace.expected_save or available
    kept, needed = min(_SAVE_OVERHEAD + guess, available / 2), _SAVE_OVERHEAD + pace.save
    return max(kept, needed) if is_final and pace.save and needed < available else kept


def should_abandon(seconds: float, done: float, pace: Pace, time_left: float, grace: float) -> bool:
    """Say whether a stop drops a save of an earlier step, of which the part `done` has taken `seconds`.

    `time_left` is infinite if it is not known. Whoever has sent the signal may then allow just the grace period.
    """
    whole = max(pace.save, seconds / done if done else seconds)
    rest = whole - seconds
    if _LEEWAY * whole > time_left or (time_left == math.inf and done and rest <= grace < whole):
        return False  # only the one that is under way may fit
    return done < 0.5 or seconds < rest or _LEEWAY * (rest + whole) > time_left
