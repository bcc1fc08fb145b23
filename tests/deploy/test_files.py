"""The files in `deploy/`, as far as they can be checked with no container engine."""

import configparser
import json
import re
import shutil
import subprocess
import sys

import kubernetes_validate
import pytest

from ft_supervisor.config import command_line
from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.errors import BadInput
from ft_supervisor.health.liveness import VARIABLE, open_for
from ft_worker.protocol import exit_codes
from support.harness import ROOT
from support.manifests import DEPLOY, JOB, PODS, PYTORCH_JOB, SERVICE

FINAL_CODES = [exit_codes.OUT_OF_RESTARTS, exit_codes.BAD_INPUT, exit_codes.UNRECOVERABLE]


@pytest.mark.parametrize("version", ["1.29", "1.34"])
def test_the_manifests_fit_the_published_schemas(version):
    pod = {"apiVersion": "v1", "kind": "Pod", "spec": PODS["pytorchjob"]}
    for each in (SERVICE, JOB, pod):
        kubernetes_validate.validate(each, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(pod | {"spec": pod["spec"] | {"subDomain": "x"}}, version, strict=True)


@pytest.mark.slow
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


@pytest.mark.parametrize("value", ["http", "0", "70000"])
def test_a_health_port_that_is_no_port_is_refused(value):
    with pytest.raises(BadInput, match=f"{VARIABLE}: '{value}' is"):
        open_for(job_spec([__file__], {}), {VARIABLE: value})
