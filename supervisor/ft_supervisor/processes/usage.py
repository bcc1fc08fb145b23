"""Measures, from outside, the CPU time and I/O of this process's descendants."""

import contextlib
import socket
import struct
from collections.abc import Collection, Iterator, Mapping

import psutil

from ft_supervisor.policy.stalls import Usage
from ft_supervisor.processes import linux, tree

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, _INET_DIAG_INFO = 4, 20, 0x301, 2
_NOT_LISTENING = 0xFFF & ~(1 << 10 | 1 << 6)  # nor in TIME_WAIT
_INODE_AT, _ATTRIBUTES_AT, _BYTES_AT = 84, 88, 120  # in an answer, and in its `tcp_info`


def measure(spared_sessions: Collection[object], probe_threads: Mapping[int, int]) -> dict[int, Usage]:
    """Return each process's totals by its pid, less the time of its probe's thread."""
    carried, found = _bytes_by_socket(), {}
    for process in tree.descendants(spared_sessions):
        with contextlib.suppress(psutil.Error, OSError):
            found[process.pid] = _usage(process, carried, probe_threads.get(process.pid))
    return found


def _usage(process: psutil.Process, carried: Mapping[int, int], probe_thread: int | None) -> Usage:
    with process.oneshot():
        name, times, is_waiting = process.name(), process.cpu_times(), process.status() == psutil.STATUS_DISK_SLEEP
    cpu = times.user + times.system + times.children_user + times.children_system
    io_bytes = 0
    with contextlib.suppress(psutil.AccessDenied, AttributeError, ValueError):  # not every kernel keeps count
        io = process.io_counters()
        io_bytes = io.read_chars + io.write_chars + io.read_bytes
    sockets = {inode: carried[inode] for inode in linux.socket_inodes(process.pid) if inode in carried}
    if probe_thread is not None:
        cpu -= sum(each.user_time + each.system_time for each in process.threads() if each.id == probe_thread)
    return Usage(name, cpu, io_bytes, sockets, is_waiting, linux.time_queued(process.pid))


def _bytes_by_socket() -> dict[int, int]:
    """Ask the kernel as `ss -ti` does. A process's own I/O counts leave out `recv`, and so a download into memory."""
    found = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError, struct.error):
            for answer in _tcp_sockets(family):
                if info := dict(_records(answer[_ATTRIBUTES_AT:], "HH")).get(_INET_DIAG_INFO):
                    (inode,) = struct.unpack_from("I", answer, _INODE_AT)
                    found[inode] = sum(struct.unpack_from("QQ", info, 4 + _BYTES_AT))  # acknowledged, and received
    return found


def _tcp_sockets(family: int) -> Iterator[bytes]:
    request = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, _NOT_LISTENING)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1.0)
        kernel.send(struct.pack("IHHII", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
        while True:
            for kind, answer in _records(kernel.recv(1 << 16), "IH"):
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                yield answer


def _records(data: bytes, header: str) -> Iterator[tuple[int, bytes]]:
    """Yield the kind and the whole of each netlink record, whose header begins with its length and kind."""
    start = 0
    while start < len(data):
        length, kind = struct.unpack_from(header, data, start)
        yield kind, data[start : start + length]
        start += max(length + 3 & ~3, 4)
