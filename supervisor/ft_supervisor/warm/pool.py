"""The launcher's side of warm start: it keeps a template alive, and a standby ready for each rank."""

import contextlib
import functools
import os
import signal
import socket
import sys
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from ft_supervisor.config.job_spec import JobSpec, Program
from ft_supervisor.events.log import EventLog
from ft_supervisor.processes import tree
from ft_supervisor.processes.loop import Loop
from ft_supervisor.processes.spawn import spawn
from ft_supervisor.warm.libraries import top_of
from ft_supervisor.warm.plan import Changes, Plan
from ft_worker.protocol import ipc
from ft_worker.protocol.ipc import Message

# `-c` puts the working directory on the path, where it could hide a module that the template needs.
_BOOT = (
    "import sys; known = set(sys.modules); sys.path[:1] = filter(None, sys.path[:1]); "
    "from ft_supervisor.warm.template import main; main({fd}, known)"
)
_FIRST_PATIENCE, _LATER_PATIENCE = 120.0, 10.0
_QUIET_TIME = 0.5  # before standbys are forked, so that they do not compete with ranks that are starting
_MOST_DEATHS = 3
_MOST_GATES = 200  # descriptors in one message


@dataclass
class Standby:
    pid: int
    gate: socket.socket
    has_started: bool = False

    def start(
        self,
        arguments: list[str],
        environment: Mapping[str, str],
        streams: dict[int, int],
        cpus: set[int],
        source: bytes,
    ) -> None:
        """Make it a rank. If it has just died, the caller sees that as the rank's exit."""
        order = {"kind": "go", "launcher": os.getpid(), "arguments": arguments, "environment": dict(environment)}
        with contextlib.suppress(ConnectionError), open(ipc.file_of(source), "rb", buffering=0) as table:
            fds = [table.fileno(), *streams.values()]
            ipc.send(self.gate, order | {"streams": list(streams), "cpus": sorted(cpus)}, fds)
            self.has_started = True

    def has_ended_early(self) -> bool:
        """Say, once it has exited, whether that was in its script's imports, and not for the script's own error."""
        with self.gate:
            try:
                return not self.gate.recv(1, socket.MSG_DONTWAIT)
            except OSError:  # it had not read its order, or a fork of it still holds the gate
                return True


class ForkedStarter:
    """The `RankStarter` that makes ranks of standbys."""

    def __init__(self, standbys: list[Standby], source_table: Callable[[], bytes]) -> None:
        self._standbys, self._source_table = standbys, source_table

    def start(
        self,
        index: int,
        command: Sequence[str],
        variables: Mapping[str, str],
        streams: Mapping[int, int],
        cpus: Collection[int],
    ) -> int:
        standby = self._standbys[index]
        with standby.gate:
            standby.start(list(command[2:]), variables, dict(streams), set(cpus), self._source_table())
        return standby.pid


class WarmPool:
    def __init__(
        self, spec: JobSpec, environment: Mapping[str, str], varying: Collection[str], loop: Loop, log: EventLog
    ) -> None:
        """`environment` is what all ranks of all attempts have in common. The `varying` variables come on top."""
        self.session: int | None = None  # the template's pid, and the session of the standbys
        self._spec, self._environment, self._varying = spec, environment, varying
        self._loop, self._log = loop, log
        self._plan = Plan()
        self._unsent: list[str] = []  # learned modules that this template has yet to hear of
        self._named: set[str] = set()  # packages of which the console has said that they are left out
        self._standbys: list[Standby] = []
        self._forked: list[Standby] = []  # of a set that is not complete yet
        self._gates: list[socket.socket] = []  # of the fork under way
        self._running: int | None = None  # a rank that was forked from this template
        self._is_wanted = self._is_spoilt = self._is_quiet = self._is_announced = False
        self._expects_restart = self._is_next_cold = False
        self._patience, self._deaths, self._early_ends, self._quiet_times = _FIRST_PATIENCE, 0, 0, 0
        if not spec.settings.warm_start:
            return
        if reason := _why_cold(spec.program):
            log.emit("cold_start", reason=reason)
        else:
            self._start_template()

    def prepare(self, is_cancelled: Callable[[], object]) -> None:
        """Wait until `take` need not."""
        if self._is_next_cold:
            return
        self._is_wanted = True
        self._advance()
        if not self._loop.until(
            lambda: self._standbys or self._is_spoilt or self.session is None or is_cancelled(), self._patience
        ):
            self._log.emit("cold_start", reason=f"the template was not ready after {self._patience:g} s")
            self._is_spoilt = True

    def take(self, is_cancelled: Callable[[], object]) -> list[Standby] | None:
        """Return a standby for each rank, waiting for the template if need be. None means that the ranks start cold."""
        self.prepare(is_cancelled)
        taken, self._standbys = ([], self._standbys) if self._is_next_cold else (self._standbys, [])
        self._running = taken[0].pid if taken else None
        self._is_spoilt, self._is_next_cold, self._patience = False, False, _LATER_PATIENCE
        self.expect_restart()
        return taken or None

    def starter(self, source_table: Callable[[], bytes]) -> ForkedStarter | None:
        """Hand the standbys over to an attempt. None means that it starts cold."""
        standbys = self.take(lambda: True)
        return ForkedStarter(standbys, source_table) if standbys else None

    def expect_restart(self) -> None:
        """The job's first attempt has begun, here or on other nodes, so later standbys may have guessed imports."""
        self._expects_restart, self._is_wanted = True, False
        self._wait_for_quiet()
        self._advance()

    def learn(self, module: str, changes: Changes) -> None:
        if self.session is not None and self._plan.learn(module, changes):
            if module not in self._unsent:
                self._unsent.append(module)
            self._wait_for_quiet()

    def correct(self, module: str, reason: str, changes: Changes) -> None:
        """A rank could not use a preloaded library. The next attempt starts cold, while a better template loads."""
        self._plan.correct(module, changes)
        self._log.emit("cold_start", reason=f"{module} cannot be preloaded as it was: {reason}")
        self._replace_template()
        self._is_spoilt = True

    def start_cold_once(self, reason: str) -> None:
        """A warm rank has died in its imports. If that comes too often, no attempt is warm any more."""
        self._log.emit("cold_start", reason=reason)
        self._is_next_cold = True
        self._early_ends += 1
        if self._early_ends >= _MOST_DEATHS:
            self._end_template()

    def _start_template(self) -> None:
        program = self._spec.program
        arguments = program.command(program.args)[2:]
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            # The arguments are there for `ps`, where every rank shows this command line.
            command = [sys.executable, "-u", "-c", _BOOT.format(fd=theirs.fileno()), *arguments]
            pid = spawn(command, self._environment, pass_fds=[theirs.fileno()], blocked=self._spec.stop_signals)
        self.session, self._is_busy, self._loading, self._has_grown = pid, True, "", False
        self._unsent, self._has_guessed = list(self._plan.learned), False
        self._loop.watch(self._channel, self._hear)
        self._loop.on_exit(pid, functools.partial(self._on_template_exit, pid))
        self._send(
            kind="setup",
            arguments=arguments,
            module=program.target if program.kind == "module" else None,
            file=program.target,
            excluded=self._plan.excluded,
            corrections=self._plan.corrections,
            varying=sorted(self._varying),
        )

    def _end_template(self) -> None:
        if self.session is not None:
            tree.send_to_group(self.session, signal.SIGKILL)
            self._loop.forget(self._channel)
            for each in (self._channel, *self._gates, *(standby.gate for standby in self._standbys + self._forked)):
                each.close()
        self.session, self._running, self._standbys, self._forked, self._gates = None, None, [], [], []

    def _replace_template(self) -> None:
        self._end_template()
        self._start_template()

    def _advance(self) -> None:
        """Give the template its next task, if it is idle."""
        if self.session is None or self._is_busy:
            return
        if self._expects_restart and not self._has_guessed and not self._forked:
            self._has_guessed = True
            self._send(kind="guess")
        # Standbys come before learned imports, so that a restart need not wait for those.
        elif self._forked or (not self._standbys and (self._is_wanted or self._is_quiet)):
            self._fork()
        elif self._is_wanted or not self._is_quiet:
            return
        elif self._unsent:
            learned = self._plan.learned[self._unsent.pop(0)]
            self._send(kind="load", module=learned.module, changes=learned.changes, varying=learned.varying)
        elif self._has_grown:
            self._fork()
        elif not self._is_announced:
            self._is_announced, self._deaths = True, 0
            self._log.emit("standbys_ready", template=self.session, pids=[each.pid for each in self._standbys])

    def _fork(self) -> None:
        count = min(self._spec.ranks - len(self._forked), _MOST_GATES)
        pairs = [socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(count)]
        self._gates, self._has_grown = [ours for ours, _ in pairs], False
        self._send(
            [theirs.fileno() for _, theirs in pairs], kind="fork", like=None if self._is_wanted else self._running
        )
        for _, theirs in pairs:
            theirs.close()

    def _wait_for_quiet(self) -> None:
        def go_on(number: int) -> None:
            if number == self._quiet_times:
                self._is_quiet = True
                self._advance()

        self._is_quiet = False
        self._quiet_times += 1
        self._loop.after(_QUIET_TIME, functools.partial(go_on, self._quiet_times))

    def _send(self, fds: Collection[int] = (), **message: object) -> None:
        self._is_busy = True
        with contextlib.suppress(ConnectionError):  # its exit is on the way
            ipc.send(self._channel, message, list(fds))

    def _hear(self) -> None:
        try:
            message, _ = ipc.receive(self._channel)
        except EOFError:
            self._loop.forget(self._channel)
            return
        self._loading = message["module"] if message["kind"] == "loading" else ""
        if message["kind"] == "unfit":
            self._on_unfit(message["module"], message["reason"])
        elif message["kind"] == "left_out":
            self._leave_out(message["module"], message["reason"], is_cold=False)
        elif message["kind"] != "loading":
            self._is_busy = False
            self._has_grown |= message.get("has_grown", False)
            if message["kind"] == "forked":
                self._on_forked(message)
            self._advance()

    def _on_forked(self, message: Message) -> None:
        gates, self._gates = self._gates, []
        self._forked += [Standby(pid, gate) for pid, gate in zip(message["pids"], gates, strict=False)]
        if len(self._forked) < self._spec.ranks and message["pids"]:
            return
        self._dismiss(self._standbys)
        self._standbys, self._forked, self._is_announced = self._forked, [], False
        for standby in self._standbys:
            self._loop.on_exit(standby.pid, functools.partial(self._on_standby_exit, standby))
        if len(self._standbys) < self._spec.ranks or not all(map(_is_waiting, self._standbys)):
            self._lose_template("it could not fork")

    def _on_standby_exit(self, standby: Standby, _status: int) -> None:
        if standby in self._standbys:
            self._dismiss(self._standbys)
            self._standbys = []
            self._advance()

    def _leave_out(self, module: str, reason: str, is_cold: bool) -> None:
        self._plan.exclude(module)
        if is_cold or top_of(module) not in self._named:
            self._named.add(top_of(module))
            self._log.emit("not_preloaded", module=module, reason=reason, is_cold=is_cold)

    def _on_unfit(self, module: str, reason: str) -> None:
        if module and module not in self._plan.excluded:
            self._leave_out(module, reason, is_cold=self._is_wanted)
            self._replace_template()
            self._is_spoilt |= self._is_wanted
        else:
            self._log.emit("cold_start", reason=reason)
            self._end_template()

    def _on_template_exit(self, pid: int, status: int) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):  # its last words may be seen after its exit
            while pid == self.session and self._channel.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                self._hear()
        if pid != self.session:
            return
        if self._loading and status != -signal.SIGKILL:
            self._on_unfit(self._loading, f"importing it ends the process with status {status}")
        else:
            self._lose_template(f"it ended with status {status}")

    def _lose_template(self, reason: str) -> None:
        self._deaths += 1
        if self._deaths < _MOST_DEATHS:
            self._replace_template()
        else:
            self._log.emit("cold_start", reason=f"the template failed {_MOST_DEATHS} times in a row: {reason}")
            self._end_template()

    @staticmethod
    def _dismiss(standbys: list[Standby]) -> None:
        for standby in standbys:
            standby.gate.close()


def _is_waiting(standby: Standby) -> bool:
    """Say whether it still holds its gate. One that died before its pid was known has been reaped as a stranger."""
    try:
        return bool(standby.gate.recv(1, socket.MSG_DONTWAIT))
    except BlockingIOError:
        return True
    except ConnectionError:
        return False


def _why_cold(program: Program) -> str | None:
    if program.kind == "executable":
        return "--no-python runs a program of its own"
    if program.python != sys.executable:
        return "PYTHON_EXEC names another interpreter"
    target = program.target
    if program.kind == "script" and (
        not os.path.isfile(target) or target.endswith(".pyc") or zipfile.is_zipfile(target)
    ):
        return f"{target} is not a Python source file"
    return None
