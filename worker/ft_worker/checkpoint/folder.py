"""A folder of checkpoints: their names, and the renames by which they appear and disappear whole.

The script may keep its own files there under any name, also inside a checkpoint. So nothing here removes a tree: it
removes files by the names that the writer gives them, and then a directory if that has left it empty.
"""

import contextlib
import errno
import functools
import itertools
import os
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import xxhash

from ft_worker.checkpoint import disk
from ft_worker.checkpoint.manifest import FROZEN_FILE, MANIFEST, Manifest, data_file, rank_file, record_of
from ft_worker.errors import CheckpointError, DiskError

# A step is saved again when the state changed without an optimizer step. The serial number keeps both until the
# second is whole, since a directory cannot be replaced in one rename.
_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")
_WRITTEN = re.compile(rf"manifest\.json|\.metadata(\.tmp)?|__\d+_0\.distcp|rank-\d{{5,}}\.pt|{FROZEN_FILE.pattern}")
_SET_ASIDE, _ABANDONED = ".damaged-", ".abandoned-"


class Entry(NamedTuple):
    step: int
    serial: int
    path: Path
    manifest: Manifest | None  # None if it is damaged, or of a later format, or the disk has failed
    failure: OSError | None = None  # of the disk. Only `scan` returns such entries

    @property
    def has_original_name(self) -> bool:
        """Say whether it is a directory with the name that the writer would have given it."""
        return self.path.name == _name_of(self.step, self.serial) and not self.path.is_symlink()


def entries(folder: Path) -> list[Entry]:
    """Return the folder's checkpoints, of any job, the newest first, or raise DiskError rather than overlook one."""
    found = (_patiently(each.path, each.step, each.serial) if each.failure else each for each in scan(folder))
    return sorted(filter(None, found), key=lambda each: each[:3], reverse=True)


def scan(folder: Path, names: Iterable[str] | None = None) -> list[Entry]:
    """As `entries`, but it does not wait for a checkpoint that the disk fails on. It may look at only some `names`."""
    found = []
    for match in filter(None, map(_NAME.fullmatch, names_in(folder) if names is None else names)):
        path, step, serial = folder / match[0], int(match[1]), int(match[2] or 0)
        try:
            found.append(_entry(path, step, serial))
        except OSError as error:
            found.append(Entry(step, serial, path, None, error))
    return sorted(filter(None, found), key=lambda each: each[:3], reverse=True)


def names_in(folder: Path) -> list[str]:
    return disk.retry(folder, lambda: os.listdir(folder))


def highest_serials(names: Iterable[str]) -> dict[int, int]:
    """Return them by step, also for names that the script has taken."""
    padded = (each for each in map(_NAME.fullmatch, names) if each and each[1] == f"{int(each[1]):08d}")
    return dict(sorted((int(each[1]), int(each[2] or 0)) for each in padded))


def is_checkpoint(path: Path) -> bool:
    """A damaged checkpoint counts too."""
    return _patiently(path) is not None


def locate(path: Path) -> list[Entry]:
    """Return the checkpoint at `path`, or those in the folder at `path`, the newest first."""
    try:
        return [entry] if (entry := _patiently(path)) else entries(path)
    except DiskError:
        raise
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


def has_checkpoint_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def _patiently(path: Path, step: int = 0, serial: int = 0) -> Entry | None:
    return disk.retry(path, lambda: _entry(path, step, serial))


def _entry(path: Path, step: int, serial: int) -> Entry | None:
    """Return None for a directory of the script's."""
    if manifest := _manifest(path):
        return Entry(manifest.step, serial, path, manifest)
    return Entry(step, serial, path, None) if _was_checkpoint(path) else None


def _name_of(step: int, serial: int) -> str:
    return f"step-{step:08d}.{serial}" if serial else f"step-{step:08d}"


def ids_of(folder: Path) -> list[str]:
    """Return what tells the folder from a copy: its path, and its inode, which outlasts a rename or another mount."""
    path, status = disk.retry(folder, lambda: (os.path.realpath(folder, strict=True), folder.stat()))
    return [xxhash.xxh3_64_hexdigest(os.fsencode(path)), str(status.st_ino)]


def create(folder: Path) -> None:
    folder = Path(os.path.realpath(folder))  # a link's target may be what is missing
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        sync(each.parent)


def scratch_path(folder: Path, step: int | None = None) -> Path:
    return folder / f"{_scratch_prefix(folder, step)}{secrets.token_hex(6)}"


def partial_of(folder: Path, step: int) -> str:
    """Return the name of a scratch directory that a save of `step` has left, or ""."""
    with contextlib.suppress(OSError):
        return next((each.name for each in folder.glob(f"{_scratch_prefix(folder, step)}*")), "")
    return ""


def commit(scratch: Path, step: int, serial: int) -> Path:
    """Make a finished scratch directory a checkpoint of `step`, with the first free serial number from `serial` on."""
    folder = scratch.parent
    sync(scratch)
    while True:
        while os.path.lexists(path := folder / _name_of(step, serial)):
            serial += 1
        try:
            scratch.rename(path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR) or not os.path.lexists(path):
                raise  # else the script has just taken the name
        else:
            sync(folder)
            return path


def remove(entry: Entry) -> None:
    """Files that the script has put into the checkpoint stay where they are, as do those that it has written over."""
    names = [each for each in _files_of(entry) if each == MANIFEST or _is_as_written(entry, each)]
    if set(os.listdir(entry.path)) <= set(names):
        # A half-deleted checkpoint must not have a checkpoint's name.
        scratch = entry.path.rename(scratch_path(entry.path.parent))
        if not remove_files(scratch, names) and not set(os.listdir(scratch)) <= set(names):
            scratch.rename(entry.path)  # the script has just written there
    else:
        remove_files(entry.path, names)


def clear_scratch(folder: Path) -> None:
    """Only the holder of the folder's lock may call it."""
    with contextlib.suppress(OSError):
        for path in folder.glob(f"{_scratch_prefix(folder)}*"):
            if path.is_dir() and not path.is_symlink():
                remove_files(path, list(filter(_WRITTEN.fullmatch, os.listdir(path))))


def set_aside(entry: Entry) -> Path:
    """Rename a damaged checkpoint, so that it is kept for a person to look at but no longer counts."""
    path, names = entry.path, _files_of(entry)
    aside, present = path.with_name(f"{path.name}{_SET_ASIDE}{secrets.token_hex(3)}"), os.listdir(path)
    if set(present) <= set(names):
        return path.rename(aside)
    aside.mkdir()
    for name in filter(present.__contains__, names):
        (path / name).rename(aside / name)
    return aside


def set_aside_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"step-*{_SET_ASIDE}*"))


def abandon(checkpoint: Path, rollback: int) -> Path:
    """Rename a checkpoint after the number of the rollback that has abandoned it. It stays, and no longer counts."""
    names = (f"{checkpoint.name}{_ABANDONED}{rollback}{f'.{serial}' * bool(serial)}" for serial in itertools.count())
    path = next(each for each in map(checkpoint.with_name, names) if not os.path.lexists(each))
    return checkpoint.rename(path)


def abandoned_in(folder: Path) -> list[Entry]:
    """Return the newest first."""
    found = (_patiently(each) for each in disk.glob(folder, f"step-*{_ABANDONED}*"))
    return sorted(filter(None, found), key=lambda each: each[:3], reverse=True)


def _scratch_prefix(folder: Path, step: int | None = None) -> str:
    return f".ft-partial-{ids_of(folder)[0]}-" + ("" if step is None else f"{step}-")


def _files_of(entry: Entry) -> list[str]:
    """The manifest is last, so that after an interrupted removal it still shows which files are ours."""
    names = entry.manifest.files if entry.manifest else os.listdir(entry.path)
    return [*(each for each in names if _WRITTEN.fullmatch(each) and each != MANIFEST), MANIFEST]


def _is_as_written(entry: Entry, name: str) -> bool:
    assert entry.manifest is not None
    try:
        status, expected = (entry.path / name).lstat(), entry.manifest.files[name]
    except FileNotFoundError:
        return False
    is_older = status.st_mtime_ns <= (entry.path / MANIFEST).stat().st_mtime_ns
    return status.st_size == expected.size and (is_older or record_of(entry.path / name) == expected)


def remove_files(directory: Path, names: list[str]) -> bool:
    """Return whether the directory has gone with these files."""
    try:
        for name in names:
            (directory / name).unlink(missing_ok=True)
        directory.rmdir()
    except OSError:
        return False
    return True


def _manifest(checkpoint: Path) -> Manifest | None:
    try:
        status = (checkpoint / MANIFEST).stat()
        return _read(checkpoint, status.st_ino, status.st_size, status.st_ctime_ns)
    except CheckpointError:
        return None
    except OSError as error:
        _raise_unless_about_path(error)
        return None


@functools.lru_cache(maxsize=1 << 16)
def _read(checkpoint: Path, *_identity: int) -> Manifest:
    return Manifest.parse((checkpoint / MANIFEST).read_bytes(), checkpoint)


def _was_checkpoint(path: Path) -> bool:
    """Say whether a directory with no manifest that can be read has been a checkpoint."""
    try:
        if {rank_file(0), data_file(0)} <= set(os.listdir(path)):
            return True
        with open(path / MANIFEST, "rb") as file:
            return b'"xxh3_128"' in file.read(1 << 16)
    except PermissionError:  # if it were passed over, the job might start from step 0
        return (match := _NAME.fullmatch(path.name)) is not None and len(match[1]) >= 8
    except OSError as error:
        _raise_unless_about_path(error)
        return False


def _raise_unless_about_path(error: OSError) -> None:
    if not isinstance(error, PermissionError) and error.errno not in disk.ABOUT_THE_PATH:
        raise error


def sync(directory: Path) -> None:
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
