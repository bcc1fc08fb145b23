"""What a team needs of a store. Every call blocks, and one connection serves one thread."""

from collections.abc import Sequence
from typing import Protocol


class StoreLost(Exception):
    """The store is gone for good, or cannot be used. The text says why."""


class Store(Protocol):
    def put(self, key: str, value: bytes) -> None: ...

    def put_if_absent(self, key: str, value: bytes) -> bytes:
        """Return what the key holds afterwards. All agreement between nodes rests on this being atomic."""

    def has(self, key: str) -> bool: ...

    def wait(self, keys: Sequence[str]) -> list[bytes]:
        """Return their values, once all have one."""

    def count(self, key: str) -> int:
        """Return a number that no other caller gets. They start at 1, and may skip."""

    def delete(self, key: str) -> None: ...

    def another(self) -> "Store":
        """Return a connection for another thread."""
