"""Passes over the batches that the training's rollbacks ask for. Each kind of `Loops` says when, and hands them over.

A skip is made as the loop is about to fetch the next step's first batch, so after the boundary's snapshot. What has
been skipped is saved with the position in the data. So a resume from any state goes on to skip the same batches.
"""

import math
from collections.abc import Callable, Iterator, Mapping

from ft_worker import distributed
from ft_worker.protocol import client
from ft_worker.protocol.messages import describe_skip

_MOST_SAMPLES = 1024  # that an event names

SavedSkips = tuple[list[tuple[int, int]], int, int]  # the batches skipped after each step, and two sizes of steps


class Skips:
    def __init__(self, on_progress: Callable[[], None]) -> None:
        """`on_progress` is called for each batch that is passed over, so that the rank does not look hung."""
        self.due_after = math.inf  # the first step after which batches are still to be skipped
        self._on_progress = on_progress
        self._planned: Mapping[int, int] = {}
        self._made: list[tuple[int, int]] = []
        self._usual_size = self._last_size = self._batches = 0  # in batches: of most steps, the last, and this one

    @property
    def has_skipped(self) -> bool:
        return bool(self._made)

    def state(self) -> SavedSkips:
        return self._made, self._usual_size, self._last_size

    def load_state(self, saved: SavedSkips) -> None:
        self._made, self._usual_size, self._last_size = saved

    def plan(self, counts: Mapping[int, int]) -> None:
        """`counts` has the batches to skip after each step, over the whole training. Call it after `load_state`."""
        self._planned = counts
        self._set_made(dict(self._made))

    def begin_loop(self) -> None:
        self._batches = 0

    def count_batch(self, ends_step: bool) -> None:
        """Learn how many batches make a step. An epoch's last has fewer, and one that a GradScaler has put off more."""
        self._batches += 1
        if ends_step:
            if self._batches == self._last_size or not self._usual_size:
                self._usual_size = self._batches
            self._last_size, self._batches = self._batches, 0

    def batches_in_step(self, *, is_in_batch: bool) -> int:
        """Return how many batches the step that was taken last has had. `is_in_batch` says that its last goes on."""
        return self._batches + is_in_batch or self._last_size

    def pass_over(self, batches: Iterator[list[int]], step: int, epoch: int, index: int, step_size: int = 0) -> int:
        """Take the batches that are due after `step`, and return their number. What is left is due in the next loop.

        `batches` fetches each, and yields its samples where those are known. The first has this `index` in the epoch.
        The number is rounded up to whole steps, since a loop may tell a step's last batch by its index.
        """
        made = dict(self._made)
        owed = {at: count - made.get(at, 0) for at, count in sorted(self._planned.items()) if at <= step}
        size = step_size or self._usual_size or 1
        taken, samples = 0, list[int]()
        for _, some in zip(range(math.ceil(sum(owed.values()) / size) * size), batches, strict=False):
            taken += 1
            samples += some[: _MOST_SAMPLES - len(samples)]
            self._on_progress()
        left = taken
        for at, count in owed.items():
            made[at], left = made.get(at, 0) + min(count, left), max(left - count, 0)
        self._set_made(made)
        if taken:
            client.send(
                {"kind": "skipped", "step": step, "count": taken, "epoch": epoch, "batch": index, "samples": samples}
            )
            if distributed.rank() == 0 and not client.is_supervised():
                client.print_line(describe_skip(step, taken, epoch, index))
        return taken

    def _set_made(self, made: Mapping[int, int]) -> None:
        self._made = [(at, count) for at, count in made.items() if count and at in self._planned]
        self.due_after = min((at for at, count in self._planned.items() if count > made.get(at, 0)), default=math.inf)
