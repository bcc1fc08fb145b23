"""A fresh TCPStore for each attempt, so that no rank reads a dead peer's address."""

from dataclasses import dataclass
from typing import Any

from ft_supervisor import network
from ft_supervisor.errors import BadInput
from ft_supervisor.rendezvous import store


@dataclass
class _Store:
    port: int
    server: Any  # None where rank 0 hosts the store


class AttemptStores:
    def __init__(self, host: str, port: int, is_hosted_here: bool) -> None:
        """Raise BadInput if the address cannot be listened on. With port 0, each attempt has a free one."""
        self._host, self._port, self._is_hosted_here = host, port, is_hosted_here
        self._in_use: list[_Store] = []
        self._next: _Store | None = None
        try:
            network.listen(host, port).close()
        except (OSError, UnicodeError) as error:
            address = f"{host}:{port}" if port else host
            raise BadInput(
                f"the ranks' store cannot listen on {address}: {getattr(error, 'strerror', error)}"
            ) from None

    def offer(self) -> int:
        """Return the port that `fresh` will. Raise OSError if there can be none."""
        self._next = self._next or self._start()
        return self._next.port

    def take_fresh(self) -> int:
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
        # Bound here, because TCPStore by itself listens on every interface, and it asks for no password.
        with network.listen(self._host, self._port) as listener:
            return _Store(listener.getsockname()[1], store.serve_tcp_store(listener) if self._is_hosted_here else None)
