"""NVIDIA's checks, as the launcher sees them. Each has a process that stays for the whole job, in `nvidia_child.py`.

A call into a sick driver can hang for good, hence a process. It stays because loading NVIDIA's package and attaching to
the GPUs would otherwise be paid at every restart, and because the NIC check compares with its last reading.
"""

import contextlib
import importlib.util
import json
import os
import socket
import sys
from typing import Any

import pynvml

from ft_supervisor.config.settings import Settings
from ft_supervisor.health.checks import Check, CheckResult
from ft_supervisor.processes import spawn
from ft_supervisor.processes.loop import Loop

_CHILD = "from ft_supervisor.health.nvidia_child import main; main()"
_RDMA_DEVICES = "/sys/class/infiniband"


def checks(settings: Settings, ranks: int, loop: Loop) -> list[Check]:
    """Return none unless NVIDIA's package and a GPU are both there."""
    if not _has_gpus() or importlib.util.find_spec("nvidia_resiliency_ext") is None:
        return []
    found: list[Check] = []
    if settings.enable_gpu_healthcheck:
        found.append(_ChildCheck("the GPUs", {"kind": "gpus"}, loop))
    if settings.enable_nic_monitor and os.path.isdir(_RDMA_DEVICES):
        paths = {"topology": settings.pci_topo_file, "template": settings.link_down_path_template}
        found.append(_ChildCheck("the NICs", {"kind": "nics", "ranks": ranks, **paths}, loop))
    return found


def _has_gpus() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    try:
        pynvml.nvmlInit()
        return bool(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return False


class _ChildCheck:
    def __init__(self, name: str, order: dict[str, Any], loop: Loop) -> None:
        self.name, self._order, self._loop = name, order, loop
        self._answer: CheckResult | None = None
        self._child: spawn.HelperProcess | None = None
        self._begin()  # now, so that it loads while the template does

    def start(self) -> None:
        self._answer = None
        if self._child is None:
            self._begin()
        with contextlib.suppress(OSError):  # its exit will answer
            self._line.send(b"?")

    def answer(self) -> CheckResult | None:
        return self._answer

    def abandon(self) -> None:
        if self._answer is None:
            self._drop()

    def _begin(self) -> None:
        self._line, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # The launcher's own path, so that a file in the working folder cannot stand in for a library.
        program = f"import sys; sys.path[:] = {sys.path!a}; {_CHILD}"
        command = [sys.executable, "-c", program, str(theirs.fileno()), json.dumps(self._order)]
        with theirs:
            try:
                self._child = spawn.HelperProcess(
                    command, self._loop, pass_fds=[theirs.fileno()], blocked=spawn.STOP_SIGNALS, on_exit=self._mourn
                )
            except OSError as error:
                self._line.close()
                self._answer = CheckResult("unknown", f"it cannot be started: {error.strerror}")
                return
        self._loop.watch(self._line, self._hear)

    def _hear(self) -> None:
        with contextlib.suppress(ConnectionError):
            if data := self._line.recv(65536):
                self._answer = CheckResult(*json.loads(data))
                return
        self._loop.forget(self._line)

    def _mourn(self, child: spawn.HelperProcess) -> None:
        if child is self._child:
            self._drop()
            self._answer = self._answer or CheckResult(
                "unknown", child.last_line or f"it ended with status {child.status}"
            )

    def _drop(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child = None
            self._loop.forget(self._line)
            self._line.close()
