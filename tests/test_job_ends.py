"""What comes at or after the end of a job of several nodes: a node that returns, a silent store, another job."""

import signal

from nodes import freeze

SHELL = ("--no-python", "sh", "-c")
UNTIL_GO = "echo $RANK; until [ -e go ]; do sleep 0.05; done"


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
