"""The default process group, for code that must also run without one, and small exchanges between its ranks.

The exchanges go through the group's store and not through the group, so they can run on a side thread, beside the
script's own collectives. Their values travel as JSON, so a tuple may arrive as a list, or else are plain bytes.
"""

import contextlib
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from ft_worker import torch_private
from ft_worker.errors import SaveFailed, SharedError, StoreUnreachable

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")

# Finding hangs is the launcher's job. The store counts its wait in milliseconds, in 32 bits.
_LONGEST_WAIT = timedelta(days=20)
_TIME_TO_RECONNECT = timedelta(seconds=10)
_LARGEST_VALUE = 4 << 20  # TCPStore drops a client that sends more than 8 MiB at once
_KEYS_AT_ONCE = 128
_BYTES, _FAILURE, _IN_PARTS = b"\0", b"\1", b"\2"  # the first byte of a stored value that is not JSON


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if has_group() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return dist.get_world_size() if has_group() else int(os.environ.get("WORLD_SIZE", 1))


def uses_nccl() -> bool:
    return has_group() and "nccl" in dist.get_backend_config() and dist.is_nccl_available()


class _Failure(NamedTuple):
    """What a rank brings to an exchange in the place of its value."""

    text: str


class Peers:
    """All ranks must make the same exchanges in the same order. One object serves one thread."""

    def __init__(self, store: dist.Store, rank: int, size: int, prefix: str) -> None:
        self.rank, self.size = rank, size
        self._store, self._prefix = store, prefix
        self._exchanges = 0  # that have ended
        self._parts: dict[str, int] = {}  # by key, of the values that have been split
        self._is_sharing_errors = False

    @classmethod
    def alone(cls) -> "Peers":
        return cls(dist.HashStore(), 0, 1, "")

    @classmethod
    def of_default_group(cls) -> "Peers":
        if not has_group() or dist.get_world_size() == 1:
            return cls.alone()
        store, rank, size = torch_private.default_store(), dist.get_rank(), dist.get_world_size()
        peers = cls(store, rank, size, _fresh_prefix(store, rank, size))
        peers.broadcast(None)  # so that no rank asks for its next prefix while rank 0 hands out this one
        return peers

    def with_own_keys(self, name: str) -> "Peers":
        """Return this thread's way to the keys of `for_another_thread(name)`, with no further connection."""
        return Peers(self._store, self.rank, self.size, f"{self._prefix}/{name}")

    def for_another_thread(self, name: str) -> "Peers":
        """A store's connection serves one call at a time, so a thread that waits needs its own."""
        return self.in_new_group(name, self.rank, self.size)

    def in_new_group(self, name: str, rank: int, size: int) -> "Peers":
        """Return a member of another group on the same store, with a connection of its own."""
        store = self._store.clone() if size > 1 else self._store  # type: ignore[attr-defined]
        return Peers(store, rank, size, f"{self._prefix}/{name}")

    def post(self, key: str, value: object) -> None:
        data = _encode(value)
        if len(data) > _LARGEST_VALUE:
            starts = range(0, len(data), _LARGEST_VALUE)
            for number, start in enumerate(starts):
                self._set(f"{key}/part/{number}", data[start : start + _LARGEST_VALUE])
            data, self._parts[key] = b"%b%d" % (_IN_PARTS, len(starts)), len(starts)
        self._set(key, data)

    def is_posted(self, key: str) -> bool:
        return self._store.check([f"{self._prefix}/{key}"])

    def wait_for(self, key: str) -> Any:
        """Wait until some rank has posted `key`, and return its value."""
        return self._wait_for_all([key])[0]

    def delete(self, key: str) -> None:
        for number in range(self._parts.pop(key, 0)):
            self.delete(f"{key}/part/{number}")
        self._call(lambda: self._store.delete_key(f"{self._prefix}/{key}"))

    def add(self, key: str, amount: int) -> int:
        """Return the sum of all that has been added under `key`."""
        return self._store.add(f"{self._prefix}/{key}", amount)

    def arrive(self, barrier: str) -> None:
        if self.add(f"{barrier}/count", 1) == self.size:
            self.post(barrier, True)

    def delete_barrier(self, barrier: str) -> None:
        self.delete(barrier)
        self.delete(f"{barrier}/count")

    def have_all_arrived(self, barrier: str, timeout: float) -> bool:
        """It polls, since the store prints a warning for each wait that times out."""
        deadline, pause = time.monotonic() + timeout, 1e-4
        while not self.is_posted(barrier):
            if time.monotonic() > deadline:
                return False
            time.sleep(pause := min(pause * 1.2, 0.05))
        return True

    def decide(self, mine: _Value, decide: Callable[[list[_Value]], _Result]) -> _Result:
        """Gather every rank's value on rank 0, run `decide` there, and return its result on all ranks."""
        if self.size == 1:
            return decide([mine])
        number = self._exchanges + 1
        result: _Result | _Failure
        if self.rank != 0:
            self.post(f"{number}/{self.rank}", mine)
            result = self.wait_for(f"{number}/result")
            self.delete(f"{number}/{self.rank}")
        else:
            by_rank = [mine, *self._wait_for_all([f"{number}/{rank}" for rank in range(1, self.size)])]
            result = next((each for each in by_rank if isinstance(each, _Failure)), None) or decide(by_rank)
            self.delete(f"{number - 1}/result")
            self.post(f"{number}/result", result)
        self._exchanges = number
        if isinstance(result, _Failure):
            raise SharedError(result.text)
        return result

    def deal(self, mine: _Value, decide: Callable[[list[_Value]], Sequence[_Result]]) -> _Result:
        """As `decide`, but that returns a result for each rank, and each gets only its own."""
        name, own = f"{self._exchanges + 1}/dealt", list[_Result]()

        def hand_out(by_rank: list[_Value]) -> None:
            own.append((results := decide(by_rank))[0])
            for rank in range(1, self.size):
                self.post(f"{name}/{rank}", results[rank])
                self._parts.pop(f"{name}/{rank}", None)  # its reader deletes it

        self.decide(mine, hand_out)
        if self.rank != 0:
            own.append(self.wait_for(f"{name}/{self.rank}"))
            self.delete(f"{name}/{self.rank}")
        return own[0]

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """If one rank raises in this scope, raise SharedError on all. The scope must end with an exchange.

        A connection that breaks is made again, so it must be this object's own. A rank that cannot do that raises
        StoreUnreachable. It cannot tell the others, who wait for it, so it must not go on.
        """
        was_sharing, self._is_sharing_errors = self._is_sharing_errors, True
        try:
            yield
        except (SharedError, SaveFailed, StoreUnreachable):
            raise
        except Exception as error:
            failure = _Failure(f"rank {self.rank}: {error if isinstance(error, OSError) else repr(error)}")
            self.decide(failure, list)  # the others are in their next exchange, whichever that is
            raise SharedError(failure.text) from error
        finally:
            self._is_sharing_errors = was_sharing

    def first_problem(self, mine: str) -> str:
        """Return, on all ranks, the text of the lowest rank that has one, or "" if none has."""
        return self.decide(mine, lambda by_rank: next(filter(None, by_rank), ""))

    def broadcast(self, value: _Value) -> _Value:
        """Return rank 0's `value`, once all ranks are here."""
        return self.decide(None, lambda _: value)

    def leave(self) -> None:
        """Keep rank 0, whose process may host the store, until the others have read their last result."""
        if self.rank != 0:
            self.post(f"left/{self.rank}", True)
        elif keys := [f"left/{rank}" for rank in range(1, self.size)]:
            self._wait_for_all(keys)
            for key in (*keys, f"{self._exchanges}/result"):
                self.delete(key)

    def _wait_for_all(self, keys: list[str]) -> list[Any]:
        values = []
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            some = keys[start : start + _KEYS_AT_ONCE]
            for key, data in zip(some, self._get(some), strict=True):
                if data.startswith(_IN_PARTS):
                    self._parts[key] = count = int(data[1:])
                    data = b"".join(self._get([f"{key}/part/{number}"])[0] for number in range(count))
                values.append(_decode(data))
        return values

    def _set(self, key: str, data: bytes) -> None:
        self._call(lambda: self._store.set(f"{self._prefix}/{key}", data))  # type: ignore[arg-type]

    def _get(self, keys: list[str]) -> list[bytes]:
        def get() -> list[bytes]:
            while True:
                try:
                    self._store.wait(names, _LONGEST_WAIT)
                except dist.DistStoreError:
                    continue
                return self._store.multi_get(names)

        names = [f"{self._prefix}/{key}" for key in keys]
        return self._call(get)

    def _call(self, operation: Callable[[], _Result]) -> _Result:
        """It must do no harm to repeat the operation."""
        try:
            return operation()
        except RuntimeError:
            if not self._is_sharing_errors:
                raise
        try:
            timeout = self._store.timeout  # type: ignore[attr-defined]
            self._store.set_timeout(_TIME_TO_RECONNECT)  # a clone tries to connect for that long
            self._store = self._store.clone()  # type: ignore[attr-defined]
            self._store.set_timeout(timeout)
            return operation()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise StoreUnreachable(f"rank {self.rank} has lost the process group's store: {cause}") from error


def _encode(value: object) -> bytes:
    if isinstance(value, _Failure):
        return _FAILURE + json.dumps(value.text).encode()
    return _BYTES + value if isinstance(value, bytes) else json.dumps(value).encode()


def _decode(data: bytes) -> object:
    if data.startswith(_FAILURE):
        return _Failure(json.loads(data[1:]))
    return data[1:] if data.startswith(_BYTES) else json.loads(data)


def _fresh_prefix(store: dist.Store, rank: int, size: int) -> str:
    """Agree on keys that nobody has used, although torchrun keeps its store, and so any key, across restarts.

    A collective could do it, but under NCCL that needs a device, and the script may not have set one.
    """
    token = secrets.token_hex(8)
    if rank != 0:
        store.set(f"ft/asks/{rank}", token)
        prefix: str = Peers(store, rank, size, "ft/answers").wait_for(token)
        store.set(f"{prefix}/has/{rank}", "")
        return prefix
    absent, answers, pause = list(range(1, size)), set[str](), 1e-4
    while absent := [other for other in absent if not store.check([f"ft/{token}/has/{other}"])]:
        for other in absent:
            if store.check([f"ft/asks/{other}"]):
                answers.add(key := f"ft/answers/{store.get(f'ft/asks/{other}').decode()}")
                store.set(key, json.dumps(f"ft/{token}"))
        time.sleep(pause := min(pause * 1.2, 0.05))
    for key in (*answers, *(f"ft/{token}/has/{other}" for other in range(1, size))):
        store.delete_key(key)
    return f"ft/{token}"
