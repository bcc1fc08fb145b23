"""Runs code when a module has been imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from ft_worker.protocol import client

Callback = Callable[[ModuleType], None]

_waiting: dict[str, list[Callback]] = {}


def when_imported(name: str, callback: Callback) -> None:
    """Call back once, right after the module's code has run. An exception becomes a notice, and the script goes on.

    The import may happen in the template, for ranks that are forked later. So the callback must not read a variable
    that differs between ranks or attempts, start a thread or leave a file open.
    """
    if name in sys.modules:
        _call(callback, sys.modules[name])
        return
    _waiting.setdefault(name, []).append(callback)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _call(callback: Callback, module: ModuleType) -> None:
    try:
        callback(module)
    except Exception as error:
        client.notice(f"this version of {module.__name__} runs without ft_launcher's support: {error!r}.")


class _Finder:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                if spec.loader and hasattr(spec.loader, "exec_module"):
                    vars(spec).update(loader=_Loader(spec, spec.loader.exec_module))
                return spec
        return None


class _Loader:
    """Stands in for the spec's loader until the module's code runs."""

    def __init__(self, spec: ModuleSpec, exec_module: Callback) -> None:
        self._spec, self._real, self._exec_module = spec, spec.loader, exec_module

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._real
        self._exec_module(module)
        for callback in _waiting.pop(module.__name__, ()):
            _call(callback, module)
