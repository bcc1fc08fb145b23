"""A rank's *set-up fork*: a sleeping copy of it from the end of the script's set-up, from which later attempts start.

The set-up ends just before the rank first joins a process group, starts CUDA or begins to train, so the fork has no
group and no CUDA context. The fork comes earlier if the script first does something that each attempt must do for
itself. Like the template, it forks a standby ahead of time, and that standby returns into the script as the new rank.
"""

import contextlib
import ctypes
import gc
import os
import signal
import socket
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from ft_supervisor.processes import linux
from ft_supervisor.warm import fork_libraries, setup_hooks, standby
from ft_supervisor.warm.fork_safety import Resources
from ft_supervisor.warm.library_patches import LibraryPatches
from ft_supervisor.warm.setup_files import SetupFiles
from ft_worker.protocol import client, user_code
from ft_worker.startup import install, seeding, setup_end

_WORTH_SAYING = 2.0  # seconds of set-up that follow an early fork


class SetupFork:
    """Make one in a new rank, before the script runs."""

    def __init__(self, variables: dict[str, str], patches: LibraryPatches) -> None:
        """`variables` are those that the launcher has given this rank."""
        self._variables, self._pid, self._memory = variables, os.getpid(), linux.anonymous_bytes()
        self._resources, self._files, self._hooks = Resources(), SetupFiles(), contextlib.ExitStack()
        self._is_due = True
        self._early: tuple[str, float] | None = None  # what the fork has had to come before, and when
        self._hooks.enter_context(patches.keeping_cuda_unstarted())
        setup_hooks.install(self, self._files, self._hooks)
        setup_end.listener = self

    def reach(self) -> bool:
        """The set-up ends here. Return True in a rank of a later attempt."""
        if self._early and os.getpid() == self._pid and time.monotonic() - self._early[1] > _WORTH_SAYING:
            reason = f"repeats the part of it that follows {self._early[0]}"
            client.send({"kind": "setup_repeated", "reason": reason, "is_whole": False})
        return self._fork_once()

    def reach_fit(self, checkpoint: object) -> None:
        self._files.note_fit(checkpoint)
        self.reach()

    def reach_rendezvous(self, url: str, timeout: timedelta | None) -> bool:
        """As `reach`, for the call in which `init_process_group` first turns to the other ranks."""
        if self._is_due and url.startswith("file:"):
            self.refuse("joins its group through a file, which the last attempt has used")
        if self._early and timeout and time.monotonic() - self._early[1] > timeout.total_seconds() / 2:
            self.refuse(f"would keep the others waiting too long, since it must repeat what follows {self._early[0]}")
        is_later_attempt, self._early = self.reach(), None
        return is_later_attempt

    def fork_before(self, what: str) -> None:
        if self._is_due and os.getpid() == self._pid:
            frames = [
                (frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in traceback.walk_stack(None)
            ]
            what = f"{what} at {user_code.place_in(frames[::-1])}"
            self._fork_once(f"where {what} ends its set-up")
            self._early = what, time.monotonic()

    def refuse(self, reason: str) -> None:
        """`reason` follows the words "rank 3"."""
        if os.getpid() == self._pid:
            self._is_due = False
            self._hooks.close()
            client.send({"kind": "setup_repeated", "reason": reason, "is_whole": True})

    def _fork_once(self, where: str = "at the end of its set-up") -> bool:
        if not self._is_due or os.getpid() != self._pid:  # a child of the script's has the hooks too
            return False
        self._is_due = False
        self._hooks.close()
        if threading.current_thread() is not threading.main_thread():
            self.refuse("ends its set-up on another thread than the main one")
            return False
        with warnings.catch_warnings(), fork_libraries.paused() as objects:
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # the threads are checked here
            if self._resources.problem(objects.text_files):
                gc.collect()  # it may be garbage that holds a connection
                if problem := self._resources.problem(objects.text_files):
                    self.refuse(f"has {problem} {where}, which a fork cannot take along")
                    return False
            if _is_in_training_arguments():  # Trainer's adapter replaces a checkpoint that has been removed
                self._files.note_fit(None)
            self._files.note_end_of_setup(self._resources.paths(), self._resources.logs())
            is_later_attempt = self._fork()
        for callback in setup_end.in_later_attempt if is_later_attempt else ():
            callback()
        return is_later_attempt

    def _fork(self) -> bool:
        offsets, streams, restore_seeding = self._resources.offsets(), self._resources.streams(), seeding.save()
        tensors = self._resources.shared_tensors()
        size, now = max(linux.anonymous_bytes() - self._memory, 0), time.time()
        with _undisturbed():
            ours, theirs = socket.socketpair()
            with ours, theirs:
                index, pids = standby.fork_orphans(1)
                if index is None:
                    theirs.close()
                    ours.settimeout(None)  # the script may have set a default
                    ours.recv(1)  # until the fork has told the launcher, which would else kill it with this rank
                    if not pids:
                        self.refuse("could not fork")
                    return False
                channel = _register(size, now)
            with linux.first_for_oom_killer():
                start = standby.become_rank(standby.serve(channel, self._answer), streams)
            for fd, offset in offsets.items():  # the earlier ranks have shared each position with this process
                os.lseek(fd, offset, os.SEEK_SET)
            for address, content in tensors.items():  # and this memory
                ctypes.memmove(address, content, len(content))
            for name, value in start.variables.items():
                if os.environ.get(name) == self._variables.get(name):  # the script has not chosen its own
                    os.environ[name] = value
            install.become_rank_again(start.source_table_fd)
            restore_seeding()
        return True

    def _answer(self, request: Any) -> dict[str, object]:
        return {"kind": "checked", "changed": self._files.first_changed(request["since"])}


def _is_in_training_arguments() -> bool:
    return any(each.f_globals.get("__name__") == "transformers.training_args" for each, _ in traceback.walk_stack(None))


def _register(size: int, forked_at: float) -> socket.socket:
    """Return the fork's channel to the launcher."""
    os.setsid()  # or it would be killed with the attempt
    try:
        return client.open_connection({"kind": "setup_forked", "bytes": size, "at": forked_at})
    except OSError:
        os._exit(0)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Let none of the script's signal handlers and finalisers run in a process that is no rank."""
    mask, collects = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()), gc.isenabled()
    gc.disable()
    pid = os.getpid()
    try:
        yield
    except BaseException:
        if os.getpid() != pid:  # it must not go on into the script's handlers
            traceback.print_exc()
            os._exit(1)
        raise
    finally:
        if collects:
            gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
