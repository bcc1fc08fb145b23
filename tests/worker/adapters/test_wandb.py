"""Which earlier wandb run a call of `wandb.init` continues, and the file that keeps its rows."""

import pytest

from ft_worker.adapters.wandb import journal
from ft_worker.adapters.wandb.records import Call, Record, digest, to_continue

CALL, RENAMED = Call("place", "name", "0.1"), Call("place", "another name", "0.1")


@pytest.mark.parametrize(
    ("records", "is_restart", "expected"),
    [
        ([Record("a", CALL, "earlier", is_finished=True)], False, "a"),
        ([Record("a", CALL, "now")], True, None),
        ([Record("a", RENAMED, "earlier")], True, "a"),
        ([Record("a", RENAMED, "earlier", is_finished=True)], True, None),
        ([Record("a", RENAMED, "earlier"), Record("b", RENAMED, "earlier")], True, None),
        ([Record("a", RENAMED, "long ago"), Record("b", RENAMED, "earlier")], True, "b"),
        ([Record("a", Call("another project", "name", "0.1"), "earlier")], True, None),
        ([Record("a", Call("place", "another trial", "0.2"), "earlier")], True, None),
        ([Record("a", Call("place", "an edited config", "0.2"), "earlier")], False, "a"),
    ],
)
def test_a_call_continues_a_run_only_where_there_is_no_doubt(records, is_restart, expected):
    found = to_continue(records, CALL, "now", is_restart)
    assert (found and found.id) == expected


@pytest.mark.parametrize(
    ("asked_before", "asked_now", "is_finished", "is_restart", "is_continued"),
    [
        ("a", "a", True, False, True),
        ("", "a", True, False, True),  # the script has saved the id that it got
        ("a", "drawn anew", False, True, True),
        ("a", "the next fold", True, True, False),
        ("a", "another", False, False, False),
        ("", "another", False, False, False),
    ],
)
def test_an_id_names_its_run_unless_a_restart_has_drawn_a_new_one(
    asked_before, asked_now, is_finished, is_restart, is_continued
):
    record = Record("a", Call("place", "name", "0.1", asked_before and digest(asked_before)), "earlier", is_finished)
    call = Call("place", "name", "0.1", digest(asked_now))
    assert (to_continue([record], call, "now", is_restart) is record) == is_continued


@pytest.mark.slow
def test_a_journal_keeps_only_its_newest_rows_and_a_line_that_is_cut_short_costs_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_FILE_SIZE", 1000)
    rows = journal.Journal(path := tmp_path / "run.rows", journal.Steps(0))
    for step in range(500):
        rows.publish(journal._request(item=[{"key": "x", "value_json": str(step)}]), lambda request: None)
    rows.close()
    with open(path, "ab") as file:
        file.write(b"[500, tr\0\0")
    kept = [(each.step, int(each.request.item[0].value_json)) for each in journal._newest_first(path)]
    assert 20 < len(kept) < 80
    assert kept == [(step, step) for step in range(499, 499 - len(kept), -1)]
