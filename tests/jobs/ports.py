"""Ports for a process that will listen later."""

import contextlib
import secrets
import socket


def free_ports(count):
    """From below the ephemeral ports, so that the kernel gives none of them to another test meanwhile."""
    ports = set()
    while len(ports) < count:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", 10000 + secrets.randbelow(10000))) as held,
        ):
            ports.add(held.getsockname()[1])
    return list(ports)
