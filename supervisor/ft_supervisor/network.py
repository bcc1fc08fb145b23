"""Where a node listens, and by which address the others reach it."""

import contextlib
import ipaddress
import os
import socket

from ft_supervisor.errors import BadInput


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket. An empty `host` means every interface."""
    is_dual = not host and socket.has_dualstack_ipv6()
    family, address = _resolve(host) if host else (socket.AF_INET6 if is_dual else socket.AF_INET, "")
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual)


def listen_or_refuse(host: str, port: int, refusal: str, advice: str = "") -> socket.socket:
    try:
        return listen(host, port)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        raise BadInput(f"{refusal}: {os.strerror(number) if number > 0 else 'no such address'}{advice}") from None


def interface_for(address: str) -> str:
    """Return what to listen on, to be reached by `address`. A name may mean another address to others than here."""
    return address if address == "localhost" or (is_ip_address(address) and is_own(address)) else ""


def is_own(host: str) -> bool:
    if host == socket.gethostname():
        return True
    with contextlib.suppress(OSError, UnicodeError):
        family, address = _resolve(host)
        with socket.socket(family) as probe:
            probe.bind((address, 0))
        return True
    return False


def is_loopback(host: str) -> bool:
    return host == "localhost" or (is_ip_address(host) and ipaddress.ip_address(host).is_loopback)


def address_towards(host: str, port: int) -> str:
    """Return the address of this node by which it reaches `host`. It sends nothing."""
    family, address = _resolve(host)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))
        own: str = probe.getsockname()[0]
    # Debian gives a machine's own name a loopback address, and the other nodes know a better one.
    return host if is_loopback(own) and not is_loopback(host) else own


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    if is_ip_address(host):
        return socket.AF_INET6 if ":" in host else socket.AF_INET, host
    found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, str(address[0])


def is_ip_address(value: str) -> bool:
    try:
        ipaddress.ip_address(value)
    except ValueError:
        return False
    return True
