"""How long a shuffled Hugging Face stream takes to resume late in its epoch, as a multiple of an early resume."""

import json
import subprocess
import sys

from benchmarks.recorder import Options, Recorder
from benchmarks.results import Results
from benchmarks.systems import JOBS
from benchmarks.tables import Table, cell, markdown

_CASES = {
    "`to_iterable_dataset`, a buffer of 1,000, tensors": ["dataset", "--buffer=1000", "--format=torch"],
    "`to_iterable_dataset`, a buffer of 10,000, Python's values": ["dataset", "--buffer=10000"],
    "Parquet, a buffer of 10,000, tensors": ["parquet", "--buffer=10000", "--format=torch"],
    "JSON lines, a buffer of 1,000, Python's values": ["json", "--buffer=1000"],
}
_EARLY, _LATE, _ROUNDS = 10_000, 1_000_000, 5


def streams(options: Options, recorder: Recorder) -> None:
    samples = options.size([_EARLY, _LATE], smoke=[100, 1000])
    for name in options.sizes([*filter(options.selects, _CASES)]):
        arguments = [*_CASES[name], f"--rounds={options.size(_ROUNDS, smoke=1)}", "--samples", *map(str, samples)]
        job = subprocess.run([sys.executable, JOBS / "stream.py", *arguments], stdout=subprocess.PIPE, check=True)
        found = json.loads(job.stdout)
        for (early, _), (late, _) in zip(found[::2], found[1::2], strict=True):
            recorder.add(name, {"early": early, "late": late, "ratio": late / early})
        recorder.check(all(is_exact for _, is_exact in found), f"{name}: a resume was not exact")


def _table(results: Results) -> str:
    def row(name: str) -> list[str]:
        return [name, *(cell(results, "streams", name, each) for each in ("early", "late", "ratio"))]

    head = ["Stream", f"At sample {_EARLY:,}, s", f"At sample {_LATE:,}, s", "Ratio"]
    return markdown(head, map(row, results.rows("streams")))


PARTS = {"streams": streams}
TABLES = {"streams": Table(["streams"], _table)}
