"""The etcd backend. etcd keeps every write until its operator compacts it, so a healthy job writes nothing.

A keep-alive renews an *etcd lease*, which is no write. Such a lease is a timer, and etcd deletes the keys that are
attached to it when it runs out. Statuses go straight from launcher to launcher, and etcd only says where to ask.

| Key, besides those in `store_client.py` | Holds |
|---|---|
| `lease` | The long lease, which all nodes renew. It has all keys but the next two, so they all go at once |
| `beat/NODE/alive` | Nothing. It is on the node's short lease |
| `notes/NODE` | Where the node's `StatusPort` is. It is on the short lease too |
"""

import base64
import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ft_supervisor.config.rendezvous import RendezvousSettings
from ft_supervisor.policy.node_failures import KeepAlive, time_to_live
from ft_supervisor.processes.loop import in_background
from ft_supervisor.rendezvous import codec, etcd_gateway, status_port
from ft_supervisor.rendezvous.etcd_gateway import Gateway, LeaseExpired
from ft_supervisor.rendezvous.store import StoreLost, keep_alive_in

_RENEWALS_PER_TTL = 10  # of the long lease
_MAX_OPERATIONS = 128  # in one transaction, on etcd's default settings


@dataclass
class _Shared:
    """What a launcher's connections have in common."""

    prefix: str
    address: str  # of this node
    short_ttl: int
    long_lease: str

    @functools.cached_property
    def port(self) -> status_port.StatusPort:
        return status_port.StatusPort(self.address)


def connect(settings: RendezvousSettings, prefix: str, address: str) -> "EtcdStore":
    """Raise OSError if no member answers."""
    patience = settings.store_timeout / 2  # so that a refusal is reported as such, and not as silence
    gateway = etcd_gateway.connect(settings.endpoints, settings.etcd, patience)
    store = EtcdStore(gateway, _Shared(prefix, address, time_to_live(settings.node_timeout), ""))
    store.share_long_lease(round(settings.etcd.ttl))
    return store


class EtcdStore:
    def __init__(self, gateway: Gateway, shared: _Shared) -> None:
        self._gateway, self._shared = gateway, shared
        self._short_lease: str | None = None
        self._on_short_lease: dict[str, bytes] = {}
        self._last_keep_alive: KeepAlive | None = None
        self._statuses: dict[str, bytes] = {}  # the last that each node has given

    def share_long_lease(self, ttl: int) -> None:
        """Find or make it, and renew it for as long as this process lives."""
        key, shared = f"{self._shared.prefix}lease", self._shared
        while not (shared.long_lease and (granted := self._renew(shared.long_lease))):
            if not (lease := self._read([key]).get(key)):
                shared.long_lease = own = self._grant(ttl)
                if (lease := self.put_if_absent(key, own.encode())) != own.encode():
                    with contextlib.suppress(LeaseExpired):
                        self._gateway.request("lease/revoke", {"ID": own})
            shared.long_lease = lease.decode()

        def keep_renewing(store: EtcdStore) -> None:
            time.sleep(granted / _RENEWALS_PER_TTL)
            while store._renew(shared.long_lease):
                time.sleep(granted / _RENEWALS_PER_TTL)

        # The job's own calls meet a refusal too, and report it.
        in_background("etcd-lease", lambda: keep_renewing(self.new_connection()), catches=(StoreLost,))

    def put(self, key: str, value: bytes) -> None:
        self._gateway.request("kv/put", _put(key, value, self._shared.long_lease))

    def put_if_absent(self, key: str, value: bytes) -> bytes:
        where = {"key": _encoded(key)}
        request = {
            "compare": [{**where, "target": "CREATE", "result": "EQUAL", "create_revision": 0}],
            "success": [{"request_put": _put(key, value, self._shared.long_lease)}],
            "failure": [{"request_range": where}],
        }
        answer = self._gateway.request("kv/txn", request)
        return value if answer.get("succeeded") else _values(answer["responses"][0]["response_range"]["kvs"])[key]

    def has(self, key: str) -> bool:
        return bool(self._rows({"key": _encoded(key), "keys_only": True}))

    def wait(self, keys: Sequence[str]) -> list[bytes]:
        span, wanted = _span(keys), set(keys)
        while True:
            answer = self._gateway.request("kv/range", span)
            found = _values(answer.get("kvs", ()))
            if not wanted <= found.keys():
                for events in self._gateway.watch(span | {"start_revision": int(answer["header"]["revision"]) + 1}):
                    found |= _values([each["kv"] for each in events if each.get("type") != "DELETE"])
                    if wanted <= found.keys():
                        break
            if wanted <= found.keys():
                return [found[key] for key in keys]

    def count(self, key: str) -> int:
        answer = self._gateway.request("kv/put", _put(key, b"", self._shared.long_lease) | {"prev_kv": True})
        return int(answer.get("prev_kv", {}).get("version", 0)) + 1

    def delete(self, key: str) -> None:
        self._gateway.request("kv/deleterange", {"key": _encoded(key)})

    def delete_older(self, key: str, may_go: Callable[[str], bool]) -> None:
        prefix = self._shared.prefix
        rows = self._rows(_span([prefix, f"{prefix}~"]) | {"keys_only": True})
        revision = next((int(row["mod_revision"]) for row in rows if _key_of(row) == key), 0)
        # A key with no lease would outlast the others, so it belongs to a log that must stay whole.
        older = [row for row in rows if "lease" in row and int(row["mod_revision"]) < revision]
        deletions = [{"request_delete_range": {"key": row["key"]}} for row in older if may_go(_key_of(row))]
        for first in range(0, len(deletions), _MAX_OPERATIONS):
            self._gateway.request("kv/txn", {"success": deletions[first : first + _MAX_OPERATIONS]})

    def keep_alive(self, key: str, keep_alive: KeepAlive) -> bool:
        last, self._last_keep_alive = self._last_keep_alive, keep_alive
        is_stuck = last is not None and last.count == keep_alive.count
        has_lapsed = not is_stuck and not (self._short_lease and self._renew(self._short_lease))
        # With the new count, a reader can tell that the node was back between two lapses.
        if has_lapsed or last != replace(keep_alive, count=last.count if last else 0):
            self.put(key, codec.encode(keep_alive))
        while has_lapsed:
            self._short_lease = lease = self._grant(self._shared.short_ttl)
            values = self._on_short_lease | {f"{key}/alive": b""}
            with contextlib.suppress(LeaseExpired):
                puts = [{"request_put": _put(*each, lease)} for each in values.items()]
                self._gateway.request("kv/txn", {"success": puts})
                break
        return has_lapsed

    def read_keep_alives(self, keys: Sequence[str]) -> list[KeepAlive]:
        found = self._read([min(keys), f"{max(keys)}/alive"])
        return [replace(keep_alive_in(found.get(key, b"")), is_renewed=f"{key}/alive" in found) for key in keys]

    def publish_status(self, key: str, status: bytes) -> None:
        self._shared.port.status = status
        self._on_short_lease[key] = codec.encode(self._shared.port.endpoint)

    def read_statuses(self, keys: Sequence[str]) -> list[bytes]:
        found = self._read(keys)
        fresh = status_port.ask_each([found.get(key, b"") for key in keys])
        self._statuses = {key: new or self._statuses.get(key, b"") for key, new in zip(keys, fresh, strict=True)}
        return [self._statuses[key] for key in keys]

    def new_connection(self) -> "EtcdStore":
        return EtcdStore(self._gateway.new_connection(), self._shared)

    def _read(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Return what there is from the lowest of these keys to the highest."""
        return _values(self._rows(_span(keys)))

    def _rows(self, request: dict[str, object]) -> Any:
        return self._gateway.request("kv/range", request).get("kvs", ())

    def _grant(self, ttl: int) -> str:
        return str(self._gateway.request("lease/grant", {"TTL": ttl})["ID"])

    def _renew(self, lease: str) -> int:
        """Return the seconds that it has now, which are 0 if it has run out."""
        return max(int(self._gateway.request("lease/keepalive", {"ID": lease}).get("TTL", 0)), 0)


def _put(key: str, value: bytes, lease: str) -> dict[str, object]:
    return {"key": _encoded(key), "value": _encoded(value), "lease": lease}


def _span(keys: Sequence[str]) -> dict[str, object]:
    return {"key": _encoded(min(keys)), "range_end": _encoded(max(keys) + "\0")}


def _encoded(value: str | bytes) -> str:
    return base64.b64encode(value.encode() if isinstance(value, str) else value).decode()


def _key_of(row: dict[str, str]) -> str:
    return base64.b64decode(row["key"]).decode()


def _values(rows: Sequence[dict[str, str]]) -> dict[str, bytes]:
    return {_key_of(row): base64.b64decode(row.get("value", "")) for row in rows}
