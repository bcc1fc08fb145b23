"""What comes at or after the end of a job of several nodes: a node that returns, a silent store, another job."""

import signal

import pytest

from support.nodes import freeze_node

SHELL = ("--no-python", "sh", "-c")
UNTIL_GO = "echo $RANK; until [ -e go ]; do sleep 0.05; done"


def test_a_node_that_returns_after_the_end_does_not_run_the_job_again(nodes):
    nodes.start_separate_store()
    nodes.will_run("--nnodes=1:2", "--ft-node-timeout=3", *SHELL, UNTIL_GO)
    first, second = nodes.begin("first", "second")
    second.wait_for(lambda: second.stdout)
    freeze_node(second)
    first.wait_for_event("membership", ranks=1)
    first.go_on().finish()
    second.signal_everything(signal.SIGCONT)
    assert "the job ended while this node was away" in second.finish().last_line
    assert second.stdout == "1\n"


def test_a_second_static_job_on_the_same_port_is_told_so(nodes):
    nodes.rendezvous_flags = ["--nnodes=2", f"--master-addr={nodes.address}", "--ft-node-timeout=2"]
    nodes.will_run(*SHELL, UNTIL_GO)
    first, second = (nodes.start(nodes.new(name), f"--node-rank={number}") for number, name in enumerate("ab"))
    second.wait_for(lambda: second.stdout)
    assert "its own --master-port" in nodes.launch(nodes.new("other"), "--node-rank=0").finish(2).last_line
    assert first.go_on().finish().stdout == "0\n"


@pytest.mark.long
def test_a_second_static_job_does_not_take_the_end_of_the_first_for_its_own(nodes):
    nodes.rendezvous_flags = ["--nnodes=2", f"--master-addr={nodes.address}", "--ft-node-timeout=100"]
    nodes.will_run(*SHELL, UNTIL_GO)
    first, second = (nodes.start(nodes.new(name), f"--node-rank={number}") for number, name in enumerate("ab"))
    second.wait_for(lambda: second.stdout)
    other = nodes.start(nodes.new("other"), "--node-rank=0")
    assert (first.go_on().finish().stdout, second.finish().stdout) == ("0\n", "1\n")
    assert "its own --master-port" in other.finish(2).last_line


def test_each_job_with_no_name_on_an_outside_store_is_a_new_run(nodes):
    nodes.start_separate_store()
    nodes.rendezvous_flags.remove("--rdzv-id=job")
    nodes.will_run("--nnodes=1:2", "--rdzv-conf=last_call_timeout=0", *SHELL, "echo $TORCHELASTIC_RUN_ID")
    assert len({nodes.launch(nodes.new(name)).finish().stdout for name in "ab"}) == 2


def test_a_stop_waits_for_a_store_that_is_silent_for_a_while(nodes):
    store = nodes.start_separate_store()
    nodes.will_run("--nnodes=1:2", "--rdzv-conf=last_call_timeout=0", "--ft-node-timeout=2", *SHELL, UNTIL_GO)
    node = nodes.start(nodes.new("node"))
    node.wait_for(lambda: node.stdout)
    store.process.send_signal(signal.SIGSTOP)
    node.wait_for(lambda: "the ranks are held" in node.stderr)
    node.process.terminate()
    node.wait_for_event("stop_requested")
    store.process.send_signal(signal.SIGCONT)
    assert "stopped by SIGTERM" in node.finish(75).last_line
