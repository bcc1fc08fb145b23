"""Values that are the same for all ranks of a run, such as the time after which Hydra names its output folder.

The first rank to propose a value for a name decides it: on all nodes, in all attempts, and in the launches that go on
with this one.
"""

import contextlib
import json
import socket
from pathlib import Path

import msgspec

from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.ranks.message_server import Request
from ft_supervisor.rendezvous.handler import RendezvousHandler
from ft_worker.checkpoint import disk
from ft_worker.protocol import files, ipc

_PREFIX = "agreed "  # among the job's shared values


class AgreedValues:
    def __init__(self, spec: JobSpec, rdzv: RendezvousHandler) -> None:
        self._rdzv, self._file = rdzv, Path(spec.run_folder, files.AGREED)
        self._stored: dict[str, str] = {}
        self._waiting: list[tuple[str, socket.socket]] = []
        if spec.asks_to_resume:
            with contextlib.suppress(OSError):
                self._stored = disk.retry(self._file, self._read)
        rdzv.listeners.append(lambda *_: self._answer())

    def share_stored(self) -> None:
        """Call it on joining the job, before any rank proposes. Other nodes may not have the file."""
        if self._stored.keys() - self._rdzv.job_state.shared_values.keys():
            self._rdzv.share_values(self._stored)

    def propose(self, name: str, value: str, request: Request) -> None:
        """Reply once the name has a value."""
        self._waiting.append((key := _PREFIX + name, request.keep_connection()))
        if key not in self._rdzv.job_state.shared_values:
            self._rdzv.share_values({key: value})
        self._answer()

    def _answer(self) -> None:
        shared = self._rdzv.job_state.shared_values
        for key, connection in [each for each in self._waiting if each[0] in shared]:
            self._waiting.remove((key, connection))
            if self._stored.get(key) != shared[key]:
                self._stored |= {name: value for name, value in shared.items() if name.startswith(_PREFIX)}
                with contextlib.suppress(OSError):  # the launcher says so if the run's folder cannot be written
                    files.write_atomically(self._file, json.dumps(self._stored), make_folder=True)
            with connection, contextlib.suppress(ConnectionError):
                ipc.send_reply(connection, {"value": shared[key]})

    def _read(self) -> dict[str, str]:
        with disk.suppress_answers(msgspec.DecodeError):
            return msgspec.json.decode(self._file.read_bytes(), type=dict[str, str])
        return {}
