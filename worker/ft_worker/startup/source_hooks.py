"""Routes each way in which Python reads source through the module `source`.

In the first attempt that only notes what is imported. A restart also finds deleted modules, and `open` gives it the
kept text, for `exec`, `runpy` and tracebacks.
"""

import builtins
import contextlib
import functools
import io
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType, ModuleType
from typing import IO, Any

from ft_worker.protocol import ipc, user_code
from ft_worker.startup import source

# What Python is told to run in place of a script that has changed, which follows it among the arguments.
BOOT = "import ft_worker.startup.script as script; script.run_in_place_of_boot()"

_plain_open, _plain_open_code, _plain_get_code = io.open, io.open_code, SourceFileLoader.get_code


def install(table_fd: int | None = None) -> None:
    try:
        is_restart = source.connect(table_fd)
    except OSError:  # this process has outlived its attempt, or is in a container that does not see the launcher
        return
    SourceFileLoader.get_code = _get_code  # type: ignore[method-assign,assignment]
    io.open_code = _open_code
    if is_restart and _DeletedModules not in sys.meta_path:  # a set-up fork may have them from its own attempt
        place = sys.meta_path.index(PathFinder) if PathFinder in sys.meta_path else len(sys.meta_path)
        sys.meta_path.insert(place, _DeletedModules)
        sys.meta_path.append(_DeletedFolders)
        builtins.open = io.open = _Open()


def replace_changed_script() -> None:
    """If the script has been edited, exec Python again to run the kept text. No hook sees Python read a script."""
    arguments = getattr(sys, "argv", [""])
    is_file = arguments[0] not in ("", "-", "-c", "-m") and not os.path.isdir(arguments[0])
    try:
        if is_file and source.older_text(arguments[0]) is not None:
            options = [each for each in sys.orig_argv[: -len(arguments)] if each != "--"]
            os.execv(sys.executable, [*options, "-c", BOOT, *arguments])
    except SystemExit as refusal:  # which `site` would take for its own failure
        print(refusal, file=sys.stderr, flush=True)
        os._exit(1)


def _get_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
    path = os.fspath(self.path)
    older = source.older_text(path, module=fullname)
    return _plain_get_code(self, fullname) if older is None else self.source_to_code(older, path)


# Python leaves the frames of that file out of a traceback, and torch's compiler does not look into them.
_get_code.__code__ = _get_code.__code__.replace(co_filename=_plain_get_code.__code__.co_filename)


def _open_code(path: str) -> IO[bytes]:
    older = source.older_text(path) if isinstance(path, str) and not path.endswith(".pyc") else None
    return _plain_open_code(path) if older is None else io.BytesIO(older)


class _Open:
    """Replaces `open`. It is no function, since that would become a method of any class that holds it."""

    def __init__(self) -> None:
        functools.update_wrapper(self, _plain_open)

    def __reduce__(self) -> str:
        return "open"

    def __call__(self, file: Any, mode: Any = "r", *arguments: Any, **options: Any) -> Any:
        try:
            if len(arguments) < 6 and "opener" not in options and (older := _older_text(file, mode)) is not None:
                options["opener"] = lambda *_: ipc.file_of(older)
            return _plain_open(file, mode, *arguments, **options)
        except OSError as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # the built-in has no frame
            raise


def _older_text(file: object, mode: object) -> bytes | None:
    if not isinstance(file, str | os.PathLike) or not isinstance(path := os.fspath(file), str):
        return None
    if not path.endswith(".py") or not isinstance(mode, str):
        return None
    if set(mode) & set("wxa+"):
        source.take_from_disk(path)
        return None
    caller = _caller()
    if os.path.basename(caller) == "tarfile.py":  # it has taken the size from the disk
        return None
    # A library that opens a Python file which is not kept has usually written it.
    is_wanted = os.path.abspath(path) in source.kept_files() or (caller and user_code.is_user_file(caller))
    return source.older_text(path, is_code=False) if is_wanted else None


def _caller() -> str:
    """Return the file of the code that has called `open`."""
    with contextlib.suppress(ValueError):  # C may call with no frame
        frame = sys._getframe(3)
        while frame.f_back and (
            frame.f_globals.get("__name__", "").startswith("pathlib") or "WRAPS_OPEN" in frame.f_globals
        ):
            frame = frame.f_back
        return frame.f_code.co_filename
    return ""


def _folders_searched(name: str, path: Sequence[str] | None) -> list[tuple[str, str]]:
    """Return each folder that is searched, with the module's path in it, less the ending."""
    folders = [each for each in (sys.path if path is None else path) if isinstance(each, str)]
    try:
        return [(each, os.path.join(os.path.abspath(each), name.rpartition(".")[2])) for each in folders]
    except OSError:  # the working directory has been removed
        return []


class _DeletedModules:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if file := getattr(target, "__file__", None):  # `importlib.reload` is meant to take an edit
            source.take_from_disk(file)
            return None
        searched = _folders_searched(name, path)
        for index, (_, stem) in enumerate(searched):
            for file in filter(source.kept_files().__contains__, (f"{stem}/__init__.py", f"{stem}.py")):
                if os.path.exists(file):
                    return None
                earlier = PathFinder.find_spec(name, [folder for folder, _ in searched[:index]])
                return None if earlier and earlier.origin else spec_from_file_location(name, file)
        return None


class _DeletedFolders:
    """Finds a package that had no `__init__.py`."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        folders = tuple(f"{stem}/" for _, stem in _folders_searched(name, path))
        files = [each for each in source.kept_files() if each.startswith(folders)]
        if not files:
            return None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [each[:-1] for each in folders if any(f.startswith(each) for f in files)]
        return spec
