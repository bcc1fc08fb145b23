"""Which nodes are lost, from their keep-alives. No clock is compared with another node's."""

from collections.abc import Mapping
from dataclasses import dataclass

KEEP_ALIVES_PER_TIMEOUT = 10
LEASE_SHARE = 0.8  # of the timeout, so that a node that is cut off suspends its ranks before it counts as lost


@dataclass(frozen=True)
class KeepAlive:
    count: int = 0
    finished: int | None = None  # the attempt in which the node's ranks have all exited 0
    is_gone: bool = False  # this is the last one of a node that leaves


class NodeFailureDetector:
    """Adds up each node's silence. A long gap between two readings counts little: this node or the store was away."""

    def __init__(self, timeout: float) -> None:
        self.keep_alives: dict[str, KeepAlive] = {}
        self._timeout, self._period = timeout, timeout / KEEP_ALIVES_PER_TIMEOUT
        self._silence: dict[str, float] = {}
        self._read_at = 0.0

    def note(self, keep_alives: Mapping[str, KeepAlive], now: float) -> None:
        passed, self._read_at = min(now - self._read_at, 2 * self._period), now
        unchanged = [node for node, each in keep_alives.items() if self.keep_alives.get(node) == each]
        self._silence = {node: self._silence.get(node, 0.0) + passed for node in unchanged}
        self.keep_alives = dict(keep_alives)

    def is_late(self, node: str) -> bool:
        return self.is_gone(node) or self._silence.get(node, 0.0) >= 2 * self._period

    def is_silent(self, node: str) -> bool:
        return self._silence.get(node, 0.0) >= self._timeout and not self.is_gone(node)

    def is_gone(self, node: str) -> bool:
        return node in self.keep_alives and self.keep_alives[node].is_gone
