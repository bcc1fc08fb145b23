"""The default process group, for code that must also run without one, and small exchanges between its ranks.

The exchanges go through the group's store and not through the group, so they can run on a side thread, beside the
script's own collectives. Their values travel as JSON, so a tuple may arrive as a list.
"""

import json
import os
import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from ft_worker import torch_private

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")

# Finding hangs is the launcher's job. The store counts its wait in milliseconds, in 32 bits.
_LONGEST_WAIT = timedelta(days=20)


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if has_group() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return dist.get_world_size() if has_group() else int(os.environ.get("WORLD_SIZE", 1))


def uses_nccl() -> bool:
    return has_group() and "nccl" in dist.get_backend_config() and dist.is_nccl_available()


class Peers:
    """All ranks must make the same exchanges in the same order. One object serves one thread."""

    def __init__(self, store: dist.Store, rank: int, size: int, prefix: str) -> None:
        self.rank, self.size = rank, size
        self._store, self._prefix = store, prefix
        self._exchanges = 0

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

    def for_another_thread(self, name: str) -> "Peers":
        """A store's connection serves one call at a time, so a thread that waits needs its own."""
        return self.in_new_group(name, self.rank, self.size)

    def in_new_group(self, name: str, rank: int, size: int) -> "Peers":
        """Return a member of another group on the same store, with a connection of its own."""
        store = self._store.clone() if size > 1 else self._store  # type: ignore[attr-defined]
        return Peers(store, rank, size, f"{self._prefix}/{name}")

    def post(self, key: str, value: object) -> None:
        self._store.set(f"{self._prefix}/{key}", json.dumps(value))

    def is_posted(self, key: str) -> bool:
        return self._store.check([f"{self._prefix}/{key}"])

    def wait_for(self, key: str) -> Any:
        """Wait until some rank has posted `key`, and return its value."""
        key = f"{self._prefix}/{key}"
        while True:
            try:
                self._store.wait([key], _LONGEST_WAIT)
            except dist.DistStoreError:
                continue
            return json.loads(self._store.get(key))

    def arrive(self, barrier: str) -> None:
        if self._store.add(f"{self._prefix}/{barrier}/count", 1) == self.size:
            self.post(barrier, True)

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
        self._exchanges += 1
        number = self._exchanges
        if self.rank != 0:
            self.post(f"{number}/{self.rank}", mine)
            result: _Result = self.wait_for(f"{number}/result")
            return result
        others = range(1, self.size)
        result = decide([mine, *(self.wait_for(f"{number}/{rank}") for rank in others)])
        self.post(f"{number}/result", result)
        for key in (f"{number - 1}/result", *(f"{number}/{rank}" for rank in others)):
            self._store.delete_key(f"{self._prefix}/{key}")
        return result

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
        else:
            for rank in range(1, self.size):
                self.wait_for(f"left/{rank}")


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
    for other in range(1, size):
        pause = 1e-4
        while not store.check([f"ft/{token}/has/{other}"]):
            if store.check([f"ft/asks/{other}"]):
                store.set(f"ft/answers/{store.get(f'ft/asks/{other}').decode()}", json.dumps(f"ft/{token}"))
            time.sleep(pause := min(pause * 1.2, 0.05))
    return f"ft/{token}"
