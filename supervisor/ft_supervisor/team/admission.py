"""Whether this node belongs to the job at its endpoint: it may have come to run another, or after the end.

The methods that take a store wait for it, so they are for a thread.
"""

import secrets
from collections.abc import Mapping

from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.team import wire
from ft_supervisor.team.command import Command, Mark
from ft_supervisor.team.finish_record import FinishRecord
from ft_supervisor.team.store import Store
from ft_supervisor.team.team import Parted
from ft_worker.protocol import exit_codes


class Admission:
    def __init__(self, spec: JobSpec, environment: Mapping[str, str], prefix: str) -> None:
        assert spec.rendezvous is not None
        self._rendezvous, self._prefix = spec.rendezvous, f"{prefix}command/{spec.role!a}/"
        self.command = Command(spec.program, spec.rendezvous.most, spec.rendezvous.own_number, environment)
        self.record = FinishRecord(spec, self.command, prefix)
        self._is_a_pod = "KUBERNETES_SERVICE_HOST" in environment

    def as_host(self) -> tuple[str, bytes]:
        """Return a key and its value, by which the store is for its host's job, whichever node is ready first."""
        return f"{self._prefix}host", wire.encode(self.command.mark(secrets.token_hex(6)))

    def refusal(self, store: Store, token: str) -> Parted | None:
        """The first node of a role to ask about a job says what all of that role run. `token` is the job's."""
        mine = wire.encode(self.command.mark(token))
        is_hosted = store.has(f"{self._prefix}host")
        theirs = (
            store.wait([f"{self._prefix}host"])[0] if is_hosted else store.put_if_absent(self._prefix + token, mine)
        )
        if theirs == mine or not self._rendezvous.checks_command:
            return None
        if (difference := self.command.difference(wire.decode(theirs, Mark))) is None:
            return None
        port = "--master-port" if self._rendezvous.backend == "static" else "port in --rdzv-endpoint"
        own = f"--rdzv-id, and its own {port}" if is_hosted else "--rdzv-id"
        return Parted(
            exit_codes.BAD_INPUT,
            f"another job is running at {self._rendezvous.name}: it has {difference}. Give this job its own {own}. "
            "If this node is one of that job's, add --rdzv-conf check_command=0.",
        )

    def late(self) -> Parted | None:
        """Return how this node ends, if it is known to have come too late."""
        if self.record.is_new:
            return Parted(exit_codes.FINISHED, "the job has finished without this node.")
        if self._rendezvous.runs_once and self.record.exists:
            again = "To run it again, give it another id"
            return Parted(exit_codes.FINISHED, f"the job has finished already (--rdzv-conf run_once). {again}.")
        return None

    def after_waiting(self, problem: str, hosts_store: bool) -> Parted | None:
        """Return how this node ends, if it has waited in vain because it is late.

        Only a controller starts the first node late, or one of a job with no id. People do that on purpose.
        """
        may_be_late = self._is_a_pod or (self._rendezvous.key != "none" and not hosts_store)
        if may_be_late and self.record.exists:
            return Parted(exit_codes.FINISHED, f"the job has finished already, and has not begun again: {problem}")
        return self.late()
