"""Makes the plan's imports in the template, each after its trial if it needs one.

A *trial* is the same import in a throwaway fork. Only there is the import watched for the variables that it reads and
the temporary files that it makes, so nothing that watches is left in the template or its ranks.
"""

import contextlib
import logging
import os
import shutil
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator

from ft_supervisor.processes import linux
from ft_supervisor.warm import import_safety, libraries
from ft_supervisor.warm.library_patches import RANK_READERS
from ft_supervisor.warm.plan import READ_ON_USE
from ft_supervisor.warm.script_reader import Import

_TRIAL_TIMEOUT = 120
_PASSED = "passed"
_NOT_CALLERS = {"ft_supervisor", *sys.stdlib_module_names}
# What native code reads cannot be watched. It is taken to read the variables that begin like these, or with its name.
_READ_BY_NATIVE_CODE = {"OMP", "GOMP", "KMP", "MKL", "OPENBLAS", "NPY", "ARROW"}
_READ_BY_NATIVE_CODE |= {"TORCH", "PYTORCH", "C10", "ATEN", "DNNL", "ONEDNN", "GLOG"}


class UnsafeImport(Exception):
    """The process that has made this import cannot be a template. The text follows the words "importing it"."""


class Preloader:
    def __init__(self, varying: Collection[str], first_folders: Collection[str], left_out: Collection[str]) -> None:
        """`varying` are the variables that differ between ranks or attempts."""
        self.left_out = set(left_out)
        self.draws = Counter[str]()  # by all imports, from each global generator
        self._varying, self._first_folders = varying, first_folders
        self._at_first_gap: dict[str, str] | None = None  # the script's variables at the first import that is left out

    def review(self, source: Import) -> None:
        """Count as unknown the variables that the script sets after an import that is left out.

        In a rank, that import comes before them, and may already load this library.
        """
        if source.name in self.left_out:  # by an earlier template
            self.leave_out(source)
        for key, value in (source.defaults | source.variables).items():
            if self._at_first_gap is not None and self._at_first_gap.get(key) != value:
                source.unknown[key], source.needs_trial = "the script", True

    def leave_out(self, source: Import) -> None:
        self.left_out.add(source.name)
        if self._at_first_gap is None:
            self._at_first_gap = source.defaults | source.variables

    def is_needed(self, source: Import) -> bool:
        parent, _, last = source.name.rpartition(".")
        if source.name in sys.modules or not self.left_out.isdisjoint(libraries.with_parents(source.name)):
            return False
        # With no parent, that is an optional module which this release of the library lacks.
        return not parent or (parent in sys.modules and last not in getattr(sys.modules[parent], "__dict__", ()))

    def load(self, source: Import) -> None:
        """Raise UnsafeImport if the import has spoilt this process."""
        before, (parent, _, last) = set(sys.modules), source.name.rpartition(".")
        tempfile.tempdir = None  # or a library that asks for it would not read TMPDIR
        with _set_up_as_by_script(source):
            effects = import_safety.SideEffects()
            try:
                __import__(parent or last, fromlist=[last] if parent else [])
            except BaseException as error:
                # An optional import that fails before it has loaded anything leaves no trace.
                if not isinstance(error, ImportError) or sys.modules.keys() != before:
                    raise UnsafeImport(f"raises {type(error).__name__}") from error
            if problem := effects.problem():
                raise UnsafeImport(problem)
            draws = {name: words for name, words in effects.draws().items() if words}
        loaded = [name for name in list(sys.modules) if name not in before]
        for name in loaded:
            if name in self.left_out:
                raise UnsafeImport(f"imports {name}, which cannot be preloaded either")
            if libraries.is_user_code(name):
                raise UnsafeImport(f"imports {name}, which is your own code, and so runs only in the ranks")
        if hidden := libraries.shadowed(loaded, self._first_folders):
            raise UnsafeImport(f"imports {hidden}, of which the script puts another copy on sys.path")
        if draws and source.seeded_at:
            raise UnsafeImport(f"draws random numbers, and {source.seeded_at} may seed the generator first")
        self.draws.update(draws)

    def trial(self, source: Import) -> str | None:
        """Return why the import cannot be preloaded, or None if it can."""
        verdict, status = import_safety.call_in_fork(lambda: _Trial(self, source, self._varying).run())
        if status == -signal.SIGALRM:
            return f"importing it takes more than {_TRIAL_TIMEOUT} s"
        return None if verdict == _PASSED else f"importing it {verdict or f'ends the process with status {status}'}"


class _Trial:
    def __init__(self, preloader: Preloader, source: Import, varying: Collection[str]) -> None:
        self._preloader, self._source, self._varying = preloader, source, varying
        self._temporary: list[str] = []
        self._problem, self._get_variable = "", os.environ.__getitem__

    def run(self) -> str:
        linux.signal_on_parent_death(signal.SIGKILL)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_TRIAL_TIMEOUT)
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        before = set(sys.modules)
        os.environ.__class__ = type("Environ", (type(os.environ),), {"__getitem__": self._read_variable})
        sys.addaudithook(self._on_audit)
        try:
            self._preloader.load(self._source)
        except UnsafeImport as error:
            self._problem = self._problem or str(error)
        for path in filter(os.path.lexists, self._temporary):
            self._problem = self._problem or "makes a temporary file or folder, which all ranks would share"
            (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)
        # torch's further modules bring no native code that has not read its variables already.
        is_further = "torch" in before and libraries.top_of(self._source.name) in ("torch", "ft_worker")
        return self._problem or self._read_by_native_code(() if is_further else sys.modules.keys() - before) or _PASSED

    def _read_variable(self, key: str) -> str:
        # `__main__` is the template's own code, and a copy of the environment is made for a child process.
        if (reader := _caller()) != "__main__" and sys._getframe(1).f_code.co_name != "copy":
            if place := self._source.unknown.get(key):
                self._fail(f"reads {key}, which {place} may change first")
            if key in self._varying and key not in RANK_READERS.get(reader, ()):
                self._fail(f"reads {key}, which differs between ranks or attempts")
        return self._get_variable(key)

    def _on_audit(self, event: str, arguments: tuple[object, ...]) -> None:
        if event == "import" and arguments[0] in self._preloader.left_out:
            self._fail(f"imports {arguments[0]}, which cannot be preloaded either")
        # Some versions of torch write a generated module to a temporary folder, and are done with it.
        if event in ("tempfile.mkdtemp", "tempfile.mkstemp") and libraries.top_of(_caller()) != "torch":
            self._temporary.append(os.path.abspath(str(arguments[0])))

    def _fail(self, problem: str) -> None:
        self._problem = self._problem or problem
        raise SystemExit  # the rest of the import could take seconds

    def _read_by_native_code(self, loaded: Collection[str]) -> str | None:
        files = {name: spec.origin or "" for name in loaded if (spec := libraries.spec_of(name))}
        native = [name for name, file in files.items() if file.endswith(".so") and "/lib-dynload/" not in file]
        prefixes = _READ_BY_NATIVE_CODE | {libraries.top_of(name).upper() for name in native}
        for key, place in self._source.unknown.items() if native else ():
            if key.partition("_")[0] in prefixes and not key.startswith(READ_ON_USE):
                return f"loads native code that may read {key}, which {place} may change first"
        return None


def _caller() -> str:
    """Return the module of the innermost frame that is neither ours nor the standard library's."""
    frame = sys._getframe()
    while frame.f_back and libraries.top_of(str(frame.f_globals.get("__name__"))) in _NOT_CALLERS:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


@contextlib.contextmanager
def _set_up_as_by_script(source: Import) -> Iterator[None]:
    """Undo the set-up afterwards, since the script will make it itself. Variables that the library sets stay."""
    before, handler = dict(os.environ), logging.NullHandler()
    given = {key: value for key, value in source.defaults.items() if key not in before} | source.variables
    os.environ.update(given)
    if source.is_logging_configured:  # Lightning then adds no handlers of its own
        logging.root.addHandler(handler)
    yield
    logging.root.removeHandler(handler)
    for key, value in given.items():
        if os.environ.pop(key, None) != value:
            raise UnsafeImport(f"changes {key}, which the script would then set back")
    os.environ.update({key: before[key] for key in given if key in before})
