"""Turns samples into Markdown: numbers, cells, and whole tables."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from benchmarks.results import Results
from benchmarks.systems import BARE_FORK, SYSTEMS

RANKED_KINDS = ("ours", "launcher", "library")  # the baseline is shown, and is never the best


class Table(NamedTuple):
    parts: Sequence[str]  # whose samples it shows
    render: Callable[[Results], str]


def number(value: float) -> str:
    """Show three digits, or all that come before the point."""
    if not value or math.isnan(value):
        return f"{value:g}"
    return f"{value:,.{min(max(2 - math.floor(math.log10(abs(value))), 0), 3)}f}"


def markdown(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        [f"| {' | '.join(head)} |", f"|{'---|' * len(head)}", *(f"| {' | '.join(each)} |" for each in rows)]
    )


def times_stuck(samples: list[float | None], separator: str) -> str:
    return f"{separator}stuck in {samples.count(None)} of {len(samples)}" * (None in samples)


def cell(results: Results, part: str, row: str, measure: str, show: Callable[[float], str] = number) -> str:
    """Return the median with its range, and how often the job got stuck."""
    samples, spread = results.samples(part, row, measure), results.spread(part, row, measure)
    text = show(spread.median) if spread else ""
    if spread and show(spread.least) != show(spread.most):
        text += f" ({show(spread.least)} to {show(spread.most)})"
    text += times_stuck(samples, "; " * bool(text))
    return text or ("" if row == BARE_FORK.name else "not run")


class Column(NamedTuple):
    part: str
    measure: str
    show: Callable[[float], str] = number


def ranking(results: Results, columns: Mapping[str, Column]) -> str:
    """Return a table with a row for each system, in which the least median of each column is bold."""
    rows = [[each.name] for each in SYSTEMS]
    for part, measure, show in columns.values():
        best = results.best(part, measure, *RANKED_KINDS)
        for row, each in zip(rows, SYSTEMS, strict=True):
            text = cell(results, part, each.name, measure, show)
            is_best = best and results.median(part, each.name, measure) == results.median(part, best, measure)
            is_best = is_best and each.kind in RANKED_KINDS and results.is_reliable(part, each.name, measure)
            row.append(f"**{text}**" if is_best else text)
    return markdown(["", *columns], [row for row in rows if any(row[1:])])
