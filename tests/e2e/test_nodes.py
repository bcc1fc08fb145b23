"""A job of several nodes is one job: one attempt, one budget, one culprit and one state."""

import contextlib
import hashlib
import json
import signal
import socket
import textwrap
from types import SimpleNamespace

import psutil
import pytest

from ft_supervisor.rendezvous.store import C10dStore
from ft_supervisor.snapshot_store.transport import Connection
from support.harness import FTCTL, RESCUE_ONLY
from support.nodes import SHARDED
from support.runner import ask_each

SHELL = ("--no-python", "sh", "-c")
UNTIL_GO = "echo $RANK; until [ -e go ]; do sleep 0.05; done"


def faults(node):
    return [(each["rank"], each["cause"]) for each in node.events("fault")]


def test_static_nodes_that_fail_in_turn_share_attempts_and_budget_and_the_run_ends_exact(nodes, clean_outcome):
    nodes.rendezvous_flags = [
        "--nnodes=2",
        f"--master-addr={nodes.address}",
        "--max-restarts=3",
        "--ft-snapshot-budget=100",
    ]
    dies = "if (rank, attempt, step) in ((3, 0, 4), (0, 1, 8), (2, 2, 13), (1, 3, 18)): die()"
    both = nodes.new("first"), nodes.new("second")
    for at, exit_code in (({"after_backward": dies}, 1), ({}, 0)):
        nodes.will_train(at=at, save_every=None)
        for number in (1, 0):
            nodes.launch(both[number], f"--node-rank={number}", ranks=2)
        for number, node in enumerate(both):
            node.finish(exit_code)
            if at:
                starts = [(each["attempt"], each["first_rank"]) for each in node.events("attempt_started")]
                assert starts == [(attempt, 2 * number) for attempt in range(4)]
                assert all(each["is_warm"] for each in node.events("attempt_started"))
                assert faults(node) == [(rank, "signal") for rank in (3, 0, 2, 1)]
                assert "the job failed at rank 1" in node.last_line
                assert len(node.notes("entered")) == 16
    assert both[0].events("resumed")[0]["step"] == 17  # which the launchers have put together from their memories
    assert both[0].outcome == clean_outcome(ranks=4)


def test_a_hang_is_found_and_its_culprit_named_and_rescued_across_nodes(nodes, clean_outcome):
    hangs = "{(1, 0, 4): lambda: time.sleep(900), (0, 1, 9): lambda: die(signal.SIGSTOP)}"
    at = {
        "before_backward": f"{hangs}.get((rank, attempt, step), int)()",
        # The other node waits for longer than its own limit.
        "after_batches": "if (rank, step) == (1, 12):\n with run.section('validate', timeout='1m'): time.sleep(4)",
    }
    nodes.will_train("--nnodes=2", "--ft-rank-heartbeat-timeout=3", *RESCUE_ONLY, at=at, save_every=None)
    for node in nodes.begin("first", "second"):
        assert [rank for rank, _ in faults(node.finish())] == [1, 0], nodes.explain()
        assert "hung in step 4" in node.stderr and "in <lambda>. Rank 0 waited for it." in node.stderr
        assert [(each["step"], each["origin"][:7]) for each in node.events("resumed")] == [
            (3, "rescued"),
            (8, "rescued"),
        ]
    assert node.outcome == clean_outcome()


def test_an_unchanged_script_is_restarted_when_a_rank_on_another_node_is_frozen(nodes):
    script = """
        import os, signal, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        for step in range(9):
            if (os.environ["TORCHELASTIC_RESTART_COUNT"], dist.get_rank(), step) == ("0", 1, 5):
                os.kill(os.getpid(), signal.SIGSTOP)
            dist.barrier()
            optimizer.step()
        os._exit(0)
    """
    both = nodes.new("first"), nodes.new("second")
    for node in both:
        nodes.will_run("--max-restarts", 10, "--nnodes=2", "--ft-freeze-timeout=1", node.write("plain.py", script))
        nodes.start(node)
    for node in both:
        assert [rank for rank, _ in faults(node.finish())] == [1]
        assert "frozen" in node.stderr


@pytest.mark.long
def test_a_spare_sits_out_ten_restarts_and_exits_0(nodes, clean_outcome):
    at = {
        "entered": "attempt or pause()",
        "after_backward": "if attempt < 10 and (rank, step) == (attempt % 2, 2 * attempt + 2): die()",
    }
    nodes.will_train("--nnodes=2", "--ft-max-node-faults=0", at=at)
    first, second, spare = nodes.begin("first", "second", "spare")
    first.go_on()
    assert [len(each.finish().events("attempt_started")) for each in (first, second, spare)] == [11, 11, 0]
    assert spare.last_line == "ft: finished after 10 restarts."
    assert first.outcome == clean_outcome()


@pytest.mark.long
def test_a_rank_that_ignores_sigterm_is_killed_after_the_last_fault_on_another_node(nodes):
    script = (
        "trap '' TERM; [ $RANK = 0 ] && { touch go; exec sleep 900; }; until [ -e go ]; do sleep 0.05; done; exit 3"
    )
    nodes.will_run("--nnodes=2", "--max-restarts=0", "--shutdown-timeout=1", *SHELL, script)
    for node in nodes.begin("first", "second"):
        assert "the job failed at rank 1" in node.finish(1).last_line
        assert node.processes() == []


@pytest.mark.parametrize("slow", [0, pytest.param(1, marks=pytest.mark.long)])
def test_a_node_that_has_finished_waits_for_anothers_final_write(nodes, slow):
    script = f"""
        import os, time, ft_worker as ft
        client = ft.RankMonitorClient()
        client.init_workload_monitoring()
        client.send_heartbeat()
        if os.environ["RANK"] == "{slow}":
            client.start_section("final")
            time.sleep(4)
            print("written")
            client.end_section("final")
        else:
            os._exit(0)
    """
    both = nodes.new("first"), nodes.new("second")
    limits = "--ft-rank-heartbeat-timeout=2", "--ft-rank-section-timeouts=final:1m"
    for node in both:
        nodes.will_run("--nnodes=2", *limits, node.write("final.py", script))
        nodes.start(node)
    assert [faults(each.finish()) for each in both] == [[], []]
    assert both[slow].stdout == "written\n"


def test_sigterm_to_a_node_that_has_finished_does_not_cut_off_anothers_last_work(nodes):
    nodes.will_run("--nnodes=1:2", *SHELL, f"[ $RANK = 1 ] || {{ {UNTIL_GO}; }}")
    first, second = nodes.begin("first", "second")
    store = C10dStore(nodes.address, 29400)
    (joined,) = json.loads(store.wait(["/ft/'job'/order/2"])[0])["order"]["cards"]
    second.wait_for(lambda: json.loads(store.wait([f"/ft/'job'/beat/{joined['id']}"])[0])["finished"] == 0)
    second.process.terminate()
    second.finish(75)
    first.wait_for_event("node_left")
    assert first.go_on().finish().stdout == "0\n"


def test_an_address_needs_no_name_lookup(nodes):
    nodes.will_run("--nnodes=2", *SHELL, "echo $RANK $MASTER_ADDR")
    both = nodes.new("first"), nodes.new("second")
    breaks = """
        import ipaddress, socket
        real = socket.getaddrinfo

        def look_up(host, *more, **options):
            try:
                ipaddress.ip_address(host)
            except ValueError:
                raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution") from None
            return real(host, *more, **options)

        socket.getaddrinfo = socket.gethostbyname = socket.gethostbyaddr = socket.getfqdn = look_up
        import runpy
        runpy.run_module("ft_supervisor", run_name="__main__")
    """
    for node in both:
        nodes.start(node, launcher=[*FTCTL[:2], textwrap.dedent(breaks)])
    assert [each.finish().stdout for each in both] == [f"{rank} {nodes.address}\n" for rank in range(2)]

    nodes.rendezvous_flags = ["--rdzv-backend=c10d", "--rdzv-endpoint=nowhere.invalid", "--rdzv-conf=join_timeout=1"]
    line = nodes.launch(node, launcher=[*FTCTL[:2], textwrap.dedent(breaks)]).finish(75).last_line
    assert "cannot reach the store at nowhere.invalid:29400 in 1 s: Temporary failure in name resolution" in line


@pytest.mark.parametrize("backend", ["c10d", "etcd"])
def test_an_endpoint_that_cannot_be_reached_is_named(nodes, backend):
    nodes.will_run(f"--rdzv-backend={backend}", "--rdzv-conf=is_host=0,join_timeout=1", "--nnodes=2", *SHELL, "true")
    line = nodes.launch(nodes.new("lonely")).finish(75).last_line
    assert f"cannot reach the store at {nodes.endpoint} in 1 s: Connection refused" in line


def test_nodes_that_disagree_are_told_so_and_a_running_job_is_left_alone(nodes):
    nodes.will_run(*SHELL, UNTIL_GO)
    first, other = nodes.start(nodes.new("first"), "--nnodes=2"), nodes.new("other")
    assert "this node has --nnodes 3:3, and the job has 2:2" in nodes.launch(other, "--nnodes=3").finish(2).last_line
    assert "has --nnodes 3:3, and the job has 2:2" in first.finish(2).last_line

    nodes.start(first, "--nnodes=1:2", "--rdzv-conf=last_call_timeout=0").wait_for(lambda: first.stdout)
    assert "the nodes disagree" in nodes.launch(other, "--nnodes=2").finish(2).last_line
    assert "It was turned away" in first.go_on().finish().stderr
    assert first.stdout == "0\n"


@pytest.mark.long
def test_two_static_nodes_with_one_number_are_told_so(nodes):
    nodes.rendezvous_flags = ["--nnodes=3", f"--master-addr={nodes.address}", "--ft-node-timeout=2"]
    nodes.will_run(*SHELL, UNTIL_GO)
    for node in [
        nodes.start(nodes.new(name), f"--node-rank={number}") for name, number in zip("abc", "011", strict=True)
    ]:
        assert "both have --node-rank 1" in node.finish(2).last_line
        assert node.stdout == ""


def test_a_checkpoint_folder_that_the_nodes_do_not_share_is_noticed_before_the_first_step(nodes):
    nodes.will_train("--nnodes=2", folder="own")
    for node in nodes.begin("first", "second"):
        assert "the nodes do not share" in node.finish(93).stderr
        assert node.notes("step") == []


def test_ports_stay_on_the_jobs_network_and_state_is_lent_only_for_the_secret(nodes):
    nodes.will_train("--nnodes=2", at={"after_step": "step == 3 and pause()"})
    first, _ = nodes.begin("first", "second")
    first.wait_for_pause(2)
    sockets = ask_each(first.processes(), psutil.Process.net_connections)
    ports = {each.laddr for some in sockets.values() for each in some if each.status == psutil.CONN_LISTEN}
    assert {address for address, _ in ports} <= {nodes.address, "127.0.0.1"}

    secret = (path := nodes.checkpoints / ".ft-secret").read_bytes()
    assert path.stat().st_mode & 0o077 == 0
    name = hashlib.sha256(secret).hexdigest()[:32]
    store = C10dStore(nodes.address, 29400)
    address = nodes.address, json.loads(store.wait(["/ft/'job'/order/1"])[0])["order"]["card"]["memory_port"]
    assert address in ports
    with contextlib.closing(
        Connection.to(*address, SimpleNamespace(name=name, lock=SimpleNamespace(secret=secret)))
    ) as peer:
        assert peer.inventory().snapshots
    with socket.create_connection(address) as stranger, stranger.makefile("rb") as answers:
        answers.read(32)
        stranger.sendall(name.encode() + bytes(64))
        assert answers.read() == b""
    assert faults(first.go_on().finish()) == []


def test_shards_come_from_each_nodes_memory_until_a_lost_node_takes_its_own_with_it(nodes, clean_outcome):
    faults = {
        "after_backward": "if (rank, attempt, step) == (1, 0, 4): die()",
        "before_backward": "if (attempt, step) == (1, 9): run._session._saver.wait(); pause()",
    }
    nodes.will_train("--nnodes=2", "--ft-snapshot-budget=100", at=SHARDED | faults)
    first, second, spare = nodes.begin("first", "second", "spare")
    first.wait_for_pause(2)
    second.signal_everything(signal.SIGKILL)
    assert spare.finish().outcome == clean_outcome(at=SHARDED)
    after_kill, after_loss = first.finish().events("resumed")
    assert after_kill["origin"] == "snapshot"  # of which step depends on when the ranks have agreed on their interval
    assert after_loss["path"].endswith("step-00000005")
