"""The manual's tables are those of the stored samples."""

import pytest

from benchmarks.bench import STORE
from benchmarks.pages import filled
from benchmarks.parts import PARTS, TABLES
from benchmarks.results import Results
from support.harness import ROOT


def part(samples, machine=""):
    return {"machine": machine, "absent": {}, "samples": samples}


def test_the_best_is_bold_also_if_it_is_a_peer_but_not_if_it_got_stuck():
    samples = {"ft_launcher, Run": {"start": [1, None]}, "torchrun": {"start": [2]}, "torchft": {"start": [3]}}
    results = Results({"starts": part(samples)})
    table = filled("<!-- bench: healthy -->\n<!-- end -->", results)
    assert "| ft_launcher, Run | 1.00; stuck in 1 of 2 |" in table
    assert "| torchrun | **2.00** |" in table


def test_a_piece_replaces_its_own_rows_and_is_never_mixed_with_another_machines():
    results = Results({"starts": part({"a": {"start": [1]}, "b": {"start": [2]}})})
    results.merge("starts", part({"b": {"start": [3]}, "c": {"start": [4]}}))
    assert results.rows("starts") == {"a": {"start": [1]}, "b": {"start": [3]}, "c": {"start": [4]}}
    results.merge("starts", part({"a": {"start": [5]}}, "another"))
    assert results.rows("starts") == {"a": {"start": [5]}}


@pytest.mark.parametrize("table", ["real", "real_headline"])
def test_a_real_jobs_row_shows_wrong_bits_and_launches_that_got_stuck(table):
    ours, theirs = {"kill": [1, 2, 3], "same bits": [1, 0]}, {"kill": [30, None], "same bits": [1]}
    results = Results({"ddp-1000": part({"ft_launcher, Run": ours, "torchrun": theirs})})
    cells = filled(f"<!-- bench: {table} -->\n<!-- end -->", results).splitlines()[3].split(" | ")
    assert "other bits" in cells[1]
    assert "stuck in 1 of 2" in cells[2] and "other bits" not in cells[2]
    assert "15.0" in cells and "not run" in cells


def test_a_table_with_no_samples_is_left_as_it_is():
    page = "<!-- bench: soak -->\nEarlier figures.\n<!-- end -->"
    assert filled(page, Results({})) == page


@pytest.mark.parametrize("name", ["README.md", "docs/benchmarks.md"])
def test_the_tables_are_those_of_the_stored_samples(name):
    page = (ROOT / name).read_text()
    assert "<!-- bench: " in page
    assert filled(page, Results.read(STORE)) == page


def test_each_part_is_named_on_the_page_and_has_its_table_there():
    page = (ROOT / "docs" / "benchmarks.md").read_text()
    assert [name for name in PARTS if f"`{name}`" not in page] == []
    assert [name for name in TABLES if f"<!-- bench: {name} -->" not in page] == []
    assert {part for table in TABLES.values() for part in table.parts} == PARTS.keys()
    assert Results.read(STORE).parts.keys() <= PARTS.keys()
