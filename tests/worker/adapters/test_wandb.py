"""Which earlier wandb run a call of `wandb.init` continues."""

import pytest

from ft_worker.adapters.wandb.resume import Call, Record, to_continue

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
