"""Watches a script's set-up for the calls that end it, and for those that its fork must come before.

Nearly all hooks are taken out again at the fork, so training does not pay for them.
"""

import builtins
import contextlib
import faulthandler
import functools
import io
import os
import pathlib
import pkgutil
import sys
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from ft_supervisor import torch_private
from ft_supervisor.warm.setup_files import SetupFiles
from ft_worker.protocol import env_vars, user_code
from ft_worker.startup.import_callbacks import when_imported

if TYPE_CHECKING:
    from ft_supervisor.warm.setup_fork import SetupFork

WRAPS_OPEN = True  # `ft_worker.startup.source_hooks` looks past this module for the caller of `open`

# A script that keeps one of these would go on with the value of an earlier attempt.
_OF_THE_ATTEMPT = {"MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE", env_vars.ATTEMPT}
_LOADERS = ("torch.serialization", "numpy.lib.", "pandas.io.", "joblib.")  # they open the files that a script names
_OURS = ("ft_worker.", "ft_supervisor.")


def install(fork: "SetupFork", files: SetupFiles, undo: contextlib.ExitStack) -> None:
    """The hooks stay until `undo` is closed."""
    hooks = _Hooks(undo)
    _watch_variables(fork, undo)
    _watch_files(files, hooks)
    # Its thread has no name, and a fork would wait for that thread for ever, at the latest when it exits.
    hooks.add(faulthandler, "dump_traceback_later", lambda *_, **__: fork.fork_before("dump_traceback_later"))

    def watch_torch(torch: ModuleType) -> None:
        for owner, name in torch_private.cuda_starts():
            hooks.add(owner, name, lambda *_, **__: fork.reach())
        if torch.distributed.is_available():
            torch_private.before_rendezvous(fork.reach_rendezvous)

    def watch_wandb(wandb: ModuleType) -> None:
        for name in {"init", "login", "setup"} & vars(wandb).keys():  # each starts its service process
            hooks.add(wandb, name, lambda *_, name=name, **__: fork.fork_before(f"wandb.{name}"))

    when_imported("torch", watch_torch)
    when_imported("wandb", watch_wandb)


class _Hooks:
    def __init__(self, undo: contextlib.ExitStack) -> None:
        self.is_on, self._undo = True, undo
        undo.callback(setattr, self, "is_on", False)

    def add(self, owner: object, name: str, before: Callable[..., object]) -> None:
        def remove() -> None:
            if getattr(owner, name) is hooked:
                setattr(owner, name, hooked.plain)

        if self.is_on:
            setattr(owner, name, hooked := _Hooked(getattr(owner, name), before, self))
            self._undo.callback(remove)


class _Hooked:
    """Passes for the function that it wraps, also in a class, in a pickle and in a set such as `os.supports_fd`."""

    def __init__(self, plain: Callable[..., Any], before: Callable[..., object], hooks: _Hooks) -> None:
        functools.update_wrapper(self, plain, updated=())
        self.plain, self._before, self._hooks = plain, before, hooks

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self._hooks.is_on:  # `from os import stat` keeps this object
            self._before(*arguments, **options)
        try:
            return self.plain(*arguments, **options)
        except OSError as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.plain

    def __hash__(self) -> int:
        return hash(self.plain)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.plain.__module__}:{self.plain.__name__}",)


def _watch_variables(fork: "SetupFork", undo: contextlib.ExitStack) -> None:
    plain: Any = type(os.environ)
    copying: set[CodeType] = set()  # a library that goes through all variables only passes them on

    def iterate(environ: object) -> Any:
        if not user_code.is_user_file((code := _caller(sys._getframe(1)).f_code).co_filename):
            copying.add(code)
        return plain.__iter__(environ)

    def read(environ: object, name: str) -> Any:
        if name in _OF_THE_ATTEMPT and (frame := sys._getframe(1)).f_code.co_name not in ("setdefault", "__contains__"):
            caller = _caller(frame)
            if caller.f_code not in copying and not _module_of(caller).startswith(_OURS):
                fork.fork_before(f"the read of {name}")
        return plain.__getitem__(environ, name)

    os.environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": read, "__iter__": iterate})
    undo.callback(setattr, os.environ, "__class__", plain)


def _watch_files(files: SetupFiles, hooks: _Hooks) -> None:
    def is_for_script(frame: FrameType) -> bool:
        caller = _caller(frame)
        return user_code.is_user_file(caller.f_code.co_filename) or _module_of(caller).startswith(_LOADERS)

    def watching(note: Callable[[Any], None]) -> Callable[..., None]:
        def before(path: object = ".", *_: object, **options: object) -> None:
            if options.get("dir_fd") is None and is_for_script(frame := sys._getframe(2)) and not _resolves(frame):
                note(path)

        return before

    def before_open(file: object = None, mode: object = "r", *_: object, **__: object) -> None:
        if is_for_script(sys._getframe(2)):
            (files.note_made if isinstance(mode, str) and set(mode) & set("wxa") else files.note_read)(file)

    def before_os_open(path: object = None, *_: object, **__: object) -> None:
        if _module_of(sys._getframe(2)) == "tempfile":
            files.note_made(path)

    # Python 3.10's pathlib has references of its own to these functions.
    for owner in filter(None, (os, getattr(pathlib, "_normal_accessor", None))):
        hooks.add(owner, "stat", watching(files.note_asked))
        hooks.add(owner, "listdir", watching(files.note_listed))
        hooks.add(owner, "scandir", watching(files.note_listed))
        hooks.add(owner, "mkdir", lambda path, *_, **__: files.note_made(path))
    for module in (builtins, io):
        hooks.add(module, "open", before_open)
    hooks.add(os, "open", before_os_open)


def _resolves(frame: FrameType) -> bool:
    """`Path.resolve` looks at the file, but does not tell what it has found."""
    return any(each and each.f_code is pathlib.Path.resolve.__code__ for each in (frame, frame.f_back))


def _caller(frame: FrameType) -> FrameType:
    """Return the innermost frame that is not the standard library's, unless it reads source for a traceback."""
    while frame.f_back and (name := _module_of(frame)).partition(".")[0] in sys.stdlib_module_names:
        if name == "linecache" or name.startswith("importlib"):
            break
        frame = frame.f_back
    return frame


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
