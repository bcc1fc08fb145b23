"""The Kubernetes manifests in `deploy/`, parsed."""

import yaml

from support.harness import ROOT

DEPLOY = ROOT / "deploy"
SERVICE, JOB = yaml.safe_load_all((DEPLOY / "kubernetes" / "job.yaml").read_text())
PYTORCH_JOB = yaml.safe_load((DEPLOY / "kubernetes" / "pytorchjob.yaml").read_text())
PODS = {
    "job": JOB["spec"]["template"]["spec"],
    "pytorchjob": PYTORCH_JOB["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"],
}
