"""The key-value store through which nodes agree, and its c10d backend, torch's TCPStore. `etcd.py` has the other."""

import contextlib
import secrets
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Protocol, TypeVar

from ft_supervisor.policy.node_failures import KeepAlive
from ft_supervisor.rendezvous import codec

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_T = TypeVar("_T")
_FOR_EVER = timedelta(days=20)  # the store counts its wait in milliseconds, in 32 bits
_TIME_TO_CONNECT = 10.0
_IDENTITY = "ft/store"


class StoreLost(Exception):
    """The store is gone for good, or cannot be used. The text says why."""


class AccessDenied(StoreLost):
    """The store does not let this node in, with the login and the certificate that it was given."""


class Store(Protocol):
    """Every call blocks, and one connection serves one thread. Values are text in UTF-8."""

    def put(self, key: str, value: bytes) -> None: ...

    def put_if_absent(self, key: str, value: bytes) -> bytes:
        """Return what the key holds afterwards. All agreement between nodes rests on this being atomic."""

    def has(self, key: str) -> bool: ...

    def wait(self, keys: Sequence[str]) -> list[bytes]:
        """Return their values, once all have one."""

    def count(self, key: str) -> int:
        """Return a number that no other caller gets. They start at 1, and may skip."""

    def delete(self, key: str) -> None: ...

    def delete_older(self, key: str, may_go: Callable[[str], bool]) -> None:
        """Delete the keys that were last written before `key` and that may go, if this store knows their order."""

    def keep_alive(self, key: str, keep_alive: KeepAlive) -> bool:
        """Return True if the node may have been away for so long that `delete_older` has taken its keys."""

    def read_keep_alives(self, keys: Sequence[str]) -> list[KeepAlive]: ...

    def publish_status(self, key: str, status: bytes) -> None:
        """Call it before the first `keep_alive`, on the same connection."""

    def read_statuses(self, keys: Sequence[str]) -> list[bytes]:
        """One that cannot be had is empty, or the last that this connection has read."""

    def new_connection(self) -> "Store":
        """Return a connection for another thread."""


def keep_alive_in(value: bytes) -> KeepAlive:
    with contextlib.suppress(ValueError):
        return codec.decode(value, KeepAlive)
    return KeepAlive()  # its count stands still, so the node will be lost


def serve_tcp_store(listener: socket.socket) -> "TCPStore":
    """Return a server, which runs until it is dropped. It takes the socket over. Raise OSError if it cannot start."""
    from torch.distributed import DistError, TCPStore

    host, port = listener.getsockname()[:2]
    try:
        return TCPStore(
            {"0.0.0.0": "127.0.0.1", "::": "localhost"}.get(host, host),
            port,
            is_master=True,
            timeout=timedelta(seconds=30),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    except DistError as error:
        raise OSError(str(error)) from error


def connect_tcp_store(host: str, port: int) -> "TCPStore":
    """Raise OSError at once where nothing listens: torch would retry, and print each failure."""
    with socket.create_connection((host, port), _TIME_TO_CONNECT) as probe:
        address = probe.getpeername()[0]
    from torch.distributed import TCPStore  # which takes seconds, and an endpoint that is wrong is known before

    try:
        client = TCPStore(address, port, timeout=timedelta(seconds=_TIME_TO_CONNECT), wait_for_workers=False)
    except RuntimeError as error:
        raise OSError("what listens there does not answer as a c10d store") from error
    client.set_timeout(_FOR_EVER)
    return client


class C10dStore:
    def __init__(self, host: str, port: int, identity: bytes | None = None) -> None:
        """Raise OSError if the store cannot be reached, and StoreLost if it is not the one with this `identity`."""
        self._address, self._identity = (host, port), identity
        self._connect()

    def put(self, key: str, value: bytes) -> None:
        self._call(lambda: self._client.set(key, value.decode()))

    def put_if_absent(self, key: str, value: bytes) -> bytes:
        return self._call(lambda: bytes(self._client.compare_set(key, "", value.decode())))

    def has(self, key: str) -> bool:
        return self._call(lambda: bool(self._client.check([key])))

    def wait(self, keys: Sequence[str]) -> list[bytes]:
        return self._call(lambda: list(self._client.multi_get(list(keys))))

    def count(self, key: str) -> int:
        return self._call(lambda: int(self._client.add(key, 1)))

    def delete(self, key: str) -> None:
        self._call(lambda: self._client.delete_key(key))

    def delete_older(self, key: str, may_go: Callable[[str], bool]) -> None:
        """This store does not know the order. Its keys go with its process."""

    def keep_alive(self, key: str, keep_alive: KeepAlive) -> bool:
        self.put(key, codec.encode(keep_alive))
        return False

    def read_keep_alives(self, keys: Sequence[str]) -> list[KeepAlive]:
        return list(map(keep_alive_in, self.wait(keys)))

    publish_status, read_statuses = put, wait

    def new_connection(self) -> "C10dStore":
        return C10dStore(*self._address, self._identity)

    def _connect(self) -> None:
        self._client = connect_tcp_store(*self._address)
        try:
            found = self._client.compare_set(_IDENTITY, "", secrets.token_hex(8))
        except RuntimeError as error:
            raise ConnectionError("it has closed the connection") from error
        if self._identity not in (None, found):
            raise StoreLost("it has been restarted, and has forgotten the job")
        self._identity = found

    def _call(self, operation: Callable[[], _T]) -> _T:
        """A broken connection is made again for as long as the store may still be there."""
        while True:
            try:
                return operation()
            except RuntimeError:
                while not self._reconnect():
                    pass

    def _reconnect(self) -> bool:
        try:
            self._connect()
        except TimeoutError:
            return False
        except OSError as error:
            raise StoreLost(error.strerror or str(error)) from None
        return True
