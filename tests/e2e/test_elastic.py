"""Nodes come and go, and the job goes on."""

import shutil
import signal

import pytest

from support.harness import FTCTL
from support.nodes import ENDLESS, NOTING, Etcd, Network, freeze_node

# No change of membership may use up a restart.
ELASTIC = ("--nnodes=1:2", "--max-restarts=0", "--rdzv-conf=last_call_timeout=0")


def causes(node):
    return [each["cause"] for each in node.events("fault")]


@pytest.mark.long
def test_a_node_is_interrupted_terminated_killed_and_frozen_in_turn_and_rejoins(nodes):
    nodes.will_train(*ELASTIC, at=NOTING, **ENDLESS)
    (first,), second = nodes.begin("first"), nodes.new("second")
    nodes.wait_for_steps(first, ranks=1)
    for number, exit_code in ((signal.SIGINT, 130), (signal.SIGTERM, 75)):
        nodes.start(second)
        nodes.wait_for_steps(first, ranks=2)
        second.process.send_signal(number)
        assert "this node has left the job" in second.finish(exit_code).last_line
        nodes.wait_for_steps(first, ranks=1)
    steps = [each["step"] for each in first.notes("step", rank=0)]
    assert (steps, causes(first)) == (list(range(1, len(steps) + 1)), []), nodes.explain()

    nodes.start(second)
    nodes.wait_for_steps(first, ranks=2)
    second.signal_everything(signal.SIGKILL)
    nodes.start(second)  # before it is missed
    nodes.wait_for_steps(first, ranks=2)

    freeze_node(second)  # its peer would wait for gloo's 30 minutes
    nodes.wait_for_steps(first, ranks=1)
    second.signal_everything(signal.SIGCONT)
    nodes.wait_for_steps(first, ranks=2)
    assert causes(first) == ["node_lost"] * 2, nodes.explain()
    nodes.assert_no_sample_is_lost_or_repeated(first)

    second.process.send_signal(signal.SIGUSR1)
    assert all("To resume from step" in each.finish(75).last_line for each in (first, second))


def test_a_late_node_that_cannot_see_the_checkpoints_leaves_and_the_job_goes_on(nodes):
    nodes.will_train(*ELASTIC, at=NOTING, **ENDLESS)
    (first,), late = nodes.begin("first"), nodes.new("late")
    nodes.wait_for_steps(first, ranks=1)
    late.checkpoints.unlink()
    assert "this node leaves the job: it does not see what" in nodes.launch(late).finish(93).last_line
    first.wait_for_note("step", step=first.wait_for_event("resumed")["step"] + 1)
    steps = [each["step"] for each in first.notes("step")]
    assert (steps, causes(first)) == (list(range(1, len(steps) + 1)), []), nodes.explain()


def test_sigterm_to_a_node_that_the_job_needs_saves_and_stops_all(nodes, clean_outcome):
    nodes.will_train(
        "--nnodes=2", at={"after_backward": "if step == 7:\n note('paused')\n while not stopping(): time.sleep(0.01)"}
    )
    first, second = nodes.begin("first", "second")
    first.wait_for_pause(2)
    second.process.terminate()
    assert all("To resume from step 7" in each.finish(75).last_line for each in (first, second))
    for node in (nodes.start(first), nodes.start(second)):
        node.finish()
    assert first.outcome == clean_outcome()
    assert [each["step"] for each in first.notes("step", rank=0)] == list(range(1, 25))


def test_a_spare_gets_a_lost_nodes_state_from_its_peer_and_the_run_ends_exact(nodes, clean_outcome):
    """The lost node is the first, and the store is a separate process."""
    nodes.start_separate_store()
    at = {"after_backward": "if (attempt, step) == (0, 8): pause()"}
    nodes.will_train("--nnodes=2", "--max-restarts=0", at=at, save_every=None)
    first, second, spare = nodes.begin("first", "second", "spare")
    first.wait_for_pause(2)
    first.signal_everything(signal.SIGKILL)
    assert spare.finish().outcome == clean_outcome()
    assert [each["first_rank"] for each in second.finish().events("attempt_started")] == [1, 1]
    ((step, path),) = [(each["step"], each["path"]) for each in spare.events("resumed")]
    assert (step, path) == (7, ""), nodes.explain()


def test_a_node_that_is_the_culprit_again_and_again_is_replaced_by_a_spare(nodes, clean_outcome):
    at = {"entered": "attempt or pause()", "after_backward": "if os.path.exists('bad') and step == 4 + attempt: die()"}
    nodes.will_train("--nnodes=2", "--ft-max-node-faults=2", at=at, save_every=None)
    first, bad, spare = nodes.begin("first", "bad", "spare")
    bad.write("bad", "")
    first.go_on()
    assert [len(each.finish().events("attempt_started")) for each in (first, bad, spare)] == [3, 2, 1]
    assert first.outcome == clean_outcome()
    assert not any(each["path"] for each in first.events("resumed"))


def test_with_the_embedded_store_its_hosts_loss_ends_the_others_with_75_and_the_checkpoint_loads(nodes):
    nodes.will_train("--nnodes=1:2", at={"after_step": "if step == 7: run._session._saver.wait(); pause()"}, samples=96)
    first, second = nodes.begin("first", "second")
    first.wait_for_pause(2)
    first.signal_everything(signal.SIGKILL)
    assert f"the store at {nodes.endpoint} is lost" in second.finish(75).last_line
    assert second.processes() == []
    assert nodes.launch(second.go_on(), *ELASTIC).finish().events("resumed")[0]["step"] == 5


@pytest.mark.skipif(not shutil.which("etcd"), reason="etcd is not installed")
def test_with_etcd_the_job_outlives_a_member_and_its_first_node(nodes, make_job):
    etcd = Etcd(make_job)
    nodes.rendezvous_flags = ["--rdzv-backend=etcd", f"--rdzv-endpoint={etcd.endpoints[0]}", "--rdzv-id=job"]
    nodes.will_train("--nnodes=1:2", "--max-restarts=0", at=NOTING, **ENDLESS)
    first, second = nodes.begin("first", "second")
    nodes.wait_for_steps(second, ranks=2)
    etcd.members[0].process.kill()  # the only one that the nodes were told of
    first.signal_everything(signal.SIGKILL)
    nodes.wait_for_steps(second, ranks=1)
    nodes.assert_no_sample_is_lost_or_repeated(second)
    assert causes(second) == ["node_lost"]
    second.process.terminate()
    assert "To resume from step" in second.finish(75).last_line


@pytest.mark.skipif(bool(Network.why_unavailable()), reason=str(Network.why_unavailable()))
def test_a_node_that_is_cut_off_commits_nothing_is_left_behind_and_rejoins(nodes, make_job):
    with Network() as network:
        endpoint = f"{Network.ADDRESSES[0]}:29400"
        store = network.place(make_job("store"), 0).execute(*FTCTL, "store", endpoint)
        store.wait_for(lambda: "the store is up" in store.stderr)
        nodes.rendezvous_flags = ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--rdzv-id=job"]
        # Rank 0 has all parts of a checkpoint, and only has to commit it.
        at = NOTING | {"write": "if (rank, attempt) == (0, 0) and 'manifest' in path: pause()"}
        nodes.will_train("--nnodes=1:2", "--max-restarts=0", at=at, **ENDLESS | {"save_every": 5})
        far = nodes.start(network.place(nodes.new("far"), 1))
        near = nodes.start(network.place(nodes.new("near"), 0))
        far.wait_for_pause()
        network.cut()
        far.wait_for(lambda: "the ranks are held" in far.stderr)
        far.go_on().signal_rank(0, signal.SIGCONT)  # nor may a rank that has got past the hold
        nodes.wait_for_steps(near, ranks=1)
        near.wait_for_event("saved")
        network.reconnect()
        nodes.wait_for_steps(near, ranks=2)
        assert far.events("saved", attempt=0) == []
        assert "It joins again" in far.stderr
        assert causes(near) == ["node_lost"]
        nodes.assert_no_sample_is_lost_or_repeated(near)


def test_a_store_that_cannot_listen_says_why(nodes, job):
    store = nodes.start_separate_store()
    assert "Address already in use" in job.execute(*FTCTL, "store", nodes.endpoint).finish(2).stderr
    assert "not a name or an address of this machine" in job.execute(*FTCTL, "store", "192.0.2.1").finish(2).stderr
    store.process.terminate()
    store.finish(0)
