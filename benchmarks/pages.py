"""Writes the tables into a page, each between the comments `<!-- bench: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Callable, Collection

from benchmarks.parts import PARTS, TABLES, real
from benchmarks.parts.recovery import KILL_PERIOD
from benchmarks.results import Results
from benchmarks.systems import RUN, SILENCE, UNCHANGED
from benchmarks.tables import Table, markdown, times_stuck

_BLOCK = re.compile(r"(<!-- bench: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str, results: Results) -> str:
    """A block whose parts have no stored samples is left as it is."""

    def fill(block: re.Match[str]) -> str:
        table = _ALL_TABLES[block[2]]
        return f"{block[1]}{table.render(results)}\n{block[3]}" if results.parts.keys() & table.parts else block[0]

    return _BLOCK.sub(fill, page)


def tables_of(parts: Collection[str], results: Results) -> list[str]:
    measured = results.parts.keys() & parts
    return [table.render(results) for table in TABLES.values() if measured.intersection(table.parts)]


def _machine(results: Results) -> str:
    machines = sorted({each["machine"] for each in results.parts.values()})
    absences = sorted({why for each in results.parts.values() for why in each["absent"].values()})
    return " ".join([f"Measured on {' or '.join(machines)}.", *(f"{why}." for why in absences)])


def _headline(results: Results) -> str:
    """The README's table of the small job."""

    def row(title: str, part: str, measure: str, show: Callable[[float], str], pick: Callable = min) -> list[str]:
        def cell(name: str) -> str:
            return show(results.median(part, name, measure)) + times_stuck(results.samples(part, name, measure), "; ")

        peers = [results.best(part, measure, kind, pick=pick) for kind in ("launcher", "library")]
        theirs = [f"{cell(each)}, {each}" if each else "none got there each time" for each in peers]
        return [title, cell(UNCHANGED.name), cell(RUN.name), *theirs]

    def seconds(value: float) -> str:
        return f"{value:.{2 if value < 1 else 1}f} s"

    rows = [
        row("From a kill until all ranks train", "kills", "kill", seconds),
        row("Steps redone", "kills", "redone", "{:.0f}".format),
        row(f"From a freeze until training goes on, with a limit of {SILENCE} s", "freezes", "freeze", seconds),
        row("The same for a lost node", "lost-node", "node", seconds),
        row(f"Goodput with a kill every {KILL_PERIOD} s", "goodput", "goodput", "{:.1%}".format, max),
        row("First start", "starts", "start", seconds),
    ]
    return markdown(["", "Unchanged script", "With `Run`", "Best other launcher", "Best other library"], rows)


_ALL_TABLES = TABLES | {
    "machine": Table(list(PARTS), _machine),
    "real_headline": real.HEADLINE,
    "headline": Table(["kills"], _headline),
}
