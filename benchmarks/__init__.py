"""The benchmarks. `bench.py` is the command, `parts/` has what it measures, and `jobs/` the training scripts."""

import sys
from pathlib import Path

# The benchmarks start their jobs with the tests' runner, from `tests/support`.
sys.path.append(str(Path(__file__).absolute().parents[1] / "tests"))
