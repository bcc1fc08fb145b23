"""`Run`: what a training script sees."""

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal, SupportsFloat, TypeVar

from ft_worker.monitor.client import RankMonitorClient
from ft_worker.monitor.sections import own_timeout
from ft_worker.protocol.durations import parse_duration
from ft_worker.startup import setup_end
from ft_worker.state.state import State
from ft_worker.training.branch_start import BranchStart
from ft_worker.training.run_session import RunSession
from ft_worker.training.schedule import Schedule

T = TypeVar("T")


class Run:
    """Checkpoints, resume, heartbeats and a graceful stop for a training loop. Use it in a `with`, on all ranks.

    Entering loads the newest complete state into `state`: from memory after a restart by `ft_launcher`, else from the
    newest valid checkpoint in `folder`. Leaving normally saves the last step. On SIGTERM or SIGUSR1 all ranks save the
    same step and raise `SystemExit(75)`.

    Args:
        folder: Where the checkpoints are. One live job may use it.
        state: Names for objects that have `state_dict` and `load_state_dict`, for plain dicts and for generators. Each
            rank's random generators and data position are saved without being named.
        save_every: An int counts optimizer steps. A string such as "10m" is a duration. None turns periodic saves off.
        keep: How many of the newest checkpoints stay.
        keep_best: How many more stay for the `metric` that `save` was given.
        best: Whether the best metric is the lowest or the highest.
        keep_every: Every so many steps, a checkpoint is saved that stays for good.
        start_from: A checkpoint, or another run's folder for its newest. While `folder` has no state of its own, the
            training begins from that one, with its step, data position and generators.
        start_parts: The names in `state` that are taken from `start_from`, if not all. The step is then 0.

    Attributes:
        monitor: The run's `RankMonitorClient`. Timeouts that are calculated on it are saved with the checkpoints.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        state: Mapping[str, object],
        *,
        save_every: int | str | None = "10m",
        keep: int = 3,
        keep_best: int = 0,
        best: Literal["min", "max"] = "min",
        keep_every: int | None = None,
        start_from: str | os.PathLike[str] | None = None,
        start_parts: Iterable[str] | None = None,
    ) -> None:
        self._schedule = Schedule(save_every, keep, keep_best, best, keep_every)
        self._folder, self._state = Path(folder).absolute(), State(state)
        self._name, self._given = os.fspath(folder), state
        self._start = BranchStart(start_from, start_parts, self._state)
        self.monitor = RankMonitorClient()
        self._session: RunSession | None = None
        self._is_entered = False

    @property
    def step(self) -> int:
        """The number of finished optimizer steps, over all attempts."""
        return self._session.step_for_script() if self._session else 0

    @property
    def batch(self) -> int:
        """The index of the batch under way in its loop. It goes on after a resume."""
        return self._entered("run.batch").loops.position.done

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, from the epoch that was under way."""
        return self._entered("run.epochs()").loops.epochs(count)

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """Yield the loader's batches that have not been trained on. Heartbeat, save and stop happen between them."""
        return self._entered("run.batches()").loops.batches(loader)

    def enumerate(self, loop: Iterable[T], start: int = 0) -> Iterator[tuple[int, T]]:
        """Like `enumerate` around `run.batches`, `run.steps` or `run.epochs`, with indices that survive a resume."""
        return self._entered("run.enumerate()").loops.enumerate(loop, start)

    def steps(self, count: int) -> Iterator[int]:
        """Like `range(count)`, from the first turn that was not finished. For loops that have no loader."""
        return self._entered("run.steps()").loops.steps(count)

    @contextlib.contextmanager
    def section(self, name: str, timeout: float | str | None = None) -> Iterator[None]:
        """Run code under its own timeout instead of those of a step, which are also lifted for ranks that wait for it.

        Without `timeout`, the launcher's setting for a section of this name applies. Without that, there is no limit.
        """
        self._entered("run.section()")
        with own_timeout(self.monitor, name, None if timeout is None else parse_duration(timeout)):
            yield

    def save(self, *, metric: SupportsFloat | None = None, wait: bool = False) -> Path | None:
        """Copy the state now, and write it in the background. All ranks must call it.

        The batch or epoch under way counts as finished, so call it last there. While gradients are waiting for their
        step, the save happens at the next boundary instead.

        Args:
            metric: Ranks the checkpoint for `keep_best`. Rank 0's value counts.
            wait: Return the checkpoint's path once it is on disk, and raise OSError if it cannot be written.
        """
        return self._entered("run.save()").save(None if metric is None else float(metric), wait)

    def __enter__(self) -> "Run":
        if self._is_entered:
            raise RuntimeError("this Run has been entered already")
        setup_end.reach()
        state = copy.copy(self._state)  # it notes its devices, which may be others at the next entry
        state.new_schedulers = set()
        self._session = RunSession(
            state, self._given, self._folder, self._name, self._schedule, self.monitor, self._start
        )
        self._session.__enter__()
        self._is_entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._entered("leaving Run").__exit__(kind, error, traceback)
        finally:
            self._is_entered = False

    def _entered(self, call: str) -> RunSession:
        if self._session is None or not self._is_entered:
            raise RuntimeError(f"{call} works inside its `with` block only. Put it under `with ft.Run(...) as run:`")
        return self._session
