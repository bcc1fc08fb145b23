"""NVIDIA's checks, as the launcher sees them. Each has a process that stays for the whole job, in `nvidia_child.py`.

A call into a bad driver can hang for good, hence a process. It stays because loading NVIDIA's package and attaching to
the GPUs would otherwise be paid at every restart, and because the NIC check compares with its last reading.
"""

import contextlib
import importlib.util
import json
import os
import socket
import sys
from collections.abc import Mapping

from ft_supervisor.config.settings import Settings
from ft_supervisor.health.checks import Check, CheckResult
from ft_supervisor.processes import spawn
from ft_supervisor.processes.loop import Loop
from ft_supervisor.ranks import gpus

_CHILD = "from ft_supervisor.health.nvidia_child import main; main()"
_RDMA_DEVICES = "/sys/class/infiniband"


def checks(settings: Settings, ranks: int, loop: Loop) -> list[Check]:
    """Return none unless NVIDIA's package and a GPU are both there."""
    if importlib.util.find_spec("nvidia_resiliency_ext") is None or not gpus.may_exist():
        return []
    found: list[Check] = []
    if settings.enable_gpu_healthcheck:
        found.append(_ChildCheck("the GPUs", {"kind": "gpus"}, loop))
    if settings.enable_nic_monitor and os.path.isdir(_RDMA_DEVICES):
        paths = {"topology": settings.pci_topo_file, "template": settings.link_down_path_template}
        found.append(_ChildCheck("the NICs", {"kind": "nics", "ranks": ranks, **paths}, loop))
    return found


class _ChildCheck:
    def __init__(self, name: str, options: Mapping[str, object], loop: Loop) -> None:
        self.name, self._options, self._loop = name, options, loop
        self._result: CheckResult | None = None
        self._child: spawn.HelperProcess | None = None
        self._spawn()  # now, so that it loads while the template does

    def start(self) -> None:
        self._result = None
        if self._child is None:
            self._spawn()
        with contextlib.suppress(OSError):  # its exit will give the result
            self._socket.send(b"?")

    def result(self) -> CheckResult | None:
        return self._result

    def cancel(self) -> None:
        if self._result is None:
            self._kill()

    def _spawn(self) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # The launcher's own path, so that a file in the working folder cannot stand in for a library.
        program = f"import sys; sys.path[:] = {sys.path!a}; {_CHILD}"
        command = [sys.executable, "-c", program, str(theirs.fileno()), json.dumps(self._options)]
        with theirs:
            try:
                self._child = spawn.HelperProcess(
                    command, self._loop, pass_fds=[theirs.fileno()], blocked=spawn.STOP_SIGNALS, on_exit=self._on_exit
                )
            except OSError as error:
                self._socket.close()
                self._result = CheckResult("unknown", f"it cannot be started: {error.strerror}")
                return
        self._loop.watch(self._socket, self._on_readable)

    def _on_readable(self) -> None:
        with contextlib.suppress(ConnectionError):
            if data := self._socket.recv(65536):
                self._result = CheckResult(*json.loads(data))
                return
        self._loop.forget(self._socket)

    def _on_exit(self, child: spawn.HelperProcess) -> None:
        if child is self._child:
            self._kill()
            self._result = self._result or CheckResult(
                "unknown", child.last_line or f"it ended with status {child.status}"
            )

    def _kill(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child = None
            self._loop.forget(self._socket)
            self._socket.close()
