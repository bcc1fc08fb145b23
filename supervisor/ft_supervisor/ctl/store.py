"""`ftctl store`: runs the rendezvous store in a process of its own, so that a job can lose any node."""

import os
import signal
import sys

from ft_supervisor import network
from ft_supervisor.config import command_line, values
from ft_supervisor.config.rendezvous import PORTS
from ft_supervisor.errors import BadInput
from ft_supervisor.processes import file_limit
from ft_supervisor.rendezvous import store

_STOPS = {signal.SIGTERM, signal.SIGINT}


def serve(endpoint: str) -> int:
    found = command_line.read(values.endpoints, endpoint, "the endpoint")
    if len(found) != 1:
        raise BadInput("a store has one endpoint")
    ((host, port),) = found
    address = host.strip("[]")
    if not network.is_own(address):
        raise BadInput(f"{host} is not a name or an address of this machine")
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # before the store's threads, which inherit that
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or each lost node prints C++ frames
    file_limit.raise_own()
    port = PORTS["c10d"] if port is None else port
    listener = network.listen_or_refuse(network.interface_for(address), port, f"cannot listen on {endpoint}")
    server = store.serve_tcp_store(listener)
    flags = f"--rdzv-backend c10d --rdzv-endpoint {host}:{server.port} --rdzv-id NAME"
    print(f"ftctl: the store is up. Start each node with {flags}", file=sys.stderr, flush=True)
    signal.sigwait(_STOPS)
    return 0
