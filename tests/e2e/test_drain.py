"""A node is taken out of a job that goes on: by `ftctl drain`, by its health command, or by one of its ranks."""

import json
import re
import shutil
import signal

import pytest

from ft_supervisor.control import protocol
from ft_supervisor.control.client import ControlClient
from support.ftctl import ftctl
from support.harness import ROOT
from support.nodes import ENDLESS, NOTING, SHARDED, Etcd

PAIR = ("--nnodes=2", "--max-restarts=0")
SHELL = ("--no-python", "sh", "-c")
UNTIL_GO = "echo $RANK of $WORLD_SIZE; until [ -e go ]; do sleep 0.05; done"
NOTICE = ("--ft-health-command=[ ! -e notice ] || { echo preempted; exit 1; }", "--ft-health-interval=0.1")


def until_asked_to_stop(*steps, then="pass"):
    """Hold the attempts in these steps, one each, until the launcher asks the ranks to save."""
    waits = f"if (attempt, step) in {list(enumerate(steps))}:\n note('paused')\n while not stopping(): time.sleep(0.01)"
    return {"after_backward": f"{waits}\n {then}"}


def name(node):
    return node.wait_for_event("joined")["node"]


def drain(target, asked_on, *flags, exit_code=0):
    done = ftctl("drain", target, asked_on.folder / "logs", *flags, exit_code=exit_code)
    return done.stdout + done.stderr


def status(node):
    return json.loads(ftctl("status", "--json", node.folder / "logs").stdout)


def assert_no_step_is_redone(node):
    steps = [each["step"] for each in node.notes("step", rank=0)]
    assert steps == list(range(1, len(steps) + 1))


def test_the_leader_and_then_a_preempted_node_hand_their_shards_to_spares_and_the_run_ends_exact(nodes, clean_outcome):
    nodes.start_separate_store()
    nodes.will_train(*PAIR, *NOTICE, at=SHARDED | until_asked_to_stop(7, 15), save_every=None)
    first, second, third, fourth = nodes.begin("first", "second", "third", "fourth")
    first.wait_for_pause(2)
    said = f"drained node {name(first)}, and node {name(third)} has its ranks. Training goes on from step 7."
    assert drain(0, asked_on=first) == drain(name(first), asked_on=second) == f"{said} The machine can go.\n"
    assert first.finish(69).last_line == "ft: this node was drained, and the job goes on without it: ftctl drain."
    assert f"node {name(first)} has been drained from run" in drain(name(first), asked_on=first, exit_code=2)
    second.wait_for_pause(4)
    second.write("notice", "")
    assert second.finish(69).last_line.endswith("--ft-health-command exited with 1: preempted.")
    assert third.finish().last_line == fourth.finish().last_line == "ft: finished."
    assert third.outcome == clean_outcome(at=SHARDED)
    assert_no_step_is_redone(third)
    assert [each.events("fault") for each in (first, second, third, fourth)] == [[]] * 4
    report = ftctl("report", third.folder / "logs").stdout
    assert f"node {name(second)} was drained and node {name(fourth)} came with no fault" in " ".join(report.split())


@pytest.mark.parametrize("trouble", ["a failed save", pytest.param("a killed rank", marks=pytest.mark.long)])
def test_without_the_checkpoint_the_shards_come_from_the_drained_nodes_memory(nodes, clean_outcome, trouble):
    at, step = until_asked_to_stop(7, then="rank and die()"), 6
    if trouble == "a failed save":
        at, step = until_asked_to_stop(7) | {"write": "if attempt == 0: raise OSError(28, 'No space left')"}, 7
    nodes.will_train(*PAIR, "--ft-snapshot-budget=100", at=SHARDED | at, save_every=None)
    first, second, spare = nodes.begin("first", "second", "spare")
    first.wait_for_pause(2)
    assert "has its ranks" in drain(name(second), asked_on=spare)
    second.finish(69)
    ((resumed_at, origin),) = [(each["step"], each["origin"]) for each in spare.finish().events("resumed")]
    assert origin == "snapshot" and (resumed_at == step or trouble == "a killed rank"), nodes.explain()
    assert (len(first.finish().events("fault")), first.last_line) == (1, "ft: finished.")
    assert first.outcome == clean_outcome(at=SHARDED)


@pytest.mark.long
@pytest.mark.parametrize("moment", ["before the first step", "in a save", "in a recovery"])
def test_a_drain_at_an_awkward_moment_ends_exact(nodes, clean_outcome, moment):
    at = {
        "before the first step": {"start": "attempt or pause()"},
        "in a save": {"write": "attempt or pause()"},
        "in a recovery": {"after_backward": "if (attempt, rank, step) == (0, 1, 7): open('slow', 'w'); pause(); die()"},
    }[moment]
    slow = "[ $FT_HEALTH_PHASE = idle -a -e slow ] || exit 0; touch checking; while [ -e slow ]; do sleep 0.05; done"
    nodes.will_train("--nnodes=2", "--max-restarts=1", f"--ft-health-command={slow}", at=SHARDED | at)
    first, second, spare = nodes.begin("first", "second", "spare")
    first.wait_for_pause()
    if moment == "in a recovery":
        second.go_on().wait_for((second.folder / "checking").exists)
    drain(1, first, "--no-wait")
    (second.go_on().folder / "slow").unlink(missing_ok=True)
    second.finish(69)
    assert spare.finish().outcome == clean_outcome(at=SHARDED)
    assert len(first.finish().events("attempt_started")) == 2
    if moment != "in a recovery":
        assert first.events("fault") == []
        assert_no_step_is_redone(first)


def test_a_spare_the_stores_host_and_a_member_are_drained_until_no_node_can_be_spared(nodes):
    nodes.will_run("--nnodes=1:3", "--max-restarts=0", *SHELL, UNTIL_GO)
    host, second, third, spare = nodes.begin("host", "second", "third", "spare")
    third.wait_for(lambda: third.stdout)
    assert "there is no node 'nobody'. The nodes are" in drain("nobody", host, exit_code=2)
    assert "which had no ranks. The machine can go." in drain(name(spare), host)
    assert (spare.finish(69).stdout, third.stdout) == ("", "2 of 3\n")

    said = drain(name(host), third)
    assert "the job has shrunk. Training goes on from whatever the script itself has saved." in said
    assert "The machine cannot go until the job ends, since it hosts the store." in said
    third.wait_for(lambda: third.stdout.endswith("1 of 2\n"))
    drain(0, host, "--no-wait")
    second.finish(69)
    third.wait_for(lambda: third.stdout.endswith("0 of 1\n"))
    assert "the job needs 1 node (--nnodes), and has no spare" in drain(name(third), host, exit_code=2)
    assert sorted(status(host)["drained_nodes"]) == sorted(map(name, (host, second, spare)))
    assert (third.go_on().finish().stdout, host.finish().stdout) == ("2 of 3\n1 of 2\n0 of 1\n", "0 of 3\n")


def test_a_node_that_is_lost_in_its_drain_is_reported_and_replaced(nodes):
    nodes.will_run(*PAIR, *SHELL, f"[ $TORCHELASTIC_RESTART_COUNT = 0 ] && trap 'touch asked' TERM; {UNTIL_GO}")
    first, second, spare = nodes.begin("first", "second", "spare")
    second.wait_for(lambda: second.stdout and first.stdout)
    drain(1, first, "--no-wait")
    second.wait_for((second.folder / "asked").exists)
    assert status(first)["draining_nodes"] == [name(second)]
    second.signal_everything(signal.SIGKILL)
    first.signal_rank(0)
    assert not first.wait_for_event("drained")["is_complete"]
    spare.wait_for(lambda: spare.stdout)
    assert spare.go_on().finish().stdout == "1 of 2\n"


def test_a_drain_is_still_waited_for_while_the_store_does_not_answer(nodes):
    store = nodes.start_separate_store()
    holds = f"[ $TORCHELASTIC_RESTART_COUNT = 0 ] && trap 'touch asked' TERM; {UNTIL_GO}"
    nodes.will_run("--nnodes=1:2", "--ft-node-timeout=2", *SHELL, holds)
    first, second = nodes.begin("first", "second")
    second.wait_for(lambda: second.stdout and first.stdout)
    client = ControlClient(second.folder / "logs")
    repeated = protocol.Drain(client.ask(protocol.Drain(name(second))).name)  # as by `ftctl` while it waits
    second.wait_for((second.folder / "asked").exists)
    store.process.send_signal(signal.SIGSTOP)
    second.wait_for(lambda: "the store does not answer" in second.stderr)
    assert client.ask(repeated).is_waiting
    assert "is not in touch" in drain(name(first), second, exit_code=2)
    store.process.send_signal(signal.SIGCONT)
    second.go_on().finish(69)
    first.finish()


@pytest.mark.parametrize("then", ["sys.exit(123)", pytest.param("time.sleep(900)", marks=pytest.mark.long)])
def test_a_rank_that_excludes_its_node_drops_only_that_node(nodes, then):
    script = f"""
        import os, sys, time
        from nvidia_resiliency_ext import fault_tolerance as ft
        from nvidia_resiliency_ext.fault_tolerance.data import WorkloadAction
        client = ft.RankMonitorClient()
        client.init_workload_monitoring()
        while os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            if os.path.exists("bad"):
                client.send_workload_control_request(ft.WorkloadControlRequest(WorkloadAction.ExcludeThisNode, "ECC"))
                {then}
            time.sleep(0.05)
        print(os.environ["RANK"])
    """
    first, bad, spare = all_three = [nodes.new(each) for each in ("first", "bad", "spare")]
    for node in all_three:
        nodes.will_run(*PAIR, "--ft-warm-start=off", node.write("train.py", script))
        nodes.start(node)
    bad.write("bad", "")
    assert bad.finish(69).last_line.endswith("a rank has asked for ExcludeThisNode (ECC).")
    assert (first.finish().stdout, spare.finish().stdout) == ("0\n", "1\n")


def test_a_health_command_that_fails_on_every_node_drains_none(nodes, tmp_path):
    flags = f"--ft-health-command=[ ! -e {tmp_path}/down ]", "--ft-health-interval=2", "--ft-health-timeout=1h"
    nodes.will_train("--nnodes=1:2", *flags, at=NOTING, **ENDLESS)
    both = nodes.begin("first", "second")
    nodes.wait_for_steps(both[0], ranks=2)
    (tmp_path / "down").touch()
    for each in both:
        each.wait_for(lambda each=each: "the command fails on every node" in each.stderr or each.events("draining"))
    assert [each.events("draining") for each in both] == [[], []]
    both[0].wait_for_event("saved")
    (tmp_path / "down").unlink()
    for each in both:
        each.wait_for(lambda each=each: each.events("health")[-1]["verdict"] == "healthy")
    assert [each.events("draining") for each in both] == [[], []]


def test_a_job_of_one_node_saves_when_its_health_command_fails_and_stops_if_that_lasts(job):
    job.train(*NOTICE, "--ft-health-timeout=6", at=NOTING, ranks=1, **ENDLESS).wait_for_note("step")
    assert "needs 1 node" in drain(0, job, exit_code=2)
    job.write("notice", "")
    saved = job.wait_for_event("saved")
    assert "It cannot be drained" in job.stderr
    last = job.finish(75).notes("step")[-1]["step"]
    assert f"stopped by --ft-health-command on {saved['node']}. To resume from step {last}," in job.last_line
    assert saved["step"] < last and len(job.events("attempt_started")) == 1


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("etcd"), reason="etcd is not installed")
def test_on_etcd_a_job_shrinks_by_two_nodes_at_once_and_loses_no_sample(nodes, make_job):
    etcd = Etcd(make_job, members=1)
    nodes.rendezvous_flags = ["--rdzv-backend=etcd", f"--rdzv-endpoint={etcd.endpoints[0]}", "--rdzv-id=job"]
    nodes.will_train("--nnodes=1:3", "--max-restarts=0", at=NOTING, **ENDLESS)
    first, second, third = nodes.begin("first", "second", "third")
    nodes.wait_for_steps(third, ranks=3)
    drain(name(first), third, "--no-wait")
    assert "the job has shrunk. Training goes on from step" in drain(name(second), third)
    nodes.wait_for_steps(third, ranks=1)
    assert [each.finish(69).events("fault") for each in (first, second)] == [[], []]
    nodes.assert_no_sample_is_lost_or_repeated(third)
    assert_no_step_is_redone(third)


# It makes the ranks of the first attempt wait in their fourth step, until the launcher asks them to save.
HOLDS = """
    import os, time
    from ft_worker.startup.import_callbacks import when_imported

    def hold(*_):
        from ft_worker import active_session
        session = active_session.session
        if session and session.steps.total == 3 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            open("held", "w").close()
            while not session.signals.received:
                time.sleep(0.01)

    when_imported("torch.optim.optimizer", lambda module: module.register_optimizer_step_pre_hook(hold))
"""


@pytest.mark.long
@pytest.mark.parametrize("script", ["lightning.py", "trainer.py"])
def test_an_unchanged_fit_is_drained_at_its_step_and_ends_on_a_clean_runs_bits(nodes, job, script):
    text = FITS[script] + "\nprint('weights', [each.sum().item() for each in model.parameters()])"
    first, second, spare = all_three = [nodes.new(each) for each in ("first", "second", "spare")]
    for node in (job, *all_three):
        node.write("fit.py", text)
        node.env |= {"PYTHONPATH": f"{node.env['PYTHONPATH']}:{ROOT / 'tests'}", "CUDA_VISIBLE_DEVICES": ""}
    clean = weights(job.start("--ft-adapters=none", "fit.py").finish())
    nodes.will_run(*PAIR, "fit.py")
    for node in all_three:
        node.customize_ranks(HOLDS)
        nodes.start(node)
    first.wait_for(lambda: (first.folder / "held").exists() and (second.folder / "held").exists())
    assert "Training goes on from step 4." in drain(1, spare)
    second.finish(69)
    assert weights(first.finish()) == weights(spare.finish()) == clean
    assert (first.events("fault"), first.events("resumed")[0]["steps_lost"]) == ([], 0)


def weights(job):
    (found,) = set(re.findall(r"weights (\[.*?\])", job.stdout))
    return found


FITS = {
    "lightning.py": """
import os, lightning as L
from support.lightning_fits import Unscheduled, make_trainer, shuffled
L.seed_everything(2)
model, here = Unscheduled(4, lambda: shuffled(32)), int(os.environ["LOCAL_WORLD_SIZE"])
make_trainer(".", devices=here, num_nodes=2 // here, strategy="ddp").fit(model)""",
    "trainer.py": """
from support.hf_trainings import Texts, make_trainer
trainer = make_trainer("out", data=Texts(20), save_strategy="no")
trainer.train()
model = trainer.model""",
}
