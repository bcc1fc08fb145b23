"""The report as one HTML page. It has no script, and loads nothing."""

from importlib import resources

from markupsafe import Markup

from ft_supervisor.report import charts, loss_chart, phrases
from ft_supervisor.report.builder import ReportData
from ft_supervisor.report.markup import tag
from ft_supervisor.report.model import FaultEntry, Report, RollbackEntry, Totals
from ft_supervisor.report.starts import STAGES, StartEntry
from ft_supervisor.report.timeline import USES
from ft_supervisor.text import clock

_HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""


def render(data: ReportData, is_running: bool) -> str:
    report, totals = data.report, data.totals
    stragglers, changes, warnings = phrases.lists(report)
    style = resources.files("ft_supervisor.report").joinpath("page.css").read_text()
    head = tag("head", Markup(_HEAD), tag("title", f"Run {report.run}"), tag("style", Markup(style)))
    body = tag(
        "main",
        tag("h1", f"Run {report.run}"),
        tag("p", f"From {clock(report.started)}: {phrases.extent(report)}. ", phrases.outcome(report, is_running)),
        [tag("p", unread)] if (unread := phrases.unread(report)) else [],
        _figures(report, totals),
        _section("Where the time went", *_uses(report, totals)),
        _section(
            "Ranks and attempts",
            charts.timeline(data),
            tag("h2", "Step times ", tag("small", "the median, and a band up to the longest")),
            charts.step_times(data),
        ),
        _loss(report),
        _section(_title("Faults", len(report.faults)), _faults(report, totals)),
        _rollbacks(report),
        _list(*phrases.skips(report)),
        [_start(start, report)] if (start := phrases.start_in_detail(report)) else [],
        _list(phrases.restarts_title(report), phrases.restarts(report)),
        _list(_title("Stragglers", len(report.stragglers)), stragglers, tag("i", class_="straggler")),
        _list(_title("Changes of nodes", len(report.changes)), changes),
        _list(*phrases.requested_restarts(report)),
        _list(*phrases.retunings(report)),
        _list(phrases.warnings_title(report), warnings),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _section(title: str, *content: Markup) -> Markup:
    return tag("section", tag("h2", title), *content)


def _title(name: str, number: int) -> str:
    return name + f": the latest {phrases.MAX_LISTED:,} of {number:,}" * (number > phrases.MAX_LISTED)


def _figures(report: Report, totals: Totals) -> Markup:
    went_back = {f"in {phrases.count(totals.rollbacks, 'rollback')}": phrases.duration(totals.rollback_cost)}
    figures = {
        "goodput": "unknown" if report.goodput is None else f"{report.goodput:.1%}",
        "wall time": phrases.duration(report.wall_time),
        "fault" if len(report.faults) == 1 else "faults": f"{len(report.faults):,}",
        "lost to faults": phrases.duration(totals.detection + totals.restart + totals.redone),
        **(went_back if totals.rollbacks else {}),
        "steps": "unknown" if report.step is None else f"{report.step:,}",
        "a step": "unknown" if report.step_time is None else phrases.duration(report.step_time),
    }
    return tag("div", (tag("div", tag("b", value), name) for name, value in figures.items()), class_="figures")


def _uses(report: Report, totals: Totals) -> list[Markup]:
    shares = {use: seconds / report.wall_time for use, seconds in report.seconds.items() if seconds}
    bar = (tag("i", class_=use, style=f"flex-grow:{share * 1000:.2f}") for use, share in shares.items())
    legend = (
        tag(
            "li", tag("i", class_=use), USES[use], tag("span", f"{phrases.duration(report.seconds[use])} · {share:.1%}")
        )
        for use, share in shares.items()
    )
    notes = [tag("p", caveat, class_="note")] if (caveat := phrases.caveat(totals)) else []
    return [tag("div", bar, class_="bar"), tag("ul", legend, class_="legend"), *notes]


def _faults(report: Report, totals: Totals) -> Markup:
    if not report.faults:
        return tag("p", "None.", class_="note")
    costs = (tag("th", each, class_="time") for each in ("Detection", "Restart", "Redone", "Cost"))
    head = tag("tr", tag("th"), tag("th", "What happened"), costs)
    rows = (_fault(number, fault, report) for number, fault in report.faults.latest(phrases.MAX_LISTED))
    notes = [tag("p", culprits, class_="warning")] if (culprits := phrases.repeat_culprits(totals)) else []
    return tag("div", notes, tag("table", tag("thead", head), tag("tbody", rows)))


def _fault(number: int, fault: FaultEntry, report: Report) -> Markup:
    where = phrases.which_attempt(fault, report)
    resumed = f" · resumed from {fault.resumed_from}" if fault.resumed_from else ""
    details = tag(
        "td",
        tag("b", fault.diagnosis.replace("_", " "), class_="cause"),
        fault.description,
        tag("small", f"{clock(fault.time)} · {where}{resumed}"),
        [tag("details", tag("summary", "Stack"), tag("pre", fault.stack))] if fault.stack else [],
    )
    steps = "? steps" if fault.steps_redone is None else phrases.steps_redone(fault)
    return tag(
        "tr",
        tag("td", tag("span", str(number), class_="number")),
        details,
        tag("td", phrases.duration(fault.detection), class_="time"),
        tag("td", phrases.duration(fault.restart), class_="time"),
        tag("td", phrases.duration(fault.redone), tag("small", steps), class_="time"),
        tag("td", tag("b", phrases.duration(fault.cost)), class_="time"),
        id=f"fault-{number}",
    )


def _loss(report: Report) -> str:
    if not (chart := loss_chart.draw(report)):
        return ""
    legend = "rank 0's mean by step, and a band up to the highest"
    legend += ". Dashed steps were abandoned, and a cross is NaN or infinity" * bool(report.rollbacks)
    return tag("section", tag("h2", "Loss ", tag("small", legend)), chart)


def _rollbacks(report: Report) -> str:
    if not report.rollbacks:
        return ""
    costs = (tag("th", each, class_="time") for each in ("Restart", "Redone", "Cost"))
    head = tag("tr", tag("th"), tag("th", "What happened"), costs)
    rows = (_rollback(number, each, report) for number, each in report.rollbacks.latest(phrases.MAX_LISTED))
    return _section(_title("Rollbacks", len(report.rollbacks)), tag("table", tag("thead", head), tag("tbody", rows)))


def _rollback(number: int, entry: RollbackEntry, report: Report) -> Markup:
    when = tag("small", f"{clock(entry.time)} · {phrases.which_attempt(entry, report)}")
    return tag(
        "tr",
        tag("td", tag("span", str(number), class_="number back")),
        tag("td", tag("b", phrases.cause(entry), class_="cause"), phrases.rollback(entry), when),
        tag("td", phrases.duration(entry.restart), class_="time"),
        tag("td", phrases.duration(entry.redone), tag("small", phrases.steps_abandoned(entry)), class_="time"),
        tag("td", tag("b", "see the fault" if entry.cost is None else phrases.duration(entry.cost)), class_="time"),
        id=f"rollback-{number}",
    )


def _start(start: StartEntry, report: Report) -> Markup:
    shown = {stage: seconds for stage, seconds in start.seconds.items() if seconds}
    bar = (
        tag("i", class_=stage, style=f"flex-grow:{seconds / start.total * 1000:.2f}")
        for stage, seconds in shown.items()
    )
    rows = []
    for stage, seconds in shown.items():
        rows.append(tag("li", tag("i", class_=stage), STAGES[stage], tag("span", phrases.duration(seconds))))
        for line in phrases.lines_in(stage, start):
            rows.append(
                tag(
                    "li", line.place, tag("code", line.code), tag("span", phrases.duration(line.seconds)), class_="line"
                )
            )
    return _section(
        phrases.start_title(start, report),
        tag("div", bar, class_="bar", id="start"),
        tag("ul", rows, class_="legend whole"),
        *(tag("p", each, class_="note") for each in (phrases.setup(start), " ".join(phrases.advice(start))) if each),
    )


def _list(title: str, lines: list[tuple[float, str]], icon: str = "") -> str:
    items = [tag("li", icon, line, tag("span", clock(time))) for time, line in lines]
    return _section(title, tag("ul", items, class_="legend whole")) if items else ""
