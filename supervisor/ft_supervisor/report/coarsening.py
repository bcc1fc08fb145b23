"""Bounds a series that grows for as long as a job runs."""

from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def coarsened(series: list[_T], join: Callable[[_T, _T], _T], most: int) -> list[_T]:
    """While it is long, join neighbours in its older half."""
    while len(series) >= most:
        half = len(series) // 4 * 2
        series = [*map(join, series[:half:2], series[1:half:2]), *series[half:]]
    return series
