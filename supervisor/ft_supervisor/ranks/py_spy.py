"""Reads with py-spy what a rank's probe cannot tell: its native frames, and its stacks while it does not answer."""

import contextlib
import functools
import json
import os
import re
import shutil
import signal
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import IO

import msgspec

from ft_supervisor.policy.samples import StackSample, ThreadStack
from ft_supervisor.processes import linux, tree
from ft_supervisor.processes.loop import Loop
from ft_supervisor.processes.spawn import spawn
from ft_supervisor.ranks import probe_client
from ft_supervisor.ranks.rank import Rank

_TIMEOUT = 3.0
_NOT_PERMITTED = re.compile("permission|not permitted", re.IGNORECASE)
_MAX_NATIVE, _MAX_NAME = 16, 160  # frames of a thread, and characters of a C++ function's name


class _Frame(msgspec.Struct):
    filename: str
    line: int
    name: str
    module: str | None  # the library of a native frame


class _Thread(msgspec.Struct):
    os_thread_id: int | None
    thread_name: str | None
    frames: list[_Frame]  # the innermost first


def command(pid: int, is_native: bool) -> list[str]:
    """For native frames py-spy pauses the process, which it cannot do to one that is stopped."""
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    how = "--native" if is_native else "--nonblocking"
    return [program, "dump", how, "--json", "--full-filenames", "--pid", str(pid)]


def refusal(stderr: bytes) -> str:
    """Return the start of py-spy's error, which is the same for each process."""
    lines = stderr.decode(errors="replace").strip().splitlines() or ["it gave no reason"]
    return re.sub(r"\d{3,}", "N", lines[0])[:200].removesuffix(".")


def complete_samples(ranks: Sequence[Rank], loop: Loop, is_cancelled: Callable[[], object]) -> None:
    """A frozen rank is the culprit whatever the others' native frames are, so the restart does not wait for those."""
    states = {rank: linux.state_of(rank.pid) for rank in ranks}
    silent = [rank for rank in ranks if rank.stack_sample is None or rank.stack_sample.is_from_outside]
    requests = [(rank, False) for rank in silent]
    if not any(each.is_stopped for each in states.values()):
        requests += [(rank, True) for rank in ranks if rank.probe and not linux.is_traced(rank.pid)]
    for rank in silent:
        rank.stack_sample = None
    dumps = dict(zip(requests, _run(requests, loop, is_cancelled), strict=True))
    if failed := [request for request, dump in dumps.items() if isinstance(dump, str) and dump]:
        dumps.update(zip(failed, _run(failed, loop, is_cancelled), strict=True))  # it may have been starting or exiting
    for (rank, _), dump in dumps.items():
        if isinstance(dump, str):
            # It also fails on a rank whose Python is shutting down, which is one reason for a probe's silence.
            is_refusal = rank not in silent or _NOT_PERMITTED.search(dump)
            if dump and is_refusal and rank.probe and not linux.state_of(rank.pid).has_ended:
                rank.probe.warn_once(
                    f"py-spy cannot read the ranks ({dump}), so reports lack native frames, and the stack of a rank "
                    "that is frozen or holds the GIL. `ftctl doctor` tries it too."
                )
        elif rank in silent:
            rank.stack_sample = probe_client.sample_from_outside(dump)
        elif rank.probe and rank.stack_sample:
            rank.stack_sample = rank.probe.stack_sample = _with_native(rank.stack_sample, dump)


def _run(
    requests: Sequence[tuple[Rank, bool]], loop: Loop, is_cancelled: Callable[[], object]
) -> list[list[ThreadStack] | str]:
    """Return the threads for each request, or why py-spy has failed. That is empty if its time has run out."""
    statuses: dict[int, int | None] = {}  # by the pid of each py-spy
    with contextlib.ExitStack() as files:
        outputs: list[tuple[int, IO[bytes], IO[bytes]]] = []
        try:
            for rank, is_native in requests:
                out, err = (files.enter_context(tempfile.TemporaryFile()) for _ in range(2))
                spy = spawn(command(rank.pid, is_native), os.environ, stdout=out.fileno(), stderr=err.fileno())
                statuses[spy] = None
                loop.on_exit(spy, functools.partial(statuses.__setitem__, spy))
                outputs.append((spy, out, err))
            loop.until(lambda: None not in statuses.values() or is_cancelled(), _TIMEOUT)
        except OSError as error:
            return [error.strerror or str(error)] * len(requests)
        finally:
            for spy, status in statuses.items():
                if status is None:
                    tree.send(spy, signal.SIGKILL)
        return [
            _result(rank.pid, statuses[spy], out, err)
            for (rank, _), (spy, out, err) in zip(requests, outputs, strict=True)
        ]


def _result(pid: int, status: int | None, out: IO[bytes], err: IO[bytes]) -> list[ThreadStack] | str:
    out.seek(0)
    err.seek(0)
    if status != 0:
        return "" if status is None else refusal(err.read())
    try:
        dump = msgspec.convert(json.load(out), list[_Thread])
    except (ValueError, msgspec.ValidationError):
        return "its answer cannot be read"
    dump.reverse()  # the oldest first, which is the main thread where py-spy cannot learn the threads' ids
    dump.sort(key=lambda each: each.os_thread_id != pid)
    return [_thread_stack(each) for each in dump]


def _thread_stack(thread: _Thread) -> ThreadStack:
    # py-spy puts the class before a method's name, and the probe does not.
    python = [(each.filename, each.line, each.name.rpartition(".")[2]) for each in thread.frames if not each.module]
    depth = next((index for index, each in enumerate(thread.frames) if not each.module), len(thread.frames))
    native = [(os.path.basename(each.module or ""), each.name[:_MAX_NAME]) for each in thread.frames[:depth]]
    del native[_MAX_NATIVE // 2 : -_MAX_NATIVE // 2]  # where it is, and how it got there from Python
    return ThreadStack(thread.thread_name or "native", tuple(reversed(python)), tuple(reversed(native)))


def _with_native(sample: StackSample, dump: Sequence[ThreadStack]) -> StackSample:
    """A thread that has moved on since its sample is left as it is."""

    def place(thread: ThreadStack) -> object:
        return thread.name, *(frame[1:] for frame in thread.frames[-1:])

    native = {place(each): each.native for each in probe_client.sample_from_outside(dump).threads}
    return replace(sample, threads=tuple(replace(each, native=native.get(place(each), ())) for each in sample.threads))
