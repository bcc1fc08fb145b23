"""Bounds a series that grows for as long as a job runs."""

from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")
_MOST = 128


def coarsened(series: list[_T], join: Callable[[_T, _T], _T | None]) -> list[_T]:
    """Once it is long, join neighbours in its older half. `join` returns None for two that must stay apart."""
    if len(series) < _MOST:
        return series
    half, older = len(series) // 4 * 2, list[_T]()
    for first, second in zip(series[:half:2], series[1:half:2], strict=True):
        older += [first, second] if (both := join(first, second)) is None else [both]
    return older + series[half:]
