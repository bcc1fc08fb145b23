"""The files in `deploy/`, as far as they can be checked with no container engine, and the launcher in a pod's place."""

import configparser
import contextlib
import http.client
import json
import re
import shutil
import signal
import socket
import subprocess
import sys

import kubernetes_validate
import psutil
import pytest
import yaml

from ft_supervisor.config import command_line
from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.errors import BadInput
from ft_supervisor.health.liveness import VARIABLE, open_for
from ft_worker.protocol import exit_codes
from support.harness import LAUNCHER, ROOT, TOY, loopback_addresses

DEPLOY = ROOT / "deploy"
SERVICE, JOB = yaml.safe_load_all((DEPLOY / "kubernetes" / "job.yaml").read_text())
PYTORCH_JOB = yaml.safe_load((DEPLOY / "kubernetes" / "pytorchjob.yaml").read_text())
PODS = {
    "job": JOB["spec"]["template"]["spec"],
    "pytorchjob": PYTORCH_JOB["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"],
}
FINAL_CODES = [exit_codes.OUT_OF_RESTARTS, exit_codes.BAD_INPUT, exit_codes.UNRECOVERABLE]
AS_PID_1 = ["unshare", "--pid", "--fork", "--mount-proc"]


def probe(host, port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(host, port)) as connection:
        connection.request("GET", "/")
        response = connection.getresponse()
        return response.status, response.read()
    return None


@pytest.mark.parametrize("version", ["1.29", "1.34"])
def test_the_manifests_fit_the_published_schemas(version):
    pod = {"apiVersion": "v1", "kind": "Pod", "spec": PODS["pytorchjob"]}
    for each in (SERVICE, JOB, pod):
        kubernetes_validate.validate(each, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(pod | {"spec": pod["spec"] | {"subDomain": "x"}}, version, strict=True)


def test_the_pytorchjob_fits_kubeflows_models():
    from kubeflow.training import models

    def check(value, kind):
        if found := re.fullmatch(r"(?:dict\(str, |list\[)(\w+).", kind):
            for each in value.values() if kind.startswith("dict") else value:
                check(each, found[1])
        elif kind.startswith("KubeflowOrg"):
            model = getattr(models, kind)
            names = {spelling: name for name, spelling in model.attribute_map.items()}
            model(**{names[key]: each for key, each in value.items()})  # which refuses one that lacks a required field
            for key, each in value.items():
                check(each, model.openapi_types[names[key]])
        else:
            assert type(value).__name__ == ("dict" if kind.startswith("V1") else kind)

    check(PYTORCH_JOB, "KubeflowOrgV1PyTorchJob")


def test_the_job_resumes_after_a_stop_and_fails_when_retrying_is_over():
    rules = [rule for rule in JOB["spec"]["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    codes = {rule["action"]: rule["onExitCodes"]["values"] for rule in rules}
    assert codes == {"Ignore": [exit_codes.STOPPED], "FailJob": FINAL_CODES}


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


def test_the_dockerfile_copies_what_exists_and_its_command_is_accepted():
    text = (DEPLOY / "Dockerfile").read_text()
    sources = [source for line in re.findall(r"^COPY (.*) \S+$", text, re.MULTILINE) for source in line.split()]
    assert [source for source in sources if not (ROOT / source).exists()] == []
    entry, arguments = (json.loads(re.search(rf"^{key} (.*)", text, re.MULTILINE)[1]) for key in ("ENTRYPOINT", "CMD"))
    assert entry == ["ft_launcher"]
    assert command_line.parse(arguments, {}).script in text.partition("ENTRYPOINT")[0]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit_and_its_limits_fit_the_launchers(tmp_path):
    text = (DEPLOY / "systemd" / "ft-train.service").read_text()
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(text)
    service = unit["Service"]
    program, *flags, _ = service["ExecStart"].split()
    (tmp_path / "ft-train.service").write_text(text.replace(program, sys.executable))
    done = subprocess.run(["systemd-analyze", "verify", tmp_path / "ft-train.service"], capture_output=True, text=True)
    assert (done.returncode, "ft-train" in done.stdout + done.stderr) == (0, False), done.stderr
    assert command_line.parse([*flags, "x"], {}).torchrun["shutdown_timeout"] + 10 <= int(service["TimeoutStopSec"])
    assert int(service["SuccessExitStatus"]) == int(service["RestartForceExitStatus"]) == exit_codes.STOPPED
    assert list(map(int, service["RestartPreventExitStatus"].split())) == FINAL_CODES


@pytest.mark.skipif(
    subprocess.run(" ".join([*AS_PID_1, "true"]), shell=True, capture_output=True).returncode != 0,
    reason="this user may not make a PID namespace",
)
def test_as_pid_1_the_launcher_restarts_reaps_and_hears_sigterm(job):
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


@pytest.mark.parametrize("value", ["http", "0", "70000"])
def test_a_health_port_that_is_no_port_is_refused(value):
    with pytest.raises(BadInput, match=f"{VARIABLE}: '{value}' is"):
        open_for(job_spec([__file__], {}), {VARIABLE: value})
