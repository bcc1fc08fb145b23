"""Lets a launcher from the fork server fork its first template, which then has torch, instead of starting Python anew.

The fork drops what `exec` would: descriptors, signal handlers, variables, our modules and the launcher's stack. Then it
runs `sitecustomize` and the template's own command. The template never sees torch being imported, so it has no record
of what that read. Ranks have one thread for maths, and never collect the template's objects at exit. Tests of such
things are marked `real_template`.
"""

import _thread
import atexit
import contextlib
import ctypes
import gc
import importlib.util
import io
import os
import queue
import signal
import sys
import tempfile
import types

_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_MAIN_STATE = _thread_state()


def install(standard_path):
    """`standard_path` is `sys.path` without the script's folder and PYTHONPATH."""
    from ft_supervisor.warm import pool

    def spawn(command, environment, *, pass_fds, blocked):
        pool.spawn = plain
        pids, (reader, writer) = queue.SimpleQueue(), os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # A new thread has an empty stack, and is the main thread of its fork.
        _thread.start_new_thread(_fork, (pids, command, dict(environment), pass_fds, blocked, standard_path))
        pid = pids.get()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(writer)
        os.read(reader, 1)  # until it has its session, and has closed our descriptors
        os.close(reader)
        return pid

    plain, pool.spawn = pool.spawn, spawn


def _fork(pids, command, environment, kept_fds, blocked, standard_path):
    if pid := os.fork():
        pids.put(pid)
        queue.SimpleQueue().get()  # the template is killed when the thread that forked it ends
    try:
        _become_the_main_thread()
        _leave_the_launcher(kept_fds, blocked)
        exec(_start_python(command, environment, standard_path), vars(sys.modules["__main__"]))
        code = 0
    except SystemExit as error:
        code = error.code or 0
        if not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException as error:
        sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
        sys.excepthook(*sys.exc_info())
        code = 1
        if isinstance(error, KeyboardInterrupt):
            atexit._run_exitfuncs()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGINT)
    ctypes.pythonapi.Py_Exit(code)


def _become_the_main_thread():
    """Python 3.13 keeps the state of the old main thread, which a fork has freed, and crashes on it at exit."""
    words = (ctypes.c_void_p * 256).in_dll(ctypes.pythonapi, "_PyRuntime")
    for index in range(len(words) - 1):
        if words[index : index + 2] == [_thread.get_ident(), _MAIN_STATE]:
            words[index + 1] = _thread_state()


def _leave_the_launcher(kept_fds, blocked):
    from ft_supervisor.processes import file_limit, linux

    # For good: a finaliser of the launcher's would close a rank's descriptor, or wait for a thread that is not here.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([gc.get_objects(), dict(sys.modules)]))
    gc.freeze()
    gc.unfreeze = lambda: None  # a rank's last collection would go through all of torch
    os.setsid()
    file_limit.restore()
    linux.signal_on_parent_death(signal.SIGKILL)
    linux.rename(os.path.basename(sys.executable))
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept_fds}:
        with contextlib.suppress(OSError):
            os.close(fd)
    for name in [name for name in sys.modules if name.startswith(("ft_supervisor", "ft_worker", "sitecustomize"))]:
        del sys.modules[name]


def _start_python(command, environment, standard_path):
    """Do as `python -u -c` does before it runs its code, and return that."""
    _, _, option, code, *arguments = command
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.argv[:], sys.modules["__main__"] = [option, *arguments], types.ModuleType("__main__")
    for fd, name in ((1, "stdout"), (2, "stderr")):
        old = getattr(sys, name)
        new = io.TextIOWrapper(io.FileIO(fd, "w", closefd=False), old.encoding, old.errors, write_through=True)
        vars(sys).update({name: new, f"__{name}__": new})
    sys.path[:] = [*environment["PYTHONPATH"].split(os.pathsep), *standard_path]
    importlib.invalidate_caches()
    if importlib.util.find_spec("sitecustomize"):
        import sitecustomize  # noqa: F401
    sys.path.insert(0, "")
    return code
