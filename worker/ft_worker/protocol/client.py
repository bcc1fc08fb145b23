"""A rank's client for its launcher's message server, and what a rank tells the user through it.

Under `ft_launcher` the launcher logs and prints a rank's reports. Under any other launcher the rank prints them.
"""

import contextlib
import os
import socket
import sys
import time
from typing import overload

from ft_worker.protocol import env_vars, ipc
from ft_worker.protocol import messages as m

CONSOLE_LINES = {
    "began": "no checkpoint in {folder}: starting from step 0.",
    "resumed": "resumed from step {step} ({origin}).",
    "retuned": "new hyperparameters hold from step {step} on: {text}.",
    "saved": "saved step {step} to {path} in {seconds:.2f} s.",
    "save_failed": "{text}",
    "passing_fault": "step {step} has gone well in the replay, so the fault was passing.",
    "warning": "{text}",
    "notice": "{text}",
}
_RECONNECT_TIMEOUT = 5.0  # if the socket's file has been removed, the launcher makes it again within this time

_has_connected = False  # until then, waiting may be useless: a container may not see the socket at all
_noticed: set[str] = set()


def is_supervised() -> bool:
    return env_vars.SOCKET in os.environ and env_vars.RANK in os.environ  # the template has a socket, but no rank


def send(message: m.RankMessage) -> None:
    """Send a message that has no reply. Nothing happens if there is no launcher, or it cannot be reached."""
    if is_supervised():
        with contextlib.suppress(OSError):
            open_connection(message).close()


@overload
def request(message: m.Attach) -> tuple[m.MonitorSettings, list[int]]: ...
@overload
def request(message: m.FaultDue) -> tuple[m.FaultDueReply, list[int]]: ...
@overload
def request(message: m.CheckSource) -> tuple[m.CheckSourceReply, list[int]]: ...
@overload
def request(message: m.NameProcess) -> tuple[m.NameProcessReply, list[int]]: ...
@overload
def request(message: m.Propose) -> tuple[m.ProposeReply, list[int]]: ...
@overload
def request(message: m.LockFolder) -> tuple[m.LockReply, list[int]]: ...
@overload
def request(message: m.GetSnapshotSettings) -> tuple[m.SnapshotSettings, list[int]]: ...
@overload
def request(message: m.ListSnapshots) -> tuple[m.ListSnapshotsReply, list[int]]: ...
@overload
def request(message: m.FetchSnapshot) -> tuple[m.FetchSnapshotReply, list[int]]: ...
@overload
def request(message: m.AdviseOnSave) -> tuple[m.SaveAdvice, list[int]]: ...
@overload
def request(message: m.SourceList | m.OpenBuffers | m.RegisterRanks | m.AwaitCompiled) -> tuple[object, list[int]]: ...
def request(message: m.RankMessage) -> tuple[object, list[int]]:
    """Send a message, and return the reply with its descriptors. Raise OSError if none comes."""
    with open_connection(message, is_needed=True) as connection:
        try:
            return ipc.receive(connection)
        except EOFError:
            raise ConnectionError("the launcher did not accept this rank") from None


def open_connection(message: m.RankMessage, *, is_needed: bool = False) -> socket.socket:
    """Send a message on a connection of its own, and return that.

    Messages are rare, and this way no descriptor is left for forks or threads to share.
    """
    global _has_connected
    sender = m.Sender(attempt=int(os.environ[env_vars.ATTEMPT]), rank=int(os.environ[env_vars.RANK]))
    deadline = time.monotonic() + _RECONNECT_TIMEOUT * (is_needed or _has_connected)
    while True:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.settimeout(None)  # the script may have set a default
        try:
            connection.connect(os.environ[env_vars.SOCKET])
            _has_connected = True
            ipc.send(connection, {**sender, **message})
            return connection
        except OSError as error:
            connection.close()
            if not isinstance(error, FileNotFoundError | ConnectionRefusedError):
                raise
            if time.monotonic() >= deadline:
                _has_connected = False
                raise
        time.sleep(0.02)


def shut_down(connection: socket.socket) -> None:
    """End a connection and wake a thread that waits on it. `close` would do neither, since forked workers hold it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def report(message: m.Report) -> None:
    if is_supervised():
        send(message)
    elif message["kind"] != "saved" and (line := CONSOLE_LINES[message["kind"]].format(**message)) not in _noticed:
        if message["kind"] == "notice":
            _noticed.add(line)
        print_line(line)


def warn(text: str) -> None:
    report({"kind": "warning", "text": text})


def notice(text: str) -> None:
    """Warn once in a job, however many ranks and attempts say the same."""
    report({"kind": "notice", "text": text})


def notice_inexact(cause: str, *, if_drawn: bool = False) -> None:
    """Pass `if_drawn` for a cause that matters only if the script draws random numbers there, which cannot be seen."""
    if is_supervised() or os.environ.get("RANK", "0") == "0":
        notice(f"a resume {'may not be' if if_drawn else 'is not'} exact: {cause}.")


def how_to_resume_anyway() -> str:
    return "add --ft-resume-anyway=on" if is_supervised() else f"set {env_vars.RESUME_ANYWAY}=1"


def print_line(line: str) -> None:
    sys.stderr.write(f"ft: {line}\n")
    sys.stderr.flush()
