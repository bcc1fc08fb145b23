"""Decides which launches a layout has, and which faults each of them gets.

NCCL is slow to start, so the faults of a layout share launches. The first has all faults up to the stop, and the second
resumes after that. If a launch ends early, another goes on with the faults that have not come.
"""

from collections.abc import Callable
from pathlib import Path

from ft_supervisor.config import faults
from ft_supervisor.drill.comparison import Trace, first_difference
from ft_supervisor.events import schema
from ft_supervisor.policy import stalls
from ft_supervisor.selftest import results
from ft_supervisor.selftest.orders import Report, Train
from ft_supervisor.selftest.results import Departure, LaunchResult, Results
from ft_worker.protocol import traces
from ft_worker.protocol.messages import Injection

_STEPS = 40
_MIN_COLLECTIVE_TIMEOUT, _MARGIN = 3.0, 1.5


def plan(world_size: int, backend: str) -> list[Injection]:
    """The others reach NCCL's own set-up only once rank 0 has, so that is not the one that hangs."""
    last = world_size - 1
    return [
        Injection("kill", 0, step=8),
        Injection("freeze", last, step=16),
        Injection("cuda-error" if backend == "nccl" else "exception", 1, step=24),
        Injection(results.STOP, 0, step=32),
        Injection("setup-hang", last),
    ]


def drill(layout: str, planned: list[Injection], folder: Path, launch: Callable[[Train], list[Report]]) -> Results:
    """`launch` runs one launch on all nodes."""
    clean = LaunchResult(launch(Train(layout, _STEPS, f"{layout}/{traces.CLEAN}", 1, "none", None)))
    reference = Trace(folder / layout / traces.CLEAN)
    if not clean.has_finished or reference.steps != _STEPS:
        return results.without_reference(planned, clean)
    limit, run = _collective_timeout(clean.reports), f"{layout}/with-faults"
    launches, waiting = list[LaunchResult](), planned
    while True:
        stop = next((index + 1 for index, each in enumerate(waiting) if each.kind == results.STOP), None)
        schedule = ",".join(map(faults.format_fault, waiting[:stop])) or "none"
        reports = launch(Train(layout, _STEPS, run, len(launches) + 1, schedule, limit))
        launches.append(result := LaunchResult(reports))
        result.departure = _departure(reference, Trace(folder / run), result)
        came = {each.fault for each in result.events(schema.Injected)}
        if result.has_finished or not came:
            return results.judge(planned, clean, launches)
        waiting = [each for each in waiting if each.kind not in came]


def _collective_timeout(clean: list[Report]) -> float:
    """Return a short one that a healthy job stays within. Its ranks all wait while a group is made, and ended."""
    start, end = max(each.start_seconds for each in clean), max(each.end_seconds for each in clean)
    return max(_MIN_COLLECTIVE_TIMEOUT, _MARGIN * start / stalls.SETUP_FACTOR, end)


def _departure(reference: Trace, trace: Trace, launch: LaunchResult) -> Departure | None:
    """Return where the run differs from the clean one so far. Steps that are yet to come are no difference."""
    done = min((rows[-1]["step"] if rows else 0 for rows in trace.rows.values()), default=0)
    if (difference := first_difference(reference, trace)) is None or (
        difference.step > done and not launch.has_finished
    ):
        return None
    attempts = (row["attempt"] for (step, _, _), row in trace.kept.items() if step == min(difference.step, done))
    return Departure(max(attempts, default=0), f"from step {difference.step} on, {difference.what}")
