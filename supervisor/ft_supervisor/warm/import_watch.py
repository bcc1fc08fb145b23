"""Follows a warm rank's imports.

When the script reaches a preloaded library, the rank checks that importing it now would have given the same. If not,
it asks the launcher to start the attempt again. That takes a wrong guess, and the first attempt is given none. When
the script imports a library that is not preloaded, the rank tells the launcher, so that the next attempt has it.
"""

import builtins
import importlib
import importlib.util
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from types import FrameType
from typing import Any

from ft_supervisor import torch_private
from ft_supervisor.warm import libraries, preload, random_streams
from ft_supervisor.warm.amendments import Amendments
from ft_supervisor.warm.early_end import EarlyEnd
from ft_supervisor.warm.libraries import Libraries, top_of
from ft_supervisor.warm.plan import Changes
from ft_supervisor.warm.preload import Preloaded
from ft_supervisor.warm.surroundings import Surroundings
from ft_worker.protocol import client

# An import that comes later than this is no part of start-up, and a wrong guess at it would cost real work.
_LEARNING_TIME = 300.0
_MAKE_NO_TENSORS = {"torch", "ft_worker", *sys.stdlib_module_names}  # when they are imported
# `importlib.import_module` goes through this module's `_gcd_import`, also where a library holds on to the function.
_BOOTSTRAP = sys.modules["importlib._bootstrap"]


class ImportWatch:
    def __init__(self, preloaded: Sequence[Preloaded], known: Libraries, in_header: Collection[str]) -> None:
        self._libraries, self._preloaded = known, preloaded
        self._in_header = in_header
        # A lazy package may have put a new module in its own place since it was recorded.
        self._tops = {name: module for name, module in sys.modules.items() if "." not in name}
        self._pending = {name: record for record in preloaded for name in record.modules}
        self._written = {(key, value) for record in preloaded for key, value in record.writes.items()}
        self._path, self._cpus = list(sys.path), len(os.sched_getaffinity(0))
        self._surroundings = Surroundings()
        self._amendments = Amendments()
        self._hooks = [  # where each goes, what it replaces, and the hook
            (owner, name, getattr(owner, name), wrap(getattr(owner, name)))
            for owner, name, wrap in (
                (builtins, "__import__", self._around_import),
                (importlib, "__import__", self._around_import),
                (_BOOTSTRAP, "_gcd_import", self._around_import_module),
            )
        ]
        self._is_hidden = self._hide()

    def start(self, early_end: EarlyEnd) -> None:
        self._environment, self._pid, self._began = dict(os.environ), os.getpid(), time.monotonic()
        self._early_end, self._main = early_end, vars(sys.modules["__main__"])
        if len(os.sched_getaffinity(0)) != self._cpus:
            for record in self._preloaded:
                if record.has_native_code and "OMP_NUM_THREADS" not in self._with(record.source.changes):
                    _object(record, "it sized its thread pool before the rank was bound to its CPUs", {})
        self._amendments.at_start()
        sys.meta_path.insert(0, self)
        for owner, name, _, hook in self._hooks:
            setattr(owner, name, hook)
        self._unhook_if_done()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As the first finder, this sees each module that is really loaded, and finds none."""
        self._is_hidden = self._is_hidden or self._hide()
        if os.getpid() == self._pid and self._is_worth_learning(name, sys._getframe(1)):
            self._report(name)

    def _is_worth_learning(self, name: str, caller: FrameType) -> bool:
        if caller.f_back is None or caller.f_back.f_code.co_name != "_find_and_load_unlocked":
            return False  # as from `importlib.util.find_spec`, which only looks
        # The template would have loaded these unasked, had it known the variables.
        return name in torch_private.LAZY_MODULES or (
            time.monotonic() - self._began < _LEARNING_TIME
            and not self._is_importing_a_library(caller)
            and self._libraries.holds(name)
            and (name in self._in_header or not self._surroundings.have_changed())
        )

    def _report(self, module: str) -> None:
        client.tell("imported", module=module, changes=preload.changes_since(self._environment))

    def _hide(self) -> bool:
        return torch_private.hide_from_compiler(ImportWatch.find_spec, *(hook for *_, hook in self._hooks))

    def _around_import(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        checked: set[tuple[str, ...]] = set()  # torch has import statements in functions that run at every step

        @libraries.as_import_machinery
        def hook(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
            if level and self._pending:
                self._check(name, (globals or {}).get("__package__"), level, fromlist or ())
            elif self._pending and (statement := (name, *(fromlist or ()))) not in checked:
                checked.add(statement)
                self._check(name, None, 0, statement[1:])
            module = plain(name, globals, locals, fromlist, level)
            if locals is self._main and self._early_end.is_possible:
                self._early_end.note_import(sys._getframe(1).f_lineno, name)
                self._unhook_if_done()
            return module

        return hook

    def _around_import_module(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        @libraries.as_import_machinery
        def hook(name: str, package: str | None = None, level: int = 0) -> Any:
            if self._pending:
                self._check(name, package, level, ())
            return plain(name, package, level)

        return hook

    def _check(self, name: str, package: str | None, level: int, items: Sequence[str]) -> None:
        try:
            full = importlib.util.resolve_name("." * level + name, package)
        except (ImportError, TypeError, AttributeError):
            return  # the import itself says what is wrong
        for each in (*libraries.lineage(full), *(f"{full}.{item}" for item in items)):
            if record := self._pending.get(each):
                self._reach(record)

    def _reach(self, record: Preloaded) -> None:
        for name in record.modules:
            self._pending.pop(name, None)
        self._unhook_if_done()
        if difference := self._difference(record):
            _object(record, *difference)
        preload.apply(record.writes)
        for name, words in record.draws.items():
            random_streams.draw(name, words)
        self._amendments.at_import(record.modules)

    def _unhook_if_done(self) -> None:
        for owner, name, plain, hook in () if self._pending or self._early_end.is_possible else self._hooks:
            if getattr(owner, name) is hook:  # the script may have put its own on top
                setattr(owner, name, plain)

    def _difference(self, record: Preloaded) -> tuple[str, Changes] | None:
        """Return why the preloaded library will not do, and the variables with which it would."""
        expected = self._with(record.source.changes)
        actual = self._with(preload.changes_since(self._environment))
        differing = {key for key in expected.keys() | actual.keys() if expected.get(key) != actual.get(key)}
        if keys := [key for key in sorted(differing) if record.may_have_read(key)]:
            return f"the script changes {keys[0]} before it imports it", {key: actual.get(key) for key in differing}
        tops = {name: self._tops[name] for name in record.modules if name in self._tops}
        folders = [folder for index, folder in enumerate(sys.path) if index == 0 or folder not in self._path]
        if name := libraries.shadowed(tops, folders) or _replaced(tops):
            return f"the script has its own {name}", {}
        if top_of(record.source.module) not in _MAKE_NO_TENSORS and self._surroundings.have_tensor_defaults_changed():
            return "the script sets torch's default dtype or device before it imports it", {}
        return None

    def _with(self, changes: Changes) -> Changes:
        """Return the rank's first environment with those `changes` that are the script's own, and no library's."""
        own = {key: value for key, value in changes.items() if (key, value) not in self._written}
        return {**self._environment, **own}

    def _is_importing_a_library(self, frame: FrameType | None) -> bool:
        while frame is not None:
            name = frame.f_globals.get("__name__")
            if frame.f_code.co_name == "<module>" and isinstance(name, str) and self._libraries.holds(name):
                return True
            frame = frame.f_back
        return False


def _object(record: Preloaded, reason: str, changes: Changes) -> None:
    client.tell("needs_fresh_import", module=record.unit, reason=reason, changes=changes)
    os.kill(os.getpid(), signal.SIGKILL)


def _replaced(modules: Mapping[str, object]) -> str | None:
    return next((name for name, module in modules.items() if sys.modules.get(name, module) is not module), None)
