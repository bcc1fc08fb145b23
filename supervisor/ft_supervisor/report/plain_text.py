"""The report, for a terminal."""

import bisect
from operator import attrgetter

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ft_supervisor.report import phrases
from ft_supervisor.report.losses import coarsened
from ft_supervisor.report.model import Report, Totals
from ft_supervisor.report.starts import STAGES
from ft_supervisor.report.timeline import USES
from ft_supervisor.text import clock, printable

_BAR, _CURVE = 30, 56
_STACK_LINES = 8
_COLOURS = {"kept": "green", "redone": "magenta", "detection": "red", "restart": "yellow"}


def show(report: Report, totals: Totals, is_running: bool, console: Console) -> None:
    def say(line: str = "", style: str = "", indent: int = 0) -> None:
        text = printable(line).encode(console.encoding, "backslashreplace").decode(console.encoding)
        if console.is_terminal:
            console.print(Padding(Text(text, style), (0, 0, 0, indent), expand=False))
        else:
            print(*(" " * indent + each for each in text.split("\n")), sep="\n")

    say(f"Run {report.run}, from {clock(report.started)}: {phrases.extent(report)}.", "bold")
    say(phrases.outcome(report, is_running))
    if unread := phrases.unread(report):
        say(unread, "yellow")
    say()
    say(phrases.title(len(report.faults), "fault") if report.faults else "No faults.", "bold")
    for number, fault in report.faults.latest(phrases.MAX_LISTED):
        where = phrases.which_attempt(fault, report)
        say(f"{number}. {clock(fault.time)}, {where}: {fault.diagnosis.replace('_', ' ')}", "red", 2)
        say(fault.description, indent=5)
        say(phrases.cost(fault), indent=5)
        if fault.stack:
            lines = fault.stack.splitlines()
            say("\n".join(["  ..."] * (len(lines) > _STACK_LINES) + lines[-_STACK_LINES:]), "dim", 5)
    if culprits := phrases.repeat_culprits(totals):
        say(culprits, "bold red", 2)
    if report.rollbacks:
        say()
        say(phrases.title(len(report.rollbacks), "rollback"), "bold")
    for number, back in report.rollbacks.latest(phrases.MAX_LISTED):
        say(f"{number}. {clock(back.time)}, {phrases.which_attempt(back, report)}: {phrases.cause(back)}", "magenta", 2)
        say(phrases.rollback(back), indent=5)
        say(phrases.rollback_cost(back), indent=5)
    if report.losses:
        say()
        say(f"The loss was {phrases.loss(report)}.", "bold")
        say(_curve(report, "_.-=+*#@" if console.options.ascii_only else "▁▂▃▄▅▆▇█"), indent=2)
    if start := phrases.start_in_detail(report):
        say()
        say(f"{phrases.start_title(start, report)}. {phrases.setup(start)}".strip(), "bold")
        for stage, seconds in start.seconds.items():
            if start.is_restart or stage != "launcher":
                say(f"{STAGES[stage]:<12}{phrases.duration(seconds):>8}", indent=2)
            for each in phrases.lines_in(stage, start):
                say(f"{phrases.duration(each.seconds):>8}  {each.place}  {each.code}", "dim", 24)
        for sentence in phrases.advice(start):
            say(sentence, "yellow", 2)
    stragglers, changes, warnings = phrases.lists(report)
    for title, entries in (
        phrases.skips(report),
        (phrases.restarts_title(report), phrases.restarts(report)),
        (phrases.title(len(report.stragglers), "straggler"), stragglers),
        (f"{phrases.title(len(report.changes), 'change')} of nodes", changes),
        phrases.requested_restarts(report),
        phrases.retunings(report),
        (phrases.warnings_title(report), warnings),
    ):
        if entries:
            say()
            say(title, "bold")
        for time, line in entries:
            say(f"{clock(time)}: {line}", indent=2)
    say()
    say(_headline(report), "bold")
    console.print(Padding(_uses(report, "#" if console.options.ascii_only else "█"), (0, 0, 0, 2), expand=False))
    if caveat := phrases.caveat(totals):
        say(caveat, indent=2)


def _curve(report: Report, levels: str) -> str:
    """Return a row of bars, with an x for a loss that is not finite. A second row points at each rollback."""
    points = coarsened(report.losses, _CURVE)
    means = [each.mean for each in points if each.mean is not None]
    low, high = min(means, default=0.0), max(means, default=0.0)
    bars = (
        "x" if each.mean is None else levels[round((each.mean - low) / (high - low or 1) * (len(levels) - 1))]
        for each in points
    )
    places = {bisect.bisect_left(points[:-1], each.to_step, key=attrgetter("step")) for each in report.rollbacks}
    marks = "".join(" ^"[at in places] for at in range(len(points))).rstrip()
    return "".join(bars) + f"\n{marks} went back to here" * bool(marks)


def _headline(report: Report) -> str:
    wall_time = phrases.duration(report.wall_time)
    if report.goodput is None:
        return f"Goodput is unknown: no step was seen in {wall_time}."
    step = "" if report.step is None else f" Step {report.step:,}."
    step_time = "" if report.step_time is None else f" A step takes {phrases.duration(report.step_time)}."
    return f"Goodput {report.goodput:.1%} of {wall_time}.{step}{step_time}"


def _uses(report: Report, block: str) -> Table:
    table = Table(box=None, show_header=False, pad_edge=False)
    for justify in ("left", "right", "right", "left"):
        table.add_column(justify=justify)
    for use, seconds in report.seconds.items():
        if seconds:
            share = seconds / report.wall_time
            bar = Text(block * round(share * _BAR), _COLOURS.get(use, "bright_black"))
            table.add_row(USES[use], phrases.duration(seconds), f"{share:.1%}", bar)
    return table
