"""The files in `deploy/`, as far as they can be checked with no container engine."""

import configparser
import json
import re
import shutil
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from ft_supervisor.config import command_line
from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.errors import BadInput
from ft_supervisor.health.liveness import VARIABLE, open_for
from ft_worker.protocol import exit_codes
from support.harness import ROOT
from support.manifests import DEPLOY, JOBS, RUNTIME, SERVICE, TRAIN_JOB, action_on
from support.manual import block

FINAL_CODES = [exit_codes.OUT_OF_RESTARTS, exit_codes.BAD_INPUT, exit_codes.UNRECOVERABLE]


@pytest.mark.parametrize("version", ["1.29", "1.34"])
def test_the_manifests_fit_the_published_schemas(version):
    for each in (SERVICE, *JOBS.values()):
        kubernetes_validate.validate(each, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(SERVICE | {"spec": {"clusterIp": "None"}}, version, strict=True)


@pytest.mark.slow
def test_the_runtime_and_the_trainjob_fit_kubeflows_models():
    from kubeflow_trainer_api import models

    for each in (RUNTIME, TRAIN_JOB):
        model = getattr(models, f"TrainerV1alpha1{each['kind']}")
        assert model.from_dict(each).to_dict() == each  # a field that it does not know would be dropped


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_job_replaces_a_pod_unless_retrying_is_over_and_does_not_count_stops(job):
    actions = {"Ignore": [exit_codes.DRAINED, exit_codes.STOPPED], "FailJob": FINAL_CODES}
    actions["Count"] = [exit_codes.UNHEALTHY, exit_codes.INTERNAL_ERROR, 137]
    assert all(action_on(job, code) == action for action, codes in actions.items() for code in codes)
    spec, pod = job["spec"], job["spec"]["template"]["spec"]
    assert "backoffLimit" not in spec and spec["backoffLimitPerIndex"] >= 10 and spec["maxFailedIndexes"] == 0
    assert {each["onExitCodes"]["containerName"] for each in spec["podFailurePolicy"]["rules"][1:]} == {
        pod["containers"][0]["name"]
    }
    assert pod["restartPolicy"] == "Never"


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_pod_requests_its_resources_and_has_memory_at_dev_shm(job):
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert {"cpu", "memory"} <= container["resources"]["requests"].keys()
    assert {"memory", "nvidia.com/gpu"} <= container["resources"]["limits"].keys()
    (shm,) = [mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == "/dev/shm"]
    assert {"name": shm, "emptyDir": {"medium": "Memory"}} in pod["volumes"]
    assert SERVICE["metadata"]["name"] == pod["subdomain"]


def test_the_manuals_etcd_login_is_part_of_a_pod_and_is_accepted(tmp_path):
    pod = yaml.safe_load(block("kubernetes.md", "yaml"))
    (container,) = pod["containers"]
    container["name"] = "train"
    kubernetes_validate.validate({"apiVersion": "v1", "kind": "Pod", "spec": pod}, "1.34", strict=True)
    (tmp_path / "password").write_text("secret")
    flags = [each.replace(container["volumeMounts"][0]["mountPath"], str(tmp_path)) for each in container["args"]]
    assert job_spec(["--nnodes=2", *flags, __file__], {}).ignored_keys == []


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
    assert int(service["RestartForceExitStatus"]) == exit_codes.STOPPED
    assert set(map(int, service["RestartPreventExitStatus"].split())) == {*FINAL_CODES, exit_codes.DRAINED}


@pytest.mark.parametrize("value", ["http", "0", "70000"])
def test_a_health_port_that_is_no_port_is_refused(value):
    with pytest.raises(BadInput, match=f"{VARIABLE}: '{value}' is"):
        open_for(job_spec([__file__], {}), {VARIABLE: value})
