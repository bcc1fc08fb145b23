"""Keeps a rank that is killed in a C++ build from spoiling the builds that come after it.

Inductor and Triton put their other files in place by a rename, and the kernel drops Inductor's locks with their holder.
"""

import contextlib
import fcntl
import functools
import os
import shlex
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ft_worker import torch_private
from ft_worker.startup.import_callbacks import when_imported

_MARK = b"Its holder has a flock on it.\n"


def install() -> None:
    when_imported(torch_private.CPP_BUILDER, lambda module: torch_private.around_cpp_builds(module, build_atomically))
    when_imported("torch.utils.file_baton", _adapt_baton)


def build_atomically(build: Callable[[str, str], None], command: str, folder: str) -> None:
    """Inductor takes any output that exists for finished, and a compiler writes its output in place.

    `folder` lies beside the output. Inductor removes it after the build, with whatever a killed one has left there.
    """
    words = shlex.split(command)
    places = [index + 1 for index, word in enumerate(words[:-1]) if word == "-o"]
    if len(places) != 1 or os.path.dirname(target := words[places[0]]) != os.path.dirname(folder):
        build(command, folder)
        return
    words[places[0]] = unfinished = os.path.join(folder, f"{os.urandom(4).hex()}-{os.path.basename(target)}")
    build(shlex.join(words), folder)
    os.replace(unfinished, target)


def _adapt_baton(module: ModuleType) -> None:
    """`cpp_extension.load` waits for as long as the file of its lock exists, which after a kill is for ever.

    So its holder also takes a flock, and whoever gets that flock later takes over. Ninja redoes what was cut off.
    """
    try_acquire, release = module.FileBaton.try_acquire, module.FileBaton.release

    @functools.wraps(try_acquire)
    def try_acquire_or_take_over(baton: Any) -> bool:
        is_new, fd = try_acquire(baton), None
        with contextlib.suppress(OSError):  # it has been released, or the file system has no locks
            fd = os.open(baton.lock_file_path, os.O_RDWR)
            # Another may hold the flock of a new file for a moment, to find that it has no mark.
            fcntl.flock(fd, fcntl.LOCK_EX | (0 if is_new else fcntl.LOCK_NB))
            if is_new or os.pread(fd, len(_MARK), 0) == _MARK:
                os.pwrite(fd, _MARK, 0)
                baton.ft_locked_fd = fd
                return True
        if fd is not None:
            os.close(fd)
        return bool(is_new)

    @functools.wraps(release)
    def release_both(baton: Any) -> None:
        if (fd := vars(baton).pop("ft_locked_fd", None)) is not None:
            with open(fd, "wb") as file:
                file.truncate(0)
        release(baton)

    module.FileBaton.try_acquire, module.FileBaton.release = try_acquire_or_take_over, release_both
