"""The probe: it counts a rank's optimizer steps, reports its uncaught exception, and answers the launcher's requests.

Until the first step has ended, its thread also samples where the time goes.
While the rank makes steps, the launcher only reads their count from shared memory, and the probe's thread sleeps.
"""

import _thread
import atexit
import contextlib
import functools
import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from ft_worker import active_session
from ft_worker.probe.stacks import FlightRecorder, StackReader
from ft_worker.probe.start_sampler import StartSampler
from ft_worker.protocol import client, env_vars, exceptions, ipc, messages
from ft_worker.protocol.slot import Cell, Slot
from ft_worker.startup.import_callbacks import when_imported

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from ft_worker.faults.triggers import Triggers

_STEPS = int(Cell.STEPS)
_PR_SET_PTRACER = 0x59616D61
_ANSWER_TIMEOUT = 2.0
_MAX_OPTIMIZERS = 4096  # there may be one for each parameter


class _Probe:
    take_wait: Callable[[], float] = float  # returns the time that was spent in collectives since the last call
    split_start: Callable[[StartSampler], messages.StartTimed] | None = None  # a side thread must not import it

    def __init__(self) -> None:
        self.connection = client.open_connection({"kind": "attach_probe"})
        self.slot: Slot | None = None  # until the launcher has sent one
        self.optimizer_steps = 0
        self._step = 0  # of the training, where an optimizer knows that, and otherwise of this attempt
        self._is_absolute = False
        self._stepped: set[int] = set()  # the ids of the optimizers that have taken part in this step
        self._pid, self._stacks, self._recorder = os.getpid(), StackReader(), FlightRecorder()
        self.start_sampler: StartSampler | None = StartSampler()
        self._is_answering = threading.Lock()
        self._has_reported = False
        self.last_exit: messages.ExceptionInfo | None = None  # the script may have caught that SystemExit
        self._has_faults = threading.Event()

    def start(self) -> None:
        allow_reading_by(ipc.peer_credentials(self.connection).pid)
        atexit.register(self._stop)
        # A `_thread` does not show in `threading.enumerate`. It inherits this mask, so it takes none of the signals.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            threading._register_atexit(self._report_end)  # type: ignore[attr-defined]  # before threads are joined
            _thread.start_new_thread(self._serve, ())
        except RuntimeError as error:  # the process is exiting, or may not have another thread
            self._end(error)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if env_vars.HAS_FAULTS in os.environ:
            self._has_faults.wait()

    def count_step(self, optimizer: "Optimizer") -> None:
        """With several optimizers, a training step is a round of them all. Its time is that of the first one."""
        self.optimizer_steps += 1
        if start := self.start_sampler:
            start.end_step()
        key, stepped, slot = id(optimizer), self._stepped, self.slot
        if slot is not None:
            slot.cells[_STEPS] = self.optimizer_steps
        if not stepped:
            count = _steps_of(optimizer)
            self._step, self._is_absolute = max(count - 1, 0), count > 0
        elif key not in stepped and len(stepped) < _MAX_OPTIMIZERS:
            stepped.add(key)
            return
        self._stepped = {key}
        self._step += 1
        if slot is not None:
            if self._is_absolute:
                self._is_absolute = False
                slot.timings.mark_as_absolute()
            slot.timings.add(self._step, _Probe.take_wait())

    def _serve(self) -> None:
        try:
            while True:
                self._sample_start_until_asked()
                request, fds = ipc.receive(self.connection)
                with self._is_answering:
                    self._handle(request, fds)
        except (EOFError, ConnectionError):  # the launcher has closed the connection, or this process is exiting
            self._end(None)
        except BaseException as error:
            self._end(error)

    def _sample_start_until_asked(self) -> None:
        if self.start_sampler is None:
            return
        (requests := select.poll()).register(self.connection, select.POLLIN)
        while start := self.start_sampler:
            if (pause := start.pause()) is None:
                self.start_sampler = None
            elif requests.poll(pause * 1000):
                return
            else:
                with self._is_answering:
                    start.sample()
                    self._report_start()

    def _report_start(self) -> None:
        if (start := self.start_sampler) and start.ended_at is not None and _Probe.split_start:
            self.start_sampler = None
            ipc.send(self.connection, _Probe.split_start(start))

    def _handle(self, request: messages.ToProbe, fds: list[int]) -> None:
        match request["kind"]:
            case "slot":
                self.slot = slot = Slot(fds[0])
                slot.cells[_STEPS] = self.optimizer_steps
                os.close(fds[0])
            case "take_sample":
                self._report_uncaught()
                ipc.send(self.connection, self._sample(request["is_thorough"]))
            case "save" if session := active_session.session:
                session.ask_to_save()
            case "inject":
                _arm(request)
                self._has_faults.set()

    def _sample(self, is_thorough: bool) -> messages.ProbeSample:
        stacks, torch_private = self._stacks, FlightRecorder.torch_private
        threads, collectives = stacks.read(), self._recorder.read(is_thorough)
        uses_nccl = self._recorder.uses_nccl
        return {
            "kind": "sample",
            "thread": threading.get_native_id(),
            "threads": threads,
            "forwards": stacks.forwards,
            "calls": stacks.calls,
            "is_blocked": uses_nccl and stacks.is_blocked(),
            "has_torch": torch_private is not None,
            "group_size": collectives.group_size or stacks.joining,
            "group_timeout": stacks.joining_timeout
            or (torch_private.longest_group_timeout() if torch_private else 0.0),
            "uses_nccl": uses_nccl,
            "uses_cuda_graphs": bool(torch_private and torch_private.has_captured_cuda_graph()),
            "nccl_error": _fatal_nccl_error(torch_private) if torch_private and uses_nccl else None,
            "collectives": collectives.finished,
            "pending": collectives.pending,
            "groups": collectives.groups,
            "recorder_error": collectives.error,
        }

    def _end(self, error: BaseException | None) -> None:
        """Let the launcher know, which would otherwise wait for answers and rely on the last one."""
        if error is not None:
            with contextlib.suppress(OSError):
                ipc.send(self.connection, messages.ProbeFailed(kind="probe_failed", reason=repr(error)[:500]))
        client.shut_down(self.connection)
        self._has_faults.set()

    def _report_end(self) -> None:
        self._report_uncaught()
        if self.last_exit and not self._has_reported and os.getpid() == self._pid:
            client.send({"kind": "error", "error": self.last_exit})

    def _report_uncaught(self) -> None:
        error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
        # pytest and consoles also set these, for an exception that they have caught further down the stack.
        if error and trace and trace.tb_frame.f_back is None and not self._has_reported and os.getpid() == self._pid:
            self._has_reported = True
            client.send({"kind": "uncaught", "error": exceptions.describe(error)})

    def _stop(self) -> None:
        """End the thread at exit: returning from torch's native code while Python shuts down aborts the process."""
        if os.getpid() == self._pid:
            if self._is_answering.acquire(timeout=_ANSWER_TIMEOUT):
                with contextlib.suppress(OSError):
                    self._report_start()
            client.shut_down(self.connection)


_probe: _Probe | None = None
_triggers: "Triggers | None" = None


def install() -> None:
    when_imported("torch", _watch_torch)
    os.register_at_fork(after_in_child=_forget)
    if client.is_supervised():  # a warm rank's SystemExit passes through `startup.script`
        _watch_exit()
    if os.getsid(0) == os.getpid():  # a rank leads its session. Its children attach once they join a process group
        attach()


def attach() -> None:
    """Connect to the launcher. It refuses a process that it does not know as a rank, so a spawned one calls again."""
    global _probe
    if client.is_supervised() and not (_probe and _probe.slot and os.getsid(0) == os.getpid()):
        with contextlib.suppress(OSError):  # the launcher cannot be reached, and so knows that it has no probe here
            if _probe:
                client.shut_down(_probe.connection)
            _probe = _Probe()
            _probe.start()


def _watch_exit() -> None:
    """Python keeps no trace of a SystemExit, and so none of the exception that the script was handling."""
    plain = sys.exit

    @functools.wraps(plain)
    def exit(status: str | int | None = None, /) -> NoReturn:
        try:
            plain(status)
        except SystemExit as error:
            if _probe and threading.current_thread() is threading.main_thread():
                code = exceptions.exit_code_of(error)
                is_failure = code and exceptions.behind_exit(error) is not error
                _probe.last_exit = exceptions.describe(error, code) if is_failure else None
            raise

    sys.exit = exit


def descriptors() -> list[int]:
    return [_probe.connection.fileno()] if _probe else []


def _arm(request: messages.Inject) -> None:
    global _triggers
    if request["faults"]:
        from ft_worker.faults.triggers import Triggers

        before = request["steps_before"]
        _triggers = _triggers or Triggers(lambda: before + (_probe.optimizer_steps if _probe else 0))
        _triggers.add([messages.Injection(*each) for each in request["faults"]], request["is_from_start"])
        if FlightRecorder.torch_private:
            _triggers.hook()


def _forget() -> None:
    global _probe, _triggers
    if _probe is not None:
        with contextlib.suppress(OSError):
            _probe.connection.close()
    _probe = _triggers = None


def _watch_torch(torch: ModuleType) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from ft_worker import torch_private
    from ft_worker.probe import start_stages

    is_compiling = torch.compiler.is_compiling

    def count_step(optimizer: "Optimizer", *_: object) -> None:
        if not is_compiling() and _probe is not None:  # the compiler would otherwise guard on the count
            _probe.count_step(optimizer)

    register_optimizer_step_post_hook(count_step)
    FlightRecorder.torch_private = torch_private
    _Probe.split_start = start_stages.split
    torch_private.when_cuda_starts(_end_setup)
    if torch.distributed.is_available():
        torch_private.on_default_group(_end_setup)
    if _triggers:
        _triggers.hook()
    if "waits" in env_vars.features() and torch.distributed.is_available():
        from ft_worker.probe.waits import WaitTimer

        _Probe.take_wait = WaitTimer(is_for_nccl="nccl-waits" in env_vars.features()).take


def _end_setup(*_: object) -> None:
    if _probe and (start := _probe.start_sampler):
        start.end_setup()


def _fatal_nccl_error(torch_private: ModuleType) -> messages.NcclError | None:
    """Unless a watchdog will abort it, a rank outlives an error of NCCL, and its script may recover or save."""
    aborts = torch_private.has_nccl_watchdog() and os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") not in ("0", "2")
    return torch_private.nccl_error() if aborts else None


def _steps_of(optimizer: "Optimizer") -> int:
    """Adam and similar optimizers keep a count, which says where a script has resumed. Return 0 for any other."""
    with contextlib.suppress(Exception):  # an optimizer may keep anything in its state
        count = next(iter(optimizer.state.values()))["step"]
        if not (getattr(count, "is_cuda", False) and sys.modules["torch"].cuda.is_current_stream_capturing()):
            return int(count)
    return 0


def allow_reading_by(launcher: int) -> None:
    """Under Yama, only an ancestor may read a process's memory, and py-spy is the launcher's child."""
    with contextlib.suppress(OSError, ImportError), open("/proc/sys/kernel/yama/ptrace_scope", "rb") as file:
        if file.read(1) == b"1":
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (launcher, 0, 0, 0)))
