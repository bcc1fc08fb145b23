"""Takes `ftctl`'s requests on a socket that only the job's owner can open. No request can crash the launcher."""

import contextlib
import functools
import os
import signal
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from ft_supervisor.control import protocol
from ft_supervisor.control.injector import FaultInjector
from ft_supervisor.control.status_collector import StatusCollector
from ft_supervisor.processes.listener import Listener
from ft_worker.protocol import env_vars, ipc
from ft_worker.protocol.ipc import Message

if TYPE_CHECKING:
    from ft_supervisor.node.attempt import Attempt
    from ft_supervisor.node.node import Node

_MOST_SILENT = 64
_STORES_TIME = 10.0  # after which a status has this node alone
_NO_PROBE = "--ft-hang-detection off leaves the launcher no line to the ranks"


class ControlServer:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._attempt: Attempt | None = None
        self.injector = FaultInjector(node)
        self._sampler = StatusCollector(node, self.injector.steps.of)
        self._has_probes = "probe" in node.environment.common[env_vars.FEATURES].split()
        self._silent: dict[socket.socket, None] = {}
        node.rdzv.subscribe("ftctl save", self._save)
        node.rdzv.subscribe("ftctl stop", self._name_the_stop)
        # Beside the ranks' socket, in a folder that only the owner can enter.
        path = os.path.join(os.path.dirname(node.environment.common[ipc.SOCKET_VARIABLE]), "control")
        self.listener = Listener(path, node.loop, self._accept)
        node.log.emit("listening", socket=path, host=socket.gethostname())

    def begin(self, attempt: "Attempt") -> None:
        self._attempt = attempt
        self.injector.begin(attempt)
        self._sampler.begin(attempt)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection = self.listener.accept()
            if len(self._silent) >= _MOST_SILENT:
                self._forget(oldest := next(iter(self._silent)))
                oldest.close()
            self._silent[connection] = None
            self._node.loop.watch(connection, functools.partial(self._read, connection))

    def _forget(self, connection: socket.socket) -> None:
        del self._silent[connection]
        self._node.loop.forget(connection)

    def _read(self, connection: socket.socket) -> None:
        def answer(content: Message) -> None:
            with connection, contextlib.suppress(OSError):
                protocol.answer(connection, content)

        self._forget(connection)
        try:
            request, fds = ipc.receive(connection)
            for fd in fds:
                os.close(fd)
            if not protocol.is_own_user(connection):
                raise ValueError("only the user who started the job can control it")
            self._serve(request, answer)
        except (EOFError, OSError):
            connection.close()
        except ValueError as error:
            answer({"refusal": str(error)})
        except (LookupError, TypeError, AttributeError):
            answer({"refusal": "the launcher does not understand this request"})

    def _serve(self, request: Message, answer: Callable[[Message], None]) -> None:
        """Raise ValueError to refuse it."""
        rdzv = self._node.rdzv
        match request["kind"]:
            case _ if not (rdzv.has_lease or request.get("is_last_resort")):
                answer({"is_cut_off": True})
            case "status":
                self._tell_status(answer)
            case "save" | "inject" if not rdzv.has_lease:
                raise ValueError("this machine's launcher is not in touch with the job's other nodes")
            case "save" if not self._has_probes:
                raise ValueError(f"this job cannot be asked to save: {_NO_PROBE}")
            case "save":
                rdzv.broadcast("ftctl save")
                answer({})
            case "stop":
                self._name_the_stop({})
                rdzv.broadcast("ftctl stop")  # before the order to stop, so that every node knows where that comes from
                self._node.stop.request(signal.SIGUSR1)
                answer({})
            case "inject":
                fault = self.injector.read(request["fault"], request["fields"])
                if not (self._has_probes or self.injector.comes_from_outside(fault)):
                    raise ValueError(f"this fault must come from inside a rank, and {_NO_PROBE}")
                rdzv.broadcast("inject", fields=list(fault))
                answer({"name": fault.name})
            case "outcome":
                name = request["name"]
                answer({"is_waiting": name in self.injector.waiting, "outcome": self.injector.outcomes.get(name)})
            case _:
                raise LookupError

    def _tell_status(self, answer: Callable[[Message], None]) -> None:
        unanswered = [answer]

        def hear(nodes: dict[str, Message]) -> None:
            if unanswered:
                unanswered.pop()({"nodes": nodes | {self._node.rdzv.this_node.name: self._sampler.sample()}})

        self._node.rdzv.read_statuses("status", hear)
        self._node.loop.after(_STORES_TIME, lambda: hear({}))

    def _save(self, _: Message) -> None:
        for rank in self._attempt.group.living if self._attempt else ():
            if rank.number == 0 and rank.probe:
                rank.probe.update({"kind": "save"})

    def _name_the_stop(self, _: Message) -> None:
        if not self._node.stop:
            self._node.stop.command = "ftctl stop"
