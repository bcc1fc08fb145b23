"""Finds what a script's set-up holds that a fork would lose, or would share with the ranks that die before it wakes."""

import contextlib
import ctypes
import fcntl
import os
import re
import signal
import stat
import sys
import threading
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ft_supervisor.warm import fork_libraries, import_safety
from ft_worker.protocol import slot
from ft_worker.startup import install

_PLAIN_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/pts/")
_STREAMS = (1, 2)
_TENSOR = re.compile(r"/dev/shm/torch_\w+ \(deleted\)")  # such as a batch that a loader's worker has sent
_MOST_TENSOR_BYTES = 2**30  # of which a fork keeps a copy


class _OpenFile(NamedTuple):
    fd: int
    path: str
    mode: int
    identity: tuple[int, int]  # device and inode


class _Mapping(NamedTuple):
    start: int
    end: int
    name: str


class Resources:
    """Make one before the script runs. What the process has by then is the launcher's."""

    def __init__(self) -> None:
        self._files, self._mappings = {each.fd: each.identity for each in _open_files()}, _shared_mappings()
        self._name = import_safety.native_threads()[os.getpid()]

    def problem(self, text_files: Collection[int]) -> str | None:
        """Return what the rank has that a fork cannot take along. `text_files` are those open for writing text."""
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            return "a process group"
        if import_safety.is_cuda_driver_initialized():
            return "a library that has started the CUDA driver"
        if _has_children():
            return "a child process"
        if threads := [each.name for each in threading.enumerate() if each is not threading.main_thread()]:
            return f"the thread {threads[0]}"
        if any(signal.getitimer(each)[0] for each in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)):
            return "an alarm set"
        for each in self._scripts_files():
            if problem := _problem_of(each, text_files):
                return problem
        mappings = sorted(_shared_mappings() - self._mappings)
        if others := [each.name for each in mappings if not _TENSOR.fullmatch(each.name)]:
            return f"the shared memory {others[0].removesuffix(' (deleted)')}"
        if sum(each.end - each.start for each in mappings) > _MOST_TENSOR_BYTES:
            return f"more than {_MOST_TENSOR_BYTES >> 30} GiB of tensors in shared memory"
        if self._has_other_threads():
            import_safety.call_in_fork(str)  # OpenBLAS ends its threads at a fork
            if self._has_other_threads():
                return "a library's native threads"
        return None

    def paths(self) -> dict[str, int]:
        """Return the working directory and the files that the script has open, each with its inode."""
        files = [each for each in self._scripts_files() if stat.S_ISREG(each.mode)]
        found = {each.path: each.identity[1] for each in files if not each.path.endswith(" (deleted)")}
        with contextlib.suppress(OSError):
            found[os.getcwd()] = os.stat(".").st_ino
        return found

    def logs(self) -> set[str]:
        return {each.path for each in self._scripts_files() if _flags_of(each) & os.O_WRONLY}

    def shared_tensors(self) -> dict[int, bytes]:
        """Return a copy of the memory of each, by its address."""
        mappings = _shared_mappings() - self._mappings
        return {each.start: ctypes.string_at(each.start, each.end - each.start) for each in mappings}

    def offsets(self) -> dict[int, int]:
        """Return the position in each file that is being read. One that is being written goes on at its end."""
        found = {}
        for each in _open_files():
            if stat.S_IFMT(each.mode) in (stat.S_IFREG, stat.S_IFDIR) and not _flags_of(each) & os.O_WRONLY:
                with contextlib.suppress(OSError):
                    found[each.fd] = os.lseek(each.fd, 0, os.SEEK_CUR)
        return {fd: offset for fd, offset in found.items() if not _is_probes(fd)}

    def streams(self) -> dict[int, list[int]]:
        """Return the descriptors that lead to the rank's stdout and stderr. The script may copy or move them."""
        files = [each for each in _open_files() if each.fd]
        found = {fd: [each.fd for each in files if each.identity == self._files.get(fd)] for fd in _STREAMS}
        return {
            stream: [fd for fd in fds if fd not in _STREAMS or fd == stream] or fds for stream, fds in found.items()
        }

    def _scripts_files(self) -> Iterator[_OpenFile]:
        streams = [self._files.get(fd) for fd in _STREAMS]
        for each in _open_files():
            if self._files.get(each.fd) != each.identity and each.identity not in streams and not _is_probes(each.fd):
                yield each

    def _has_other_threads(self) -> bool:
        """Few libraries name their threads, so those that do no harm are known by their number."""
        threads = import_safety.native_threads()
        names = {self._name, threads.pop(os.getpid())}
        harmless = bool(install.probe_descriptors()) + fork_libraries.most_harmless_threads()
        return len(threads) > harmless or not names.issuperset(threads.values())


def _problem_of(file: _OpenFile, text_files: Collection[int]) -> str | None:
    if stat.S_ISSOCK(file.mode):
        return "a connection"
    if stat.S_ISDIR(file.mode) or file.path.startswith(_PLAIN_DEVICES) or _TENSOR.fullmatch(file.path):
        return None
    if not stat.S_ISREG(file.mode) or not file.path.startswith("/"):
        return f"{file.path} open" if file.path.startswith("/dev/") else "a pipe or an event loop"
    with open(f"/proc/self/fdinfo/{file.fd}") as info:
        if any(line.startswith("lock:") and not ("FLOCK" in line and "READ" in line) for line in info):
            return f"a lock on {file.path}"
    # Lines can follow those of an earlier attempt. A database or an archive has a state in memory that fits its file.
    flags = _flags_of(file)
    is_log = flags & os.O_APPEND or (flags & os.O_WRONLY and file.fd in (*text_files, *_STREAMS))
    return f"{file.path} open for writing" if flags & os.O_ACCMODE != os.O_RDONLY and not is_log else None


def _flags_of(file: _OpenFile) -> int:
    return fcntl.fcntl(file.fd, fcntl.F_GETFL)


def _is_probes(fd: int) -> bool:
    return fd in install.probe_descriptors() or slot.PROBES_NAME in os.readlink(f"/proc/self/fd/{fd}")


def _open_files() -> list[_OpenFile]:
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
            status, path = os.fstat(fd), os.readlink(f"/proc/self/fd/{fd}")
            found.append(_OpenFile(fd, path, status.st_mode, (status.st_dev, status.st_ino)))
    return found


def _shared_mappings() -> set[_Mapping]:
    """Return those that this process may write."""
    with open("/proc/self/maps", errors="replace") as file:
        rows = [line.split(maxsplit=5) for line in file if " rw-s " in line and slot.PROBES_NAME not in line]
    ranges = [(row[0].split("-"), row[-1].strip()) for row in rows]
    return {_Mapping(int(start, 16), int(end, 16), name) for (start, end), name in ranges}


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
