"""A team of one node."""

from collections.abc import Callable
from typing import Any

from ft_worker.protocol.messages import Message


class Team:
    is_chair = True

    def __init__(self, name: str) -> None:
        self._name = name
        self._handlers: dict[str, Callable[[Message], None]] = {}
        self._values: dict[str, Message] = {}

    def on(self, kind: str, handler: Callable[[Message], None]) -> None:
        self._handlers[kind] = handler

    def tell(self, kind: str, **fields: Any) -> None:
        self._handlers[kind](fields)

    def give_way(self, reason: str) -> None:
        """One node has no spare."""

    def publish(self, topic: str, value: Message) -> None:
        self._values[topic] = value

    def read_all(self, topic: str, callback: Callable[[dict[str, Message]], None]) -> None:
        callback({self._name: self._values[topic]})
