"""One request and one answer on a launcher's control socket.

An answer comes in a file in memory, so that however many ranks it lists, the launcher never waits for a reader.
"""

import json
import os
import socket
import struct

from ft_worker.protocol import ipc
from ft_worker.protocol.ipc import Message


def answer(connection: socket.socket, content: Message) -> None:
    with open(os.memfd_create("ft-answer"), "w") as file:
        json.dump(content, file)
        file.seek(0)
        ipc.send(connection, {"kind": "answer"}, [file.fileno()])


def receive_answer(connection: socket.socket) -> Message:
    """Raise EOFError if the launcher hangs up."""
    _, (fd,) = ipc.receive(connection)
    with open(fd) as file:
        return dict(json.load(file))


def is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return bool(struct.unpack("3i", credentials)[1] == os.geteuid())
