"""Costs that must grow no faster than the job: frozen weights, a long history, many checkpoints, a large dataset."""

import sys
from collections.abc import Iterable
from pathlib import Path

from benchmarks import real_jobs
from benchmarks.recorder import Options, Recorder
from benchmarks.results import Results
from benchmarks.systems import JOBS
from benchmarks.tables import Table, markdown, number
from benchmarks.trial import Trial, launched
from ft_supervisor.control import actions
from ft_supervisor.control.client import ControlClient

_ENTRIES, _FEW, _MANY, _SAMPLES = 30_000, 10, 10_000, 20_000_000


def growth(options: Options, recorder: Recorder) -> None:
    rows = {
        "history": ("history", options.size(_ENTRIES, smoke=300)),
        "few checkpoints": ("checkpoints", _FEW),
        "many checkpoints": ("checkpoints", options.size(_MANY, smoke=100)),
        "sampler": ("sampler", options.size(_SAMPLES, smoke=10**6)),
    }
    for row in filter(options.selects, rows):
        with Trial() as trial:
            runner = trial.new_runner(OMP_NUM_THREADS="1").execute(sys.executable, JOBS / "growth.py", *rows[row])
            trial.wait_for(lambda runner=runner: runner.process.poll() == 0, timeout=600)
            for measure, value in trial.lines("report"):
                recorder.add(row, {measure: float(value)}, is_shown=False)
    if options.selects("LoRA"):
        _lora(recorder)


def _lora(recorder: Recorder) -> None:
    with launched(1, JOBS / "lora.py", real_jobs.model_folder()) as trial:
        known: dict[tuple[int, int], int] = {}
        for measure in ("first-bytes", "our-bytes"):
            steps = len(trial.lines("report"))
            trial.wait_for(lambda steps=steps: len(trial.lines("report")) >= steps + 2)
            actions.save(ControlClient(trial.folder / "logs"))
            files = _sizes(trial.folder.glob("*logs/**/state/**/*"))
            added = sum(size for file, size in files.items() if file not in known)
            recorder.add("LoRA", {measure: added})
            recorder.check(added > 0, "LoRA: no checkpoint was found")
            known = files
        recorder.add("LoRA", {"their-bytes": sum(_sizes(trial.folder.glob("saved/checkpoint-1/*")).values())})


def _sizes(paths: Iterable[Path]) -> dict[tuple[int, int], int]:
    """Two links to one file count once. A file that has been written again is another."""
    return {(each.st_ino, each.st_mtime_ns): each.st_size for each in map(Path.stat, filter(Path.is_file, paths))}


def _table(results: Results) -> str:
    def line(title: str, unit: float, ours: tuple[str, str], name: str, theirs: tuple[str, str]) -> list[str] | None:
        own, other = (results.median("growth", *each) for each in (ours, theirs))
        cells = [title, number(own / unit), f"{number(other / unit)}, {name}", f"{own / other:.2f}"]
        return cells if own >= 0 and other > 0 else None  # NaN has not been measured

    def beside(title: str, unit: float, row: str, measure: str, name: str) -> list[str] | None:
        return line(title, unit, (row, f"our-{measure}"), name, (row, f"their-{measure}"))

    many, few = (("many checkpoints", "our-seconds"), ("few checkpoints", "our-seconds"))
    rows = [
        line("LoRA's first checkpoint, MB", 1e6, ("LoRA", "first-bytes"), "Trainer's own", ("LoRA", "their-bytes")),
        beside("What a later one adds, MB", 1e6, "LoRA", "bytes", "Trainer's own"),
        beside(f"A save with a history of {_ENTRIES:,} entries, CPU ms", 1e-3, "history", "seconds", "`torch.save`"),
        beside("Its size, MB", 1e6, "history", "bytes", "`torch.save`"),
        line(f"A save beside {_MANY:,} checkpoints, CPU ms", 1e-3, many, f"beside {_FEW}", few),
        beside(f"The sampler's peak, bytes for each of {_SAMPLES:,} samples", 1, "sampler", "bytes", "torch's"),
    ]
    return markdown(["Cost", "Here", "To compare", "Ratio"], filter(None, rows))


PARTS = {"growth": growth}
TABLES = {"growth": Table(["growth"], _table)}
