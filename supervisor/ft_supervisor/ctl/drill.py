"""`ftctl drill`."""

import argparse
import os
import time
from pathlib import Path
from typing import Any

from rich.table import Table

from ft_supervisor.config import command_line, faults, values
from ft_supervisor.drill.comparison import Cost, Difference, Record, costs, first_difference
from ft_supervisor.drill.launch import Launch
from ft_supervisor.drill.plan import plan
from ft_supervisor.drill.runs import Runs
from ft_supervisor.errors import BadInput
from ft_supervisor.events.reader import read_events, stream_events
from ft_supervisor.terminal import console_for, duration, one_line
from ft_worker.protocol import traces

_IDENTICAL, _DIFFERENT, _UNSTEADY, _NO_VERDICT = 0, 1, 3, 4
_EXIT_CODES = """exit codes:
  0  the run with faults ends on the same bits as the clean one
  1  it differs, or does not survive them
  2  bad input
  3  the job differs from itself with no fault
  4  no verdict: the job fails with no fault, or shows no optimizer step
"""


def add_command(commands: Any) -> None:
    meaning = "run a job clean and under faults, and check that both end on the same bits"
    parser = commands.add_parser(
        "drill",
        help=meaning,
        description=meaning,
        usage="ftctl drill [--faults N] [--seed S] [--folder PATH] [--chdir] -- <ft_launcher's arguments>",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--faults", default="3", metavar="N", help="Default: 3")
    parser.add_argument("--seed", default="0", metavar="S", help="chooses the faults. Default: 0")
    parser.add_argument("--folder", type=Path, default="ft_drills", metavar="PATH", help="Default: ft_drills")
    parser.add_argument("--chdir", action="store_true", help="make each run's new folder its working directory")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="in which {dir} stands for each run's new folder")
    parser.set_defaults(act=_drill)


def _drill(arguments: argparse.Namespace) -> int:
    count = command_line.read(values.integer(1, 200), arguments.faults, "--faults")
    seed = command_line.read(values.integer(0), arguments.seed, "--seed")
    given = arguments.arguments[arguments.arguments[:1] == ["--"] :]
    if not given:
        raise BadInput("no job was given. Usage: ftctl drill -- --nproc-per-node 2 train.py --out {dir}")
    runs, began = Runs(given, arguments.folder, arguments.chdir), time.monotonic()
    _say(f"Drill in {_short(runs.folder)}, with seed {seed}.")
    if (job := runs.run(traces.CLEAN)).process.returncode:
        return _failed(job, "No verdict: the job fails with no fault.", _NO_VERDICT)
    clean = Record(job.folder)
    if not clean.steps:
        _say("No verdict: the job made no step of a torch.optim optimizer outside torch.compile.", "bold yellow")
        return _NO_VERDICT
    ranks, settings = list(clean.rows), runs.spec.settings
    took = duration(time.monotonic() - began)
    _say(f"Clean run: {clean.steps} steps on {len(ranks)} rank{'s' * (len(ranks) > 1)}, in {took}.")
    if not (runs.spec.is_max_restarts_given or any(each["kind"] == "began" for each in stream_events(job.logs))):
        _say("Outside a drill, this job is restarted only if it has --max-restarts or sends heartbeats itself.")
    if count > clean.steps:
        raise BadInput(f"--faults {count} needs as many steps, and the job makes {clean.steps}")
    # A job whose only rank is frozen counts as suspended.
    can_freeze = settings.hang_detection and bool(settings.freeze_timeout) and len(ranks) > 1
    some = plan(count, seed, clean.steps, ranks, clean.saves, can_freeze)
    _say(f"Run with faults: --ft-inject {','.join(map(faults.format_fault, some))}")
    job = runs.run("with-faults", some, clean.steps)
    faulty = Record(job.folder)
    _show(paid := costs(read_events(job.logs), faulty, clean.step_time))
    if job.process.returncode:
        return _failed(job, "Different: the job did not survive its faults.", _DIFFERENT)
    if difference := first_difference(clean, faulty):
        return _judge(difference, clean, runs)
    if not any(each.detection is not None for each in paid):
        _say("No verdict: no fault restarted the job.", "bold yellow")
        return _NO_VERDICT
    same = (
        "parameters, optimizer state and sample order" if clean.has_seen_samples else "parameters and optimizer state"
    )
    _say(f"Identical: the {same} match the clean run's in all {clean.steps} steps.", "bold green")
    if any(each.resumed_from == 0 and each.steps_redone >= clean.steps // 2 > 0 for each in paid):
        _say("But the job started again from step 0 after half of the run: it had saved nothing, or does not resume.")
    return _IDENTICAL


def _judge(difference: Difference, clean: Record, runs: Runs) -> int:
    """The restart is to blame only if the job makes that step the same way each time."""
    own = difference if difference.resumed_from is None else None
    if not (own or difference.is_from_restart):
        _say("They differ. Running it clean again, to see whether it differs from itself.")
        if (job := runs.run("clean-again", steps=clean.steps)).process.returncode:
            return _failed(job, "No verdict: the job fails with no fault.", _NO_VERDICT)
        own = first_difference(clean, Record(job.folder))
    if own:
        _say(f"The job differs from itself with no fault, from step {own.step} on: {own.what}.", "bold yellow")
    else:
        after = f"after the resume from step {difference.resumed_from}"
        _say(f"Different from step {difference.step} on, {after}: {difference.what}.", "bold red")
    for number, cause in enumerate((own or difference).causes):
        _say(f"{'Also' if number else 'Likely cause'}: {cause}")
    return _UNSTEADY if own else _DIFFERENT


def _show(paid: list[Cost]) -> None:
    table = Table("fault", box=None, pad_edge=False, header_style="bold")
    for name in ("rank", "step", "detection", "restart", "resumed from", "steps redone", "cost"):
        table.add_column(name, justify="right")
    for each in paid:
        fault = each.injected
        parts = ["-" if part is None else duration(part) for part in (each.detection, each.restart)]
        parts += ["-", "-"] if each.resumed_from is None else [f"step {each.resumed_from}", str(each.steps_redone)]
        name = fault["fault"] + " in a save" * fault["during_save"]
        table.add_row(name, str(fault["rank"]), str(fault["step"]), *parts, duration(each.total))
    if paid:
        console_for().print("", table, "", sep="")


def _failed(job: Launch, verdict: str, exit_code: int) -> int:
    _say(f"{verdict} It exited with {job.process.returncode}. {_short(job.output)} ends:", "bold red")
    for line in job.last_lines(8):
        _say(f"  {line}")
    return exit_code


def _short(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def _say(line: str, style: str = "") -> None:
    console_for().print(one_line(line), style=style, soft_wrap=True)
