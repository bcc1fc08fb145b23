"""Reads a soak's history, and names what it finds wrong. It trusts nothing that a launcher says but its saves."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator

Row = dict


def violations(history: list[Row], clean: list[Row], commits: list[tuple[float, int]], samples: int) -> Iterator[str]:
    """`commits` has the time and step of each checkpoint that was reported as saved, and that nobody damaged."""
    yield from _of_samples(history, samples)
    yield from _of_resumes(history, commits)
    yield from _of_overlaps(history)
    if _standing(history) != _standing(clean):
        yield "the order of the samples differs from a clean run's"
    if not _digests(clean) or _digests(history) != _digests(clean):
        yield "the final bits differ from a clean run's"


def _rows(history: list[Row], kind: str) -> list[Row]:
    return sorted((each for each in history if each["kind"] == kind), key=lambda each: (each["attempt"], each["at"]))


def _digests(history: list[Row]) -> dict[int, str]:
    return {each["rank"]: each["digest"] for each in _rows(history, "done")}


def _standing(history: list[Row]) -> dict[tuple[int, int], tuple[int, list[int]]]:
    """Return the epoch and samples by rank and step. A resume undoes all steps after its own."""
    steps: dict[int, list[Row]] = defaultdict(list)
    for each in sorted(_rows(history, "resumed") + _rows(history, "step"), key=lambda row: (row["attempt"], row["at"])):
        own = steps[each["rank"]]
        while each["kind"] == "resumed" and own and own[-1]["step"] > each["step"]:
            own.pop()
        if each["kind"] == "step":
            own.append(each)
    return {(rank, place): (row["epoch"], row["ids"]) for rank, own in steps.items() for place, row in enumerate(own)}


def _of_samples(history: list[Row], samples: int) -> Iterator[str]:
    epochs: dict[int, list[int]] = defaultdict(list)
    for epoch, ids in _standing(history).values():
        epochs[epoch] += ids
    for epoch in range(max(epochs, default=0) + 1):
        if sorted(epochs[epoch]) != list(range(samples)):
            seen = len(set(epochs[epoch]))
            yield f"epoch {epoch} has lost {samples - seen} samples, and repeated {len(epochs[epoch]) - seen}"


def _of_resumes(history: list[Row], commits: list[tuple[float, int]]) -> Iterator[str]:
    commits = sorted(commits)
    highest = list(itertools.accumulate((step for _, step in commits), max, initial=0))
    for attempt, rows in itertools.groupby(_rows(history, "resumed"), lambda each: each["attempt"]):
        steps = {each["step"] for each in rows}
        if len(steps) > 1:
            yield f"the ranks of one attempt resumed from steps {sorted(steps)}"
        if min(steps) < (committed := highest[bisect.bisect(commits, (attempt,))]):
            yield f"an attempt resumed from step {min(steps)}, after step {committed} had been committed"


def _of_overlaps(history: list[Row]) -> Iterator[str]:
    """A rank that is thawed may end the step that it was in. It may not begin and end another."""
    attempts = sorted({each["attempt"] for each in history})
    following = dict(itertools.pairwise(attempts))
    for each in _rows(history, "step"):
        if each["since"] > following.get(each["attempt"], float("inf")):
            yield f"rank {each['rank']} made step {each['step']} while a later attempt was live"
