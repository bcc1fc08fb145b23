"""The Kubernetes manifests in `deploy/`, and what the controllers and the kubelet make of them."""

import copy
import re
import uuid

import yaml

from support.harness import LAUNCHER, ROOT, loopback_addresses

DEPLOY = ROOT / "deploy"
SERVICE, JOB = yaml.safe_load_all((DEPLOY / "kubernetes" / "job.yaml").read_text())
RUNTIME, TRAIN_JOB = (
    yaml.safe_load((DEPLOY / "kubernetes" / f"{name}.yaml").read_text()) for name in ("training-runtime", "trainjob")
)


def _job_of_trainer():
    """Follows Trainer's plug-ins `torch` and `jobset`, and JobSet's controller."""
    name, trainer = TRAIN_JOB["metadata"]["name"], TRAIN_JOB["spec"]["trainer"]
    assert TRAIN_JOB["spec"]["runtimeRef"] == {"kind": RUNTIME["kind"], "name": RUNTIME["metadata"]["name"]}
    assert "torch" in RUNTIME["spec"]["mlPolicy"]
    (replicated,) = copy.deepcopy(RUNTIME["spec"]["template"]["spec"]["replicatedJobs"])
    job = {"apiVersion": "batch/v1", "kind": "Job", **replicated["template"]}
    assert job["metadata"]["labels"]["trainer.kubeflow.org/trainjob-ancestor-step"] == "trainer"
    job["metadata"]["name"] = f"{name}-{replicated['name']}-0"
    job["spec"] |= {"parallelism": trainer["numNodes"], "completions": trainer["numNodes"]}
    job["spec"]["template"]["spec"]["subdomain"] = name
    (container,) = [each for each in job["spec"]["template"]["spec"]["containers"] if each["name"] == "node"]
    container |= {key: trainer[key] for key in ("image", "command", "args") if key in trainer}
    container |= {"resources": trainer["resourcesPerNode"], "ports": [{"containerPort": 29500}]}
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    container["env"] += [
        {"name": "PET_NNODES", "value": str(trainer["numNodes"])},
        {"name": "PET_NPROC_PER_NODE", "value": str(trainer["numProcPerNode"])},
        {"name": "PET_NODE_RANK", "valueFrom": index},
        {"name": "PET_MASTER_ADDR", "value": f"{name}-node-0-0.{name}"},
        {"name": "PET_MASTER_PORT", "value": "29500"},
    ]
    return job


def _job_of_a_stock_runtime():
    """It sets none of our variables, and the TrainJob gives the whole command."""
    job = _job_of_trainer()
    (container,) = job["spec"]["template"]["spec"]["containers"]
    container["command"], ours = ["ft_launcher"], ("PET_RDZV_ID", "TORCHELASTIC_HEALTH_CHECK_PORT")
    container["env"] = [each for each in container["env"] if each["name"] not in ours]
    return job


JOBS = {"job": JOB, "trainjob": _job_of_trainer()}
STOCK_JOB = _job_of_a_stock_runtime()


def action_on(job, exit_code):
    """Return what the Job's controller does about a pod that has failed with this code."""
    rules = [each for each in job["spec"]["podFailurePolicy"]["rules"] if "onExitCodes" in each]
    return next((each["action"] for each in rules if exit_code in each["onExitCodes"]["values"]), "Count")


class Pods:
    """Starts a Job's pods as launchers, each with a loopback address and one CPU rank. Folders stand for volumes."""

    def __init__(self, make_job, volume, job, name="train"):
        """`name` takes the place of the manifest's."""
        self._make_job, self._volume, self._name, self._uid = make_job, volume, name, str(uuid.uuid4())
        self._job_name, self._count = job["metadata"]["name"], 0
        self.spec = job["spec"]["template"]["spec"]
        (self.container,) = self.spec["containers"]
        self.addresses = loopback_addresses(job["spec"]["completions"])

    def start(self, index, *command, prepare=lambda pod: None):
        """Start a new pod. `command` takes the place of the manifest's script."""
        self._count += 1
        pod = self._make_job(f"pod-{self._uid}-{self._count}")
        job_name = self._job_name.replace("train", self._name)
        fields = {
            "status.podIP": self.addresses[index],
            "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index),
            "metadata.labels['batch.kubernetes.io/controller-uid']": self._uid,
            "metadata.labels['batch.kubernetes.io/job-name']": job_name,
            "metadata.labels['jobset.sigs.k8s.io/jobset-uid']": self._uid,
            "metadata.labels['jobset.sigs.k8s.io/jobset-name']": self._name,
        }
        pod.env |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": str(index)}
        pod.env["HOSTNAME"] = f"{job_name}-{index}"

        def expanded(text):
            text = text.replace(f"{self._job_name}-0.{self.spec['subdomain']}", self.addresses[0])
            return re.sub(r"\$\((\w+)\)", lambda found: pod.env[found[1]], text)

        for each in self.container["env"]:
            source = each.get("valueFrom", {}).get("fieldRef")
            pod.env[each["name"]] = fields[source["fieldPath"]] if source else expanded(each["value"])
        (mount,) = [
            each for each in self.container["volumeMounts"] if each["mountPath"] == self.container["workingDir"]
        ]
        pod.folder = self._volume / expanded(mount["subPathExpr"])
        pod.folder.mkdir(parents=True, exist_ok=True)
        pod.use_one_thread()
        prepare(pod)
        program, *flags, _ = map(expanded, self.container["command"] + self.container["args"])
        assert program == "ft_launcher"
        return pod.execute(*LAUNCHER, *flags, "--nproc-per-node=1", *command)
