"""Messages between a rank and its launcher: one JSON object per packet on a Unix socket."""

import json
import socket
import time
import traceback
from collections.abc import Sequence
from typing import Any

SOCKET_VARIABLE = "FT_SUPERVISOR_SOCKET"
ATTEMPT_VARIABLE = "FT_SUPERVISOR_ATTEMPT"
SENDER_VARIABLE = "FT_SUPERVISOR_RANK"  # scripts overwrite RANK, so the launcher's own name for a rank is kept apart
MAX_BYTES = 128 * 1024
BUFFERS_PER_RANK = 7
_MAX_FDS = 250  # the kernel passes 253 at most
_MAX_TEXT = 2000

Message = dict[str, Any]

# What a rank may say, besides `attempt` and `rank`, which every message carries.
FROM_RANK: dict[str, dict[str, type]] = {
    "attach": {},
    "lock": {"folder": str},
    "error": {"type": str, "text": str, "place": str, "stack": str, "at": float, "exit_code": int},
    "imported": {"module": str, "changes": dict},
    "needs_fresh_import": {"module": str, "reason": str, "changes": dict},
    "stop": {"signal": int},
    "no_restart": {"reason": str},
    "began": {"folder": str},
    "resumed": {"step": int, "origin": str, "path": str},
    "saved": {"step": int, "path": str, "seconds": float},
    "warning": {"text": str},
    "notice": {"text": str},  # a warning that is given once in a job
    "memory_settings": {},
    "buffers": {"folder": str, "owner": int},
    "release": {"folder": str},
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
    own = [frame for frame in frames if "-packages/" not in frame.filename and "/ft_worker/" not in frame.filename]
    last = (own or frames)[-1:]
    return {
        "type": type(error).__name__,
        "text": str(error)[:_MAX_TEXT],
        "place": "".join(f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in last)[-_MAX_TEXT:],
        "stack": "".join(frames.format())[-2 * _MAX_TEXT :],
        "at": time.monotonic(),
        "exit_code": exit_code,
    }


def exit_code_of(error: BaseException) -> int:
    """Return the code that Python exits with when `error` goes uncaught."""
    if not isinstance(error, SystemExit):
        return 1
    return error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)
