"""Counts a rank's optimizer steps, reports its uncaught exception, and tells the launcher what it is doing when asked.

While steps are made, the launcher only reads their count, and the thread that answers it sleeps.
"""

import _thread
import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ft_worker import active_session
from ft_worker.probe.stacks import Recorder, Stacks
from ft_worker.protocol import client, env_vars, ipc
from ft_worker.protocol.ipc import Message
from ft_worker.protocol.slot import Cell, Slot, StepTimings
from ft_worker.startup.import_callbacks import when_imported

if TYPE_CHECKING:
    from ft_worker.faults.triggers import Triggers


_STEPS = int(Cell.STEPS)
_PR_SET_PTRACER = 0x59616D61
_LONGEST_ANSWER = 2.0


class _Probe:
    def __init__(self) -> None:
        self.cells: Any = [0.0] * len(Cell)  # until the launcher has sent a slot
        self.stopwatch = Stopwatch()
        self.line = client.open_line("probe")
        self._pid, self._stacks, self._recorder = os.getpid(), Stacks(), Recorder()
        self._is_answering = threading.Lock()
        self._has_reported = False
        self._has_faults = threading.Event() if env_vars.HAS_FAULTS in os.environ else None

    @property
    def has_slot(self) -> bool:
        return isinstance(self.cells, memoryview)

    def start(self) -> None:
        _allow_reading_by(ipc.peer_of(self.line))
        threading._register_atexit(self._report_uncaught)  # type: ignore[attr-defined]  # before threads are joined
        atexit.register(self._retire)
        # Not through `threading`, where the script would find it. It inherits the mask, and so takes no signal.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._serve, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if self._has_faults:
            self._has_faults.wait()

    def _serve(self) -> None:
        with contextlib.suppress(Exception):  # the launcher then does without it
            _, (fd,) = ipc.receive(self.line)
            slot = Slot(fd)
            cells = slot.cells
            os.close(fd)
            self.stopwatch.move_to(slot.timings)
            cells[_STEPS], self.cells = self.cells[_STEPS], cells
            while request := ipc.receive(self.line)[0]:
                with self._is_answering:
                    self._obey(request)
        if self._has_faults:
            self._has_faults.set()

    def _obey(self, request: Message) -> None:
        match request["kind"]:
            case "look" | "take_sample":
                self._report_uncaught()
                ipc.send(self.line, self._look(request["is_thorough"]))
            case "save" if session := active_session.session:
                session.ask_to_save()
            case "inject":
                _arm(request)
                if self._has_faults:
                    self._has_faults.set()

    def _look(self, is_thorough: bool) -> Message:
        about = {"kind": "sample", "recorder_error": "", "thread": threading.get_native_id()}
        return about | self._stacks.look() | self._recorder.look(is_thorough)

    def _report_uncaught(self) -> None:
        error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
        # pytest and consoles also set these, for an exception that they have caught further down the stack.
        if error and trace and trace.tb_frame.f_back is None and not self._has_reported and os.getpid() == self._pid:
            self._has_reported = True
            client.tell("uncaught", **ipc.error_fields(error))

    def _retire(self) -> None:
        """A thread that comes back from torch's native code while Python shuts down aborts the process."""
        if os.getpid() == self._pid:
            self._is_answering.acquire(timeout=_LONGEST_ANSWER)
            client.close_line(self.line)


_probe: _Probe | None = None
_triggers: "Triggers | None" = None


def install() -> None:
    when_imported("torch", _watch_torch)
    os.register_at_fork(after_in_child=_forget)
    if os.getsid(0) == os.getpid():  # as a rank does. What it starts is attached once it joins a process group
        attach()


def attach() -> None:
    """The launcher hangs up on a process that it does not take for a rank, so a spawned one calls again."""
    global _probe
    if client.is_supervised() and not (_probe and _probe.has_slot and os.getsid(0) == os.getpid()):
        with contextlib.suppress(OSError, RuntimeError):  # no launcher, or no thread to be had
            if _probe:
                client.close_line(_probe.line)
            _probe = _Probe()
            _probe.start()


def _arm(request: Message) -> None:
    global _triggers
    if request["faults"]:
        from ft_worker.faults.triggers import Triggers

        before = request["steps_before"]
        _triggers = _triggers or Triggers(lambda: before + int(_probe.cells[_STEPS] if _probe else 0))
        _triggers.add(request["faults"], request["is_from_start"])
        if Recorder.source:
            _triggers.hook()


def _forget() -> None:
    global _probe, _triggers
    if _probe is not None:
        with contextlib.suppress(OSError):
            _probe.line.close()
    _probe = _triggers = None


def _watch_torch(torch: ModuleType) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from ft_worker import torch_private

    is_compiling = torch.compiler.is_compiling

    def count_step(optimizer: object, *_: object) -> None:
        if not is_compiling() and _probe is not None:  # or the compiler would guard on the count
            _probe.cells[_STEPS] += 1
            _probe.stopwatch.note(optimizer)

    register_optimizer_step_post_hook(count_step)
    Recorder.source = torch_private
    if _triggers:
        _triggers.hook()
    if "waits" in env_vars.features() and torch.distributed.is_available():
        from ft_worker.probe.waits import Waits

        Stopwatch.take_wait = Waits().take


def _allow_reading_by(launcher: int) -> None:
    """Under Yama, only an ancestor may read a process's memory, and py-spy is the launcher's child."""
    with contextlib.suppress(OSError, ImportError), open("/proc/sys/kernel/yama/ptrace_scope", "rb") as file:
        if file.read(1) == b"1":
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (launcher, 0, 0, 0)))


# Notes when each step of an unchanged script ends, and which step it is.


_MOST_OPTIMIZERS = 4096  # there may be one for each parameter


class Stopwatch:
    take_wait: Callable[[], float] = float  # returns the time that was spent in collectives since the last call

    def __init__(self) -> None:
        self._laps: StepTimings | None = None  # until the launcher has sent a slot
        self._step = 0
        self._is_absolute = False
        self._stepped: set[int] = set()

    def move_to(self, laps: StepTimings) -> None:
        self._laps = laps

    def note(self, optimizer: object) -> None:
        """With several optimizers, a step is a round of them all."""
        key, stepped = id(optimizer), self._stepped
        if not stepped:
            count = _steps_of(optimizer)
            self._step, self._is_absolute = max(count - 1, 0), count > 0
        elif key not in stepped and len(stepped) < _MOST_OPTIMIZERS:
            stepped.add(key)
            return
        self._stepped = {key}
        self._step += 1
        if (laps := self._laps) is not None:
            if self._is_absolute:
                self._is_absolute = False
                laps.mark_as_absolute()
            laps.add(self._step, Stopwatch.take_wait())


def _steps_of(optimizer: Any) -> int:
    """Adam and its kin keep a count, which says where a script has resumed. Return 0 for one that keeps none."""
    with contextlib.suppress(Exception):  # an optimizer may keep anything
        count = next(iter(optimizer.state.values()))["step"]
        if not (getattr(count, "is_cuda", False) and sys.modules["torch"].cuda.is_current_stream_capturing()):
            return int(count)
    return 0
