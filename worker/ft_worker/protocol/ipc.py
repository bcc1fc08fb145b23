"""Sends and receives JSON objects and file descriptors on a Unix socket, one object in each packet."""

import json
import os
import socket
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ft_worker.protocol.messages import Reply

MAX_BYTES = 128 * 1024
_MAX_FDS = 250  # the kernel passes 253 at most


class Credentials(NamedTuple):
    pid: int
    uid: int
    gid: int


def send(connection: socket.socket, message: Mapping[str, object], fds: Sequence[int] = ()) -> None:
    socket.send_fds(connection, [json.dumps(message).encode()], fds)


def send_reply(connection: socket.socket, reply: Reply | None = None, fds: Sequence[int] = ()) -> None:
    send(connection, {"kind": "reply", **(reply or {})}, fds)


def receive(connection: socket.socket) -> tuple[Any, list[int]]:
    """Return the next object, which has a "kind", and its descriptors. The caller knows or checks its type.

    Raise EOFError once the other end has closed, and ValueError for a packet that is no such object.
    """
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


def peer_credentials(connection: socket.socket) -> Credentials:
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return Credentials(*struct.unpack("iII", packed))


# TRANSITIONAL: all below goes once every caller uses the typed messages.
from ft_worker.protocol import env_vars, exceptions  # noqa: E402

SOCKET_VARIABLE, ATTEMPT_VARIABLE, SENDER_VARIABLE = env_vars.SOCKET, env_vars.ATTEMPT, env_vars.RANK
BUFFERS_PER_RANK = 7
Message = dict[str, Any]
exit_code_of = exceptions.exit_code_of
ABOUT_FOLDERS: dict[str, dict[str, type]] = {
    "lock": {"folder": str},
    "memory_settings": {"size": int},
    "buffers": {"folder": str, "owner": int, "size": int},
    "release": {"folder": str},
    "may_write": {"folder": str},
    "diverged": {"folder": str, "during": int, "is_raised": bool},
    # With several nodes.
    "place": {"folder": str, "world": int, "ranks": list},
    "holdings": {"folder": str, "with_retired": bool},
    "borrow": {"folder": str, "address": str, "port": int, "stamp": int, "owner": int},
    "settled": {"folder": str, "stamp": int},
}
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

_RENAMED: dict[str, tuple[str, dict[str, str]]] = {
    "probe": ("attach_probe", {}),
    "is_rank": ("rank_started", {}),
    "reaped": ("child_exited", {"child": "pid"}),
    "unfit": ("node_unhealthy", {}),
    "injected": ("fault_due", {}),
    "lock": ("lock_folder", {}),
    "may_write": ("confirm_lock", {}),
    "memory_settings": ("snapshot_settings", {"size": "world_size"}),
    "buffers": ("open_buffers", {"owner": "index", "size": "count"}),
    "release": ("release_buffers", {}),
    "diverged": ("diverged", {"during": "in_attempt"}),
    "place": ("register_ranks", {"world": "world_size"}),
    "holdings": ("list_snapshots", {}),
    "borrow": ("fetch_snapshot", {"stamp": "sequence"}),
    "settled": ("prune_snapshots", {"stamp": "sequence"}),
}


def new_form(kind: str, fields: Message) -> Any:
    if kind in ("error", "uncaught"):
        return {"kind": kind, "error": fields}
    fields = {"is_raised": False} | fields if kind == "diverged" else fields
    kind, names = _RENAMED.get(kind, (kind, {}))
    return {"kind": kind} | {names.get(key, key): value for key, value in fields.items()}


def checked_fields(message: Message) -> Message:
    """Change the message's kind to the old one, and return its old fields."""
    for old, (new, names) in _RENAMED.items():
        if message["kind"] == new:
            message |= {"kind": old} | {key: message.get(name) for key, name in names.items()}
    if isinstance(message.get("error"), dict):
        message |= message["error"]
    fields = FROM_RANK.get(message["kind"])
    if fields is None:
        raise ValueError(f"its kind {message['kind'][:40]!r} is unknown")
    for name, kind in {"attempt": int, "rank": int, **fields}.items():
        if type(message.get(name)) is not kind:
            raise ValueError(f"its {name} is not a {kind.__name__}")
    return {name: message[name] for name in fields}


def error_fields(error: BaseException, exit_code: int = 1) -> Message:
    return dict(exceptions.describe(error, exit_code))


def peer_of(connection: socket.socket) -> int:
    return peer_credentials(connection).pid
