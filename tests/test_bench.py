"""The benchmark's arithmetic is right, and the manual's tables are those of its stored samples."""

import importlib
import json

import pytest

from support.harness import ROOT


@pytest.fixture
def contest(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return lambda name: importlib.import_module(f"contest.{name}")


def life(record, pid, began, numbers, size=2):
    """One step in a second."""
    return [record.Step(began + at, pid, 0, 0, size, number) for at, number in enumerate(numbers)]


def test_goodput_leaves_out_the_pause_and_the_steps_that_are_redone(contest):
    record = contest("record")
    before, after = life(record, 1, 0, range(11)), life(record, 2, 14, range(8, 15))
    assert record.steps_redone(before + after, after[0], {(1, 0)}) == 3
    assert record.goodput(before + after, 0, 20, 2) == pytest.approx(14 / 20)


def test_a_step_on_half_the_ranks_counts_half(contest):
    record = contest("record")
    steps = life(record, 1, 0, range(7)) + life(record, 2, 7, range(7, 11), size=1)
    assert record.steps_redone(steps, steps[7], {(1, 0)}) == 0
    assert record.goodput(steps, 0, 10, 2) == pytest.approx(8 / 10)


def test_the_best_is_bold_also_if_it_is_a_peer_but_not_if_it_got_stuck(contest):
    samples = {"ft_launcher, Run": {"start": [1, None]}, "torchrun": {"start": [2]}, "torchft": {"start": [3]}}
    results = contest("results").Results({"starts": {"machine": "", "absent": {}, "samples": samples}})
    table = contest("pages").filled("<!-- bench: healthy -->\n<!-- end -->", results)
    assert "| ft_launcher, Run | 1.00; stuck in 1 of 2 |" in table
    assert "| torchrun | **2.00** |" in table


@pytest.mark.parametrize("name", ["README.md", "docs/benchmarks.md"])
def test_the_tables_are_those_of_the_stored_samples(contest, name):
    results = contest("results").Results(json.loads((ROOT / "docs" / "benchmarks.json").read_text()))
    page = (ROOT / name).read_text()
    assert "<!-- bench: " in page
    assert contest("pages").filled(page, results) == page
