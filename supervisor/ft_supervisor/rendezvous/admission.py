"""Whether this node belongs to the job at its endpoint: it may have come to run another command, or after the end.

The methods that take a store wait for it, so they must not run in the event loop.
"""

import contextlib
import os
import secrets
from collections.abc import Mapping

from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.rendezvous import codec
from ft_supervisor.rendezvous.command_fingerprint import CommandDigest, CommandFingerprint
from ft_supervisor.rendezvous.handler import RendezvousClosed
from ft_supervisor.rendezvous.store import Store
from ft_worker.protocol import exit_codes, files


class FinishRecord:
    """The record that a job has finished, for a node that comes too late to learn it. The store may be gone by then.

    It is the job's `CommandDigest`, kept in the log folder and in the store until the next job with that id starts an
    attempt. A node that finds it may be late, or the first node of the same command run again on purpose.
    """

    def __init__(self, spec: JobSpec, command: CommandFingerprint, prefix: str) -> None:
        assert spec.rendezvous is not None
        folder, name = spec.logs.folder, f"finished-{files.digest((spec.rendezvous.name, prefix, spec.role))}"
        if spec.is_run_id_new and os.path.basename(folder) == spec.run_id:  # which a late node cannot know
            folder, name = os.path.dirname(folder), f".{name}"
        self._path, self._key = os.path.join(folder, name), f"{prefix}finished/{spec.role!a}"
        self._command, self._checks_command = command, spec.rendezvous.checks_command
        self._at_launch = self._read()
        self._in_store: CommandDigest | None = None
        self._is_own: dict[str, bool] = {}  # by salt

    @property
    def is_new(self) -> bool:
        """Say whether this node's job has finished since this node was launched."""
        found = self._read()
        return found is not None and found.salt != (self._at_launch and self._at_launch.salt) and self._matches(found)

    @property
    def exists(self) -> bool:
        return self._matches(self._read()) or self._matches(self._in_store)

    def fetch(self, store: Store) -> None:
        if store.has(self._key):
            self._in_store = _decoded(store.wait([self._key])[0])

    def write(self, store: Store, job_id: str) -> None:
        data = codec.encode(self._command.digest(job_id))
        with contextlib.suppress(OSError):  # a late node then waits for its join timeout, and says so
            files.write_atomically(self._path, data)
        store.put(self._key, data)

    def clear(self, store: Store) -> None:
        self._in_store = None
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        store.put(self._key, b"null")  # a node that has just seen the key would wait for ever for a deleted one

    def _read(self) -> CommandDigest | None:
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            return _decoded(file.read(1 << 16))
        return None

    def _matches(self, digest: CommandDigest | None) -> bool:
        if digest is not None and digest.salt not in self._is_own:
            self._is_own[digest.salt] = not (self._checks_command and self._command.difference(digest))
        return digest is not None and self._is_own[digest.salt]


def _decoded(data: bytes) -> CommandDigest | None:
    with contextlib.suppress(ValueError):
        return codec.decode(data, CommandDigest)
    return None


class Admission:
    def __init__(self, spec: JobSpec, environment: Mapping[str, str], prefix: str) -> None:
        settings = spec.rendezvous
        assert settings is not None
        self._settings, self._prefix = settings, f"{prefix}command/{spec.role!a}/"
        self.command = CommandFingerprint(spec.program, settings.max_nodes, settings.own_number, environment)
        self.record = FinishRecord(spec, self.command, prefix)
        self._is_a_pod = "KUBERNETES_SERVICE_HOST" in environment

    def host_claim(self) -> tuple[str, str]:
        """Return a key and its value, which reserve the store for its host's job, whichever node is ready first."""
        return f"{self._prefix}host", codec.encode(self.command.digest(secrets.token_hex(6))).decode()

    def refusal(self, store: Store, job_id: str) -> RendezvousClosed | None:
        """Return why this node may not join. The first node of a role to ask sets the command for all of that role."""
        mine = codec.encode(self.command.digest(job_id))
        is_hosted = store.has(claim := f"{self._prefix}host")
        theirs = store.wait([claim])[0] if is_hosted else store.put_if_absent(self._prefix + job_id, mine)
        if theirs == mine or not self._settings.checks_command:
            return None
        if (difference := self.command.difference(codec.decode(theirs, CommandDigest))) is None:
            return None
        port = "--master-port" if self._settings.backend == "static" else "port in --rdzv-endpoint"
        own = f"--rdzv-id, and its own {port}" if is_hosted else "--rdzv-id"
        return RendezvousClosed(
            exit_codes.BAD_INPUT,
            f"another job is running at {self._settings.name}: it has {difference}. Give this job its own {own}. "
            "If this node is one of that job's, add --rdzv-conf check_command=0.",
        )

    def exit_if_late(self) -> RendezvousClosed | None:
        """Return how this node ends, if it is known to have come too late."""
        if self.record.is_new:
            return _finished("without this node.")
        if self._settings.runs_once and self.record.exists:
            return _finished("already (--rdzv-conf run_once). To run it again, give it another id.")
        return None

    def exit_after_waiting(self, problem: str, hosts_store: bool) -> RendezvousClosed | None:
        """Return how this node ends, if it has waited in vain because it is late.

        Outside Kubernetes, a store's host or a job with no id is only started again on purpose, and so is never late.
        """
        may_be_late = self._is_a_pod or (self._settings.key != "none" and not hosts_store)
        if may_be_late and self.record.exists:
            return _finished(f"already, and has not begun again: {problem}")
        return self.exit_if_late()


def _finished(how: str) -> RendezvousClosed:
    return RendezvousClosed(exit_codes.FINISHED, f"the job has finished {how}")
