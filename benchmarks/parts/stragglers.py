"""How soon a rank that is 20% slower is named as a straggler, and whether one is ever named in a healthy job."""

from benchmarks.recorder import Options, Recorder
from benchmarks.results import Results
from benchmarks.systems import JOBS
from benchmarks.tables import Table, cell, markdown
from benchmarks.trial import launched

_MODELS = {"small": ("Small model", 200), "gpt": ("The demo GPT", 100)}  # the title, and the steps of a healthy job
_FIRST_SLOW_STEP, _SLOW_STEPS = 41, 80
_SLOW_JOBS, _HEALTHY_JOBS = 2, 5  # for each model


def stragglers(options: Options, recorder: Recorder) -> None:
    for model in options.sizes(list(_MODELS)):
        for _ in range(options.size(_SLOW_JOBS, smoke=1)):
            named = _named_in(options.ranks, model, _FIRST_SLOW_STEP + _SLOW_STEPS, _FIRST_SLOW_STEP)
            step = named.pop(options.ranks - 1, None)
            recorder.add(model, {"found": step is not None, "others named": len(named)})
            if step is not None:
                recorder.add(model, {"steps": step - _FIRST_SLOW_STEP + 1})
        _, steps = _MODELS[model]
        for _ in range(options.size(_HEALTHY_JOBS, smoke=1)):
            recorder.add(model, {"named when healthy": len(_named_in(options.ranks, model, steps, steps + 1))})


def _named_in(ranks: int, model: str, steps: int, first_slow_step: int) -> dict[int, int]:
    """Run the job, and return each rank that was named, with the step at which that first happened."""
    with launched(ranks, JOBS / "straggler.py", model, steps, first_slow_step) as trial:
        trial.wait_for(lambda: trial.runners[0].process.poll() == 0, timeout=300, interval=0.5)
        return {each["rank"]: each["step"] for each in reversed(trial.events("straggler"))}


def _table(results: Results) -> str:
    def row(model: str) -> list[str]:
        def jobs(measure: str) -> str:
            samples = results.samples("stragglers", model, measure)
            return f"{sum(map(bool, samples))} of {len(samples)}"

        steps = cell(results, "stragglers", model, "steps", "{:g}".format)
        return [_MODELS[model][0], jobs("found"), steps, jobs("others named"), jobs("named when healthy")]

    head = ["The slow rank was named", "After steps", "Another rank was named", "A rank was named in a healthy job"]
    return markdown(["", *head], map(row, results.rows("stragglers")))


PARTS = {"stragglers": stragglers}
TABLES = {"stragglers": Table(["stragglers"], _table)}
