"""What the nodes of a job do around its end."""

import signal
import threading
from types import SimpleNamespace

from ft_supervisor.policy.job_state import JobState
from ft_supervisor.policy.node_failures import KeepAlive
from ft_supervisor.policy.updates import (
    PROTOCOL,
    AdmitNodes,
    Assignment,
    CreateJob,
    JobEnd,
    JobTerms,
    LeaveJob,
    NodeDesc,
    RemoveNodes,
    StopJob,
)
from ft_supervisor.rendezvous.membership import Membership
from ft_supervisor.rendezvous.store_client import PollResult
from ft_supervisor.snapshot_store import exit_save

TERMS = JobTerms(PROTOCOL, "", 2, 3)


def state_of(names, *updates):
    first, *others = (NodeDesc(name, name, 1) for name in names)
    job_state = JobState(CreateJob(TERMS, first), 1)
    for update in (AdmitNodes(others, len(others), []), *updates):
        job_state.apply(update)
    return job_state


def test_a_new_job_begins_only_once_the_nodes_of_the_last_have_gone():
    membership = Membership(NodeDesc("new", "new", 1), TERMS, 5.0, None)
    membership.job_state = state_of("ab", JobEnd(75, ""))
    for has_gone in (False, True):
        membership.note_poll(
            PollResult(0.0, 0.0, True, {"a": KeepAlive(is_gone=True), "b": KeepAlive(is_gone=has_gone)}, {})
        )
        membership.keep_joining(client=None)  # it does not ask to join the job that has ended
        assert isinstance(membership.due_update(), CreateJob) == has_gone


def test_all_stop_when_a_loss_leaves_too_few_without_a_node_that_is_leaving():
    job_state = state_of("abc", Assignment(list("abc"), 1), LeaveJob("c", signal.SIGTERM))
    assert job_state.stop is None
    job_state.apply(RemoveNodes(["b"], [], []))
    assert job_state.stop == StopJob("c", signal.SIGTERM)


def test_the_last_save_outlasts_a_store_that_is_silent_for_a_while(monkeypatch):
    end, has_waited = JobEnd(1, "", unsaved=["folder"], nodes=["a", "b"]), threading.Event()
    rdzv = SimpleNamespace(
        is_single_node=False, has_lease=False, is_closed=False, has_decided=True, job_state=state_of("ab", end)
    )
    monkeypatch.setattr(exit_save, "_TIME_TO_FOLLOW", -1.0)
    monkeypatch.setattr(exit_save, "_save", lambda *_: has_waited.wait() and [(7, "path")])
    folders, loop = SimpleNamespace(named=str), SimpleNamespace(until=lambda *_: has_waited.set())
    log = SimpleNamespace(emit=lambda *_, **__: None)
    assert list(exit_save.save_on_exit(folders, rdzv, end, loop, log, bool, None, None)) == [7]
