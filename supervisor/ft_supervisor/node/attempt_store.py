"""A fresh TCPStore for each attempt, so that no rank reads a dead peer's address."""

import contextlib

from ft_supervisor import network
from ft_supervisor.errors import BadInput
from ft_supervisor.rendezvous import store

_Store = tuple[int, object]  # its port, and its server unless rank 0 hosts that


class AttemptStores:
    def __init__(self, host: str, port: int, is_hosted_here: bool) -> None:
        """Raise BadInput if the address cannot be listened on. With port 0, each attempt has a free one."""
        self._host, self._port, self._is_hosted_here = host, port, is_hosted_here
        self._in_use: list[_Store] = []
        self._next: _Store | None = None
        try:
            network.listen(host, port).close()
        except (OSError, UnicodeError) as error:
            address, cause = f"{host}:{port}" if port else host, getattr(error, "strerror", error)
            raise BadInput(f"the ranks' store cannot listen on {address}: {cause}") from None

    def next_port(self) -> int:
        """Return the port that `take_fresh` will. Raise OSError if there can be none."""
        self._next = self._next or self._start()
        return self._next[0]

    def take_fresh(self) -> int:
        """Return the port of a store that no rank has used. Raise OSError if there can be none."""
        if self._port:
            self._in_use.clear()
        self._in_use.append(self._next or self._start())
        self._next = None
        return self._in_use[-1][0]

    def prepare_next(self) -> None:
        """Close the earlier stores and open the next, at a moment when no restart waits for it."""
        del self._in_use[:-1]
        if self._is_hosted_here and not self._port and self._next is None:
            with contextlib.suppress(OSError):  # `take_fresh` tries again, and reports it
                self._next = self._start()

    def _start(self) -> _Store:
        # Bound here, because TCPStore by itself listens on every interface, and it asks for no password.
        with network.listen(self._host, self._port) as listener:
            return listener.getsockname()[1], store.serve_tcp_store(listener) if self._is_hosted_here else None
