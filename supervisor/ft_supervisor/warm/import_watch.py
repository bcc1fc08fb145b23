"""Follows a warm rank's imports.

When the script reaches a preloaded library, the rank checks that importing it now would have given the same. If not,
it asks the launcher to start the attempt again. When the script imports a library that is not preloaded, the rank
tells the launcher, so that the next attempt has it.
"""

import builtins
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from ft_supervisor import torch_private
from ft_supervisor.warm import libraries, preload
from ft_supervisor.warm.libraries import Libraries
from ft_supervisor.warm.plan import Changes
from ft_supervisor.warm.preload import Preloaded
from ft_worker.protocol import link

# What native code reads cannot be traced. In the header any variable may matter, but for those known to be read on
# first use. Further on, scripts set many, and only those that numerical libraries read when they load are compared.
_READ_ON_USE = ("CUDA_VISIBLE_DEVICES", "NCCL_", "TORCH_NCCL_", "GLOO_", "MASTER_", "RANK", "LOCAL_RANK", "WORLD_SIZE")
_READ_ON_LOAD = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "ATEN_", "TORCH", "PYTORCH_", "DNNL_", "GLOG_")
# An import that comes later than this is no part of start-up, and a wrong guess at it would cost real work.
_LEARNING_TIME = 300.0


class ImportWatch:
    def __init__(self, preloaded: Sequence[Preloaded], known: Libraries) -> None:
        self._libraries = known
        self._pending = {name: record for record in preloaded for name in record.modules}
        self._written = {(key, value) for record in preloaded for key, value in record.writes.items()}
        self._path, self._cpus = list(sys.path), len(os.sched_getaffinity(0))
        self._plain_import = builtins.__import__
        torch_private.hide_from_compiler(ImportWatch.find_spec, ImportWatch._import)

    def start(self) -> None:
        self._environment, self._pid, self._began = dict(os.environ), os.getpid(), time.monotonic()
        sys.meta_path.insert(0, self)
        if self._pending:
            builtins.__import__ = self._import

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As the first finder, this sees each module that is really loaded, and finds none."""
        is_learning = os.getpid() == self._pid and time.monotonic() - self._began < _LEARNING_TIME
        if is_learning and not self._is_importing_a_library(sys._getframe()) and self._libraries.holds(name):
            link.tell("imported", module=name, changes=self._changes())

    @libraries.as_import_machinery
    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
    ) -> Any:
        if self._pending:
            package = (globals or {}).get("__package__") or "" if level else ""
            full = ".".join(filter(None, [package.rsplit(".", level - 1)[0] if level else "", name]))
            for each in (*libraries.lineage(full), *(f"{full}.{item}" for item in fromlist or ())):
                if record := self._pending.get(each):
                    self._reach(record)
        return self._plain_import(name, globals, locals, fromlist, level)

    def _reach(self, record: Preloaded) -> None:
        for name in record.modules:
            self._pending.pop(name, None)
        if not self._pending and builtins.__import__ == self._import:
            builtins.__import__ = self._plain_import
        if os.getpid() == self._pid and (difference := self._difference(record)):
            link.tell("needs_fresh_import", module=record.unit, reason=difference[0], changes=difference[1])
            os.kill(self._pid, signal.SIGKILL)
        preload.apply(record.writes)

    def _difference(self, record: Preloaded) -> tuple[str, Changes] | None:
        """Return why the preloaded library will not do, and the variables with which it would."""
        expected, actual = {**self._environment, **record.source.changes}, {**self._environment, **self._changes()}
        differing = {key for key in expected.keys() | actual.keys() if expected.get(key) != actual.get(key)}
        if keys := [key for key in sorted(differing) if _may_have_read(record, key)]:
            return f"the script changes {keys[0]} before it imports it", {key: actual.get(key) for key in differing}
        tops = {name: module for name, module in record.modules.items() if "." not in name}
        folders = [folder for index, folder in enumerate(sys.path) if index == 0 or folder not in self._path]
        if name := libraries.shadowed(tops, folders) or _replaced(tops):
            return f"the script has its own {name}", {}
        if record.has_native_code and "OMP_NUM_THREADS" not in actual and len(os.sched_getaffinity(0)) != self._cpus:
            return "it sized its thread pool before the rank was bound to its CPUs", {}
        return None

    def _changes(self) -> Changes:
        """Return the script's own changes to the environment."""
        changes = preload.changes_since(self._environment)
        return {key: value for key, value in changes.items() if (key, value) not in self._written}

    def _is_importing_a_library(self, frame: FrameType | None) -> bool:
        while frame is not None:
            name = frame.f_globals.get("__name__")
            if frame.f_code.co_name == "<module>" and isinstance(name, str) and self._libraries.holds(name):
                return True
            frame = frame.f_back
        return False


def _may_have_read(record: Preloaded, key: str) -> bool:
    if key in record.reads:
        return True
    if key.startswith(_READ_ON_USE):
        return False
    if record.source.is_in_header:
        return record.has_native_code or record.reads_all
    own_prefix = libraries.top_of(record.source.module).upper()
    return (record.has_native_code or record.reads_all) and key.startswith((*_READ_ON_LOAD, own_prefix))


def _replaced(modules: Mapping[str, object]) -> str | None:
    return next((name for name, module in modules.items() if sys.modules.get(name, module) is not module), None)
