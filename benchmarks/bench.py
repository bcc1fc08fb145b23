"""Runs this project side by side with its peers, and writes the results into the docs and the README.

`make bench` installs the peers first. A part that is not named keeps its results in docs/benchmarks.json.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import signal
from pathlib import Path

from contest import pages, plot
from contest.contenders import EVERYONE
from contest.parts import PARTS, Options
from contest.results import Results

ROOT = Path(__file__).absolute().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--only", nargs="+", metavar="WORD", help="contenders with it in their name. Writes nothing")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=10, help="of goodput with Run")
    parser.add_argument("--other-minutes", type=float, help="of goodput for each of the others. By default the same")
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are ended
    chosen = [each for each in EVERYONE if not given.only or any(word in each.name for word in given.only)]
    absent = {each.name: each.why_absent for each in chosen if each.why_absent}
    present = [each for each in chosen if each.name not in absent]
    options = Options(
        present, given.rounds, given.ranks, given.seed, given.minutes, given.other_minutes or given.minutes
    )
    machine = (
        f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, "
        f"torch {importlib.metadata.version('torch')}"
    )
    store = ROOT / "docs" / "benchmarks.json"
    for name in given.parts:
        result = {"machine": machine, "absent": absent, "samples": PARTS[name](options)}
        if not given.only:
            results = (json.loads(store.read_text()) if store.exists() else {}) | {name: result}
            lines = [f"{json.dumps(part)}: {json.dumps(results[part])}" for part in PARTS if part in results]
            store.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if not given.only:
        results = Results(json.loads(store.read_text()))
        for page in (ROOT / "docs" / "benchmarks.md", ROOT / "README.md"):
            page.write_text(pages.filled(page.read_text(), results))
        plot.draw(results, ROOT / "docs" / "benchmarks.png")


if __name__ == "__main__":
    main()
