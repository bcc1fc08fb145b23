"""What a launcher can tell of its Kubernetes job from inside a pod, with no call to the API server."""

import contextlib
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path

from ft_supervisor.config.rendezvous import RendezvousSettings

_OF_A_CONTROLLER = ("JOB_COMPLETION_INDEX", "PET_RDZV_ID", "PET_NNODES")  # an indexed Job's, and Kubeflow's
_ETC = Path("/etc")  # the kubelet writes a pod's `hosts` and `resolv.conf`


def is_in_a_jobs_pod(environment: Mapping[str, str]) -> bool:
    """Such a pod may be a replacement. A container's own command is in session 1, and a notebook's terminal is not."""
    is_a_jobs = any(name in environment for name in _OF_A_CONTROLLER) or os.getsid(0) == 1
    return "KUBERNETES_SERVICE_HOST" in environment and is_a_jobs


def name_of_job(environment: Mapping[str, str], rendezvous: RendezvousSettings | None) -> str | None:
    """Return a name that the job's pods and their replacements share, and that no other living job has.

    It is the name of the job's first pod, after the namespace. A job that is deleted and made again has the same one.
    """
    if not is_in_a_jobs_pod(environment):
        return None
    name = _first_pod(environment, is_alone=rendezvous is None) or _first_node(environment, rendezvous)
    namespace = re.search(r"^search\s+([\w-]+)\.svc\.", _read("resolv.conf"), re.MULTILINE)
    return f"{namespace[1]}.{name}" if name and namespace else name


def _first_pod(environment: Mapping[str, str], is_alone: bool) -> str | None:
    """An indexed Job calls its pods `NAME-INDEX`. If each is a job of one node, as in a sweep, the index stays."""
    own = (environment.get("HOSTNAME") or socket.gethostname()).partition(".")[0]
    job, _, index = own.rpartition("-")
    has_the_machines_name = "(host network)" in _read("hosts")
    if has_the_machines_name or index != environment.get("JOB_COMPLETION_INDEX"):
        return None
    return own if is_alone else f"{job}-0"


def _first_node(environment: Mapping[str, str], rendezvous: RendezvousSettings | None) -> str | None:
    if rendezvous is None:
        return environment.get("PET_MASTER_ADDR")  # which Kubeflow Trainer also sets for one node
    return None if rendezvous.backend == "etcd" else rendezvous.endpoints[0][0]


def _read(name: str) -> str:
    with contextlib.suppress(OSError):
        return (_ETC / name).read_text(errors="replace")
    return ""
