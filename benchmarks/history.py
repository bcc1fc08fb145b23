"""Audits the history that the ranks of `jobs/audited.py` write. It trusts nothing that a launcher says but its saves.

A history is a list of rows, whose `kind` is "resumed", "step" or "done". A row's `attempt` is the time at which that
attempt began. All functions here are pure.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

Row = dict


def violations(history: list[Row], clean: list[Row], commits: list[tuple[float, int]], samples: int) -> Iterator[str]:
    """Yield what is wrong with the history of a job of a fixed size, given that of the same job with no fault.

    `commits` has the time and step of each checkpoint that was reported as saved, and that nobody damaged.
    """
    kept = _kept_by_rank(history)
    epochs = max((epoch for steps in kept.values() for epoch, _ in steps), default=0) + 1
    yield from _wrong_epochs(itertools.chain(*kept.values()), epochs, samples)
    yield from _wrong_resumes(history, commits)
    yield from _overlaps(history)
    if kept != _kept_by_rank(clean):
        yield "the order of the samples differs from a clean run's"
    if not _digests(clean) or _digests(history) != _digests(clean):
        yield "the final bits differ from a clean run's"


def wrong_epochs_at_any_size(history: list[Row], epochs: int, samples: int) -> Iterator[str]:
    """Check the first epochs of a job whose ranks come and go, and in which each rank records all ranks' samples."""
    steps = {each["step"]: (each["epoch"], each["ids"]) for each in _kept(history)}
    return _wrong_epochs(steps.values(), epochs, samples)


def steps_redone(history: list[Row]) -> list[int]:
    """Return, for each restart, how many finished steps it went back."""
    resumed = {each["attempt"]: each["step"] for each in _rows(history, "resumed")}
    reached = dict(resumed)
    for each in _rows(history, "step"):
        reached[each["attempt"]] = max(reached[each["attempt"]], each["step"])
    return [max(reached[before] - resumed[after], 0) for before, after in itertools.pairwise(resumed)]


def mean_step_time(history: list[Row], attempt: float) -> float:
    """Rank 0 must have made two steps in the attempt."""
    times = [each["at"] for each in history if (each["kind"], each["attempt"], each["rank"]) == ("step", attempt, 0)]
    return (times[-1] - times[0]) / (len(times) - 1)


def _rows(history: list[Row], *kinds: str) -> list[Row]:
    return sorted((each for each in history if each["kind"] in kinds), key=lambda each: (each["attempt"], each["at"]))


def _digests(history: list[Row]) -> dict[int, str]:
    return {each["rank"]: each["digest"] for each in _rows(history, "done")}


def _kept(history: list[Row]) -> list[Row]:
    """Return the steps that no later resume has undone, in their order."""
    kept, least_later_resume = [], float("inf")
    for _, group in itertools.groupby(reversed(_rows(history, "resumed", "step")), lambda each: each["attempt"]):
        rows = list(group)
        kept += [each for each in rows if each["kind"] == "step" and each["step"] <= least_later_resume]
        least_later_resume = min([least_later_resume, *(each["step"] for each in rows if each["kind"] == "resumed")])
    return kept[::-1]


def _kept_by_rank(history: list[Row]) -> dict[int, list[tuple[int, list[int]]]]:
    steps = defaultdict(list)
    for each in _kept(history):
        steps[each["rank"]].append((each["epoch"], each["ids"]))
    return steps


def _wrong_epochs(steps: Iterable[tuple[int, list[int]]], epochs: int, samples: int) -> Iterator[str]:
    seen: dict[int, list[int]] = defaultdict(list)
    for epoch, ids in steps:
        seen[epoch] += ids
    for epoch in range(epochs):
        if sorted(seen[epoch]) != list(range(samples)):
            distinct = len(set(seen[epoch]))
            yield f"epoch {epoch} has lost {samples - distinct} samples, and repeated {len(seen[epoch]) - distinct}"


def _wrong_resumes(history: list[Row], commits: list[tuple[float, int]]) -> Iterator[str]:
    commits = sorted(commits)
    highest = list(itertools.accumulate((step for _, step in commits), max, initial=0))
    for attempt, rows in itertools.groupby(_rows(history, "resumed"), lambda each: each["attempt"]):
        steps = {each["step"] for each in rows}
        if len(steps) > 1:
            yield f"the ranks of one attempt resumed from steps {sorted(steps)}"
        if min(steps) < (committed := highest[bisect.bisect(commits, (attempt,))]):
            yield f"an attempt resumed from step {min(steps)}, after step {committed} had been committed"


def _overlaps(history: list[Row]) -> Iterator[str]:
    """A rank that was frozen may end the step that it was in. It may not begin and end another."""
    attempts = sorted({each["attempt"] for each in history})
    following = dict(itertools.pairwise(attempts))
    for each in _rows(history, "step"):
        if each["since"] > following.get(each["attempt"], float("inf")):
            yield f"rank {each['rank']} made step {each['step']} while a later attempt was live"
