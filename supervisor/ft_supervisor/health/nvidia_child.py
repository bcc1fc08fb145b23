"""Runs one of nvidia-resiliency-ext's checks each time that the launcher asks.

Theirs return a bool, log the reason, and return False for an error of their own too. The log tells these apart.
"""

import functools
import importlib
import json
import logging
import re
import socket
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import pynvml

from ft_supervisor.health.checks import HEALTHY, CheckResult
from ft_supervisor.ranks.gpus import visible

_NEEDS_RECOVERY = re.compile(r"GPU (\d+): (?!Unknown)")
_LOST = re.compile(r"GPU is lost|fallen off the bus|GPU requires re", re.IGNORECASE)
_FLAPS = 2  # a link is unhealthy once it has gone down before this many checks, and so faults, in a row


class _LastWarning(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.last = "NVIDIA's check gave no reason"

    def emit(self, record: logging.LogRecord) -> None:
        self.last = record.getMessage().strip().partition("\n")[0].removesuffix(".")[:300]


def main() -> None:
    launcher, options = socket.socket(fileno=int(sys.argv[1])), json.loads(sys.argv[2])
    pynvml.nvmlInit()  # NVML counts its users, so the checks' own set-up is cheap from here on
    nvrx = importlib.import_module("nvidia_resiliency_ext.shared_utils.health_check")
    warnings = _LastWarning()
    getattr(nvrx, "logger", logging.getLogger(nvrx.__name__)).addHandler(warnings)
    probe = _gpu_check(nvrx, warnings) if options.pop("kind") == "gpus" else _NicCheck(nvrx, **options)
    while launcher.recv(1):
        launcher.send(json.dumps(probe()).encode())


def _gpu_check(nvrx: ModuleType, warnings: _LastWarning) -> Callable[[], CheckResult]:
    check, own = nvrx.GPUHealthCheck(), visible()
    if not check.enabled:
        return functools.partial(CheckResult, "unknown", warnings.last)
    has_all = len(own) == pynvml.nvmlDeviceGetCount()

    def probe() -> CheckResult:
        if check():
            return HEALTHY
        # It goes through all of the node's GPUs, and stops at the first that fails.
        if found := _NEEDS_RECOVERY.match(reason := warnings.last):
            if int(found[1]) in own:
                return CheckResult("unhealthy", reason)
            return CheckResult("unknown", f"{reason} (not one of this job's)")
        return CheckResult("unhealthy" if has_all and _LOST.search(reason) else "unknown", reason)

    return probe


class _NicCheck:
    """Counts how often the link nearest to each of the job's GPUs has gone down."""

    def __init__(self, nvrx: ModuleType, ranks: int, topology: str, template: str) -> None:
        gpus = visible()[:ranks]
        self._make = functools.partial(
            nvrx.NicHealthCheck,
            pci_topo_file=topology or None,
            link_down_path_template=template or None,
        )
        self._checks = {gpu: self._watch(gpu) for gpu in gpus}
        self._flaps = dict.fromkeys(gpus, 0)

    def __call__(self) -> CheckResult:
        if all(check.nic_name is None for check in self._checks.values()):
            return CheckResult(
                "unknown", "NVIDIA's check finds no NIC beside this job's GPUs; --ft-pci-topo-file may help"
            )
        result = HEALTHY
        for gpu, check in self._checks.items():
            self._flaps[gpu] = 0 if check() else self._flaps[gpu] + 1
            if self._flaps[gpu] >= _FLAPS:
                return CheckResult(
                    "unhealthy", f"the link of {check.nic_name} went down before {_FLAPS} faults in a row"
                )
            if self._flaps[gpu]:
                result = CheckResult("unknown", f"the link of {check.nic_name} has gone down since the last check")
                self._checks[gpu] = self._watch(gpu)  # NVIDIA's check would fail for ever from now on
        return result

    def _watch(self, gpu: int) -> Any:
        check = self._make()
        check.set_nic_device(gpu)
        check()  # its first reading
        return check
