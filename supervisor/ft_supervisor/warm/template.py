"""The template process. It imports what the plan lists, forks standbys on request, and never runs the user's code.

It sends "loading" before each import, "left_out" for one that it declines, and "ready" at the end. If an import spoils
it, it sends "spoilt" and exits. It answers "fork" with "forked". The stop signals are blocked in it.
"""

import gc
import json
import os
import signal
import socket
import sys
import tempfile
from typing import NoReturn

from ft_supervisor.warm import huge_pages, import_safety, libraries, standby
from ft_supervisor.warm.library_patches import LibraryPatches
from ft_supervisor.warm.preload import Preloader, UnsafeImport
from ft_supervisor.warm.script_reader import Import
from ft_supervisor.warm.setup_fork import SetupFork
from ft_worker.protocol import ipc
from ft_worker.startup import install, script


def main(channel_fd: int, setup_fd: int, modules_at_start: set[str]) -> None:
    """Only a rank returns from this, when its script has ended."""
    channel = socket.socket(fileno=channel_fd)
    channel.set_inheritable(False)
    with open(setup_fd, "rb") as file:
        setup = json.load(file)
    if setup["adds_huge_pages"]:
        huge_pages.restore_environment()
    script.take_over_interpreter(setup["arguments"])
    sys.path[:0] = first = script.first_path_entry(setup["arguments"])
    patches, preloader = LibraryPatches(), Preloader(setup["varying"], setup["first_folders"], setup["left_out"])
    try:
        if name := libraries.shadowed(sys.modules.keys() - (modules_at_start - install.imported), first):
            _give_up(channel, "", f"the script has its own {name}, which the launcher's code also imports")
        _preload(channel, preloader, [Import(**each) for each in setup["imports"]])
    except ConnectionError:  # the launcher has closed the channel
        os._exit(0)
    tempfile.tempdir = None  # the script may yet set TMPDIR
    start = standby.become_rank(standby.serve(channel))
    if start.cpus:
        os.sched_setaffinity(0, start.cpus)
    os.environ.update(start.variables)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    install.become_rank(start.source_table_fd)
    patches.become_rank()
    for generator, words in preloader.draws.items():
        import_safety.draw(generator, words)
    if start.leaves_setup_fork:
        SetupFork(start.variables, patches)
    with standby.finalising_at_exit():
        script.run(start.arguments, __package__)


def _preload(channel: socket.socket, preloader: Preloader, imports: list[Import]) -> None:
    gc.disable()  # imports make little garbage, and looking for it is a fifth of their time
    for source in sorted(imports, key=lambda each: bool(each.why_not)):  # those last, since another may load them
        preloader.review(source)
        if not preloader.is_needed(source):
            continue
        if reason := source.why_not or (source.needs_trial and preloader.trial(source)):
            preloader.leave_out(source)
            ipc.send(channel, {"kind": "left_out", "module": source.name, "reason": reason})
            continue
        ipc.send(channel, {"kind": "loading", "module": source.name})
        try:
            preloader.load(source)
        except UnsafeImport as error:
            _give_up(channel, source.name, f"importing it {error}")
    # Ranks' garbage collections then skip these objects, which saves the time and leaves their pages shared.
    gc.freeze()
    gc.enable()
    ipc.send(channel, {"kind": "ready"})


def _give_up(channel: socket.socket, module: str, reason: str) -> NoReturn:
    """`module` is what the next template must leave out, or "" if none can work."""
    ipc.send(channel, {"kind": "spoilt", "module": module, "reason": reason})
    os._exit(0)
