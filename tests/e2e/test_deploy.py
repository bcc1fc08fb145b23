"""The launcher in the place of a pod: with the manifests' commands, as PID 1, and with its health port."""

import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import textwrap

import psutil
import pytest

from ft_supervisor.health.liveness import VARIABLE
from ft_worker.protocol import exit_codes
from support.harness import LAUNCHER, TESTS, TOY, loopback_addresses
from support.manifests import JOBS, STOCK_JOB, Pods
from support.runner import kill_together

AS_PID_1 = ["unshare", "--pid", "--fork", "--mount-proc"]
PAUSING = """
    import os, time, torch
    def pause(step):
        while step == 3 and not os.path.exists("go"):
            open("paused", "w").close()
            time.sleep(0.05)
        time.sleep(0.1)
    def show(model):
        print("weights:", [each.sum().item() for each in model.parameters()])
"""
FITS = {
    "lightning": """
    import lightning as L
    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(4, 1)
        def training_step(self, batch, _):
            pause(self.global_step)
            return self.net(batch).square().mean()
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())
    torch.manual_seed(0)
    trainer = L.Trainer(max_epochs=4, accelerator="cpu", devices=1, num_nodes=2, strategy="ddp")
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.randn(32, 4), 2))
    show(model)
    """,
    "transformers": """
    from support.hf_trainings import make_trainer
    trainer = make_trainer("out", lambda _, step: pause(step), num_train_epochs=12)
    trainer.train()
    show(trainer.model)
    """,
}


def probe(host, port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(host, port)) as connection:
        connection.request("GET", "/")
        response = connection.getresponse()
        return response.status, response.read()
    return None


@pytest.mark.parametrize("name", [pytest.param("job", marks=pytest.mark.long), "trainjob"])
def test_a_manifests_pods_answer_their_probe_and_are_replaced_with_no_change_to_the_result(
    make_job, tmp_path, clean_outcome, name
):
    job = Pods(make_job, tmp_path / "volume", JOBS[name])
    at = {"after_step": "step > 6 and not os.path.exists('go') and time.sleep(1)"}
    command = "--log-dir=logs", "--ft-node-timeout=3", TOY, json.dumps({"at": at, "epochs": 20})
    pods = [job.start(index, *command) for index in range(2)]
    pods[0].wait_for_note("step", step=7)
    for address in job.addresses:
        assert probe(address, job.container["livenessProbe"]["httpGet"]["port"]) == (200, b"")
    kill_together(pods[1].processes())
    pods[1] = job.start(1, *command)
    assert pods[0].wait_for_note("entered", attempt=1)["step"] >= 5
    pods[1].process.terminate()  # as the kubelet does
    assert pods[0].wait_for_event("stop_requested")["grace"] + 10 <= job.spec["terminationGracePeriodSeconds"]
    for pod in pods:
        pod.finish(exit_codes.STOPPED).go_on()
    for pod in [job.start(index, *command) for index in range(2)]:
        assert "resumed from step" in pod.finish().stderr
    assert pod.outcome == clean_outcome(epochs=20)


@pytest.mark.long
@pytest.mark.parametrize("name", [*JOBS, "stock"])
@pytest.mark.parametrize("framework", FITS)
def test_new_pods_resume_their_own_jobs_fit_and_another_job_on_the_volume_does_not(make_job, tmp_path, name, framework):
    manifest, volume = JOBS.get(name, STOCK_JOB), tmp_path / "volume"
    (script := tmp_path / "train.py").write_text(textwrap.dedent(PAUSING + FITS[framework]))

    def start(job):
        def prepare(pod):
            pod.env |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(TESTS)}
            pod.folder = volume  # a working folder for both jobs, unlike the manifests'

        return [job.start(index, script, prepare=prepare) for index in range(2)]

    ours = Pods(make_job, volume, manifest)
    pods = start(ours)
    pods[0].wait_for((volume / "paused").exists)
    pods[1].process.terminate()
    pods[0].wait_for(lambda: "SIGTERM" in pods[0].stderr)
    for pod in pods:
        pod.go_on().finish(exit_codes.STOPPED)
    other = [pod.finish() for pod in start(Pods(make_job, volume, manifest, name="other"))]
    pods = [pod.finish() for pod in start(ours)]
    assert ("resumed from" in pods[0].stderr, "resumed from" in other[0].stderr) == (True, False)
    weights = [re.search(r"weights: .*", each[0].stdout)[0] for each in (pods, other)]
    assert weights[0] == weights[1]


def test_an_unhealthy_pod_is_replaced_and_a_hopeless_job_fails(make_job, tmp_path):
    job = Pods(make_job, tmp_path / "volume", JOBS["trainjob"])
    command = "--ft-health-command", "exit ${BROKEN:-0}", "--no-python", "sh", "-c", "exit 93"
    first = job.start(0, *command)
    job.start(1, *command, prepare=lambda pod: pod.env.update(BROKEN="1")).finish(exit_codes.UNHEALTHY)
    for pod in job.start(1, *command), first:
        pod.finish(exit_codes.UNRECOVERABLE)
    # Pod 0 hosts the store, so it cannot just leave.
    command = "--rdzv-conf=join_timeout=1", *command
    job.start(0, *command, prepare=lambda pod: pod.env.update(BROKEN="1")).finish(exit_codes.UNHEALTHY)


@pytest.mark.skipif(
    subprocess.run(" ".join([*AS_PID_1, "true"]), shell=True, capture_output=True).returncode != 0,
    reason="this user may not make a PID namespace",
)
def test_as_pid_1_the_launcher_restarts_reaps_and_stops_on_sigterm(job):
    script = "[ $TORCHELASTIC_RESTART_COUNT = 0 ] && kill -9 0; "
    script += "trap 'echo saved; exit' TERM; echo ready; sleep 900 & wait"
    job.start("--max-restarts", 10, "--no-python", "sh", "-c", script, ranks=1, launcher=[*AS_PID_1, *LAUNCHER])
    job.wait_for(lambda: "ready" in job.stdout)
    assert job.events("job_started")[0]["pid"] == 1
    assert len(job.events("fault")) == 1
    (guard,) = psutil.Process(job.process.pid).children()
    # As `kubectl exec` may leave one.
    subprocess.run(["nsenter", f"--target={guard.pid}", "--pid", "sh", "-c", "sleep 900 &"], check=True)
    (orphan,) = job.wait_for(lambda: [each for each in guard.children() if each.name() == "sleep"])
    orphan.kill()
    job.wait_for(lambda: not orphan.is_running())
    guard.send_signal(signal.SIGTERM)
    assert job.finish(exit_codes.STOPPED).stdout == "ready\nsaved\n"


def test_a_job_of_one_node_wants_its_health_port_on_loopback_and_names_one_that_is_taken(job):
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = held.getsockname()[1]
        job.env[VARIABLE] = str(port)
        job.start("--no-python", "true").finish(exit_codes.BAD_INPUT)
        assert job.last_line == f"ft: {VARIABLE}: cannot listen on 127.0.0.1:{port}: Address already in use"


def test_the_health_port_fails_while_the_loop_stands_still_and_outlasts_silent_clients(job):
    program = """
        import os, sys, time
        from ft_supervisor.health.liveness import LivenessServer
        from ft_supervisor.processes.loop import Loop
        port, loop = LivenessServer(sys.argv[1], 29401, longest_silence=0.5), Loop()
        port.serve()
        port.follow(loop)
        while not os.path.exists("go"):
            time.sleep(0.01)
        loop.until(lambda: False)
    """
    (address,) = loopback_addresses(1)
    job.execute(sys.executable, job.write("stuck.py", program), address)
    job.wait_for(lambda: probe(address, 29401) == (503, b""))
    with contextlib.ExitStack() as stack:
        for _ in range(50):
            stack.enter_context(socket.create_connection((address, 29401)))
        job.go_on().wait_for(lambda: probe(address, 29401) == (200, b""))
        assert psutil.Process(job.process.pid).num_fds() < 50
