"""Lets wandb's service processes write or send what they hold, which they do on SIGTERM, before an attempt is killed.

A restart does not wait for wandb's server: the next attempt sends what is missing. So only an offline service, which
writes to a file, is asked then.
"""

import contextlib
import signal
import time

import psutil

from ft_supervisor.node.node import Node
from ft_supervisor.processes import linux, tree

_TIMEOUT, _TIMEOUT_BEFORE_A_SAVE = 10.0, 1.0
_POLL_INTERVAL = 0.005  # a service whose rank is alive is not the launcher's child


def let_finish(node: Node) -> None:
    if not (services := [each for each in tree.descendants(node.own_sessions()) if _is_service(each)]):
        return
    began, is_ending = time.monotonic(), node.rdzv.job_state.is_ending
    must_save = not is_ending or bool(node.snapshot_service.unsaved())
    services = [each for each in services if is_ending or _is_offline(each)]
    tree.send_to_each(services, signal.SIGTERM)
    while services and not node.stop.is_out_of_time:
        if time.monotonic() > began + (_TIMEOUT_BEFORE_A_SAVE if node.stop and must_save else _TIMEOUT):
            return
        node.loop.until(bool, _POLL_INTERVAL)
        services = [each for each in services if not linux.state_of(each.pid).has_ended]


def _is_service(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.name() == "wandb-core"
    return False


def _is_offline(service: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return any("/offline-run-" in each.path for each in service.open_files())
    return False
