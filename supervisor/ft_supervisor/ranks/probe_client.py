"""Samples what a rank is doing, through its probe."""

import contextlib
import importlib.util
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from ft_supervisor.policy.samples import Collective, StackSample, ThreadStack
from ft_supervisor.processes.loop import Loop
from ft_supervisor.ranks.message_server import MessageParser
from ft_worker.protocol import ipc, slot
from ft_worker.protocol.messages import FromProbe, PendingCollective, ProbeSample, StartTimed, ToProbe
from ft_worker.protocol.slot import Cell, Slot


def _file_of(module: str) -> str:
    """Return the end of a module's path, which is the same in any installation. It fails for one that has moved."""
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin, f"there is no module {module}"
    return os.path.join("/", *Path(spec.origin).parts[-len(module.split(".")) :])


_PROBE_FILE = _file_of("ft_worker.probe.probe")
_WAIT_TIMER_FILE = _file_of("ft_worker.torch_private")
_SCRIPT_RUNNER_FILE = _file_of("ft_worker.startup.script")
_STORE_WAITS_FILE = _file_of("ft_worker.distributed")
_PROBE_MESSAGES = MessageParser[FromProbe](FromProbe)


class ProbeClient:
    """The launcher's end of the connection to a rank's probe."""

    def __init__(self, connection: socket.socket, loop: Loop, warn_once: Callable[[str], None]) -> None:
        self.stack_sample: StackSample | None = None  # the last answer, however old
        self.thread: int | None = None  # the native id of the probe's own
        self.start: StartTimed | None = None
        self.is_awaited, self.is_open = False, True
        self._connection, self._loop, self.warn_once = connection, loop, warn_once
        self._has_failed = False
        with open(slot.create_memory(slot.PROBES_NAME), "rb", buffering=0) as memory:
            self._slot = Slot(memory.fileno())
            self.send({"kind": "slot"}, [memory.fileno()])
        self.timings = self._slot.timings
        loop.watch(connection, self._read)

    @property
    def steps(self) -> int:
        """Optimizer steps in this attempt."""
        return self._slot.count(Cell.STEPS)

    @property
    def may_train(self) -> bool:
        """False only if the probe has answered and has not seen torch. Such a rank need not make steps."""
        has_torch = self.stack_sample is not None and self.stack_sample.has_torch
        return self.is_awaited or self._has_failed or self.steps > 0 or has_torch

    def request_sample(self, is_thorough: bool) -> bool:
        """Return whether an answer can be expected. It cannot while the last request has had none."""
        if self.is_awaited or not self.is_open:
            return False
        self.is_awaited = True
        self.send({"kind": "take_sample", "is_thorough": is_thorough})
        return True

    def send(self, message: ToProbe, fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError):  # `_read` will see that the connection has ended
            ipc.send(self._connection, message, fds)

    def close(self) -> None:
        self._loop.forget(self._connection)
        self._connection.close()
        self.is_open = False

    def _read(self) -> None:
        try:
            message = _PROBE_MESSAGES.parse(ipc.receive(self._connection)[0])
        except EOFError:  # the rank is exiting, or runs another program
            self.close()
        except (OSError, ValueError, msgspec.ValidationError) as error:
            self._fail(f"its answer cannot be read: {error}")
        else:
            if message["kind"] == "probe_failed":
                self._fail(message["reason"])
            elif message["kind"] == "start_timed":
                self.start = message
            else:
                self._keep_sample(message)

    def _fail(self, reason: str) -> None:
        self.close()
        self._has_failed, self.stack_sample = True, None
        self.warn_once(
            f"a rank's probe has ended ({reason[:200]}), so the launcher cannot see that rank's collectives, "
            "and may take a deadlock for a stall."
        )

    def _keep_sample(self, answer: ProbeSample) -> None:
        before, collectives = self.stack_sample or StackSample(), answer["collectives"]
        if problem := answer["recorder_error"]:
            collectives = max(collectives, before.collectives)  # any change would read as progress
            self.warn_once(
                f"torch's flight recorder cannot be read ({problem[:200]}), so the launcher cannot see collectives, "
                "and may take a deadlock for a stall."
            )
        self.thread, self.is_awaited = answer["thread"], False
        threads = [_of_script(ThreadStack(each["name"], tuple(each["frames"]))) for each in answer["threads"]]
        if answer["is_blocked"] and threads:
            threads[0] = replace(threads[0], native=before.native)
        self.stack_sample = StackSample(
            tuple(threads),
            tuple(map(_collective, answer["pending"])),
            collectives=collectives,
            forwards=answer["forwards"],
            group_size=answer["group_size"],
            group_timeout=answer["group_timeout"],
            has_torch=answer["has_torch"],
            uses_nccl=answer["uses_nccl"],
            is_in_store_wait=_is_in_store_wait(threads),
            calls=answer["calls"],
            is_blocked=answer["is_blocked"],
            is_blind=bool(problem),
            uses_cuda_graphs=answer["uses_cuda_graphs"],
            nccl_error=answer["nccl_error"],
            groups=answer["groups"],
        )


def sample_from_outside(threads: Sequence[ThreadStack]) -> StackSample:
    """Make a sample of the threads that py-spy has found, the main one first."""
    kept = [_of_script(each) for each in threads if each.frames and not each.frames[0][0].endswith(_PROBE_FILE)]
    return StackSample(tuple(kept), is_from_outside=True, is_in_store_wait=_is_in_store_wait(kept))


def _collective(each: PendingCollective) -> Collective:
    shapes = str(each["shapes"] or "")
    return Collective(each["name"], each["group"], each["number"], shapes, each["peer"], each["timeout"])


def _is_in_store_wait(threads: Sequence[ThreadStack]) -> bool:
    return bool(threads and threads[0].frames) and threads[0].frames[-1][0].endswith(_STORE_WAITS_FILE)


def _of_script(thread: ThreadStack) -> ThreadStack:
    """Leave out the template's frames, which a warm rank has below its script, and those that time a wait."""
    kept = [each for each in thread.frames if not (each[2] == "wait" and each[0].endswith(_WAIT_TIMER_FILE))]
    ours = [index for index, (file, _, _) in enumerate(kept) if file.endswith(_SCRIPT_RUNNER_FILE)]
    return replace(thread, frames=tuple(kept[ours[-1] + 1 :] if ours else kept))
