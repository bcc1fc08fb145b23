"""`ftctl drill`: makes the runs, and prints the faults' costs and the verdict."""

import os
import time
from pathlib import Path

from rich.table import Table

from ft_supervisor import text
from ft_supervisor.config import command_line, faults, values
from ft_supervisor.drill.comparison import Cost, Difference, Trace, costs, first_difference
from ft_supervisor.drill.launch import Launch
from ft_supervisor.drill.plan import plan
from ft_supervisor.drill.runs import Runs
from ft_supervisor.errors import BadInput
from ft_supervisor.events.reader import stream_events
from ft_supervisor.events.schema import Began
from ft_supervisor.terminal import console_for, duration, say
from ft_worker.protocol import traces

_IDENTICAL, _DIFFERENT, _NOT_DETERMINISTIC, _NO_VERDICT = 0, 1, 3, 4
EXIT_CODES_HELP = """exit codes:
  0  the run with faults ends on the same bits as the clean one
  1  it differs, or does not survive them
  2  bad input
  3  the job differs from itself with no fault
  4  no verdict: the job fails with no fault, or shows no optimizer step
"""


def drill(fault_count: str, seed: str, folder: Path, chdir: bool, arguments: list[str]) -> int:
    count = command_line.read(values.integer(1, 200), fault_count, "--faults")
    plan_seed = command_line.read(values.integer(0), seed, "--seed")
    given = arguments[arguments[:1] == ["--"] :]
    if not given:
        raise BadInput("no job was given. Usage: ftctl drill -- --nproc-per-node 2 train.py --out {dir}")
    runs, began = Runs(given, folder, chdir), time.monotonic()
    say(f"Drill in {_short(runs.folder)}, with seed {plan_seed}.")
    if (job := runs.run(traces.CLEAN)).process.returncode:
        return _failed(job, "No verdict: the job fails with no fault.", _NO_VERDICT)
    clean = Trace(job.folder)
    if not clean.steps:
        say("No verdict: the job made no step of a torch.optim optimizer outside torch.compile.", "bold yellow")
        return _NO_VERDICT
    ranks, settings = list(clean.rows), runs.spec.settings
    took = duration(time.monotonic() - began)
    say(f"Clean run: {clean.steps} steps on {text.count(len(ranks), 'rank')}, in {took}.")
    if not (runs.spec.is_max_restarts_given or any(isinstance(each, Began) for each in stream_events(job.logs))):
        say("Outside a drill, this job is restarted only if it has --max-restarts or sends heartbeats itself.")
    if count > clean.steps:
        raise BadInput(f"--faults {count} needs as many steps, and the job makes {clean.steps}")
    # A job whose only rank is frozen counts as suspended.
    can_freeze = settings.hang_detection and bool(settings.freeze_timeout) and len(ranks) > 1
    planned = plan(count, plan_seed, clean.steps, ranks, clean.saves, can_freeze)
    say(f"Run with faults: --ft-inject {','.join(map(faults.format_fault, planned))}")
    job = runs.run("with-faults", planned, clean.steps)
    faulty = Trace(job.folder)
    _show(fault_costs := costs(list(stream_events(job.logs)), faulty, clean.step_time))
    if job.process.returncode:
        return _failed(job, "Different: the job did not survive its faults.", _DIFFERENT)
    if difference := first_difference(clean, faulty):
        return _explain(difference, clean, runs)
    if not any(each.detection is not None for each in fault_costs):
        say("No verdict: no fault restarted the job.", "bold yellow")
        return _NO_VERDICT
    same = (
        "parameters, optimizer state and sample order" if clean.has_seen_samples else "parameters and optimizer state"
    )
    say(f"Identical: the {same} match the clean run's in all {clean.steps} steps.", "bold green")
    if any(each.resumed_from == 0 and each.steps_redone >= clean.steps // 2 > 0 for each in fault_costs):
        say("But the job started again from step 0 after half of the run: it had saved nothing, or does not resume.")
    return _IDENTICAL


def _explain(difference: Difference, clean: Trace, runs: Runs) -> int:
    """The restart is to blame only if the job makes that step the same way each time."""
    own = difference if difference.resumed_from is None else None
    if not (own or difference.is_from_restart):
        say("They differ. Running it clean again, to see whether it differs from itself.")
        if (job := runs.run("clean-again", steps=clean.steps)).process.returncode:
            return _failed(job, "No verdict: the job fails with no fault.", _NO_VERDICT)
        own = first_difference(clean, Trace(job.folder))
    if own:
        say(f"The job differs from itself with no fault, from step {own.step} on: {own.what}.", "bold yellow")
    else:
        after = f"after the resume from step {difference.resumed_from}"
        say(f"Different from step {difference.step} on, {after}: {difference.what}.", "bold red")
    for number, cause in enumerate((own or difference).causes):
        say(f"{'Also' if number else 'Likely cause'}: {cause}")
    return _NOT_DETERMINISTIC if own else _DIFFERENT


def _show(fault_costs: list[Cost]) -> None:
    table = Table("fault", box=None, pad_edge=False, header_style="bold")
    for name in ("rank", "step", "detection", "restart", "resumed from", "steps redone", "cost"):
        table.add_column(name, justify="right")
    for each in fault_costs:
        fault = each.injected
        parts = ["-" if part is None else duration(part) for part in (each.detection, each.restart)]
        parts += ["-", "-"] if each.resumed_from is None else [f"step {each.resumed_from}", str(each.steps_redone)]
        name = fault.fault + " in a save" * fault.during_save
        table.add_row(name, str(fault.rank), str(fault.step), *parts, duration(each.total))
    if fault_costs:
        console_for().print("", table, "", sep="")


def _failed(job: Launch, verdict: str, exit_code: int) -> int:
    say(f"{verdict} It exited with {job.process.returncode}. {_short(job.output)} ends:", "bold red")
    for line in job.last_lines(8):
        say(f"  {line}")
    return exit_code


def _short(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
