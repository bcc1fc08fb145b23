"""Writes the results into a page, each table between the comments `<!-- bench: NAME -->` and `<!-- end -->`."""

import math
import re
from collections.abc import Callable, Iterable, Sequence

from contest.contenders import BARE_FORK, EVERYONE, RUN, SILENCE, TORCHRUN, UNCHANGED
from contest.parts import GROWERS, KILL_PERIOD, MEGABYTES, RANKS, SAVES, STAGES, TURNS
from contest.results import Results

_BLOCK = re.compile(r"(<!-- bench: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_RIVALS = ("ours", "launcher", "library")


def filled(page: str, results: Results) -> str:
    return _BLOCK.sub(lambda found: f"{found[1]}{_TABLES[found[2]](results)}\n{found[3]}", page)


def _number(value: float) -> str:
    """With three digits, or all before the point."""
    if not value or math.isnan(value):
        return f"{value:g}"
    return f"{value:,.{min(max(2 - math.floor(math.log10(abs(value))), 0), 3)}f}"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        [f"| {' | '.join(head)} |", f"|{'---|' * len(head)}", *(f"| {' | '.join(each)} |" for each in rows)]
    )


def _stuck(samples: list[float | None], lead: str) -> str:
    return f"{lead}stuck in {samples.count(None)} of {len(samples)}" * (None in samples)


def _cell(results: Results, part: str, name: str, measure: str, show: Callable[[float], str] = _number) -> str:
    samples, spread = results.samples(part, name, measure), results.spread(part, name, measure)
    text = show(spread.median) if spread else ""
    if spread and show(spread.least) != show(spread.most):
        text += f" ({show(spread.least)} to {show(spread.most)})"
    text += _stuck(samples, "; " * bool(text))
    return text or ("" if name == BARE_FORK.name else "not run")


def _ranking(results: Results, columns: dict[str, tuple]) -> str:
    """A row for each contender. A column is a part, a measure, how to show it, and `min` or `max` for the best."""
    rows = [[each.name] for each in EVERYONE]
    for part, measure, show, pick in columns.values():
        best = results.best(part, measure, *_RIVALS, pick=pick)
        for row, each in zip(rows, EVERYONE, strict=True):
            text = _cell(results, part, each.name, measure, show)
            is_best = best and results.median(part, each.name, measure) == results.median(part, best, measure)
            is_best = is_best and each.kind in _RIVALS and results.is_sound(part, each.name, measure)
            row.append(f"**{text}**" if is_best else text)
    return _table(["", *columns], [row for row in rows if any(row[1:])])


def _machine(results: Results) -> str:
    return " ".join([f"Measured on {results.machine}.", *(f"{why}." for why in sorted(set(results.absent.values())))])


def _recovery(results: Results) -> str:
    columns = {
        "Kill: all ranks train again, s": ("kills", "kill", _number, min),
        "Kill: any rank does, s": ("kills", "going", _number, min),
        "Steps redone": ("kills", "redone", "{:g}".format, min),
        "Freeze, s": ("freezes", "freeze", _number, min),
        "Lost node, s": ("nodes", "node", _number, min),
    }
    peer = results.best("kills", "kill", "launcher")
    theirs, unchanged, run, floor = (
        results.median("kills", name, "kill") for name in (peer, UNCHANGED.name, RUN.name, BARE_FORK.name)
    )
    return (
        f"{_ranking(results, columns)}\n\n"
        f"After a kill, the fastest peer launcher ({peer}) takes {theirs / unchanged:.0f} times as long as "
        f"an unchanged script, and {theirs / run:.0f} times as long as `Run`.\n"
        f"Those two take {unchanged / floor:.2f} and {run / floor:.2f} times as long as the bare fork."
    )


def _stages(results: Results) -> str:
    def milliseconds(name: str, stage: str) -> str:
        spread = results.spread("kills", name, f"stage {stage}")
        return f"{spread.median * 1000:.0f}" if spread else ""

    names = [UNCHANGED.name, RUN.name, BARE_FORK.name]
    rows = [[meaning, *(milliseconds(name, stage) for name in names)] for stage, meaning in STAGES.items()]
    return _table(["Stage, ms", *names], rows)


def _goodput(results: Results) -> str:
    def row(name: str) -> list[str]:
        count = sum(results.samples("goodput", name, "kills"))
        share = _cell(results, "goodput", name, "goodput", "{:.1%}".format)
        return [name, share, f"{count:g} in {count * KILL_PERIOD / 60:g} min"]

    rows = [row(each.name) for each in EVERYONE if each.kind in _RIVALS]
    return _table(["", "Goodput", "Kills"], rows)


def _healthy(results: Results) -> str:
    columns = {
        "First start, s": ("starts", "start", _number, min),
        "Memory of the whole job, MB": ("starts", "memory", _number, min),
    }
    return _ranking(results, columns)


def _steps(results: Results) -> str:
    def cell(name: str, model: str) -> str:
        if not (ratio := results.step_ratio(name, TORCHRUN.name, model)):
            return "not run" if name in results.absent else ""
        if name == TORCHRUN.name:
            return f"1, which is {_number(results.median('steps', name, model) * 1000)} ms"
        return "{:.3f} ± {:.3f}".format(*ratio)

    rows = [[each.name, *(cell(each.name, model) for model in TURNS)] for each in EVERYONE if each.kind in _RIVALS]
    return _table(["A step, against torchrun's", "Small model", "The demo GPT", "100M parameters"], rows)


def _saves(results: Results) -> str:
    ways = {"copy": "A memory copy", "run.save": "`run.save`", "torch.save": "`torch.save`"}
    ways["dcp.async_save"] = "`dcp.async_save`"
    head = [f"{size:,} MiB, {ranks} rank{'s' * (ranks > 1)}" for size, ranks in SAVES]
    rows = [[title, *(_cell(results, "saves", way, f"{a} {b}") for a, b in SAVES)] for way, title in ways.items()]
    return _table(["Stall, s", *head], rows)


def _growth(part: str, title: str, sizes: Sequence[int]) -> Callable[[Results], str]:
    def table(results: Results) -> str:
        def cell(name: str, size: int) -> str:
            memory = results.median(part, name, f"memory {size}") / 1000
            return f"{_cell(results, part, name, f'kill {size}')} s, {memory:.1f} GB"

        return _table(
            [title, *(each.name for each in GROWERS)],
            [[f"{size:,}", *(cell(each.name, size) for each in GROWERS)] for size in sizes],
        )

    return table


def _headline(results: Results) -> str:
    def row(title: str, part: str, measure: str, show: Callable[[float], str], pick=min) -> list[str]:
        def cell(name: str) -> str:
            return show(results.median(part, name, measure)) + _stuck(results.samples(part, name, measure), "; ")

        peers = [results.best(part, measure, kind, pick=pick) for kind in ("launcher", "library")]
        theirs = [f"{cell(each)}, {each}" if each else "none got there each time" for each in peers]
        return [title, cell(UNCHANGED.name), cell(RUN.name), *theirs]

    def seconds(value: float) -> str:
        return f"{value:.{2 if value < 1 else 1}f} s"

    rows = [
        row("From a kill until all ranks train", "kills", "kill", seconds),
        row("Steps redone", "kills", "redone", "{:.0f}".format),
        row(f"From a freeze until training goes on, with a limit of {SILENCE} s", "freezes", "freeze", seconds),
        row("The same for a lost node", "nodes", "node", seconds),
        row(f"Goodput with a kill every {KILL_PERIOD} s", "goodput", "goodput", "{:.1%}".format, max),
        row("First start", "starts", "start", seconds),
    ]
    return _table(["", "Unchanged script", "With `Run`", "Best other launcher", "Best other library"], rows)


_TABLES: dict[str, Callable[[Results], str]] = {
    "machine": _machine,
    "recovery": _recovery,
    "stages": _stages,
    "goodput": _goodput,
    "healthy": _healthy,
    "steps": _steps,
    "saves": _saves,
    "ranks": _growth("ranks", "Ranks", RANKS),
    "state": _growth("state", "State, MB", MEGABYTES),
    "headline": _headline,
}
