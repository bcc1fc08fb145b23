"""The manual's tables are those of the stored samples."""

import pytest

from benchmarks.bench import STORE
from benchmarks.pages import filled
from benchmarks.parts import PARTS, TABLES
from benchmarks.results import Results
from support.harness import ROOT


def test_the_best_is_bold_also_if_it_is_a_peer_but_not_if_it_got_stuck():
    samples = {"ft_launcher, Run": {"start": [1, None]}, "torchrun": {"start": [2]}, "torchft": {"start": [3]}}
    results = Results({"starts": {"machine": "", "absent": {}, "samples": samples}})
    table = filled("<!-- bench: healthy -->\n<!-- end -->", results)
    assert "| ft_launcher, Run | 1.00; stuck in 1 of 2 |" in table
    assert "| torchrun | **2.00** |" in table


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
