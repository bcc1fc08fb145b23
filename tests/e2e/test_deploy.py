"""The launcher in the place of a pod: with the manifests' commands, as PID 1, and with its health port."""

import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from ft_supervisor.health.liveness import VARIABLE
from ft_worker.protocol import exit_codes
from support.harness import LAUNCHER, TOY, loopback_addresses
from support.manifests import JOB, PODS, PYTORCH_JOB, SERVICE

AS_PID_1 = ["unshare", "--pid", "--fork", "--mount-proc"]


def probe(host, port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(host, port)) as connection:
        connection.request("GET", "/")
        response = connection.getresponse()
        return response.status, response.read()
    return None


@pytest.mark.parametrize("name", PODS)
def test_a_manifests_command_trains_on_two_pods_and_answers_its_probe(make_job, name):
    spec, addresses = PODS[name], loopback_addresses(2)
    (container,) = spec["containers"]
    (shm,) = [mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == "/dev/shm"]
    assert {"name": shm, "emptyDir": {"medium": "Memory"}} in spec["volumes"]
    assert container["command"] == ["ft_launcher"]
    first_pod = f"{JOB['metadata']['name']}-0.{SERVICE['metadata']['name']}"
    assert SERVICE["metadata"]["name"] == PODS["job"]["subdomain"]
    pods = [make_job(f"pod-{index}") for index in range(2)]
    volume = pods[0].folder
    for pod, address in zip(pods, addresses, strict=True):
        fields = {"status.podIP": address, "metadata.labels['batch.kubernetes.io/controller-uid']": "5c1d-77"}
        for each in container["env"]:
            pod.env[each["name"]] = each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        if name == "pytorchjob":
            pod.env |= operators_variables(addresses[0])
        *flags, _ = (re.sub(r"\$\((\w+)\)", lambda found: pod.env[found[1]], each) for each in container["args"])  # noqa: B023
        flags = [flag.replace(first_pod, addresses[0]) for flag in flags]
        settings = {"folder": str(volume / "checkpoints"), "epochs": 10**6, "at": {"after_step": "time.sleep(0.1)"}}
        pod.start(*flags, "--nproc-per-node=1", TOY, json.dumps(settings))
    for pod, address in zip(pods, addresses, strict=True):
        pod.wait_for_note("step")
        assert probe(address, container["livenessProbe"]["httpGet"]["port"]) == (200, b"")
    pods[1].process.terminate()  # as the kubelet does
    grace = pods[1].wait_for_event("stop_requested")["grace"]
    assert grace + 10 <= spec["terminationGracePeriodSeconds"]
    assert sorted(pod.finish(exit_codes.STOPPED).notes("entered")[0]["rank"] for pod in pods) == [0, 1]
    assert "To resume from step" in pods[0].last_line


def operators_variables(first_pod):
    policy = PYTORCH_JOB["spec"]["elasticPolicy"]
    return {
        "PET_NNODES": f"{policy['minReplicas']}:{policy['maxReplicas']}",
        "PET_NPROC_PER_NODE": PYTORCH_JOB["spec"]["nprocPerNode"],
        "PET_RDZV_BACKEND": policy["rdzvBackend"],
        "PET_RDZV_ENDPOINT": f"{first_pod}:{policy['rdzvPort']}",
        "PET_RDZV_ID": policy["rdzvId"],
        "PET_RDZV_CONF": ",".join(f"{each['key']}={each['value']}" for each in policy["rdzvConf"]),
    }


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
