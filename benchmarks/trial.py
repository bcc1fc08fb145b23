"""A trial is one run of one job in a temporary folder. It may have several commands, such as one for each node."""

import contextlib
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks.systems import on_one_node
from support.harness import LAUNCHER, read_lines
from support.runner import Runner, wait_until

T = TypeVar("T")


class Trial:
    """Use it in a `with` statement, which ends all its processes and removes its folder."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="ft-bench-"))
        self.runners: list[Runner] = []
        self.keeps_folder = False
        self._positions: dict[str, int] = {}

    def __enter__(self):
        return self

    def __exit__(self, *_: object) -> None:
        for each in self.runners:
            each.clean_up()
        if self.keeps_folder:
            print(f"The job's files are kept in {self.folder}", file=sys.stderr)
        else:
            shutil.rmtree(self.folder, ignore_errors=True)

    def new_runner(self, **variables: str) -> Runner:
        self.runners.append(runner := Runner(self.folder, self.folder / "output" / str(len(self.runners))))
        runner.env |= variables
        runner.env.pop("TORCHINDUCTOR_CACHE_DIR", None)  # torch sets it here. A job's own is in its empty TMPDIR
        return runner

    def processes(self) -> list[psutil.Process]:
        return [process for each in self.runners for process in each.processes()]

    def has_ended(self) -> bool:
        """The first command is one that no fault strikes."""
        return self.runners[0].has_ended()

    def explain(self) -> str:
        return "\n".join(each.explain() for each in self.runners[-3:] if each.process)

    def wait_for(self, condition: Callable[[], T], timeout: float = 120, interval: float = 0.05) -> T:
        """It looks seldom, since the job that is timed shares the cores. The ranks take the times themselves."""
        return wait_until(condition, self.explain, self.has_ended, timeout, interval)

    def lines(self, name: str) -> list[list[str]]:
        """Return the words of each whole line in a file that the ranks append to."""
        text = (self.folder / name).read_text() if (self.folder / name).exists() else ""
        return [line.split() for line in text[: text.rfind("\n") + 1].splitlines()]

    def new_lines(self, name: str) -> list[str]:
        """Return the whole lines that such a file has gained since the last call."""
        with open(self.folder / name, "a+") as file:
            file.seek(position := self._positions.get(name, 0))
            text = file.read()
        end = text.rfind("\n") + 1
        self._positions[name] = position + end
        return text[:end].splitlines()

    def events(self, kind: str) -> list[dict]:
        """Return these events of `ft_launcher`, from all nodes. `at` is added: the time on the ranks' clock."""
        offset = time.time() - time.monotonic()
        rows = [row for path in self.folder.glob("logs/**/events*.jsonl") for row in read_lines(path)]
        found = [row | {"at": row["time"] - offset} for row in rows if row["kind"] == kind]
        return sorted(found, key=lambda row: row["at"])


@contextlib.contextmanager
def launched(ranks: int, *arguments: object) -> Iterator[Trial]:
    """Run `ft_launcher` on one node, with these further flags, script and arguments."""
    with Trial() as trial:
        trial.new_runner().execute(*on_one_node(LAUNCHER, ranks), "--log-dir=logs", *arguments)
        yield trial
