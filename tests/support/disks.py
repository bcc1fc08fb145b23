"""A disk that is slow or fails on demand: a FUSE mount of an ordinary folder, served by a process of its own.

The kernel keeps its locks for each mount. So two `Disk`s of one backing folder behave like a network file system that
two nodes have mounted with `nolock`.
"""

import contextlib
import ctypes
import errno
import fnmatch
import json
import os
import resource
import struct
import subprocess
import sys
import threading
import time
import unittest
from pathlib import Path

# From linux/fuse.h. A name is also that of the method of `_Server` which answers it.
_OPERATIONS = {1: "lookup", 3: "getattr", 4: "setattr", 5: "readlink", 6: "symlink", 9: "mkdir", 10: "unlink"}
_OPERATIONS |= {11: "rmdir", 12: "rename", 14: "open", 15: "read", 16: "write", 17: "statfs", 18: "release"}
_OPERATIONS |= {20: "fsync", 26: "init", 27: "opendir", 28: "readdir", 29: "releasedir", 30: "fsyncdir", 35: "create"}
_FORGET, _INTERRUPT, _BATCH_FORGET = 2, 36, 42
_HEADER = struct.Struct("=IIQQ16x")
_NAME_AT = {"lookup": 0, "unlink": 0, "rmdir": 0, "symlink": 0, "mkdir": 8, "rename": 8, "create": 16}
_BIG_WRITES, _DIRECT_IO, _LARGEST_WRITE = 1 << 5, 1, 1 << 17
_MNT_DETACH = 2


class Disk:
    """A context manager. `kind` and `source` are what the table of mounts shows."""

    def __init__(self, path, backing=None, kind="fuse.test", source="test"):
        self.path = Path(path)
        self.backing = Path(backing or f"{path}.backing")  # the same files, with no fault
        self._arguments = [self.path, self.backing, kind, source]

    def __enter__(self):
        for each in (self.path, self.backing):
            each.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-I", "-S", __file__, *self._arguments]
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        if problem := json.loads(self._server.stdout.readline()):
            self._server.communicate()
            raise unittest.SkipTest(f"this user cannot mount a FUSE file system: {problem}")
        return self

    def __exit__(self, *_):
        self._server.communicate("\n")

    def throttle(self, bytes_per_second):
        """Limit all writes together, also those under way. With 0 they hang, and None lifts the limit."""
        self._call("throttle", bytes_per_second)

    def fail(self, number, *operations, pattern="*", times=None):
        """Answer these operations, or all, with the errno `number`, for paths inside the disk that match `pattern`."""
        self._call("fail", number, operations, pattern, times)

    def heal(self):
        self._call("heal")

    @property
    def written(self):
        """The bytes so far."""
        return self._call("count", "written")

    @property
    def failures(self):
        """The operations that `fail` has hit so far."""
        return self._call("count", "failures")

    def _call(self, *request):
        print(json.dumps(request), file=self._server.stdin)
        return json.loads(self._server.stdout.readline())


class _Server:
    """The kernel knows a file by the number of a descriptor here, which stays open."""

    def __init__(self, device, backing):
        self._device, self._backing = device, os.path.realpath(backing)
        self._root, self._nodes, self._listings = os.open(backing, os.O_PATH), {}, {}
        self._rate, self._faults, self._counts = None, [], {"written": 0, "failures": 0}
        self._interrupted, self._writing, self._counting = set(), threading.Lock(), threading.Lock()

    def throttle(self, rate):
        self._rate = rate

    def fail(self, number, operations, pattern, times):
        self._faults.append({"number": number, "operations": operations, "pattern": pattern, "times": times})

    def heal(self):
        self._faults = []

    def count(self, name):
        return self._counts[name]

    def serve(self):
        with contextlib.suppress(OSError):  # it has been unmounted
            while request := os.read(self._device, 2 * _LARGEST_WRITE):
                _, code, unique, node = _HEADER.unpack_from(request)
                arguments = _OPERATIONS.get(code), unique, self._root if node == 1 else node, request[_HEADER.size :]
                if code == _INTERRUPT:
                    self._interrupted.add(struct.unpack_from("=Q", request, _HEADER.size)[0])
                elif arguments[0] == "write" and self._rate is not None:
                    threading.Thread(target=self._answer, args=arguments, daemon=True).start()
                elif code not in (_FORGET, _BATCH_FORGET):
                    self._answer(*arguments)

    def _answer(self, operation, unique, node, data):
        try:
            if operation is None:
                raise OSError(errno.ENOSYS, "")
            path = f"/proc/self/fd/{node}"
            if operation in _NAME_AT:
                path += "/" + os.fsdecode(data[_NAME_AT[operation] :].split(b"\0")[0])
            self._fail_if_asked(operation, node, path)
            if operation == "write":
                self._wait_for_turn(unique, len(data))
            number, reply = 0, getattr(self, f"_{operation}")(path, data) or b""
        except OSError as error:
            number, reply = error.errno, b""
        with contextlib.suppress(OSError):  # the caller has gone
            os.write(self._device, struct.pack("=IiQ", 16 + len(reply), -number, unique) + reply)

    def _fail_if_asked(self, operation, node, path):
        if operation in ("init", "release", "releasedir") or not self._faults:
            return
        link = f"/proc/self/fd/{node}"
        inside = os.path.relpath(os.readlink(link) + path.removeprefix(link), self._backing)
        with self._counting:
            for fault in self._faults:
                is_meant = operation in (fault["operations"] or [operation])
                if is_meant and fault["times"] != 0 and fnmatch.fnmatch(inside, fault["pattern"]):
                    fault["times"] = fault["times"] and fault["times"] - 1
                    self._counts["failures"] += 1
                    raise OSError(fault["number"], "")

    def _wait_for_turn(self, unique, size):
        """A process cannot even be killed while it waits for an answer, so a signal ends the wait."""
        while size > 0 and (rate := self._rate) is not None:
            if unique in self._interrupted:
                raise OSError(errno.EINTR, "")
            with self._writing if rate else contextlib.nullcontext():
                time.sleep(min(0.02, size / rate) if rate else 0.02)
            size -= 0.02 * rate

    def _init(self, _path, _data):
        return struct.pack("=4I2HI40x", 7, 28, 0, _BIG_WRITES, 0, 0, _LARGEST_WRITE)

    def _lookup(self, path, _data=None):
        status = os.lstat(path)
        if status.st_ino not in self._nodes:
            self._nodes[status.st_ino] = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        return struct.pack("=Q32x", self._nodes[status.st_ino]) + _attributes(status)

    def _getattr(self, path, _data=None):
        return bytes(16) + _attributes(os.fstat(int(os.path.basename(path))))

    def _setattr(self, path, data):
        valid, size, accessed, modified, mode = struct.unpack_from("=I12xQ8x2Q20xI", data)
        if valid & 1:
            os.chmod(path, mode & 0o7777)
        if valid & 8:
            os.truncate(path, size)
        if valid & 32:
            os.utime(path, None if valid & 256 else (accessed, modified))
        return self._getattr(path)

    def _readlink(self, path, _data):
        return os.readlink(b"", dir_fd=int(os.path.basename(path)))

    def _symlink(self, path, data):
        os.symlink(data.split(b"\0")[1], path)
        return self._lookup(path)

    def _mkdir(self, path, data):
        os.mkdir(path, struct.unpack_from("=I", data)[0])
        return self._lookup(path)

    def _unlink(self, path, _data):
        os.unlink(path)

    def _rmdir(self, path, _data):
        os.rmdir(path)

    def _rename(self, path, data):
        (folder,), name = struct.unpack_from("=Q", data), os.fsdecode(data[8:].split(b"\0")[1])
        os.rename(path, f"/proc/self/fd/{self._root if folder == 1 else folder}/{name}")

    def _open(self, path, data, mode=0):
        flags = struct.unpack_from("=I", data)[0] & ~os.O_NOFOLLOW
        return struct.pack("=QI4x", os.open(path, flags, mode), _DIRECT_IO)

    def _create(self, path, data):
        opened = self._open(path, data, struct.unpack_from("=4xI", data)[0])
        return self._lookup(path) + opened

    def _read(self, _path, data):
        fd, offset, size = struct.unpack_from("=QQI", data)
        return os.pread(fd, size, offset)

    def _write(self, _path, data):
        fd, offset = struct.unpack_from("=QQ", data)
        size = os.pwrite(fd, data[40:], offset)
        with self._counting:
            self._counts["written"] += size
        return struct.pack("=I4x", size)

    def _statfs(self, _path, _data):
        disk = os.statvfs(self._backing)
        return struct.pack("=5Q3I28x", *disk[2:7], disk.f_bsize, disk.f_namemax, disk.f_frsize)

    def _release(self, _path, data):
        os.close(struct.unpack_from("=Q", data)[0])

    def _fsync(self, _path, _data):
        """Nothing here outlives a loss of power."""

    _fsyncdir = _fsync

    def _opendir(self, path, _data):
        names = os.listdir(os.fsencode(path))
        self._listings[id(names)] = names
        return struct.pack("=Q8x", id(names))

    def _readdir(self, _path, data):
        listing, offset, size = struct.unpack_from("=QQI", data)
        reply = b""
        for following, name in enumerate(self._listings[listing][offset:], offset + 1):
            entry = struct.pack("=QQI4x", 1, following, len(name)) + name + bytes(-len(name) % 8)
            if len(reply + entry) > size:
                break
            reply += entry
        return reply

    def _releasedir(self, _path, data):
        del self._listings[struct.unpack_from("=Q", data)[0]]


def _attributes(status):
    times = [divmod(each, 10**9) for each in (status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns)]
    sizes, owner = (status.st_ino, status.st_size, status.st_blocks), (status.st_uid, status.st_gid)
    seconds, nanoseconds = zip(*times, strict=True)
    return struct.pack("=6Q7I4xI4x", *sizes, *seconds, *nanoseconds, status.st_mode, status.st_nlink, *owner, 4096)


def _main(path, backing, kind, source):
    libc = ctypes.CDLL(None, use_errno=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    os.umask(0)
    try:
        device = os.open("/dev/fuse", os.O_RDWR)
        options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other"
        if libc.mount(source.encode(), os.fsencode(path), kind.encode(), ctypes.c_ulong(0), options.encode()):
            raise OSError(os.strerror(ctypes.get_errno()))
    except OSError as error:
        print(json.dumps(str(error)))
        return
    try:
        server = _Server(device, backing)
        threading.Thread(target=server.serve, daemon=True).start()
        print(json.dumps(""), flush=True)
        while line := sys.stdin.readline().strip():
            name, *arguments = json.loads(line)
            print(json.dumps(getattr(server, name)(*arguments)), flush=True)
    finally:
        libc.umount2(os.fsencode(path), _MNT_DETACH)


if __name__ == "__main__":
    _main(*sys.argv[1:])


def bytes_added(root):
    """Return, by step, the bytes of those files in a folder's checkpoints that no earlier checkpoint has too."""
    seen, added = set(), {}
    for path in sorted(root.glob("step-*")):
        step, files = int(path.name[5:13]), {each.stat().st_ino: each.stat().st_size for each in path.iterdir()}
        added[step] = added.get(step, 0) + sum(files[each] for each in files.keys() - seen)
        seen |= files.keys()
    return added
