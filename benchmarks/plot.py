"""The picture of recovery from a kill: for each system, and as ranks and state grow."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.parts.real import DDP_SIZES
from benchmarks.parts.recovery import GROWTH_SYSTEMS, RANKS
from benchmarks.results import Results, Spread
from benchmarks.systems import BARE_FORK, RUN, SYSTEMS, UNCHANGED, System


def draw(results: Results, path: Path) -> None:
    figure = Figure((13, 4.1), layout="constrained")
    left, middle, right = figure.subplots(1, 3, width_ratios=(1.1, 1, 1))
    for row, each in enumerate(SYSTEMS):
        if spread := results.spread("kills", each.name, "kill"):
            left.errorbar(spread.median, row, xerr=_errors([spread]), fmt="o", color=_colour(each))
            left.annotate(f"{spread.median:.2g}", (spread.most, row), (7, -3.5), textcoords="offset points")
    left.set_yticks(range(len(SYSTEMS)), [each.name for each in SYSTEMS])
    left.set(xscale="log", xlabel="seconds", title="From a kill until all ranks train")
    left.xaxis.set_major_formatter("{x:g}")
    left.margins(0.15, 0.07)
    left.invert_yaxis()
    _growth(middle, results, {count: ("ranks", f"kill {count}") for count in RANKS}, "ranks")
    _growth(right, results, {size: (part, "kill") for size, part in DDP_SIZES.items()}, "MB of state")
    right.set(ylabel="seconds, less one step")
    figure.legend(
        *middle.get_legend_handles_labels(), frameon=False, loc="outside lower right", ncols=len(GROWTH_SYSTEMS)
    )
    for axes in (left, middle, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100, metadata={"Software": None})


def _growth(axes: Axes, results: Results, measures: dict[int, tuple[str, str]], unit: str) -> None:
    """`measures` has the part and the measure of each size."""
    sizes = list(measures)
    for each in GROWTH_SYSTEMS:
        found = {size: results.spread(part, each.name, measure) for size, (part, measure) in measures.items()}
        spreads = {size: spread for size, spread in found.items() if spread}
        medians = [spread.median for spread in spreads.values()]
        axes.errorbar(list(spreads), medians, _errors(spreads.values()), fmt="o-", color=_colour(each), label=each.name)
    axes.update_datalim([(sizes[0], 1), (sizes[-1], 1)])  # a log scale needs a point, also before this part has run
    axes.set(xscale="log", yscale="log", xlabel=unit, ylabel="seconds", title=f"With more {unit.split()[-1]}")
    axes.set_xticks(sizes, map(str, sizes), fontsize=8)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter("{x:g}")


def _errors(spreads: Sequence[Spread]) -> list[list[float]]:
    return [[each.median - each.least for each in spreads], [each.most - each.median for each in spreads]]


def _colour(system: System) -> str:
    return {UNCHANGED: "#56b4e9", RUN: "#0050a0", BARE_FORK: "#777777"}.get(system, "#d55e00")
