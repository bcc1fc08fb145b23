"""Which nodes are lost, from their keep-alives. No clock is compared with another node's."""

from collections.abc import Mapping
from dataclasses import dataclass

KEEP_ALIVES_PER_TIMEOUT = 10
LEASE_SHARE = 0.8  # of the timeout, so that a node that is cut off suspends its ranks before it counts as lost
_SWEEP = 1.0  # etcd looks for timers that have run out twice a second


@dataclass(frozen=True)
class KeepAlive:
    count: int = 0
    finished: int | None = None  # the attempt in which the node's ranks have all exited 0
    is_gone: bool = False  # this is the last one of a node that leaves
    is_renewed: bool | None = None  # within `time_to_live`. None on a store that shows that by the count


def time_to_live(timeout: float) -> int:
    """Return the seconds after which etcd shows that a node's keep-alives have stopped. It has no shorter timer than 2.

    The readers count the rest of the timeout, so that a store that has stalled loses no node when it goes on.
    """
    return max(int(0.4 * timeout), 2)


class NodeFailureDetector:
    """Adds up each node's silence. A long gap between two readings counts little: this node or the store was away."""

    def __init__(self, timeout: float) -> None:
        self.keep_alives: dict[str, KeepAlive] = {}
        self.has_seen_life = False  # the last reading has proved that some node has lived since the first
        self._timeout, self._period = timeout, timeout / KEEP_ALIVES_PER_TIMEOUT
        self._time_to_live = time_to_live(timeout)
        self._silence: dict[str, float] = {}
        self._renewed_for: dict[str, float] = {}
        self._read_at = 0.0

    def note(self, keep_alives: Mapping[str, KeepAlive], now: float) -> None:
        passed, self._read_at = min(now - self._read_at, 2 * self._period), now
        self._silence = {node: self._silence_with(node, each, passed) for node, each in keep_alives.items()}
        renewed = [node for node, each in keep_alives.items() if each.is_renewed]
        self._renewed_for = {node: self._renewed_for.get(node, -passed) + passed for node in renewed}
        has_counted = any(self.keep_alives.get(node, new).count < new.count for node, new in keep_alives.items())
        self.has_seen_life = has_counted or max(self._renewed_for.values(), default=0) > self._time_to_live + _SWEEP
        self.keep_alives = dict(keep_alives)

    def is_late(self, node: str) -> bool:
        return self.is_gone(node) or self._silence.get(node, 0.0) >= 2 * self._period

    def is_silent(self, node: str) -> bool:
        return self._silence.get(node, 0.0) >= self._timeout and not self.is_gone(node)

    def is_gone(self, node: str) -> bool:
        return node in self.keep_alives and self.keep_alives[node].is_gone

    def _silence_with(self, node: str, new: KeepAlive, passed: float) -> float:
        if self.keep_alives.get(node) == new and not new.is_renewed:
            return self._silence[node] + passed
        return min(self._time_to_live, self._timeout - 4 * self._period) if new.is_renewed is False else 0.0
