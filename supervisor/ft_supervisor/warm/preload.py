"""Imports libraries in the template, and records what each depended on, so that a rank can tell whether it holds."""

import builtins
import contextlib
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ft_supervisor.warm import hazards
from ft_supervisor.warm.libraries import Libraries, as_import_machinery, spec_of, top_of
from ft_supervisor.warm.plan import Changes, Import

# With this, `torch.cuda.is_available()` asks NVML and leaves the CUDA driver alone.
_WHILE_LOADING: Changes = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class Unfit(Exception):
    """The template must be thrown away. `module` is what the next one must leave out, or "" if none can work."""

    def __init__(self, module: str, reason: str) -> None:
        super().__init__(reason)
        self.module = module


@dataclass
class Preloaded:
    source: Import
    unit: str  # what is left out if this import cannot be preloaded: the package, unless part of it was there before
    modules: dict[str, object] = field(default_factory=dict)
    reads: set[str] = field(default_factory=set)
    reads_all: bool = False
    writes: Changes = field(default_factory=dict)
    has_native_code: bool = False


class Preloader:
    def __init__(self, libraries: Libraries, corrections: Mapping[str, Changes], varying: Collection[str]) -> None:
        self.done: list[Preloaded] = []
        self._libraries, self._corrections, self._varying = libraries, corrections, set(varying)
        self._corrected_header: Changes = {}

    def load(self, source: Import) -> None:
        """Raise Unfit if the import has spoilt this process as a template. The environment is left as it was."""
        if not self._libraries.holds(source.module) or (source.module in sys.modules and not source.names):
            return
        top = top_of(source.module)
        record = Preloaded(source, source.module if top in sys.modules else top)
        correction = self._corrections.get(record.unit, {})
        if source.is_in_header:  # a variable that was set before this import is still set at the next
            correction = self._corrected_header = self._corrected_header | correction
        source.changes |= correction
        earlier_writes = {key: value for each in self.done for key, value in each.writes.items()}
        before, watch, failure = set(sys.modules), hazards.Hazards(), None
        with _environment(earlier_writes | source.changes | _WHILE_LOADING, record), _tracing(record, watch):
            try:
                module = __import__(source.module, fromlist=source.names)
                for name in source.names:
                    getattr(module, name, None)
            except BaseException as error:
                failure = error
        record.modules = {name: module for name, module in sys.modules.items() if name not in before}
        if isinstance(failure, ModuleNotFoundError) and f"{source.module}.".startswith(f"{failure.name}."):
            failure = None  # an optional import, of which nothing has run
        if problem := self._problem(record, failure) or watch.found():
            raise Unfit(record.unit, f"importing it {problem}")
        origins = [spec.origin or "" for name in record.modules if (spec := spec_of(name))]
        record.has_native_code = any(each.endswith(".so") and "/lib-dynload/" not in each for each in origins)
        if record.modules:
            self.done.append(record)

    def _problem(self, record: Preloaded, failure: BaseException | None) -> str | None:
        if keys := record.reads & self._varying:
            return f"reads {min(keys)}, which differs between ranks or attempts"
        if name := self._libraries.user_code_among(record.modules):
            return f"imports {name}, which is never preloaded"
        return None if failure is None else f"raises {type(failure).__name__}"


def apply(changes: Mapping[str, str | None]) -> None:
    for key, value in changes.items():
        if value is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = value


def changes_since(before: Mapping[str, str]) -> Changes:
    now = dict(os.environ)
    return {key: now.get(key) for key in now.keys() | before.keys() if now.get(key) != before.get(key)}


@contextlib.contextmanager
def _environment(changes: Changes, record: Preloaded) -> Iterator[None]:
    original = dict(os.environ)
    apply(changes)
    given = dict(os.environ)
    yield
    record.writes = changes_since(given)
    apply({key: original.get(key) for key in changes_since(original)})


@contextlib.contextmanager
def _tracing(record: Preloaded, watch: hazards.Hazards) -> Iterator[None]:
    plain: Any = type(os.environ)
    plain_import, is_tracing = builtins.__import__, True

    class Traced(plain):  # type: ignore[misc]
        def __getitem__(self, key: str) -> Any:
            record.reads.add(key)
            return super().__getitem__(key)

        def __iter__(self) -> Any:
            record.reads_all |= top_of(sys._getframe(1).f_globals.get("__name__", "")) not in ("ctypes", "subprocess")
            return super().__iter__()

    @as_import_machinery
    def traced_import(name: str, *args: Any, **kwargs: Any) -> Any:
        absent = [each for each in hazards.RANDOM_STREAMS if each not in sys.modules] if is_tracing else []
        module = plain_import(name, *args, **kwargs)
        for each in absent:
            watch.note_stream(each)
        return module

    os.environ.__class__, builtins.__import__ = Traced, traced_import
    yield
    os.environ.__class__, is_tracing = plain, False
    if builtins.__import__ is traced_import:  # a library may have put its own on top
        builtins.__import__ = plain_import
