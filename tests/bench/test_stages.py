"""The benchmark's division of a recovery into stages."""

from benchmarks.stages import Mark, ordinary_step, stage_times
from benchmarks.steps import Step


def test_a_stage_ends_when_the_last_rank_is_through_it_for_the_first_time():
    before = [Mark(9, 1, "model")]
    first = [Mark(11, 1, "model"), Mark(14, 1, "group"), Mark(15, 1, "load"), Mark(19, 1, "load")]
    second = [Mark(13, 2, "model"), Mark(14, 2, "group"), Mark(17, 2, "load")]
    assert stage_times(before + first + second, 10, 20) == {"model": 3, "group": 1, "load": 3, "step": 3}


def test_an_ordinary_step_is_none_of_an_attempts_first_two_and_has_no_save_in_it():
    def attempt(pid, *ends):
        return [Step(at, pid, 0, 0, 2, number) for number, at in enumerate(ends)]

    steps = attempt(1, 10, 15, 20) + attempt(2, 30, 39) + attempt(3, 50, 59)
    assert ordinary_step(steps, []) == 5
    assert ordinary_step(steps, [Mark(18, 1, "load"), Mark(19, 7, "load")]) == 2
