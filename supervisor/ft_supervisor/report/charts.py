"""The page's two charts over time, as SVG. However long the run, they draw about one shape for a pixel."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from markupsafe import Markup

from ft_supervisor.report import phrases
from ft_supervisor.report.builder import MAX_CHART_ROWS, Bar, ChartData, ReportData
from ft_supervisor.report.markup import tag
from ft_supervisor.report.model import RollbackEntry
from ft_supervisor.report.timeline import USES

WIDTH, RIGHT = 1040, 12
_HEAD, FOOT = 24, 24
_PLOT = 130
_TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_PRIORITY = {"detection": 3, "restart": 2, "redone": 1}  # decides which use is drawn where a pixel holds several


@dataclass(frozen=True)
class _Axis:
    start: float
    seconds: float
    left: int  # the room for the rows' names

    def x(self, time: float) -> float:
        return self.left + min(max((time - self.start) / self.seconds, 0.0), 1.0) * (WIDTH - self.left - RIGHT)

    def grid(self, top: float, bottom: float) -> Iterator[Markup]:
        pitch = next((each for each in _TICKS if self.seconds / each <= 10), 86400 * math.ceil(self.seconds / 864000))
        size, unit = next(each for each in ((86400, "d"), (3600, "h"), (60, "min"), (0, "s")) if pitch >= each[0])
        for index in range(int(self.seconds / pitch) + 1):
            x = self.x(self.start + index * pitch)
            yield tag("line", x1=x, x2=x, y1=top, y2=bottom + 4, class_="grid")
            label, anchor = f"{index * pitch / (size or 1):g} {unit}", "end" if x > WIDTH - 30 else "middle"
            yield tag("text", label, x=x, y=bottom + 17, text_anchor=anchor)


def timeline(data: ReportData) -> Markup:
    """A row for each rank, or in a large job for each group of them."""
    axis, report, size = _axis(data), data.report, data.charts.ranks
    group = math.ceil(size / MAX_CHART_ROWS)
    rows = math.ceil(size / group)
    pitch = 26.0 if rows <= 8 else 15.0
    bottom = _HEAD + rows * pitch

    def middle(rank: int) -> float:
        return _HEAD + (min(max(rank, 0) // group, rows - 1) + 0.5) * pitch

    shapes = list(axis.grid(_HEAD, bottom))
    for span in _visible(data.charts.bars, axis):
        x, height = axis.x(span.start), math.ceil((size if span.ranks is None else span.ranks) / group) * pitch
        title = tag("title", f"{USES[span.use]}: {phrases.duration(span.end - span.start)}")
        width = max(axis.x(span.end) - x, 1.0)
        shapes.append(tag("rect", title, x=x, y=_HEAD, width=width, height=height, class_=span.use))
    for row in range(rows):
        ranks, y = range(row * group, min((row + 1) * group, size)), _HEAD + row * pitch
        shapes.append(tag("line", x1=axis.left, x2=WIDTH - RIGHT + 1, y1=y, y2=y, class_="gap"))
        label = _row_label(ranks, data.charts, len(report.nodes) > 1)
        shapes.append(tag("text", label, x=axis.left - 10, y=y + pitch / 2 + 4, text_anchor="end"))
    shapes += _attempt_labels(data, axis, bottom)
    stragglers = {
        (int(axis.x(each.time)), int(axis.x(each.until)), middle(each.rank)): each for each in report.stragglers
    }
    for slow in stragglers.values():
        x, y, title = axis.x(slow.time), middle(slow.rank), tag("title", phrases.straggler(slow))
        width = max(axis.x(slow.until) - x, 4.0)
        shapes.append(tag("rect", title, x=x, y=y - 3, width=width, height=6, rx=3, class_="straggler"))
    marks = {}
    for number, fault in enumerate(report.faults, 1):
        rank = min(fault.lost_ranks, default=0) if fault.rank is None else fault.rank
        marks[round(axis.x(fault.time) / 4), middle(rank)] = number, fault.time, fault.description
    for (_, y), (number, time, description) in marks.items():
        x, title = axis.x(time), tag("title", description)
        dot = tag("circle", cx=x, cy=y, r=9), tag("text", str(number % 100), x=x, y=y + 4, text_anchor="middle")
        shapes.append(tag("a", title, *dot, href=f"#fault-{number}", class_="mark"))
    went_back = {round(axis.x(each.time) / 4): (number, each) for number, each in enumerate(report.rollbacks, 1)}
    shapes += [
        rollback_mark(number, each, axis.x(each.time), middle(each.rank or 0)) for number, each in went_back.values()
    ]
    return chart("timeline", "Ranks and attempts over time", bottom + FOOT, shapes)


def step_times(data: ReportData) -> Markup:
    """The median of each stretch of steps as a line, and a band up to the longest."""
    axis = _axis(data)
    # By pixel: where it begins and ends, the median, the longest, and whether it continues the one before.
    columns: dict[int, tuple[float, float, float, float, bool]] = {}
    for each, is_joined in data.charts.stretches:
        left, right = axis.x(each.ended - (each.seconds or 0.0)), axis.x(each.ended)
        left, _, _, longest, was_joined = columns.get(int(right), (left, 0, 0, 0.0, is_joined))
        columns[int(right)] = left, right, each.median, max(longest, each.longest), was_joined
    if not columns:
        return tag("p", "No steps were seen.", class_="note")
    medians = sorted(each[2] for each in columns.values())
    highest = min(max(each[3] for each in columns.values()), 2 * medians[len(medians) * 9 // 10])
    pitch = round_up(max(highest, 1e-6) / 4)
    lines = math.ceil(highest / pitch) or 1
    top, bottom = 8.0, 8.0 + _PLOT

    def y(seconds: float) -> float:
        return bottom - min(seconds / (pitch * lines), 1.0) * _PLOT

    shapes = list(axis.grid(top, bottom))
    for level in (pitch * index for index in range(lines + 1)):
        label = f"{level * 1000:g} ms" if pitch * lines < 1 else f"{level:g} s"
        shapes.append(tag("line", x1=axis.left, x2=WIDTH - RIGHT, y1=y(level), y2=y(level), class_="grid"))
        shapes.append(tag("text", label, x=axis.left - 10, y=y(level) + 4, text_anchor="end"))
    band, line = list[str](), list[str]()
    for left, right, median, longest, is_joined in columns.values():
        band.append(f"M{left:.1f} {y(median):.1f}H{right:.1f}V{y(longest):.1f}H{left:.1f}Z")
        line.append(f"{'L' if is_joined and line else 'M'}{left:.1f} {y(median):.1f}H{right:.1f}")
    shapes += [tag("path", d="".join(band), class_="band"), tag("path", d="".join(line), class_="median")]
    for x in {round(axis.x(fault.time)) for fault in data.report.faults}:
        shapes.append(tag("line", x1=x, x2=x, y1=top, y2=bottom, class_="fault"))
    return chart("step-times", "Step times", bottom + FOOT, shapes)


def rollback_mark(number: int, entry: RollbackEntry, x: float, y: float) -> Markup:
    dot = tag("circle", cx=x, cy=y, r=9), tag("text", str(number % 100), x=x, y=y + 4, text_anchor="middle")
    return tag("a", tag("title", phrases.rollback(entry)), *dot, href=f"#rollback-{number}", class_="mark back")


def _axis(data: ReportData) -> _Axis:
    is_small = len(data.report.nodes) < 2 and data.charts.ranks <= MAX_CHART_ROWS
    return _Axis(data.report.started, max(data.report.wall_time, 0.001), 64 if is_small else 150)


def chart(name: str, label: str, height: float, shapes: list[Markup]) -> Markup:
    return tag("svg", shapes, id=name, viewBox=f"0 0 {WIDTH} {height:g}", role="img", aria_label=label)


def _visible(bars: Iterable[Bar], axis: _Axis) -> list[Bar]:
    """Keep one of those that begin and end in the same pixel. Widest first."""
    by_pixels: dict[tuple[int, int], Bar] = {}
    for each in bars:
        pixels = int(axis.x(each.start)), int(axis.x(each.end))
        if _PRIORITY.get(each.use, 0) >= _PRIORITY.get(by_pixels.get(pixels, each).use, 0):
            by_pixels[pixels] = each
    return sorted(by_pixels.values(), key=lambda each: each.start - each.end)


def _row_label(ranks: range, charts: ChartData, names_nodes: bool) -> str:
    if len(ranks) > 1:
        return f"ranks {ranks[0]} to {ranks[-1]}"
    nodes = charts.nodes_of.get(ranks[0], set())
    node = f"{len(nodes)} nodes" if len(nodes) > 1 else next(iter(nodes), "")
    node = node if len(node) <= 11 else f"…{node[-10:]}"
    return f"{node} · " * (names_nodes and bool(node)) + f"rank {ranks[0]}"


def _attempt_labels(data: ReportData, axis: _Axis, bottom: float) -> Iterator[Markup]:
    """Each attempt has a tick, and as much of a name as there is room for."""
    starts = {round(axis.x(each.time)): each for each in data.charts.starts}
    for (x, (_, launch, number, nodes)), end in zip(starts.items(), [*list(starts)[1:], WIDTH], strict=False):
        name = f"attempt {number}"
        full = f"launch {launch}, {name}" if data.report.launches > 1 and number == 0 else name
        label = next((each for each in (full, name, str(number)) if 6.8 * len(each) + 8 <= end - x), "")
        yield tag("line", x1=x, x2=x, y1=4, y2=bottom if label else _HEAD, class_="attempt")
        yield tag("text", label, tag("title", f"{name}, on {nodes}"), x=x + 5, y=15)


def round_up(value: float) -> float:
    power: float = 10.0 ** math.floor(math.log10(value))
    return next(each * power for each in (1, 2, 5, 10, 20) if each * power >= value)
