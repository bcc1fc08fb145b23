"""Measures this project beside its peers, stores the samples, and writes the tables in the docs and the README.

`make bench` installs the peers first. A part that is not run keeps its samples in docs/benchmarks.json. With --only,
--smoke or --out, the tables are printed and the repository is left as it is. A run can be made in pieces: give each an
--out, and then name those files after --merge. A row that is measured again replaces the old one.

It exits with 1 if a part's check fails, as when a job that had faults ends with other weights than a clean one. It
judges no time.
"""

import argparse
import compileall
import importlib.metadata
import os
import platform
import signal
import sys
import time
from pathlib import Path

from benchmarks.pages import filled, tables_of
from benchmarks.parts import PARTS
from benchmarks.recorder import Options, Recorder
from benchmarks.results import PartResult, Results
from benchmarks.systems import SYSTEMS
from support.harness import ROOT
from support.runner import NO_DNS, WaitFailed

DOCS = ROOT / "docs"
STORE = DOCS / "benchmarks.json"
_AT_SMOKE_SIZES = ", at the smallest sizes"


def main() -> int:
    given = _arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that jobs and network namespaces are removed
    os.environ.update(NO_DNS)
    for root in ("supervisor", "worker", "benchmarks"):  # no start should have to compile, since a peer's does not
        compileall.compile_dir(ROOT / root, quiet=1)
    options = Options(
        only=given.only,
        is_smoke=given.smoke,
        rounds=1 if given.smoke else given.rounds,
        ranks=given.ranks,
        seed=given.seed,
        minutes=given.minutes,
        other_minutes=given.other_minutes or given.minutes,
        faults=given.faults,
    )
    is_for_the_docs = not (given.only or given.smoke or given.out)
    path = STORE if is_for_the_docs else given.out
    results = Results.read(path) if path and path.exists() else Results({})
    absent = {each.name: each.why_absent for each in SYSTEMS if each.why_absent and options.selects(each.name)}
    failures = []
    for each in given.merge:
        for name, result in Results.read(each).parts.items():
            results.merge(name, result)
            results.write(path)
    for name in given.parts:
        print(f"== {name}", flush=True)
        recorder, began = Recorder(), time.monotonic()
        try:
            PARTS[name](options, recorder)
        except WaitFailed as error:
            recorder.failures.append(str(error))
        else:
            results.merge(name, PartResult(machine=_machine(given.smoke), absent=absent, samples=recorder.samples))
            if path:
                results.write(path)
        print(f"{name} took {time.monotonic() - began:.0f} s", flush=True)
        failures += [f"{name} FAILED: {each}" for each in recorder.failures]
    if is_for_the_docs:
        _write_docs(results)
    print("", *tables_of(given.parts, results), *failures, sep="\n\n")
    return 1 if failures else 0


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--parts", nargs="*", choices=PARTS, metavar="PART", help=f"of {', '.join(PARTS)}")
    add("--only", nargs="+", default=[], metavar="WORD", help="run only the systems and cases with it in their name")
    add("--smoke", action="store_true", help="run each part at its smallest size, to see that it works")
    add("--out", type=Path, metavar="FILE", help="store the samples in this file")
    add("--merge", nargs="+", type=Path, default=[], metavar="FILE", help="store the samples of these files too")
    add("--rounds", type=int, default=3, help="how often a measurement is repeated")
    add("--ranks", type=int, default=2, help="where the part does not fix them")
    add("--seed", type=int, default=0)
    add("--minutes", type=float, default=10, help="of goodput with Run")
    add("--other-minutes", type=float, help="of goodput for each of the others. By default the same")
    add("--faults", type=int, help="in each case of a real job, `faults` or a soak, in place of the case's own number")
    given = parser.parse_args()
    if given.merge and (given.only or given.smoke):
        parser.error("--merge cannot be combined with --only or --smoke")
    for path in given.merge:
        if not path.is_file():
            parser.error(f"there is no file {path} to merge")
        if any(each["machine"].endswith(_AT_SMOKE_SIZES) for each in Results.read(path).parts.values()):
            parser.error(f"{path} has samples from --smoke, which are not of the sizes that the tables name")
    if given.parts is None:
        given.parts = [] if given.merge else list(PARTS)
    return given


def _machine(is_smoke: bool) -> str:
    cores, torch = len(os.sched_getaffinity(0)), importlib.metadata.version("torch")
    return f"{cores} cores, Python {platform.python_version()}, torch {torch}{_AT_SMOKE_SIZES * is_smoke}"


def _write_docs(results: Results) -> None:
    for page in (DOCS / "benchmarks.md", ROOT / "README.md"):
        page.write_text(filled(page.read_text(), results))
    from benchmarks import plot  # nothing else needs matplotlib

    plot.draw(results, DOCS / "benchmarks.png")


if __name__ == "__main__":
    sys.exit(main())
