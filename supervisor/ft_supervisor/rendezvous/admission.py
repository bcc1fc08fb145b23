"""The record that a job has finished, for a node that comes too late to hear it. By then the store may be gone.

It is the job's `CommandDigest`, in the log folder and in the store, from the job's end to the first attempt
of the next with
that id. A node that finds it cannot tell whether it is late, or the first of the same command run again on purpose.
"""

import contextlib
import os
import secrets
import zlib
from collections.abc import Mapping

from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.rendezvous import codec
from ft_supervisor.rendezvous.command_fingerprint import CommandDigest, CommandFingerprint
from ft_supervisor.rendezvous.handler import RendezvousClosed
from ft_supervisor.rendezvous.store import Store
from ft_worker.protocol import exit_codes


class FinishRecord:
    def __init__(self, spec: JobSpec, command: CommandFingerprint, prefix: str) -> None:
        assert spec.rendezvous is not None
        self._checks_command, place = spec.rendezvous.checks_command, ascii((spec.rendezvous.name, prefix, spec.role))
        folder, name = spec.logs.folder, f"finished-{zlib.crc32(place.encode()):08x}"
        if spec.is_run_id_new and os.path.basename(folder) == spec.run_id:  # which a late node cannot know
            folder, name = os.path.dirname(folder), f".{name}"
        self._path, self._key = os.path.join(folder, name), f"{prefix}finished/{spec.role!a}"
        self._command = command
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

    def write(self, store: Store, token: str) -> None:
        data, temporary = codec.encode(self._command.mark(token)), f"{self._path}.{os.urandom(4).hex()}"
        with contextlib.suppress(OSError):
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(data)
            os.replace(temporary, self._path)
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

    def _matches(self, mark: CommandDigest | None) -> bool:
        if mark is not None and mark.salt not in self._is_own:
            self._is_own[mark.salt] = not (self._checks_command and self._command.difference(mark))
        return mark is not None and self._is_own[mark.salt]


def _decoded(data: bytes) -> CommandDigest | None:
    with contextlib.suppress(ValueError):
        return codec.decode(data, CommandDigest)
    return None


# Whether this node belongs to the job at its endpoint: it may have come to run another, or after the end.
#
# The methods that take a store wait for it, so they are for a thread.


class Admission:
    def __init__(self, spec: JobSpec, environment: Mapping[str, str], prefix: str) -> None:
        assert spec.rendezvous is not None
        self._rendezvous, self._prefix = spec.rendezvous, f"{prefix}command/{spec.role!a}/"
        self.command = CommandFingerprint(
            spec.program, spec.rendezvous.max_nodes, spec.rendezvous.own_number, environment
        )
        self.record = FinishRecord(spec, self.command, prefix)
        self._is_a_pod = "KUBERNETES_SERVICE_HOST" in environment

    def as_host(self) -> tuple[str, bytes]:
        """Return a key and its value, by which the store is for its host's job, whichever node is ready first."""
        return f"{self._prefix}host", codec.encode(self.command.mark(secrets.token_hex(6)))

    def refusal(self, store: Store, token: str) -> RendezvousClosed | None:
        """The first node of a role to ask about a job says what all of that role run. `token` is the job's."""
        mine = codec.encode(self.command.mark(token))
        is_hosted = store.has(f"{self._prefix}host")
        theirs = (
            store.wait([f"{self._prefix}host"])[0] if is_hosted else store.put_if_absent(self._prefix + token, mine)
        )
        if theirs == mine or not self._rendezvous.checks_command:
            return None
        if (difference := self.command.difference(codec.decode(theirs, CommandDigest))) is None:
            return None
        port = "--master-port" if self._rendezvous.backend == "static" else "port in --rdzv-endpoint"
        own = f"--rdzv-id, and its own {port}" if is_hosted else "--rdzv-id"
        return RendezvousClosed(
            exit_codes.BAD_INPUT,
            f"another job is running at {self._rendezvous.name}: it has {difference}. Give this job its own {own}. "
            "If this node is one of that job's, add --rdzv-conf check_command=0.",
        )

    def late(self) -> RendezvousClosed | None:
        """Return how this node ends, if it is known to have come too late."""
        if self.record.is_new:
            return RendezvousClosed(exit_codes.FINISHED, "the job has finished without this node.")
        if self._rendezvous.runs_once and self.record.exists:
            again = "To run it again, give it another id"
            return RendezvousClosed(
                exit_codes.FINISHED, f"the job has finished already (--rdzv-conf run_once). {again}."
            )
        return None

    def after_waiting(self, problem: str, hosts_store: bool) -> RendezvousClosed | None:
        """Return how this node ends, if it has waited in vain because it is late.

        Only a controller starts the first node late, or one of a job with no id. People do that on purpose.
        """
        may_be_late = self._is_a_pod or (self._rendezvous.key != "none" and not hosts_store)
        if may_be_late and self.record.exists:
            return RendezvousClosed(
                exit_codes.FINISHED, f"the job has finished already, and has not begun again: {problem}"
            )
        return self.late()
