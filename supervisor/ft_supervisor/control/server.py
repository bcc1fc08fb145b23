"""Takes `ftctl`'s requests on a socket that only the job's owner can open. No request can crash the launcher."""

import contextlib
import functools
import os
import signal
import socket
from collections.abc import Callable

import msgspec

from ft_supervisor.control import protocol, restarter, rollback_service
from ft_supervisor.control.drainer import Drainer
from ft_supervisor.control.injector import FaultInjector, FaultRequested, comes_from_outside
from ft_supervisor.control.protocol import Answer, NodeStatus
from ft_supervisor.control.status_collector import StatusCollector
from ft_supervisor.errors import BadInput
from ft_supervisor.events import schema
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.processes.listener import Listener
from ft_worker.protocol import env_vars, ipc

_STORE_TIMEOUT = 10.0  # after which a status is answered with this node's alone
_NO_PROBE = "--ft-hang-detection off leaves the launcher no line to the ranks"


class ControlServer:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.injector = FaultInjector(node)
        self._collector = StatusCollector(node, self.injector.steps)
        self._drainer = Drainer(node)
        self._has_probes = "probe" in node.environment.common[env_vars.FEATURES].split()
        node.rdzv.subscribe(protocol.Save, lambda _: self._ask_for_save())
        node.rdzv.subscribe(protocol.Stop, self._name_the_stop)
        node.rdzv.subscribe(rollback_service.WentBack, functools.partial(rollback_service.log, node))
        # Beside the ranks' socket, in a folder that only the owner can enter.
        path = os.path.join(os.path.dirname(node.environment.common[env_vars.SOCKET]), "control")
        self.listener = Listener(path, node.loop, self._read)
        node.log.emit(schema.Listening(socket=path, host=socket.gethostname()))

    def begin(self, attempt: Attempt) -> None:
        self.injector.begin(attempt)
        self._collector.begin(attempt)
        attempt.stop_job = self._interrupt

    def _read(self, connection: socket.socket) -> None:
        def reply(answer: Answer) -> None:
            with connection, contextlib.suppress(OSError):
                protocol.send_answer(connection, answer)

        try:
            message, fds = ipc.receive(connection)
            for fd in fds:
                os.close(fd)
            if not protocol.is_own_user(connection):
                raise BadInput("only the user who started the job can control it")
            self._serve(msgspec.convert(message, protocol.AnyRequest), reply)
        except BlockingIOError:
            raise  # nothing has come yet
        except (EOFError, OSError):
            connection.close()
        except msgspec.ValidationError:
            reply(Answer(refusal="the launcher does not understand this request"))
        except (BadInput, ValueError) as error:
            reply(Answer(refusal=str(error)))

    def _serve(self, request: protocol.AnyRequest, reply: Callable[[Answer], None]) -> None:
        """Raise BadInput to refuse it."""
        rdzv, injector = self._node.rdzv, self.injector
        match request:
            case _ if not (rdzv.has_lease or request.is_last_resort):
                reply(Answer(is_cut_off=True))
            case protocol.GetStatus():
                self._with_statuses(lambda nodes: reply(self._status(nodes)))
            case protocol.Drain() if request.node in rdzv.job_state.drains:  # `ftctl` waits, also through an outage
                reply(self._drainer.serve(request))
            case protocol.Save() | protocol.Drain() | protocol.Restart() | protocol.RollBack() | protocol.Inject() if (
                not rdzv.has_lease
            ):
                raise BadInput("this machine's launcher is not in touch with the job's other nodes")
            case protocol.Save() if not self._has_probes:
                raise BadInput(f"this job cannot be asked to save: {_NO_PROBE}")
            case protocol.Save():
                rdzv.broadcast(request)
                reply(Answer())
            case protocol.Stop():
                self._announce(request)
                self._node.stop.request(signal.SIGUSR1)
                reply(Answer())
            case protocol.Drain():
                reply(self._drainer.serve(request))
            case protocol.Restart():
                self._restart(request, reply, may_look_again=not rdzv.is_single_node)
            case protocol.RollBack():
                reply(rollback_service.serve(self._node, request))
            case protocol.Inject():
                fault = request.read()
                if not (self._has_probes or comes_from_outside(fault)):
                    raise BadInput(f"this fault must come from inside a rank, and {_NO_PROBE}")
                rdzv.broadcast(FaultRequested(fault))
                reply(Answer(name=fault.name))
            case protocol.GetOutcome(name=name):
                reply(Answer(is_waiting=name in injector.waiting, outcome=injector.outcomes.get(name)))

    def _restart(self, request: protocol.Restart, reply: Callable[[Answer], None], may_look_again: bool) -> None:
        """Another node's status may be from before its ranks entered `Run`, so a refusal waits for a newer one."""

        def on_statuses(nodes: dict[str, NodeStatus]) -> None:
            if (answer := restarter.serve(self._node, request, nodes.values())).refusal and may_look_again:
                self._node.loop.after(protocol.LAG, lambda: self._restart(request, reply, may_look_again=False))
            else:
                reply(answer)

        self._with_statuses(on_statuses)

    def _status(self, nodes: dict[str, NodeStatus]) -> Answer:
        names = self._drainer.names_at
        return Answer(nodes=nodes, draining=names("draining"), drained=names("drained"))

    def _with_statuses(self, then: Callable[[dict[str, NodeStatus]], None]) -> None:
        """Call back once the other nodes' statuses are read, or the store has not answered in time."""
        rdzv, is_answered = self._node.rdzv, False

        def on_statuses(nodes: dict[str, NodeStatus]) -> None:
            nonlocal is_answered
            if not is_answered:
                is_answered = True
                then(nodes | {rdzv.this_node.name: self._collector.sample()})

        rdzv.read_statuses(NodeStatus, on_statuses)
        self._node.loop.after(_STORE_TIMEOUT, lambda: on_statuses({}))

    def _ask_for_save(self) -> None:
        for rank in self._node.group.living if self._node.group else ():
            if rank.number == 0 and rank.probe:
                rank.probe.send({"kind": "save"})

    def _interrupt(self, cause: str) -> None:
        """Stop all nodes as for Ctrl-C, after which Slurm does not requeue the job."""
        self._announce(protocol.Stop(cause))
        self._node.rdzv.stop_job(signal.SIGINT)
        self._node.stop.follow(signal.SIGINT)

    def _announce(self, request: protocol.Stop) -> None:
        self._name_the_stop(request)
        self._node.rdzv.broadcast(request)  # before the stop itself, so that every node knows where that comes from

    def _name_the_stop(self, request: protocol.Stop) -> None:
        if not self._node.stop:
            self._node.stop.command = request.command
