"""Makes the first connection to a job's store, which this node may have to host."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ft_supervisor import network
from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.config.rendezvous import RendezvousSettings
from ft_supervisor.events import console
from ft_supervisor.events.redaction import Redactor
from ft_supervisor.processes.loop import in_background
from ft_supervisor.rendezvous import etcd
from ft_supervisor.rendezvous.admission import Admission
from ft_supervisor.rendezvous.handler import RendezvousClosed
from ft_supervisor.rendezvous.store import AccessDenied, C10dStore, Store, StoreLost, serve_tcp_store
from ft_worker.protocol import exit_codes

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_LONGEST_PAUSE = 0.5
_TELL_USER_AFTER = 10.0


class StoreConnector:
    def __init__(self, settings: RendezvousSettings) -> None:
        self.settings = settings
        self.prefix = f"{settings.etcd.prefix}/ft/{settings.key!a}/"
        self.store: Store | None = None
        self.address = ""  # of this node
        self.run_id = ""
        self.admission: Admission | None = None
        self.redactor = Redactor()  # for all that goes into the store
        self._server: TCPStore | None = None
        self._problem = "it has not answered"
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or a lost store prints pages of C++ frames

    @classmethod
    def for_job(cls, spec: JobSpec, environment: Mapping[str, str]) -> "StoreConnector":
        assert spec.rendezvous is not None
        connector = cls(spec.rendezvous)
        connector.admission = Admission(spec, environment, connector.prefix)
        connector.redactor = Redactor.for_job(spec, environment)
        return connector

    @property
    def hosts_store(self) -> bool:
        return self._server is not None

    def connect(self, run_id: str, is_stopped_within: Callable[[float], object]) -> None:
        """Raise RendezvousClosed if the store cannot be reached, the job has finished, or a stop comes first.

        `run_id` becomes the job's unless another node was first.
        """
        if self.store is not None:
            return None
        settings = self.settings
        # The store's host may start last. etcd should be there already.
        is_etcd = settings.backend == "etcd"
        timeout = min(settings.store_timeout, settings.join_timeout) if is_etcd else settings.join_timeout
        began, has_said, problem = time.monotonic(), False, f"cannot reach the store at {settings.name}"
        # Even a bug is raised from here, since there may be no event loop yet.
        trying = in_background("connect", lambda: self._keep_trying(run_id), catches=(Exception,))
        while not trying.done() and (waited := time.monotonic() - began) <= timeout:
            if waited > _TELL_USER_AFTER and not has_said:
                has_said = True
                may_host = settings.is_host is None and not self.hosts_store
                advice = " If that address leads to this node, add --rdzv-conf is_host=1." * may_host
                waiting = f"Trying for {timeout:g} s (--rdzv-conf join_timeout)."
                console.say(f"{problem} yet: {self._problem}. {waiting}{advice}")
            if is_stopped_within(0.01):
                raise RendezvousClosed(exit_codes.STOPPED, "")
        if not trying.done():
            problem += f" in {timeout:g} s: {self._problem}."
        elif isinstance(error := trying.exception(), AccessDenied):
            raise RendezvousClosed(exit_codes.BAD_INPUT, f"cannot use the store at {settings.name}: {error}.")
        elif isinstance(error, StoreLost):
            problem += f": {error}."
        else:
            return trying.result()
        # etcd outlives its jobs, so its silence does not show that a job has finished.
        late = self.admission and not is_etcd and self.admission.exit_after_waiting(problem, self.hosts_store)
        raise late or RendezvousClosed(exit_codes.STOPPED, problem)

    def _keep_trying(self, run_id: str) -> None:
        pause = 0.02
        while self.store is None:
            if self.admission and (late := self.admission.exit_if_late()):
                raise late
            try:
                self._try(run_id)
            except (OSError, UnicodeError) as error:
                self._problem = getattr(error, "strerror", None) or str(error)
                time.sleep(pause := min(1.2 * pause, _LONGEST_PAUSE))

    def _try(self, run_id: str) -> None:
        settings, (host, port) = self.settings, self.settings.endpoints[0]
        admission = self.admission
        if not self.hosts_store and (settings.is_host or (settings.is_host is None and network.is_own(host))):
            is_narrow = not network.is_loopback(host) or network.is_loopback(settings.local_address or host)
            with contextlib.suppress(OSError):  # another launcher on this machine hosts it, or `ftctl store`
                listener = network.listen(network.interface_for(host) if is_narrow else "", port)
                if admission:
                    admission.command.address = settings.local_address or host
                claim = admission and admission.host_claim()  # first, so that no other node can look before it is there
                self._server = serve_tcp_store(listener)
                if claim:
                    self._server.set(*claim)
        self.address = settings.local_address or (host if self.hosts_store else self._own_address())
        store: Store
        if settings.backend == "etcd":
            store = etcd.connect(settings, self.prefix, self.address)
        else:  # the host reaches its own store on loopback, since a pod's name may not resolve before it is ready
            is_anywhere = self.hosts_store and not network.interface_for(host)
            store = C10dStore("127.0.0.1" if is_anywhere else host, port)
        if admission:
            admission.command.address = self.address
        self.run_id = store.put_if_absent(f"{self.prefix}run", run_id.encode()).decode(errors="replace")
        self.store = store

    def _own_address(self) -> str:
        for endpoint in self.settings.endpoints[:-1]:
            with contextlib.suppress(OSError):
                return network.address_towards(*endpoint)
        return network.address_towards(*self.settings.endpoints[-1])
