"""Carries statuses from launcher to launcher, for a store in which each write would stay.

A launcher answers only those who send its token, which they can know only from the store. Each question has a
connection of its own, so there is nothing to repair when a node goes.
"""

import asyncio
import contextlib
import hmac
import secrets
import socket
from collections.abc import Sequence
from typing import NamedTuple

from ft_supervisor import network
from ft_supervisor.processes.loop import in_background
from ft_supervisor.rendezvous import codec

_TIMEOUT = 2.0  # long enough for TCP to send a lost first packet again
_MAX_STATUS = 16 << 20
_FAILURES = (OSError, EOFError, ValueError, OverflowError, asyncio.LimitOverrunError, asyncio.TimeoutError)


class Endpoint(NamedTuple):
    address: str
    port: int
    token: str


class StatusPort:
    def __init__(self, address: str) -> None:
        """Answer on a thread, for as long as the launcher lives. Raise OSError if it cannot listen."""
        self.status = b""  # one line
        listener = network.listen(network.interface_for(address), 0)
        self.endpoint = Endpoint(address, listener.getsockname()[1], secrets.token_hex(16))
        in_background("status-port", lambda: asyncio.run(self._serve(listener)))

    async def _serve(self, listener: socket.socket) -> None:
        await (await asyncio.start_server(self._answer, sock=listener)).serve_forever()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        token = self.endpoint.token.encode()
        with contextlib.closing(writer), contextlib.suppress(*_FAILURES):
            if hmac.compare_digest(await asyncio.wait_for(reader.readexactly(len(token)), _TIMEOUT), token):
                writer.write(self.status + b"\n")


def ask_each(endpoints: Sequence[bytes]) -> list[bytes]:
    """Return the status at each encoded `Endpoint`, or nothing for one that does not answer in time."""

    async def ask_in_time(endpoint: bytes) -> bytes:
        with contextlib.suppress(*_FAILURES):
            return await asyncio.wait_for(_ask(endpoint), _TIMEOUT)
        return b""

    async def ask_all() -> list[bytes]:
        return await asyncio.gather(*map(ask_in_time, endpoints))

    return asyncio.run(ask_all())


async def _ask(encoded: bytes) -> bytes:
    endpoint = codec.decode(encoded, Endpoint)
    reader, writer = await asyncio.open_connection(endpoint.address, endpoint.port, limit=_MAX_STATUS)
    with contextlib.closing(writer):
        writer.write(endpoint.token.encode())
        status = await reader.readuntil()
        await reader.read(1)  # the side that closes first keeps the port for a minute, and the leader has too few
        return status
