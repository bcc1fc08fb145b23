"""What comes at or after the end of a job of several nodes: a node that returns, a silent store, another job."""

import signal
import threading
from types import SimpleNamespace

from ft_supervisor.keeping import flush
from ft_supervisor.policy.ledger import Ledger
from ft_supervisor.policy.orders import PROTOCOL, Admit, Card, End, Found, Leave, Lose, Seating, Stop, Terms
from ft_supervisor.policy.vigil import Beat
from ft_supervisor.team.line import Reading
from ft_supervisor.team.presence import Presence
from nodes import freeze

SHELL = ("--no-python", "sh", "-c")
UNTIL_GO = "echo $RANK; until [ -e go ]; do sleep 0.05; done"
TERMS = Terms(PROTOCOL, "", 2, 3)


def ledger_of(names, *orders):
    first, *others = (Card(name, name, 1) for name in names)
    ledger = Ledger(Found(TERMS, first), 1)
    for order in (Admit(others, len(others), []), *orders):
        ledger.apply(order)
    return ledger


def test_a_node_that_returns_after_the_end_does_not_run_the_job_again(nodes):
    nodes.run_store_apart()
    nodes.will_run("--nnodes=1:2", "--ft-node-timeout=3", *SHELL, UNTIL_GO)
    first, second = nodes.begin("first", "second")
    second.wait_for(lambda: second.stdout)
    freeze(second)
    first.wait_for_event("membership", ranks=1)
    first.go_on().finish()
    second.signal_everything(signal.SIGCONT)
    assert "the job ended while this node was away" in second.finish().last_line
    assert second.stdout == "1\n"


def test_a_new_job_begins_only_once_the_nodes_of_the_last_have_gone():
    presence = Presence(Card("new", "new", 1), TERMS, 5.0, None)
    presence.ledger = ledger_of("ab", End(75, ""))
    for has_gone in (False, True):
        presence.note(Reading(0.0, 0.0, True, {"a": Beat(is_gone=True), "b": Beat(is_gone=has_gone)}, {}))
        presence.queue_up(line=None)  # it does not apply to the job that has ended
        assert isinstance(presence.order(), Found) == has_gone


def test_the_last_save_outlasts_a_store_that_is_silent_for_a_while(monkeypatch):
    end, has_waited = End(1, "", unsaved=["folder"], nodes=["a", "b"]), threading.Event()
    team = SimpleNamespace(is_alone=False, is_sure=False, is_out=False, has_decided=True, ledger=ledger_of("ab", end))
    monkeypatch.setattr(flush, "_TIME_TO_FOLLOW", -1.0)
    monkeypatch.setattr(flush, "_together", lambda *_: has_waited.wait() and [(7, "path")])
    folders, loop = SimpleNamespace(named=str), SimpleNamespace(until=lambda *_: has_waited.set())
    log = SimpleNamespace(emit=lambda *_, **__: None)
    assert list(flush.flush(folders, team, end, loop, log, bool)) == [7]


def test_a_second_static_job_on_the_same_port_is_told_so(nodes):
    nodes.meeting = ["--nnodes=2", f"--master-addr={nodes.address}", "--ft-node-timeout=2"]
    nodes.will_run(*SHELL, UNTIL_GO)
    first, second = (nodes.start(nodes.new(name), f"--node-rank={number}") for number, name in enumerate("ab"))
    second.wait_for(lambda: second.stdout)
    assert "its own --master-port" in nodes.launch(nodes.new("other"), "--node-rank=0").finish(2).last_line
    assert first.go_on().finish().stdout == "0\n"


def test_a_second_static_job_does_not_take_the_end_of_the_first_for_its_own(nodes):
    nodes.meeting = ["--nnodes=2", f"--master-addr={nodes.address}", "--ft-node-timeout=100"]
    nodes.will_run(*SHELL, UNTIL_GO)
    first, second = (nodes.start(nodes.new(name), f"--node-rank={number}") for number, name in enumerate("ab"))
    second.wait_for(lambda: second.stdout)
    other = nodes.start(nodes.new("other"), "--node-rank=0")
    assert (first.go_on().finish().stdout, second.finish().stdout) == ("0\n", "1\n")
    assert "its own --master-port" in other.finish(2).last_line


def test_each_job_with_no_name_on_an_outside_store_is_a_new_run(nodes):
    nodes.run_store_apart()
    nodes.meeting.remove("--rdzv-id=job")
    nodes.will_run("--nnodes=1:2", "--rdzv-conf=last_call_timeout=0", *SHELL, "echo $TORCHELASTIC_RUN_ID")
    assert len({nodes.launch(nodes.new(name)).finish().stdout for name in "ab"}) == 2


def test_all_stop_when_a_loss_leaves_too_few_without_a_node_that_is_leaving():
    ledger = ledger_of("abc", Seating(list("abc"), 1), Leave("c", signal.SIGTERM))
    assert ledger.stop is None
    ledger.apply(Lose(["b"], [], []))
    assert ledger.stop == Stop("c", signal.SIGTERM)


def test_a_stop_waits_for_a_store_that_is_silent_for_a_while(nodes):
    store = nodes.run_store_apart()
    nodes.will_run("--nnodes=1:2", "--rdzv-conf=last_call_timeout=0", "--ft-node-timeout=2", *SHELL, UNTIL_GO)
    node = nodes.start(nodes.new("node"))
    node.wait_for(lambda: node.stdout)
    store.process.send_signal(signal.SIGSTOP)
    node.wait_for(lambda: "the ranks are held" in node.stderr)
    node.process.terminate()
    node.wait_for_event("stop_requested")
    store.process.send_signal(signal.SIGCONT)
    assert "stopped by SIGTERM" in node.finish(75).last_line
