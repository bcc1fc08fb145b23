"""The template process. It imports libraries and forks standbys as the launcher asks, and never runs user code.

It begins with the script's leading imports, which are all that a job's first attempt gets. On "guess" it adds what
restarts will probably need, and on "load" what a rank has imported. It answers both with "ready", after "left_out" if
it declines, or with "unfit" if it is spoilt and exits. It answers "fork" with "forked". The stop signals are blocked in
it.
"""

import gc
import json
import os
import socket
import sys

from ft_supervisor import torch_private
from ft_supervisor.warm import finalisers, gpu_queries, libraries, standby, trial
from ft_supervisor.warm.early_end import EarlyEnd
from ft_supervisor.warm.header import Header
from ft_supervisor.warm.import_watch import ImportWatch
from ft_supervisor.warm.libraries import Libraries
from ft_supervisor.warm.plan import Import
from ft_supervisor.warm.preload import Preloader, Unfit, unit_of
from ft_worker.protocol import ipc
from ft_worker.protocol.ipc import Message
from ft_worker.startup import install, script


def main(channel_fd: int, modules_at_start: set[str]) -> None:
    """Only a rank returns from this, when its script has ended."""
    channel = socket.socket(fileno=channel_fd)
    channel.set_inheritable(False)
    gpu_queries.install()
    try:
        template = _Template(channel, ipc.receive(channel)[0])
        template.load_header(modules_at_start - install.imported)
        gate, like = template.serve()
    except Unfit as error:
        ipc.send(channel, {"kind": "unfit", "module": error.module, "reason": str(error)})
        os._exit(0)
    except (EOFError, ConnectionError):
        os._exit(0)
    channel.close()
    header = template.header
    watch = ImportWatch(template.preloader.done, template.libraries, header.modules)
    arguments, source_table_fd = standby.become_rank(gate, like)
    install.become_rank(source_table_fd)
    gpu_queries.become_rank()
    early_end = EarlyEnd(gate, header.last_import)
    watch.start(early_end)
    with finalisers.around_script():
        script.run(arguments, early_end.note_error, __package__)
    early_end.rule_out()


class _Template:
    def __init__(self, channel: socket.socket, setup: Message) -> None:
        self._channel, self._setup = channel, setup
        # The package of `python -m package.train` is the user's code, wherever it is installed.
        own = [libraries.top_of(setup["module"])] if setup["module"] else []
        self.libraries = Libraries([*setup["excluded"], *own])
        self.preloader = Preloader(self.libraries, setup["corrections"], setup["varying"])
        self.header = Header(self.libraries, os.environ)
        self._guesses: list[Import] = []

    def load_header(self, modules_at_start: set[str]) -> None:
        arguments = self._setup["arguments"]
        script.take_over_interpreter(arguments)
        sys.path[:0] = script.first_path_entry(arguments)
        if name := libraries.shadowed(set(sys.modules) - modules_at_start, sys.path[:1]):
            raise Unfit("", f"the script has its own {name}, which the launcher's code also imports")
        header = self.header
        header.read_script(self._setup["module"] or self._setup["file"], is_module=bool(self._setup["module"]))
        self._guesses = list(header.imports)
        gc.disable()  # imports make little garbage, and looking for it is a fifth of their time
        for each in header.imports[: header.leading]:
            if self.preloader.has_overwritten(each.changes):
                break
            self._load(self._guesses.pop(0))
        self._say_ready(has_grown=False)

    def serve(self) -> tuple[socket.socket, int | None]:
        """Return, in a standby, its gate and the pid of a running rank."""
        while True:
            request, fds = ipc.receive(self._channel)
            if request["kind"] == "guess":
                self._guess()
            elif request["kind"] == "load":
                self._learn(Import(request["module"], request["changes"], varying=request["varying"]))
            elif gate := self._fork([socket.socket(fileno=fd) for fd in fds]):
                return gate, request["like"]

    def _guess(self) -> None:
        """Where the script goes on to change variables, these are learned from the ranks, with the real ones."""
        before, header = len(self.preloader.done), self.header
        gc.disable()
        if header.imports and header.is_environment_settled:
            for each in self._guesses:
                self._load(each)
            lazy = [*torch_private.LAZY_MODULES, *["ft_worker.training.run"] * ("ft_worker" in sys.modules)]
            for name in lazy if "torch" in sys.modules else ():
                self._load(Import(name, dict(header.imports[-1].changes)))
        self._say_ready(has_grown=len(self.preloader.done) > before)

    def _learn(self, source: Import) -> None:
        before = len(self.preloader.done)
        gc.disable()
        is_doubtful = self.preloader.is_new(source) and source.module not in self.header.modules
        if is_doubtful and (reason := trial.why_unfit(lambda: self.preloader.load(source))):
            self.libraries.exclude(unit := unit_of(source.module))
            ipc.send(self._channel, {"kind": "left_out", "module": unit, "reason": reason})
        else:
            self._load(source)
        self._say_ready(has_grown=len(self.preloader.done) > before)

    def _say_ready(self, has_grown: bool) -> None:
        # Ranks' garbage collections then skip these objects, which saves the time and leaves their pages shared.
        gc.freeze()
        gc.enable()
        ipc.send(self._channel, {"kind": "ready", "has_grown": has_grown})

    def _load(self, source: Import) -> None:
        ipc.send(self._channel, {"kind": "loading", "module": source.module})
        self.preloader.load(source)

    def _fork(self, gates: list[socket.socket]) -> socket.socket | None:
        """Fork through a go-between that exits, so that the launcher adopts the standbys and sees their exits."""
        reader, writer = os.pipe()
        if (go_between := os.fork()) == 0:
            os.close(reader)
            pids = []
            while gates:
                gate = gates.pop(0)
                if (pid := os.fork()) == 0:
                    os.close(writer)
                    for other in gates:
                        other.close()
                    return gate
                gate.close()
                pids.append(pid)
            os.write(writer, json.dumps(pids).encode())
            os._exit(0)
        os.close(writer)
        for gate in gates:
            gate.close()
        os.waitpid(go_between, 0)
        with open(reader, "rb") as file:
            ipc.send(self._channel, {"kind": "forked", "pids": json.loads(file.readline() or "[]")})
        return None
