"""Simulated launchers that speak the real protocol, on a real store."""

import contextlib
import json
from dataclasses import replace

import pytest

from ft_supervisor.policy.updates import (
    PROTOCOL,
    CreateJob,
    JobTerms,
    LogEntry,
    NodeDesc,
)
from ft_supervisor.rendezvous import codec, multi_node
from ft_supervisor.rendezvous.store import C10dStore
from support.simulated_launchers import c10d_store, launcher_groups

pytestmark = pytest.mark.slow


def become_a_later_release():
    multi_node.PROTOCOL += 1


@pytest.fixture
def store():
    with c10d_store() as rendezvous:
        yield replace(rendezvous, node_timeout=30.0)  # so that a busy machine loses no node


@pytest.fixture
def make_group(store):
    with contextlib.ExitStack() as stack:
        yield lambda prepare=None: stack.enter_context(launcher_groups(1, prepare))[0]


@pytest.mark.parametrize("nodes", [2, pytest.param(4, marks=pytest.mark.long), 12])
def test_a_restart_costs_each_node_a_fixed_number_of_store_operations(store, make_group, nodes):
    group, restarts = make_group(), 3
    group.add([f"n{number}" for number in range(nodes)], replace(store, min_nodes=nodes, max_nodes=nodes))
    (first,) = group.wait_for(0)
    group.take_counts()
    for attempt in range(restarts):
        group.kill_ranks([first.members[attempt % nodes]], attempt)
        assert group.wait_for(attempt + 1) == {(attempt + 1, attempt + 1, first.members)}
    # Each node reads three updates, and writes and deletes two answers. Its last deletion may be still to come.
    # Besides, three updates are proposed, and the leader reads the others' answers twice.
    counts = group.take_counts()
    assert counts["rounds", "calls"] == pytest.approx(restarts * (7 * nodes + 5), abs=nodes)
    assert counts["rounds", "keys"] == pytest.approx(restarts * (9 * nodes + 1), abs=nodes)


def time_out_twice():
    plain, failures = C10dStore.new_connection, [TimeoutError(), TimeoutError()]

    def new_connection(store):
        with contextlib.suppress(IndexError):
            raise failures.pop()
        return plain(store)

    C10dStore.new_connection = new_connection


def test_a_connection_that_times_out_is_made_again(store, make_group):
    (group := make_group(time_out_twice)).add(["a", "b"], replace(store, min_nodes=2, max_nodes=2))
    (view,) = group.wait_for(0)
    assert sorted(view.members) == ["a", "b"]


def test_a_node_of_an_incompatible_release_is_told_so_and_the_job_goes_on(store, make_group):
    members, stranger, store = (
        make_group(),
        make_group(become_a_later_release),
        replace(store, min_nodes=2, max_nodes=2),
    )
    members.add(["a", "b"], store)
    (first,) = members.wait_for(0)
    stranger.add(["c"], store)
    (ending,) = stranger.wait_for(0)
    assert ending.startswith("c: exit 2: the nodes disagree: this node runs ft-supervisor")
    members.kill_ranks(["b"], 0)
    assert members.wait_for(1) == {(1, 1, first.members)}


@pytest.mark.parametrize("can_read_the_first", [False, True])
def test_a_node_that_cannot_read_the_jobs_log_is_told_its_release(store, make_group, can_read_the_first):
    created = CreateJob(JobTerms(PROTOCOL + 1, "99.0", 1, 1), NodeDesc("b", "b", 1))
    first = json.loads(codec.encode(LogEntry("b", created)))
    client = C10dStore(*store.endpoints[0])
    client.put("/ft/'none'/beat/b", b"{}")
    for position, entry in enumerate(
        [first, {}] if can_read_the_first else [{"order": {"terms": first["order"]["terms"]}}], 1
    ):
        client.put(f"/ft/'none'/order/{position}", json.dumps(entry).encode())
    (group := make_group()).add(["a"], store)
    (ending,) = group.wait_for(0)
    assert ending.startswith("a: exit 2: the nodes disagree") and "cannot work with the job's 99.0" in ending
