"""Imports libraries in the template, and records what each depended on, so that a rank can tell whether it holds."""

import builtins
import contextlib
import os
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ft_supervisor.warm import amendments, hazards, random_streams
from ft_supervisor.warm.libraries import Libraries, as_import_machinery, spec_of, top_of
from ft_supervisor.warm.plan import READ_ON_USE, Changes, Import

# With this, `torch.cuda.is_available()` asks NVML and leaves the CUDA driver alone.
_WHILE_LOADING: Changes = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
# What native code reads cannot be traced. In the header any variable may matter, but for those known to be read on
# first use. Further on, scripts set many, and only those that numerical libraries read when they load are compared.
_READ_ON_LOAD = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "ATEN_", "TORCH", "PYTORCH_", "DNNL_", "GLOG_")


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
    draws: dict[str, int] = field(default_factory=dict)  # words, by the module of a global generator
    has_native_code: bool = False
    has_untraced_reads: bool = False
    excluded_import: str | None = None

    def may_have_read(self, key: str) -> bool:
        if key in self.reads:
            return True
        if not self.has_untraced_reads or key.startswith(READ_ON_USE):
            return False
        return self.source.is_in_header or key.startswith((*_READ_ON_LOAD, top_of(self.source.module).upper()))


class Preloader:
    def __init__(self, libraries: Libraries, corrections: Mapping[str, Changes], varying: Collection[str]) -> None:
        self.done: list[Preloaded] = []
        self._libraries, self._corrections, self._varying = libraries, corrections, set(varying)
        self._corrected_header: Changes = {}

    def is_new(self, source: Import) -> bool:
        return self._libraries.holds(source.module) and (source.module not in sys.modules or bool(source.names))

    def has_overwritten(self, changes: Changes) -> bool:
        """Say whether a library has set one of these variables too, so that the order decides."""
        return any(changes.get(key, value) != value for each in self.done for key, value in each.writes.items())

    def load(self, source: Import) -> None:
        """Raise Unfit if the import has spoilt this process as a template. The environment is left as it was."""
        if not self.is_new(source):
            for record in self.done:  # a slow rank may report other variables after the import has been made
                if source.module in record.modules and (problem := self._varying_read(record, source)):
                    raise Unfit(record.unit, f"importing it {problem}")
            return
        record = Preloaded(source, unit_of(source.module))
        correction = self._corrections.get(record.unit, {})
        if source.is_in_header:  # a variable that was set before this import is still set at the next
            correction = self._corrected_header = self._corrected_header | correction
        source.changes |= correction
        earlier_writes = {key: value for each in self.done for key, value in each.writes.items()}
        before, watch, failure = set(sys.modules), hazards.Hazards(), None
        tempfile.tempdir = None  # or a library that asks for it would not be seen to read TMPDIR
        with (
            _environment(earlier_writes | source.changes | _WHILE_LOADING, record),
            _tracing(record, watch, self._libraries),
            watch.noting_temporary_files(),
        ):
            try:
                module = __import__(source.module, fromlist=source.names)
                for name in source.names:
                    getattr(module, name, None)
            except BaseException as error:
                failure = error
        record.modules = {name: module for name, module in sys.modules.items() if name not in before}
        if isinstance(failure, ModuleNotFoundError) and f"{source.module}.".startswith(f"{failure.name}."):
            failure = None  # an optional import, of which nothing has run
        _note_native_code(record, before)
        if problem := self._problem(record, failure) or watch.found():
            watch.remove_temporary_files()
            raise Unfit(record.unit, f"importing it {problem}")
        record.draws = {name: words for name, words in watch.draws().items() if words}
        if record.modules:
            self.done.append(record)

    def _varying_read(self, record: Preloaded, source: Import) -> str | None:
        keys = (record.reads & self._varying).union(filter(record.may_have_read, source.varying))
        return f"reads {min(keys)}, which differs between ranks or attempts" if keys else None

    def _problem(self, record: Preloaded, failure: BaseException | None) -> str | None:
        if problem := self._varying_read(record, record.source):
            return problem
        if name := record.excluded_import or self._libraries.user_code_among(record.modules):
            return f"imports {name}, which is never preloaded"
        return None if failure is None else f"raises {type(failure).__name__}"


def unit_of(module: str) -> str:
    return module if top_of(module) in sys.modules else top_of(module)


def _note_native_code(record: Preloaded, before: set[str]) -> None:
    origins = {name: spec.origin or "" for name in record.modules if (spec := spec_of(name))}
    native = {top_of(name) for name, path in origins.items() if path.endswith(".so") and "/lib-dynload/" not in path}
    record.has_native_code = bool(native)
    top = top_of(record.source.module)
    if top not in before:
        record.has_untraced_reads = record.has_native_code or record.reads_all
    elif top != "torch" and not (top == "ft_worker" and "torch" in before):
        # A package has read its settings when it was first loaded, but a further module may bring in another.
        record.has_untraced_reads = bool(native - before)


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
    record.writes |= changes_since(given)
    apply({key: original.get(key) for key in changes_since(original)})


@contextlib.contextmanager
def _tracing(record: Preloaded, watch: hazards.Hazards, libraries: Libraries) -> Iterator[None]:
    plain: Any = type(os.environ)
    plain_import, is_tracing = builtins.__import__, True

    class Traced(plain):  # type: ignore[misc]
        def __getitem__(self, key: str) -> Any:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            if not amendments.is_redone(frame.f_globals.get("__name__", ""), key):
                record.reads.add(key)
            return super().__getitem__(key)

        def __setitem__(self, key: str, value: str) -> None:
            if key in _WHILE_LOADING:  # where a comparison of before and after would miss it
                record.writes[key] = value
            super().__setitem__(key, value)

        def __iter__(self) -> Any:
            record.reads_all |= top_of(sys._getframe(1).f_globals.get("__name__", "")) not in ("ctypes", "subprocess")
            return super().__iter__()

    @as_import_machinery
    def traced_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if is_tracing and level == 0 and name not in sys.modules and libraries.excludes(name):
            record.excluded_import = name
            raise SystemExit  # the verdict is in, and the rest could take seconds
        absent = [each for each in random_streams.MODULES if each not in sys.modules] if is_tracing else []
        module = plain_import(name, globals, locals, fromlist, level)
        for each in absent:
            watch.note_stream(each)
        return module

    os.environ.__class__, builtins.__import__ = Traced, traced_import
    yield
    os.environ.__class__, is_tracing = plain, False
    if builtins.__import__ is traced_import:  # a library may have put its own on top
        builtins.__import__ = plain_import
