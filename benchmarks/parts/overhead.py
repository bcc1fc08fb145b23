"""The costs of supervision that are too small to show in a step: a heartbeat, the hooks, and the launcher itself."""

import time

import psutil

from benchmarks.recorder import Options, Recorder
from benchmarks.results import Results
from benchmarks.systems import JOBS, NVIDIAS_LAUNCHER, NVIDIAS_OLDER, on_one_node
from benchmarks.tables import Table, cell, markdown
from benchmarks.trial import Trial, launched
from support.runner import ask_each

_SCRIPT = JOBS / "overhead.py"
_RANKS = (2, 16)
_PATIENT = "--ft-rank-heartbeat-timeout=3600"
_MEASURES = {
    "heartbeat": "A heartbeat, µs",
    "NVIDIA's heartbeat": "A heartbeat of NVIDIA's client and launcher, µs",
    "empty step": "A step of `Run` with an empty state, its snapshots included, µs",
    "hooks": "The hooks that watch the unchanged demo GPT, % of a step",
    "watching": "The launcher beside that job, % of a core",
    **{f"idle {count}": f"All processes but the ranks, beside {count} idle ranks, % of a core" for count in _RANKS},
    **{f"launcher {count}": f"The launcher's memory with {count} ranks, MB" for count in _RANKS},
    "standby": "The memory that a standby has to itself, MB",
}


def overhead(options: Options, recorder: Recorder) -> None:
    def add(measure: str, value: float) -> None:
        recorder.add("overhead", {measure: value})

    with launched(1, _SCRIPT, "heartbeat") as trial:
        add("heartbeat", _report(trial, 1) * 1e6)
    for nvidias in options.among([NVIDIAS_OLDER]):
        with Trial() as trial:
            runner = trial.new_runner(**nvidias.variables)
            runner.execute(*on_one_node(NVIDIAS_LAUNCHER, 1), _PATIENT, _SCRIPT, "heartbeat")
            add("NVIDIA's heartbeat", _report(trial, 1) * 1e6)
    with launched(2, _SCRIPT, "step") as trial:
        add("empty step", _report(trial, 2) * 1e6)
    seconds = options.size(30, smoke=2)
    with launched(2, _PATIENT, _SCRIPT, "watched") as trial:
        add("hooks", _report(trial, 2) * 100)
        add("watching", _percent_of_a_core(trial, seconds))
    for count in options.sizes(_RANKS):
        with launched(count, _PATIENT, _SCRIPT, "idle") as trial:
            _report(trial, count)
            add(f"idle {count}", _percent_of_a_core(trial, seconds))
            guard = psutil.Process(trial.runners[0].process.pid)
            add(f"launcher {count}", sum(each.memory_info().rss for each in (guard, *guard.children())) / 1e6)
            add("standby", psutil.Process(trial.events("standbys_ready")[-1]["pids"][0]).memory_full_info().uss / 1e6)


def _report(trial: Trial, ranks: int) -> float:
    """Wait until all ranks have reported their figure, and return the first."""
    trial.wait_for(lambda: len(trial.lines("report")) == ranks, timeout=300)
    return float(trial.lines("report")[0][0])


def _percent_of_a_core(trial: Trial, seconds: float) -> float:
    """Return what all processes but the ranks use."""
    trial.wait_for(lambda: trial.events("standbys_ready"))
    time.sleep(5)  # for the template to preload what the ranks have imported since
    ranks = trial.events("attempt_started")[-1]["pids"]
    others = [each for each in trial.processes() if each.pid not in ranks]

    def cpu_seconds() -> dict[psutil.Process, float]:
        return ask_each(others, lambda each: sum(each.cpu_times()[:2]))

    before = cpu_seconds()
    time.sleep(seconds)
    return sum(after - before[each] for each, after in cpu_seconds().items()) / seconds * 100


def _table(results: Results) -> str:
    rows = [[title, cell(results, "overhead", "overhead", measure)] for measure, title in _MEASURES.items()]
    return markdown(["Measure", "Result"], rows)


PARTS = {"overhead": overhead}
TABLES = {"overhead": Table(["overhead"], _table)}
