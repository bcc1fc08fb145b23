"""The phrases that the report's text, its page and the launcher's summary share."""

from collections import deque

from ft_supervisor.report.model import (
    ChangeEntry,
    FaultEntry,
    Report,
    RequestEntry,
    RollbackEntry,
    SkipEntry,
    StragglerEntry,
    Totals,
)
from ft_supervisor.report.starts import STAGES, SlowLine, StartEntry
from ft_supervisor.report.timeline import USES
from ft_supervisor.text import clock, name_nodes, plural
from ft_worker.protocol.messages import describe_skip

MAX_LISTED = 1000  # faults, stragglers or changes. The JSON has all
_MAX_WARNINGS = 20
_MAX_SAMPLES = 16
_CAUSES = {"non_finite": "not finite", "replicas": "replicas differ", "manual": "by hand"}
_SLOW_IMPORT = 0.1  # seconds


def duration(seconds: float) -> str:
    if 0 < seconds < 0.0995:
        return f"{seconds * 1000:.{1 if seconds < 0.00995 else 0}f} ms"
    if seconds < 99.95:
        return f"{seconds:.{2 if 0 < seconds < 9.995 else 1 if seconds else 0}f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours < 48:
        return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {rest:02} s"
    return f"{hours // 24} d {hours % 24} h"


def count(number: int, noun: str) -> str:
    return f"{number:,} {plural(number, noun)}"


def extent(report: Report) -> str:
    parts = count(report.attempts, "attempt"), count(report.launches, "launch"), count(len(report.nodes), "node")
    return "{} in {} on {}".format(*parts)


def outcome(report: Report, is_running: bool) -> str:
    if report.summary is not None:
        return f"Exit code {report.exit_code}: {report.summary}"
    last = clock(report.started + report.wall_time)
    return f"Running. This is as of {last}." if is_running else f"Its launcher left no end. The last event: {last}."


def which_attempt(entry: FaultEntry | StartEntry | RequestEntry | RollbackEntry, report: Report) -> str:
    return f"launch {entry.launch + 1}, " * (report.launches > 1) + f"attempt {entry.attempt}"


def steps_redone(fault: FaultEntry | RequestEntry) -> str:
    if fault.steps_redone is None:
        return "an unknown number of steps"
    return count(fault.steps_redone, "step")


def cost(fault: FaultEntry) -> str:
    parts = f"detection {duration(fault.detection)}, restart {duration(fault.restart)}"
    resumed = f" Resumed from {fault.resumed_from}." if fault.resumed_from else ""
    return f"Cost {duration(fault.cost)}: {parts}, redone {duration(fault.redone)} ({steps_redone(fault)}).{resumed}"


def start_in_detail(report: Report) -> StartEntry | None:
    """Return the latest restart, or if there has been none, the latest start."""
    return max(report.starts, key=lambda each: (each.is_restart, each.time), default=None)


def start_title(start: StartEntry, report: Report) -> str:
    where = f"{which_attempt(start, report)}, rank {start.rank}" + f" on {start.node}" * (len(report.nodes) > 1)
    what = "The latest restart" if start.is_restart else "The start"
    return f"{what} took {duration(start.total)} to the end of its first step ({where})"


def _stages(start: StartEntry, report: Report) -> str:
    parts = ", ".join(f"{STAGES[stage]} {duration(seconds)}" for stage, seconds in start.seconds.items())
    return f"{which_attempt(start, report)} took {duration(start.total)}: {parts}. {setup(start)}".strip()


def restarts(report: Report) -> list[tuple[float, str]]:
    """Return the time and the line of each of the latest restarts, unless the only one is shown in detail."""
    found = deque((each for each in report.starts if each.is_restart), maxlen=MAX_LISTED)
    return [(each.time, _stages(each, report)) for each in found] if len(found) > 1 else []


def restarts_title(report: Report) -> str:
    return title(sum(each.is_restart for each in report.starts), "restart")


def setup(start: StartEntry) -> str:
    if start.setup_repeated:
        what = "Part of the set-up ran again" if start.is_after_setup else "The script started from the top"
        return f"{what}: {start.setup_repeated}."
    return "It began after the set-up." * start.is_after_setup


def lines_in(stage: str, start: StartEntry) -> list[SlowLine]:
    return [each for each in start.lines if each.stage == stage]


def advice(start: StartEntry) -> list[str]:
    """Return what to change, and what that would save."""
    return [*_about_imports(start), *(_about_the_setup(start) if start.saving else ())]


def _about_imports(start: StartEntry) -> list[str]:
    """A first start also waits for imports that no restart repeats."""
    slow = (each for each in start.lines if each.code.startswith(("import ", "from ")) and each.seconds >= _SLOW_IMPORT)
    return [
        f"{each.place}, `{each.code}`, is not preloaded. If it is a library, and the launcher has not said why, it "
        "comes after the script's first imports. Move it there, or name it with --ft-preload."
        for each in slow
        if start.is_restart
    ]


def _about_the_setup(start: StartEntry) -> list[str]:
    lines, moved = [], sorted((each for each in start.lines if each.can_move), key=lambda each: (each.file, each.line))
    from_moving = sum(each.seconds for each in moved)
    if not start.is_managed:
        lines.append(
            "This script runs from the top in each restart. Under Run, Lightning or Trainer its set-up is done once."
        )
    elif start.is_restart and (start.setup_repeated or not start.is_after_setup) and lines_in("setup", start):
        cause = "Remove that cause" if start.setup_repeated else "Leave --ft-setup-once and --ft-warm-start on"
        lines.append(f"{cause}, and the set-up is done once.")
    if moved and start.setup_end:
        what, they = ", ".join(each.place for each in moved), "they need" if moved[1:] else "it needs"
        lines.append(
            f"{'Then move' if lines else 'Move'} {what} ({duration(from_moving)}) above {start.setup_end.place}, "
            f"`{start.setup_end.code}`, unless {they} the process group or a GPU."
        )
    return [*lines, f"That would save about {duration(start.saving)} in each restart."]


def straggler(entry: StragglerEntry) -> str:
    who, times = f"rank {entry.rank} ({entry.node})", f"{duration(entry.busy)} against {duration(entry.others_busy)}"
    lasted = duration(entry.until - entry.time)
    return f"{who} held the others up: outside collectives, {times} a step. It went on for {lasted} once named."


def _change(entry: ChangeEntry) -> str:
    went, was = [each for each in entry.went if each not in entry.drained], "were" if entry.drained[1:] else "was"
    groups = {f"{was} drained": entry.drained, "went": went, "came": entry.came}
    moves = (f"{name_nodes(nodes)} {verb}" for verb, nodes in groups.items() if nodes)
    why = "after the fault" if entry.cost is None else f"with no fault, at a cost of {duration(entry.cost)}"
    return f"{' and '.join(moves)} {why}. Attempt {entry.attempt} has {count(entry.ranks, 'rank')}."


def requested_restarts(report: Report) -> tuple[str, list[tuple[float, str]]]:
    """Return their title, and the time and the line of each of the latest."""
    lines = []
    for _, each in report.requested_restarts.latest(MAX_LISTED):
        what = "A fault came first" if each.cost is None else f"Cost {duration(each.cost)}"
        redone = f", with {steps_redone(each)} redone" * (each.cost is not None)
        lines.append((each.time, f"ftctl restart in {which_attempt(each, report)}. {what}{redone}."))
    return f"{title(len(report.requested_restarts), 'restart')} on request", lines


def retunings(report: Report) -> tuple[str, list[tuple[float, str]]]:
    lines = [(each.time, f"from step {each.step:,} on, {each.text}.") for each in report.retunings[-MAX_LISTED:]]
    return f"{title(len(report.retunings), 'change')} of hyperparameters", lines


def cause(entry: RollbackEntry) -> str:
    return _CAUSES.get(entry.cause, entry.cause)


def rollback(entry: RollbackEntry) -> str:
    skip = f", to skip {count(entry.skip, 'batch')}" * bool(entry.skip)
    return (
        f"Back from step {entry.from_step:,} to step {entry.to_step:,}{skip}{': ' * bool(entry.detail)}{entry.detail}."
    )


def steps_abandoned(entry: RollbackEntry) -> str:
    return count(max(entry.from_step - entry.to_step, 0), "step")


def rollback_cost(entry: RollbackEntry) -> str:
    if entry.cost is None:
        return "Its cost counts as that of the attempt's fault."
    parts = f"restart {duration(entry.restart)}, redone {duration(entry.redone)} ({steps_abandoned(entry)})"
    return f"Cost {duration(entry.cost)}: {parts}."


def skips(report: Report) -> tuple[str, list[tuple[float, str]]]:
    """Return their title, and the time and the line of each."""
    batches = count(sum(each.count for each in report.skips), "skipped batch")
    return batches, [(each.time, _skip(each)) for each in report.skips]


def _skip(entry: SkipEntry) -> str:
    samples = ", ".join(map(str, entry.samples[:_MAX_SAMPLES])) + " and more" * (len(entry.samples) > _MAX_SAMPLES)
    return describe_skip(entry.step, entry.count, entry.epoch, entry.batch) + f" Samples: {samples}." * bool(samples)


def loss(report: Report) -> str:
    """Return "" if no loss is known."""
    ends = [
        f"{'not finite' if each.mean is None else f'{each.mean:.4g}'} at step {each.step:,}"
        for each in (*report.losses[:1], *report.losses[1:][-1:])
    ]
    return ", and ".join(ends)


def lists(report: Report) -> list[list[tuple[float, str]]]:
    """Return the time and the line of each of the latest stragglers, changes of nodes, and warnings."""
    warnings = []
    for each in report.warnings[-_MAX_WARNINGS:]:
        where, often = f"{each.node}: " * (len(report.nodes) > 1), f" ({each.count:,} times)" * (each.count > 1)
        warnings.append((each.time, f"{where}{each.text}{often}"))
    stragglers = [(each.time, straggler(each)) for _, each in report.stragglers.latest(MAX_LISTED)]
    return [stragglers, [(each.time, _change(each)) for _, each in report.changes.latest(MAX_LISTED)], warnings]


def warnings_title(report: Report) -> str:
    return title(len(report.warnings) + report.earlier_warnings, "warning", _MAX_WARNINGS)


def title(number: int, noun: str, limit: int = MAX_LISTED) -> str:
    return f"The latest {limit:,} of " * (number > limit) + count(number, noun)


def unread(report: Report) -> str:
    return f"There is no log here from {name_nodes(report.unread_nodes)}." if report.unread_nodes else ""


def repeat_culprits(totals: Totals) -> str:
    culprits = (f"{who} in {times} of {totals.faults} faults" for who, times in totals.repeat_culprits)
    return f"The same culprit again: {', '.join(culprits)}." if totals.repeat_culprits else ""


def caveat(totals: Totals) -> str:
    return "Steps that were redone count as kept, since the optimizer does not count them." * totals.is_redone_unknown


def summary(totals: Totals) -> list[str]:
    """Return up to three lines, or none for a job in which nothing was seen."""
    lines = []
    if totals.faults:
        costs = totals.detection, totals.restart, totals.redone
        parts = "detection {}, restart {}, redone {}".format(*map(duration, costs))
        total = f"{count(totals.faults, 'fault')} cost {duration(sum(costs))}"
        lines.append(f"{total}: {parts}. {repeat_culprits(totals)}".strip())
    if totals.rollbacks:
        lines.append(f"{count(totals.rollbacks, 'rollback')} cost {duration(totals.rollback_cost)}.")
    if totals.goodput is not None:
        losses = sorted(((seconds, use) for use, seconds in totals.seconds.items() if use != "kept"), reverse=True)
        rest = ", ".join(f"{USES[use]} {duration(seconds)}" for seconds, use in losses[:3] if seconds)
        is_partly_unseen = totals.has_unread_nodes and totals.seconds["unseen"]
        bound = "at most " if totals.is_redone_unknown else "at least " if is_partly_unseen else ""
        lines.append(f"goodput {bound}{totals.goodput:.1%} of {duration(totals.wall_time)}. Most of the rest: {rest}.")
    return lines
