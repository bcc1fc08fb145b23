"""Keeps loader workers alive through a signal that is sent to every process of the job.

A worker that dies makes its rank raise wherever it is, and the last checkpoint is lost. Ignoring SIGTERM will not do,
because the loader and `multiprocessing` end workers with it and then wait for them. So a worker blocks the signals,
and a thread of its own acts only on those that its parent sent.
"""

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType

from torch.utils.data import DataLoader

from ft_worker import torch_private

_shielded: set[int] = set()
_seen: "weakref.WeakSet[DataLoader[object]]" = weakref.WeakSet()
_forking = threading.local()


@contextlib.contextmanager
def shielding_forked_workers(signals: set[int]) -> Iterator[None]:
    """Shield the workers that any DataLoader forks in this scope, a validation loader's too."""
    _shielded.update(signals)
    try:
        yield
    finally:
        _shielded.difference_update(signals)


@contextlib.contextmanager
def shielding_spawned_workers(loader: object) -> Iterator[None]:
    """Shield the workers that this loader starts in this scope by `spawn` or `forkserver`."""
    if not (_shielded and isinstance(loader, DataLoader) and loader.num_workers and not _forks(loader)):
        yield
        return
    own = loader.worker_init_fn
    loader.worker_init_fn = _ShieldThenInit(set(_shielded), os.getpid(), own)
    try:
        yield
    finally:
        loader.worker_init_fn = own


def restart_unshielded_workers(loader: object) -> bool:
    """End persistent workers that were started before the first pass under `Run`. Return whether there were any."""
    if not isinstance(loader, DataLoader) or loader in _seen:
        return False
    _seen.add(loader)
    if has_workers := loader.persistent_workers and torch_private.has_live_workers(loader):
        torch_private.end_workers(loader)
    return has_workers


def _forks(loader: DataLoader[object]) -> bool:
    return bool((loader.multiprocessing_context or multiprocessing).get_start_method() == "fork")


@dataclass
class _ShieldThenInit:
    signals: set[int]
    rank_pid: int
    init: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        for number in self.signals:
            signal.signal(number, lambda *_: None)  # for threads that began before the signals were blocked
        _shield(self.signals, self.rank_pid)
        if self.init is not None:
            self.init(worker)


def _shield(signals: set[int], rank_pid: int) -> None:
    ranks_folder = _socket_folder()

    def exit_on_ranks_signal() -> None:
        while signal.sigwaitinfo(signals).si_pid != rank_pid:
            pass
        if (folder := _socket_folder()) and folder != ranks_folder:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    threading.Thread(target=exit_on_ranks_signal, name="ft-shield", daemon=True).start()


def _socket_folder() -> str | None:
    """Return the folder that `multiprocessing` has made for this process, and removes on a clean exit only."""
    folder: str | None = getattr(multiprocessing.current_process(), "_config", {}).get("tempdir")
    return folder


def _called_by_a_loader(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") != DataLoader.__module__:
        frame = frame.f_back
    return frame is not None


def _before_fork() -> None:
    _forking.mask = None
    if _shielded and _called_by_a_loader(sys._getframe()):
        _forking.rank_pid = os.getpid()
        # Blocked before the fork, so that there is no moment at which the child could die of them.
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _shielded)


def _after_fork_in_parent() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    if _forking.mask is not None:
        _shield(set(_shielded), _forking.rank_pid)
    _shielded.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
