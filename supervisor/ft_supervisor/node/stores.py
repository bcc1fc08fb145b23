"""A fresh TCPStore for each attempt, so that no rank reads a dead peer's address."""

import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ft_supervisor.config.values import BadInput


@dataclass
class _Store:
    port: int
    server: Any  # None where rank 0 hosts the store


class Stores:
    def __init__(self, host: str, port: int, is_hosted_here: bool) -> None:
        """Raise BadInput if the address cannot be listened on. With port 0, each attempt has a free one."""
        self._host, self._port, self._is_hosted_here = host, port, is_hosted_here
        self._in_use: list[_Store] = []
        self._next: _Store | None = None
        try:
            self._listen().close()
        except (OSError, UnicodeError) as error:
            address = f"{host}:{port}" if port else host
            raise BadInput(
                f"the ranks' store cannot listen on {address}: {getattr(error, 'strerror', error)}"
            ) from None

    def fresh(self) -> int:
        """Return the port of a store that no rank has used. Raise OSError if there can be none."""
        if self._port:
            self._in_use.clear()
        self._in_use.append(self._next or self._start())
        self._next = None
        return self._in_use[-1].port

    def tidy(self) -> None:
        """Close the earlier stores and open the next, at a moment when no restart waits for it."""
        del self._in_use[:-1]
        if self._is_hosted_here and not self._port and self._next is None:
            try:
                self._next = self._start()
            except OSError:
                return  # `fresh` tries again, and reports it

    def _start(self) -> _Store:
        from torch.distributed import DistError, TCPStore

        # Bound here, because TCPStore by itself listens on every interface, and it asks for no password.
        with self._listen() as listener:
            host, port = listener.getsockname()[:2]
            if not self._is_hosted_here:
                return _Store(port, None)
            try:
                server = TCPStore(
                    host,
                    port,
                    is_master=True,
                    timeout=timedelta(seconds=30),
                    wait_for_workers=False,
                    master_listen_fd=listener.detach(),
                )
            except DistError as error:
                raise OSError(str(error)) from error
            return _Store(port, server)

    def _listen(self) -> socket.socket:
        found = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        return socket.create_server(address[:2], family=family, backlog=socket.SOMAXCONN)
