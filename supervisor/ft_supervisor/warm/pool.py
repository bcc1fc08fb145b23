"""The launcher's side of the warm start: it keeps a template alive, and a standby ready for each rank."""

import functools
import json
import os
import signal
import socket
import sys
import zipfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from typing import Any

from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.events import schema
from ft_supervisor.events.log import EventLog
from ft_supervisor.processes import tree
from ft_supervisor.processes.loop import Loop
from ft_supervisor.processes.spawn import spawn
from ft_supervisor.warm.huge_pages import with_huge_pages
from ft_supervisor.warm.libraries import top_of
from ft_supervisor.warm.plan import make_plan
from ft_supervisor.warm.template_client import FORK_DELAY, ForkedStarter, TemplateClient
from ft_worker.protocol import ipc

# `-c` puts the working directory on the path, where it could hide a module that the template needs.
_BOOT = (
    "import sys; known = set(sys.modules); sys.path[:1] = filter(None, sys.path[:1]); "
    "from ft_supervisor.warm.template import main; main({}, {}, known)"
)
_FIRST_TIMEOUT, _LATER_TIMEOUT = 120.0, 10.0  # for which an attempt waits for standbys
_MOST_FAILURES = 3
_RESUMED = ("ft_worker", "lightning", "pytorch_lightning", "transformers", "trl")


class WarmPool:
    def __init__(
        self, spec: JobSpec, environment: Mapping[str, str], varying: Collection[str], loop: Loop, log: EventLog
    ) -> None:
        """`environment` is what all ranks of all attempts have in common. The `varying` variables come on top."""
        self.session: int | None = None  # the template's pid, and the session of the standbys
        self._spec, self._environment, self._varying = spec, environment, varying
        self._loop, self._log = loop, log
        self._left_out: list[str] = []
        self._is_awaited = self._may_fork = False
        self._timeout, self._failures, self._attempts = _FIRST_TIMEOUT, 0, 0
        if not spec.settings.warm_start:
            return
        try:
            if not (reason := _why_cold(spec, environment)):
                self._plan = make_plan(spec, environment["PYTHONPATH"])  # once, since the source may be edited
                self._start_template()
        except RecursionError:
            reason = "the script's source is nested too deeply to be read"
        if reason:
            log.emit(schema.ColdStart(reason))

    @property
    def may_resume(self) -> bool:
        """Whether the source shows a library whose state the launcher can resume. Ask only if ranks start warm."""
        return any(top_of(each.name) in _RESUMED for each in self._plan.imports)

    def prepare(self, is_cancelled: Callable[[], object]) -> None:
        """Wait until there are standbys for the next attempt, or until it is clear that it must start cold."""
        self._is_awaited = self._may_fork = True
        self._fork_if_due()
        has_answer = self._loop.until(lambda: self._is_full or self.session is None or is_cancelled(), self._timeout)
        if not has_answer and self._timeout:
            self._log.emit(schema.ColdStart(f"the template was not ready after {self._timeout:g} s"))
            self._timeout = 0.0  # this attempt has waited enough
        self._is_awaited = False

    def starter(self, source_table: Callable[[], bytes]) -> ForkedStarter | None:
        """Hand the standbys over to an attempt. None means that it starts cold."""

        def allow_fork(attempt: int) -> None:
            self._may_fork |= attempt == self._attempts
            self._fork_if_due()

        self._timeout, self._may_fork, self._attempts = _LATER_TIMEOUT, False, self._attempts + 1
        self._loop.after(FORK_DELAY, functools.partial(allow_fork, self._attempts))
        if self.session is not None:
            self._client.may_fork = False
        if not self._is_full:
            return None
        self._failures = 0
        return ForkedStarter(self._client.take(), source_table)

    @property
    def _is_full(self) -> bool:
        return self.session is not None and self._client.is_full

    def _start_template(self) -> None:
        program = self._spec.program
        arguments = program.command(program.args)[2:]
        setup = asdict(self._plan) | {"arguments": arguments, "varying": [*self._varying], "left_out": self._left_out}
        environment = with_huge_pages(self._environment) if self._spec.settings.huge_pages else self._environment
        setup["adds_huge_pages"] = environment != self._environment
        channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs, open(ipc.file_of(json.dumps(setup).encode()), "rb", buffering=0) as setup_file:
            fds = [theirs.fileno(), setup_file.fileno()]
            # The arguments are there for `ps`, where every rank shows this command line.
            command = [sys.executable, "-u", "-c", _BOOT.format(*fds), *arguments]
            pid = spawn(command, environment, pass_fds=fds, blocked=self._spec.stop_signals)
        self.session, self._is_ready, self._loading = pid, False, ""
        self._client = TemplateClient(channel, self._spec.ranks, self._loop, self._on_message)
        self._loop.on_exit(pid, functools.partial(self._on_template_exit, pid))

    def _end_template(self) -> None:
        if self.session is not None:
            tree.send_to_group(self.session, signal.SIGKILL)
            self._client.close()
        self.session = None

    def _fork_if_due(self) -> None:
        if self.session is not None and self._is_ready and self._may_fork:
            self._client.fill()

    def _on_message(self, message: Any) -> None:
        if message["kind"] != "closed":  # its exit follows, which the last import may have caused
            self._loading = ""
        match message:
            case {"kind": "loading", "module": str(module)}:
                self._loading = module
            case {"kind": "left_out", "module": str(module), "reason": str(reason)}:
                self._leave_out(module, reason)
            case {"kind": "spoilt", "module": str(module), "reason": str(reason)}:
                self._on_spoilt(module, reason)
            case {"kind": "ready"}:
                self._is_ready = True
                self._fork_if_due()
            case {"kind": "fork_failed"}:
                self._on_failure("it could not fork")
            case {"kind": "full"} if not self._is_awaited:
                self._failures = 0
                self._log.emit(schema.StandbysReady(self.session, [each.pid for each in self._client.standbys]))

    def _leave_out(self, module: str, reason: str) -> None:
        if top_of(module) not in map(top_of, self._left_out):  # one line for a package is enough
            self._log.emit(schema.NotPreloaded(module, reason, is_cold=False))
        self._left_out.append(module)

    def _on_spoilt(self, module: str, reason: str) -> None:
        self._end_template()
        if module:
            self._leave_out(module, reason)
            self._start_template()
        else:
            self._log.emit(schema.ColdStart(reason))

    def _on_template_exit(self, pid: int, status: int) -> None:
        if pid == self.session:
            self._client.read_last_messages()
        if pid != self.session:
            return
        if self._loading and status != -signal.SIGKILL:
            self._on_spoilt(self._loading, f"importing it ends the process with status {status}")
        else:
            self._on_failure(f"it ended with status {status}")

    def _on_failure(self, reason: str) -> None:
        self._end_template()
        self._failures += 1
        if self._failures < _MOST_FAILURES:
            self._start_template()
        else:
            self._log.emit(schema.ColdStart(f"the template failed {_MOST_FAILURES} times in a row: {reason}"))


def _why_cold(spec: JobSpec, environment: Mapping[str, str]) -> str | None:
    program, target = spec.program, spec.program.target
    if program.kind == "executable":
        return "--no-python runs a program of its own"
    if program.python != sys.executable:
        return "PYTHON_EXEC names another interpreter"
    is_source = os.path.isfile(target) and not target.endswith(".pyc") and not zipfile.is_zipfile(target)
    if program.kind == "script" and not is_source:
        return f"{target} is not a Python source file"
    if spec.numa_binding and "OMP_NUM_THREADS" not in environment:
        return "torch would size its thread pool before --numa-binding takes effect. Set OMP_NUM_THREADS"
    return None
