"""Calls to etcd, through the JSON gateway of its v3 API. A failed call is made again on the next member."""

import contextlib
import http.client
import json
import random
import ssl
import threading
import time
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ft_supervisor import network
from ft_supervisor.config.rendezvous import EtcdSettings, password_in
from ft_supervisor.rendezvous.store import AccessDenied, StoreLost

_MEMBER_TIMEOUT = 1.5  # with one member. An election takes one to two seconds
_LOGIN_TIMEOUT = 10.0  # a password's hash is slow on purpose, and all nodes log in at once
_BETWEEN_LOGINS = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
_FAILURES = (OSError, http.client.HTTPException, ValueError, LookupError)

# etcd gives one gRPC code to several errors, and its own client too tells them apart by their texts.
_FINAL_CODES = {3, 7, 8, 11, 16}  # no member would answer differently: a bad request, no right, no room, no login
_NEEDS_LOGIN = ("invalid auth token", "user name is empty", "revision of auth store is old", "in header is old")
_DENIALS = {
    "authentication failed": "it refuses the user or the password (--rdzv-conf user and password_file)",
    "permission denied": "this user may not read and write the job's keys. Grant that for the prefix /ft/, or name "
    "another place with --rdzv-conf etcd_prefix",
    "CommonName of client": "it has logins turned on, and then refuses a client certificate that has a common name "
    "(CN). Give --rdzv-conf ssl_cert a certificate with no CN, and log in with user and password_file",
}
_FULL = (
    "its database is full. Free it with `etcdctl compact`, `etcdctl defrag` and `etcdctl alarm disarm`, and run etcd "
    "with --auto-compaction-retention"
)


class LeaseExpired(StoreLost):
    """A key was to be attached to a lease that is gone."""


class _LoginNeeded(ConnectionError):
    """The token has expired, or the member has lost it in a restart, or the users have changed."""


class _LoginsOff(ConnectionError):
    """This etcd lets anyone in."""


@dataclass
class _Cluster:
    """Shared by a launcher's connections, so that one finds a living member and logs in for all."""

    members: list[tuple[str, int]]
    settings: EtcdSettings
    context: ssl.SSLContext | None
    patience: float
    identity: str | None = None  # None until etcd has served a call
    turn: int = 0
    token: str | None = None  # None until the next login, and empty if etcd needs none
    login_lock: threading.Lock = field(default_factory=threading.Lock)


def connect(endpoints: Sequence[tuple[str, int]], settings: EtcdSettings, patience: float = 0.0) -> "Gateway":
    """Raise OSError if no member answers. One that answers lists the other members.

    A login that is refused later is tried for `patience` seconds, since etcd and the password's file never change
    at the same instant.
    """
    context = None
    if settings.is_https:
        context = ssl.create_default_context(cafile=settings.authority)
        if settings.certificate:
            context.load_cert_chain(settings.certificate, settings.key)
    cluster = _Cluster(list(endpoints), settings, context, patience)
    gateway = Gateway(cluster)
    for left in reversed(range(len(endpoints))):
        try:
            answer = gateway.request_once("cluster/member/list", {})
        except _FAILURES as error:
            if not left:
                raise error if isinstance(error, OSError) else OSError("it does not answer as etcd's v3 API") from None
        else:
            break
    is_local = all(network.is_loopback(host) for host, _ in endpoints)
    for url in (urllib.parse.urlsplit(each) for member in answer["members"] for each in member.get("clientURLs", ())):
        host, port = url.hostname or "0.0.0.0", url.port or 2379
        # By default a member names localhost, which here is another machine's, and must not get the password.
        is_usable = host not in ("0.0.0.0", "::") and (is_local or not network.is_loopback(host))
        if is_usable and url.scheme == ("https" if context else "http") and (host, port) not in cluster.members:
            cluster.members.append((host, port))
    return gateway


class Gateway:
    """One connection, for one thread. A call raises StoreLost if etcd refuses it for good."""

    def __init__(self, cluster: _Cluster) -> None:
        self._cluster, self._turn = cluster, cluster.turn
        self._connection: http.client.HTTPConnection | None = None

    def new_connection(self) -> "Gateway":
        return Gateway(self._cluster)

    def request(self, path: str, request: Mapping[str, object]) -> Any:
        """Try until a member answers. `membership.Lease` decides when the store counts as lost."""
        pause = _FIRST_PAUSE
        while True:
            with contextlib.suppress(*_FAILURES):
                return self.request_once(path, request)
            time.sleep(random.uniform(0, pause))  # or all nodes of a large job would come back at once
            pause = min(2 * pause, _LONGEST_PAUSE)

    def request_once(self, path: str, request: Mapping[str, object]) -> Any:
        cluster, token = self._cluster, None
        try:
            if self._connection is None or self._turn != cluster.turn:
                self._turn, self._connection = cluster.turn, self._open()
            token = self._token()
            answer = _answer_in(_post(self._connection, path, request, token).read())
            cluster.identity = cluster.identity or answer["header"]["cluster_id"]
            if answer["header"]["cluster_id"] != cluster.identity:
                raise ConnectionError("it belongs to another cluster")
        except _LoginNeeded:
            if cluster.settings.user is None:
                raise AccessDenied("it asks for a login. Give --rdzv-conf user=NAME,password_file=FILE") from None
            with cluster.login_lock:
                cluster.token = None if cluster.token == token else cluster.token
            raise
        except _FAILURES:
            self._connection, cluster.turn = None, max(cluster.turn, self._turn + 1)
            raise
        return answer

    def watch(self, request: Mapping[str, object]) -> Iterator[Any]:
        """Yield lists of events. It ends after a while with none, since a member that is cut off would be as quiet."""
        with contextlib.suppress(*_FAILURES), contextlib.closing(self._open()) as connection:
            for line in _post(connection, "watch", {"create_request": request}, self._cluster.token):
                if (answer := _answer_in(line)).get("canceled"):  # by a compaction, or for its token
                    return
                yield answer.get("events", ())

    def _token(self) -> str | None:
        cluster, settings = self._cluster, self._cluster.settings
        with cluster.login_lock:
            deadline = time.monotonic() + (cluster.patience if cluster.identity else 0.0)
            while cluster.token is None and settings.password_file:
                try:
                    cluster.token = self._log_in(settings.user, password_in(settings.password_file))
                except AccessDenied:
                    if time.monotonic() >= deadline:
                        raise
                    time.sleep(_BETWEEN_LOGINS)
            return cluster.token

    def _log_in(self, user: str | None, password: str) -> str:
        login = {"name": user, "password": password}
        with contextlib.suppress(_LoginsOff), contextlib.closing(self._open()) as connection:
            connection.connect()
            connection.sock.settimeout(_LOGIN_TIMEOUT)
            return str(_answer_in(_post(connection, "auth/authenticate", login, None).read())["token"])
        return ""

    def _open(self) -> http.client.HTTPConnection:
        cluster = self._cluster
        host, port = cluster.members[cluster.turn % len(cluster.members)]
        if cluster.context:
            return http.client.HTTPSConnection(host, port, timeout=_MEMBER_TIMEOUT, context=cluster.context)
        return http.client.HTTPConnection(host, port, timeout=_MEMBER_TIMEOUT)


def _post(
    connection: http.client.HTTPConnection, path: str, request: Mapping[str, object], token: str | None
) -> http.client.HTTPResponse:
    # By `Accept` etcd knows a call of its gateway. Without it, the call would be made as the server's own certificate.
    headers = {"Accept": "application/json"} | ({"Authorization": token} if token else {})
    connection.request("POST", f"/v3/{path}", json.dumps(request).encode(), headers)
    return connection.getresponse()


def _answer_in(body: bytes) -> Any:
    try:
        answer = json.loads(body)
    except ValueError:  # what is refused before the gateway is refused in plain text
        answer = {"message": body.decode(errors="replace")}
    if not isinstance(answer, dict):
        raise ValueError("its answer is no JSON object")
    if "header" in (result := answer.get("result", answer)):  # a stream wraps its results, and its errors
        return result
    error = answer["error"] if isinstance(answer.get("error"), dict) else answer
    raise _exception_for(error.get("code", error.get("grpc_code")), str(error.get("message") or error.get("error")))


def _exception_for(code: object, message: str) -> Exception:
    if any(each in message for each in _NEEDS_LOGIN):
        return _LoginNeeded("it does not take the token of its own login")
    if denial := next((text for each, text in _DENIALS.items() if each in message), None):
        return AccessDenied(denial)
    if "authentication is not enabled" in message:
        return _LoginsOff()
    if "database space exceeded" in message:
        return StoreLost(_FULL)
    if "lease not found" in message:
        return LeaseExpired("it has removed the job's keys, since no node was there for too long (--rdzv-conf ttl)")
    if code in _FINAL_CODES and "too many requests" not in message:
        return StoreLost(f"it refuses: {message}")
    return ValueError("its answer is not etcd's") if code is None else ConnectionError(message)
