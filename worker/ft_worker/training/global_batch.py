"""Notices when a resumed job takes its steps on another number of samples than before."""

from collections import Counter

from ft_worker import collectives
from ft_worker.protocol.reports import report


class GlobalBatch:
    def __init__(self, saved: tuple[int, int, int] | None = None) -> None:
        self.usual = self._saved = saved  # the ranks, the batch size, and the batches in most steps
        self._batch_size: int | None = None
        self._batches, self._seen = 0, Counter[int]()

    def begin_loop(self, batch_size: int | None) -> None:
        self._batch_size, self._batches, self._ranks = batch_size, 0, collectives.world_size()

    def count(self, ends_step: bool) -> None:
        self._batches += 1
        if not ends_step or self._batch_size is None:
            return
        seen, batches, self._batches = self._seen, self._batches, 0
        seen[batches] += 1
        most = batches if len(seen) == 1 else max(seen, key=lambda each: (seen[each], each))
        self.usual = now = self._ranks, self._batch_size, most
        # From the second step on, since the last of an epoch may be short.
        if self._saved and seen.total() > 1:
            before, self._saved = self._saved, None
            if before[:2] != now[:2] and _samples(before) != _samples(now) and collectives.rank() == 0:
                change = f"from {_samples(before)} to {_samples(now)} samples"
                report(
                    "notice", text=f"the global batch has changed {change}. To keep it, divide it by the world size."
                )


def _samples(factors: tuple[int, int, int]) -> int:
    return factors[0] * factors[1] * factors[2]
