"""A drill's record of one rank: a line of JSON for each optimizer step, over all attempts."""

import contextlib
import json
from pathlib import Path
from typing import Literal, TypedDict

CLEAN = "clean"  # the folder of the run without faults, beside those of the others

Restored = Literal["all", "parameters", "nothing"]


class Row(TypedDict, total=False):
    optimizer: str
    step: int
    attempt: int
    began_at: float
    time: float
    before: list[str]  # two digests: of the parameters, and of the optimizer's state
    after: list[str]
    restored: Restored  # only in the first row of a restarted attempt
    settings: str
    lr: float
    inputs: list[str]
    batch: str
    streams: dict[str, str]
    has_saved: bool


def path(folder: Path, rank: int) -> Path:
    return folder / "trace" / f"rank-{rank}.jsonl"


def ranks_in(folder: Path) -> list[int]:
    return sorted(int(each.stem.removeprefix("rank-")) for each in path(folder, 0).parent.glob("rank-*.jsonl"))


def read(file: Path) -> list[Row]:
    rows = []
    with contextlib.suppress(FileNotFoundError), open(file, "rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
    return rows


def resumed_from(state: list[str], own: list[Row], clean: list[Row]) -> tuple[int, Restored]:
    """Return the step that left an optimizer in this `state`, and how much of the state is that step's.

    The clean run's rows know a step that a killed rank had no time to write down.
    """
    last = own[-1]["step"] if own else 0
    known = [(row["step"] - 1, row["before"]) for row in (*own, *clean)]
    known += [(row["step"], row["after"]) for row in (*own, *clean)]
    known = [(step, digests) for step, digests in known if step <= last + 1]
    if steps := [step for step, digests in known if digests == state]:
        return max(steps), "all"
    if steps := [step for step, digests in known if digests[0] == state[0]]:
        return max(steps), "parameters"
    return last, "nothing"
