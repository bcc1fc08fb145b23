"""Runs the user's script in this process as `python script.py` or `python -m module` would."""

import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import TracebackType

from ft_worker.protocol import client, exceptions
from ft_worker.startup import source


def take_over_interpreter(arguments: list[str]) -> None:
    """Set `sys.argv` for `arguments`, which are what follows `python -u`."""
    sys.orig_argv = [sys.executable, "-u", *arguments]
    sys.argv[:] = ["-m", *arguments[2:]] if arguments[0] == "-m" else arguments


def first_path_entry(arguments: list[str]) -> list[str]:
    if getattr(sys.flags, "safe_path", False):
        return []
    return [os.getcwd() if arguments[0] == "-m" else os.path.dirname(os.path.realpath(arguments[0]))]


def run_in_place_of_boot() -> None:
    """Run the kept script, in a cold rank whose script has changed since the launch. `source_hooks.BOOT` calls it."""
    arguments = sys.argv[1:]
    first = first_path_entry(arguments)
    sys.path[: len(first)] = first
    run(arguments)


def run(arguments: list[str], caller: str = "") -> None:
    """Return or raise as the script does, so that the interpreter then shuts down in its usual way.

    A traceback leaves out the frames of this package, and of the one that `caller` names.
    """
    take_over_interpreter(arguments)
    pid, namespace = os.getpid(), vars(sys.modules["__main__"])
    for name in [name for name in namespace if not name.startswith("__")]:
        del namespace[name]
    try:
        if arguments[0] == "-m":
            runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]
        else:
            path = os.path.join(os.getcwd(), arguments[0])
            namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            exec(compile(source.text_of_script(path), path, "exec", dont_inherit=True), namespace)
    except BaseException as error:
        _drop_frames(error, {__package__, caller or __package__})
        # A rank that comes from a set-up fork has another pid, and leads its session as each rank does.
        if os.getpid() in (pid, os.getsid(0)) and (exit_code := exceptions.exit_code_of(error)):
            client.send({"kind": "uncaught", "error": exceptions.describe(error, exit_code)})
        if not isinstance(error, SystemExit):
            _show_with(error.__traceback__)
        raise


def _show_with(trace: TracebackType | None) -> None:
    """Have the exception shown without the frames that it has yet to pass."""
    hook = sys.excepthook

    def show(kind: type[BaseException], value: BaseException, _: object) -> None:
        sys.excepthook = hook  # or `trace` would keep the script's objects alive until `sys` itself is gone
        hook(kind, value.with_traceback(trace), trace)

    sys.excepthook = show


def _drop_frames(error: BaseException, packages: set[str | None]) -> None:
    kept, trace = [], error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_globals.get("__package__") not in packages:
            kept.append(trace)
        trace = trace.tb_next
    for each in reversed(kept):
        each.tb_next, trace = trace, each
    error.__traceback__ = trace
