"""Finds out at the start whether a folder's file system can hold checkpoints, so that no job trains on without any."""

import contextlib
import errno
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ft_worker.checkpoint import disk, folder
from ft_worker.errors import CheckpointError
from ft_worker.protocol import client, env_vars, files

# These show a bucket as a folder. The mount does not say whether its bucket can rename a directory in one step.
_OBJECT_STORES = re.compile(r"gcsfuse|mountpoint-s3|blobfuse2?|s3fs|goofys|geesefs|ossfs2?|rclone")
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")
_ADVICE = "Give a folder on a POSIX file system, such as NFS, Lustre or a local disk, and copy checkpoints from there"


class _Mount(NamedTuple):
    kind: str = ""
    source: str = ""


def check(root: Path) -> None:
    """Make the folder, and do in it what a save does. Raise CheckpointError if the file system refuses any of that."""
    passed = None  # a note among the launcher's own files, so that a restart does not pay for the syncs again
    if client.is_supervised():
        passed = Path(os.environ[env_vars.SOCKET]).with_name(f"tried-{files.digest(str(root))}")
    if passed and os.path.exists(passed):
        return
    disk.retry(root, lambda: _try_operations(root))
    mount = _mount_of(root)
    if name := next(filter(_OBJECT_STORES.fullmatch, (mount.kind.removeprefix("fuse."), mount.source)), None):
        client.notice(
            f"{root} is a bucket that is mounted with {name}. Unless it has a hierarchical namespace, the rename that "
            "completes a checkpoint is slow and not atomic, and a kill during it loses that checkpoint."
        )
    if passed:
        with contextlib.suppress(OSError):
            passed.touch()


def is_local(path: Path) -> bool:
    return _mount_of(path).kind in _LOCAL


def now_in(root: Path) -> float:
    """Return the time by the clock that stamps the folder's files, which may be a server's."""
    try:
        (scratch := folder.scratch_path(root)).mkdir()
        now = scratch.stat().st_mtime
        scratch.rmdir()
    except OSError:
        return time.time()
    return now


def _try_operations(root: Path) -> None:
    with _needed(root, "sync a directory", errno.EINVAL):
        folder.create(root)
    first, second = folder.scratch_path(root), folder.scratch_path(root)
    name = ".metadata.tmp"  # so that what a killed process leaves here goes with the other scratch directories
    try:
        first.mkdir()
        with _needed(root, "open a file for both reading and writing"):
            fd = os.open(first / name, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            with _needed(root, "write over a file and read it back"):
                for _ in range(2):
                    os.pwrite(fd, b"ft", 0)
                os.pread(fd, 2, 0)
            with _needed(root, "set a file's time"):
                os.utime(fd)
            with _needed(root, "sync a file"):
                os.fsync(fd)
        finally:
            os.close(fd)
        with _needed(root, "sync a directory"):
            folder.sync(first)
        with _needed(root, "rename a directory"):
            first.rename(second)
        with _needed(root, "remove a file"):
            (second / name).unlink()
    except OSError as error:
        # A save can make room. And a live job, which the lock will show, may have cleared the directory away.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENOENT):
            raise
    finally:
        for each in (first, second):
            folder.remove_files(each, [name])


@contextlib.contextmanager
def _needed(root: Path, operation: str, *refusals: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (refusals or (errno.EPERM, errno.EACCES, *disk.NOT_SUPPORTED)):
            raise
        raise CheckpointError(
            f"cannot keep checkpoints in {root}: its file system ({_mount_of(root).kind or 'unknown'}) cannot "
            f"{operation} ({error.strerror}). That is typical of a bucket that is mounted with gcsfuse, Mountpoint or "
            f"blobfuse. {_ADVICE}"
        ) from error


def _mount_of(path: Path) -> _Mount:
    """The path need not exist."""
    path, found, depth = Path(os.path.realpath(path)), _Mount(), 0
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mounts").read_bytes().splitlines():
            source, point, kind = (os.fsdecode(_unescaped(each)) for each in line.split(b" ")[:3])
            if path.is_relative_to(point) and len(point) >= depth:
                found, depth = _Mount(kind, source), len(point)
    return found


def _unescaped(field: bytes) -> bytes:
    return re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)
