"""Which nodes at one endpoint are one job, and what becomes of one that comes after the end."""

import json
import shutil
import signal

import pytest

from ft_supervisor.rendezvous.store import connect_tcp_store
from support.nodes import Etcd

SHELL = ("--no-python", "sh", "-c")
UNTIL_GO = "echo $0 $WORLD_SIZE; until [ -e go ]; do sleep 0.05; done"


@pytest.mark.parametrize(
    "backend", ["c10d", *(pytest.param(each, marks=pytest.mark.long) for each in ("static", "etcd"))]
)
def test_a_node_of_another_job_is_refused_before_and_after_the_job_has_begun(nodes, make_job, backend):
    if backend == "etcd":
        nodes.endpoint = Etcd(make_job).endpoints[0] if shutil.which("etcd") else pytest.skip("etcd is not installed")
    nodes.rendezvous_flags = ["--nnodes=2", f"--rdzv-backend={backend}", f"--rdzv-endpoint={nodes.endpoint}"]
    nodes.will_run(*SHELL, UNTIL_GO, "ours")
    first, second, stranger = nodes.start(nodes.new("first")), nodes.new("second"), nodes.new("stranger")

    def is_refused(*flags):
        line = stranger.start(*nodes.rendezvous_flags, *flags, *SHELL, UNTIL_GO, "theirs", ranks=1).finish(2).last_line
        return f"another job is running at {nodes.endpoint}" in line and "its own --rdzv-id" in line

    assert is_refused("--nnodes=3", "--node-rank=1")
    nodes.start(second, "--node-rank=1", ranks=2).wait_for(lambda: first.stdout)
    assert is_refused("--node-rank=1")
    assert (first.go_on().finish().stdout, second.finish().stdout) == ("ours 3\n", "ours 3\n" * 2)
    assert len(first.events("attempt_started")) == 1


def test_a_dead_job_makes_way_for_another_whose_nodes_have_other_roles_or_no_check(nodes):
    nodes.start_separate_store()
    nodes.rendezvous_flags += ["--nnodes=3", "--ft-node-timeout=2"]
    nodes.will_run(*SHELL, UNTIL_GO, "dead")
    nodes.start(nodes.new("dead")).signal_everything(signal.SIGKILL)
    for name, flag in {"a": "--role=default", "b": "--role=other", "c": "--rdzv-conf=check_command=0"}.items():
        nodes.will_run(*SHELL, "echo $0", name)
        nodes.start(nodes.new(name), flag)
    assert [each.finish().stdout for each in nodes.all[1:]] == ["a\n", "b\n", "c\n"]


def test_a_late_node_exits_0_with_the_store_gone_and_the_same_command_runs_again(nodes):
    nodes.will_run("--nnodes=2", *SHELL, "echo $RANK")
    host, other = (each.finish() for each in nodes.begin("host", "other"))
    assert "finished already" in nodes.launch(other, "--rdzv-conf=is_host=0,join_timeout=1").finish().last_line
    assert "finished already" in nodes.launch(host, "--rdzv-conf=run_once=1").finish().last_line
    assert (host.stdout, other.stdout) == ("", "")
    nodes.launch(host, "--rdzv-conf=join_timeout=1").finish(75)

    nodes.launch(other, "--rdzv-conf=is_host=0").wait_for_event("job_started")
    nodes.launch(host)
    assert (host.finish().stdout, other.finish().stdout) == ("0\n", "1\n")
    nodes.will_run("--nnodes=2", *SHELL, "echo more")
    nodes.launch(other, "--rdzv-conf=is_host=0,join_timeout=1").finish(75)


@pytest.mark.long
def test_a_late_node_with_a_log_folder_of_its_own_learns_of_the_end_from_a_separate_store(nodes):
    nodes.start_separate_store()
    nodes.will_run("--nnodes=2", *SHELL, "true")
    for each in nodes.begin("first", "second"):
        each.finish()
    assert "finished already" in nodes.launch(nodes.new("late"), "--rdzv-conf=join_timeout=1").finish().last_line


def test_what_an_exception_quotes_reaches_neither_the_store_nor_the_event_command(nodes):
    script = "import os, sys\nif os.environ['RANK'] == '1': raise ValueError(sys.argv, os.environ['PRIVATE'])"
    nodes.start_separate_store()
    for node in nodes.new("first"), nodes.new("second"):
        node.env["PRIVATE"] = "made-up value"
        flags = "--nnodes=2", "--max-restarts=0", "--ft-event-command=cat >>told"
        nodes.will_run(*flags, node.write("fails.py", script), "--token=FAKE_TOKEN")
        nodes.start(node)
    told = "".join((each.finish(1).folder / "told").read_text() for each in nodes.all)
    store = connect_tcp_store(nodes.address, 29400)
    stored = json.dumps([store.get(key).decode() for key in store.list_keys()])
    for text in told, stored:
        assert "--token=***" in text and "FAKE_TOKEN" not in text and "made-up" not in text
