"""Messages between a rank and its launcher: one JSON object per packet on a Unix socket."""

import json
import os
import socket
import struct
import time
import traceback
from collections.abc import Sequence
from typing import Any

from ft_worker.protocol import env_vars, exceptions, user_code
from ft_worker.protocol.messages import ABOUT_FOLDERS as ABOUT_FOLDERS

SOCKET_VARIABLE = env_vars.SOCKET
ATTEMPT_VARIABLE = "FT_SUPERVISOR_ATTEMPT"
SENDER_VARIABLE = "FT_SUPERVISOR_RANK"  # scripts overwrite RANK, so the launcher's own name for a rank is kept apart
MAX_BYTES = 128 * 1024
BUFFERS_PER_RANK = 7
_MAX_FDS = 250  # the kernel passes 253 at most
_MAX_TEXT = 2000

Message = dict[str, Any]

_ERROR = {"type": str, "text": str, "place": str, "stack": str, "at": float, "exit_code": int, "is_outage": bool}
FROM_STARTUP: dict[str, dict[str, type]] = {
    "list_source": {},
    "check_source": {"path": str, "digest": str, "changed_at": float, "is_code": bool, "is_own": bool},
    "source_unseen": {},  # the rank runs without our start-up code
    "name_process": {"program": str},
}
# What a rank may say, besides `attempt` and `rank`, which every message carries.
FROM_RANK: dict[str, dict[str, type]] = {
    **ABOUT_FOLDERS,
    **FROM_STARTUP,
    "attach": {},
    "error": _ERROR,  # has left `Run`, and the script may yet catch it
    "uncaught": _ERROR,
    "probe": {},  # its connection stays open
    "is_rank": {"number": int, "group": str},  # which names its process group, if it has joined one
    "reaped": {"child": int, "status": int},
    "imported": {"module": str, "changes": dict},
    "needs_fresh_import": {"module": str, "reason": str, "changes": dict},
    "stop": {"signal": int},
    "no_restart": {"reason": str},
    "unfit": {"reason": str},  # its node must leave the job
    "began": {"folder": str},
    "resumed": {"step": int, "origin": str, "path": str},
    "saved": {"step": int, "path": str, "seconds": float},
    "warning": {"text": str},
    "notice": {"text": str},  # a warning that is given once in a job
    "injected": {"name": str, "step": int, "path": str, "problem": str},
    "offer_rescue": {},  # its connection stays open
}


def send(connection: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    socket.send_fds(connection, [json.dumps(message).encode()], fds)


def receive(connection: socket.socket) -> tuple[Message, list[int]]:
    """Return the next message and its descriptors. Raise EOFError at the end, and ValueError for nonsense."""
    try:
        data, fds, _, _ = socket.recv_fds(connection, MAX_BYTES, _MAX_FDS)
    except ConnectionError as error:
        raise EOFError from error
    try:
        if not data:
            raise EOFError
        try:
            message = json.loads(data)
        except (ValueError, RecursionError):
            raise ValueError("it is not JSON") from None
        if not isinstance(message, dict) or not isinstance(message.get("kind"), str):
            raise ValueError("it is not an object with a kind")
    except (EOFError, ValueError):
        for fd in fds:
            socket.close(fd)
        raise
    return message, fds


def file_of(content: bytes) -> int:
    """Return the descriptor of a file in memory, for what is too large for a message. The caller closes it."""
    fd = os.memfd_create("ft-content")
    os.pwrite(fd, content, 0)
    return fd


def peer_of(connection: socket.socket) -> int:
    """Return the pid at the other end."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return int(struct.unpack("3i", credentials)[0])


def checked_fields(message: Message) -> Message:
    """Return the fields that a rank's message of this kind must have, or raise ValueError."""
    fields = FROM_RANK.get(message["kind"])
    if fields is None:
        raise ValueError(f"its kind {message['kind'][:40]!r} is unknown")
    for name, kind in {"attempt": int, "rank": int, **fields}.items():
        if type(message.get(name)) is not kind:
            raise ValueError(f"its {name} is not a {kind.__name__}")
    return {name: message[name] for name in fields}


def error_fields(error: BaseException, exit_code: int = 1) -> Message:
    """Describe an exception that is about to end this rank with `exit_code`."""
    frames = traceback.extract_tb(error.__traceback__)
    return {
        "type": type(error).__name__,
        "text": str(error)[:_MAX_TEXT],
        "place": user_code.place_in([(each.filename, each.lineno or 0, each.name) for each in frames])[-_MAX_TEXT:],
        "stack": "".join(frames.format())[-2 * _MAX_TEXT :],
        "at": time.monotonic(),
        "exit_code": exit_code,
        "is_outage": exceptions.is_outage(error),
    }


def exit_code_of(error: BaseException) -> int:
    """Return the code that Python exits with when `error` goes uncaught."""
    if not isinstance(error, SystemExit):
        return 1
    return error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)
