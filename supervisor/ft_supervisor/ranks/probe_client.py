"""Looks at what ranks are doing: through the probe in each, or with py-spy where that cannot answer."""

import contextlib
import json
import os
import shutil
import signal
import socket
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any

from ft_supervisor.policy.attribution import Collective, StackSample, ThreadStack
from ft_supervisor.processes import tree
from ft_supervisor.processes.loop import Loop
from ft_supervisor.processes.spawn import spawn
from ft_worker.protocol import ipc, slot
from ft_worker.protocol.ipc import Message
from ft_worker.protocol.slot import Cell, Slot, StepTimings


class ProbeClient:
    """The launcher's end of the line to a rank's probe."""

    def __init__(self, line: socket.socket, loop: Loop) -> None:
        self.stack_sample: StackSample | None = None  # the last answer, however old
        self.thread: int | None = None
        self.is_awaited, self.is_open = False, True
        self._line, self._loop = line, loop
        with open(slot.create_memory(), "rb", buffering=0) as memory:
            self._slot = Slot(memory.fileno())
            self._send({"kind": "slot"}, [memory.fileno()])
        loop.watch(line, self._hear)

    @property
    def steps(self) -> int:
        """Optimizer steps in this attempt."""
        return self._slot.count(Cell.STEPS)

    @property
    def timings(self) -> StepTimings:
        return self._slot.timings

    @property
    def may_train(self) -> bool:
        return self.is_awaited or bool(self.steps or (self.stack_sample and self.stack_sample.has_torch))

    def ask(self, is_thorough: bool) -> bool:
        """Return whether an answer can be expected. It cannot while the last request has had none."""
        if self.is_awaited or not self.is_open:
            return False
        self.is_awaited = True
        self._send({"kind": "look", "is_thorough": is_thorough})
        return True

    def update(self, message: Message) -> None:
        """Send what needs no answer."""
        self._send(message)

    def close(self) -> None:
        self._loop.forget(self._line)
        self._line.close()
        self.is_open = False

    def _send(self, message: Message, fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError):  # its end will be heard
            ipc.send(self._line, message, fds)

    def _hear(self) -> None:
        try:
            answer, _ = ipc.receive(self._line)
            self.stack_sample, self.thread, self.is_awaited = _sight(answer), int(answer["thread"]), False
        except (EOFError, OSError, ValueError, LookupError, TypeError, OverflowError):
            self.close()


def spy_on(
    pids: Iterable[int], loop: Loop, patience: float, is_cut_short: Callable[[], object]
) -> dict[int, StackSample]:
    """Return the stacks of those that py-spy can read. It does not stop them, and so can read one that is stopped."""
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    outputs: dict[int, IO[bytes]] = {}
    running: set[int] = set()
    with contextlib.ExitStack() as files:
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
            for pid in pids if program else ():
                outputs[pid] = files.enter_context(tempfile.TemporaryFile())
                command = [str(program), "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)]
                running.add(spy := spawn(command, os.environ, stdout=outputs[pid].fileno(), stderr=nowhere.fileno()))
                loop.on_exit(spy, lambda _, spy=spy: running.discard(spy))  # type: ignore[misc]
        loop.until(lambda: not running or is_cut_short(), patience)
        for spy in running:
            tree.send(spy, signal.SIGKILL)
        return {pid: stack_sample for pid, output in outputs.items() if (stack_sample := _spied(pid, output))}


def _spied(pid: int, output: IO[bytes]) -> StackSample | None:
    output.seek(0)
    try:
        dump = json.load(output)[::-1]  # the oldest first, for where py-spy cannot learn the threads' ids
        dump.sort(key=lambda each: each["os_thread_id"] != pid)
        threads = [
            _thread(
                each["thread_name"] or "native", [(f["filename"], f["line"], f["name"]) for f in each["frames"][::-1]]
            )
            for each in dump
        ]
    except (ValueError, LookupError, TypeError):
        return None
    return StackSample(tuple(each for each in threads if not _is_the_probes(each)), is_from_outside=True)


def _is_the_probes(thread: ThreadStack) -> bool:
    return not thread.frames or thread.frames[0][0].endswith("/ft_worker/probe/probe.py")


def _sight(answer: Message) -> StackSample:
    return StackSample(
        tuple(_thread(each["name"], each["frames"]) for each in answer["threads"]),
        tuple(
            Collective(str(each["name"]), str(each["group"]), int(each["number"]), str(each["shapes"] or ""))
            for each in answer["pending"]
        ),
        collectives=int(answer["collectives"]),
        forwards=int(answer["forwards"]),
        group_size=int(answer["group_size"]),
        has_torch=bool(answer["has_torch"]),
        uses_nccl=bool(answer["uses_nccl"]),
    )


def _thread(name: str, frames: Sequence[Any]) -> ThreadStack:
    """Leave out the template's frames, which a warm rank has below its script, and those that time a wait."""
    checked = [(str(file), int(line), str(function)) for file, line, function in frames]
    checked = [each for each in checked if not (each[2] == "wait" and each[0].endswith("/ft_worker/torch_private.py"))]
    ours = [index for index, (file, _, _) in enumerate(checked) if file.endswith("/ft_worker/startup/script.py")]
    return ThreadStack(str(name), tuple(checked[ours[-1] + 1 :] if ours else checked))
