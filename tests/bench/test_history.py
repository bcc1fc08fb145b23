"""The audit of a job's history finds each kind of violation."""

import pytest

from benchmarks.history import steps_redone, violations, wrong_epochs_at_any_size


def attempt(began, resumed, last, digest=None):
    """One rank, one sample in a step, and a step in a second."""
    rows = [{"kind": "resumed", "step": resumed}]
    rows += [{"kind": "step", "step": step + 1, "epoch": 0, "ids": [step]} for step in range(resumed, last)]
    rows += [{"kind": "done", "digest": digest}] if digest else []
    return [row | {"rank": 0, "attempt": began, "since": began + at, "at": began + at} for at, row in enumerate(rows)]


CLEAN, BROKEN_OFF = attempt(0, 0, 6, "same"), attempt(0, 0, 4)
HISTORIES = {
    None: BROKEN_OFF + attempt(10, 3, 6, "same"),
    "has lost 1 samples": BROKEN_OFF + attempt(10, 5, 6, "same"),
    "and repeated 1": BROKEN_OFF + [row | {"ids": [0]} for row in attempt(10, 4, 5)] + attempt(20, 5, 6, "same"),
    "after step 2 had been committed": BROKEN_OFF + attempt(10, 1, 6, "same"),
    "while a later attempt was live": BROKEN_OFF + attempt(3.5, 3, 6, "same"),
    "the final bits differ": BROKEN_OFF + attempt(10, 3, 6, "other"),
}


@pytest.mark.parametrize("words", HISTORIES)
def test_a_history_is_faulted_for_what_is_wrong_with_it(words):
    found = list(violations(HISTORIES[words], CLEAN, commits=[(2.5, 2)], samples=6))
    assert words in found[0] if words else found == []


def test_the_steps_that_each_restart_redoes_are_counted():
    assert steps_redone(BROKEN_OFF + attempt(10, 3, 3) + attempt(20, 1, 5) + attempt(30, 5, 6)) == [1, 2, 0]


def test_a_resume_also_undoes_the_steps_of_a_rank_that_is_gone():
    lost_rank = [row | {"rank": 1, "ids": [0]} if row.get("step") == 4 else row | {"rank": 1} for row in BROKEN_OFF]
    assert list(wrong_epochs_at_any_size(BROKEN_OFF + lost_rank + attempt(10, 3, 6), epochs=1, samples=6)) == []
    (found,) = wrong_epochs_at_any_size(BROKEN_OFF + attempt(10, 5, 6), epochs=1, samples=6)
    assert "has lost 1 samples" in found
