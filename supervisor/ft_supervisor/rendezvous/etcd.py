"""The etcd backend, through the JSON gateway of its v3 API. A failed call is made again on the next member."""

import base64
import contextlib
import http.client
import json
import random
import ssl
import time
import urllib.parse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ft_supervisor.config.rendezvous import EtcdSettings
from ft_supervisor.rendezvous.store import StoreLost

_MEMBER_TIMEOUT = 1.5  # with one member. An election takes one to two seconds
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
# gRPC's codes for which no other member would answer differently: a bad request, no right, no space, no login.
_FINAL = {3, 7, 8, 16}
_FAILURES = (OSError, http.client.HTTPException, ValueError, LookupError)


@dataclass
class _Cluster:
    """Shared by a launcher's connections, so that one finds a living member for all."""

    members: list[tuple[str, int]]
    context: ssl.SSLContext | None
    identity: str | None = None
    turn: int = 0


def connect(endpoints: Sequence[tuple[str, int]], options: EtcdSettings) -> "EtcdStore":
    """Raise OSError if no member answers. One that answers lists the other members."""
    context = None
    if options.is_https:
        context = ssl.create_default_context(cafile=options.authority)
        if options.certificate:
            context.load_cert_chain(options.certificate, options.key)
    cluster = _Cluster(list(endpoints), context)
    store = EtcdStore(cluster)
    for left in reversed(range(len(endpoints))):
        try:
            answer = store.request_once("cluster/member/list", {})
        except _FAILURES as error:
            if not left:
                raise error if isinstance(error, OSError) else OSError("it does not answer as etcd's v3 API") from None
        else:
            break
    urls = [urllib.parse.urlsplit(url) for member in answer["members"] for url in member.get("clientURLs", ())]
    others = [(url.hostname, url.port or 2379) for url in urls if url.scheme == ("https" if context else "http")]
    cluster.members += [each for each in others if each not in cluster.members and each[0] not in (None, "0.0.0.0")]
    return store


class EtcdStore:
    def __init__(self, cluster: _Cluster) -> None:
        self._cluster, self._turn = cluster, cluster.turn
        self._connection: http.client.HTTPConnection | None = None

    def put(self, key: str, value: bytes) -> None:
        self._request("kv/put", {"key": _encoded(key), "value": _encoded(value)})

    def put_if_absent(self, key: str, value: bytes) -> bytes:
        where = {"key": _encoded(key)}
        request = {
            "compare": [{**where, "target": "CREATE", "result": "EQUAL", "create_revision": 0}],
            "success": [{"request_put": {**where, "value": _encoded(value)}}],
            "failure": [{"request_range": where}],
        }
        answer = self._request("kv/txn", request)
        return value if answer.get("succeeded") else _values(answer["responses"][0]["response_range"]["kvs"])[key]

    def has(self, key: str) -> bool:
        return bool(self._request("kv/range", {"key": _encoded(key), "keys_only": True}).get("kvs"))

    def wait(self, keys: Sequence[str]) -> list[bytes]:
        span, wanted = {"key": _encoded(min(keys)), "range_end": _encoded(max(keys) + "\0")}, set(keys)
        while True:
            answer = self._request("kv/range", span)
            found = _values(answer.get("kvs", ()))
            if not wanted <= found.keys():
                self._watch(span | {"start_revision": str(int(answer["header"]["revision"]) + 1)}, wanted, found)
            if wanted <= found.keys():
                return [found[key] for key in keys]

    def count(self, key: str) -> int:
        answer = self._request("kv/put", {"key": _encoded(key), "prev_kv": True})
        return int(answer.get("prev_kv", {}).get("version", 0)) + 1

    def delete(self, key: str) -> None:
        self._request("kv/deleterange", {"key": _encoded(key)})

    def new_connection(self) -> "EtcdStore":
        return EtcdStore(self._cluster)

    def request_once(self, path: str, request: Mapping[str, object]) -> Any:
        cluster = self._cluster
        try:
            if self._connection is None or self._turn != cluster.turn:
                self._turn, self._connection = cluster.turn, self._open()
            self._connection.request("POST", f"/v3/{path}", json.dumps(request).encode())
            if not isinstance(answer := json.load(self._connection.getresponse()), dict):
                raise ValueError("its answer is no JSON object")
            if answer.get("code") in _FINAL:
                raise StoreLost(f"it refuses: {answer.get('message') or answer.get('error')}")
            cluster.identity = cluster.identity or answer["header"]["cluster_id"]
            if answer["header"]["cluster_id"] != cluster.identity:
                raise ConnectionError("it belongs to another cluster")
        except _FAILURES:
            self._connection, cluster.turn = None, max(cluster.turn, self._turn + 1)
            raise
        return answer

    def _request(self, path: str, request: Mapping[str, object]) -> Any:
        """Try until a member answers. `membership.Lease` decides when the store counts as lost."""
        pause = _FIRST_PAUSE
        while True:
            with contextlib.suppress(*_FAILURES):
                return self.request_once(path, request)
            time.sleep(random.uniform(0, pause))  # or all nodes of a large job would come back at once
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _watch(self, request: dict[str, str], wanted: set[str], found: dict[str, bytes]) -> None:
        """Add to `found`. It returns after a while with no event, since a member that is cut off would be as quiet."""
        with contextlib.suppress(*_FAILURES), contextlib.closing(self._open()) as connection:
            connection.request("POST", "/v3/watch", json.dumps({"create_request": request}).encode())
            for line in connection.getresponse():
                events = json.loads(line)["result"].get("events", ())
                found |= _values([each["kv"] for each in events if each.get("type") != "DELETE"])
                if wanted <= found.keys():
                    return

    def _open(self) -> http.client.HTTPConnection:
        cluster = self._cluster
        host, port = cluster.members[cluster.turn % len(cluster.members)]
        if cluster.context:
            return http.client.HTTPSConnection(host, port, timeout=_MEMBER_TIMEOUT, context=cluster.context)
        return http.client.HTTPConnection(host, port, timeout=_MEMBER_TIMEOUT)


def _encoded(value: str | bytes) -> str:
    return base64.b64encode(value.encode() if isinstance(value, str) else value).decode()


def _values(rows: Sequence[dict[str, str]]) -> dict[str, bytes]:
    return {base64.b64decode(row["key"]).decode(): base64.b64decode(row.get("value", "")) for row in rows}
