"""`Run`: resumes a training loop, keeps it watched, and saves or stops it at its boundaries."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

from ft_worker import collectives, torch_private
from ft_worker.checkpoint import rng, tree
from ft_worker.checkpoint.checkpoints import Checkpoints
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.checkpoint.state import Capture, State
from ft_worker.checkpoint.writer import SaveFailed
from ft_worker.data.feed import Bookmark
from ft_worker.data.workers import shielding_forked_workers
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.peers import Peers
from ft_worker.protocol import exit_codes, link, messages
from ft_worker.protocol.durations import parse_duration
from ft_worker.protocol.reports import say
from ft_worker.training.agreement import Agreement
from ft_worker.training.loops import Loops, Position, Saved
from ft_worker.training.steps import StepCounter
from ft_worker.training.stop_signals import StopSignals

T = TypeVar("T")


class Run:
    """Checkpoints, resume, heartbeats and a graceful stop for a training loop. Use it in a `with`, on all ranks.

    Entering loads the newest valid checkpoint in `folder` into `state`. Leaving normally saves the last step. On
    SIGTERM or SIGUSR1 all ranks save the same step and raise `SystemExit(75)`.

    Args:
        folder: Where the checkpoints are. One live job may use it.
        state: Names for objects that have `state_dict` and `load_state_dict`, and for plain dicts. Each rank's
            random streams and data position are saved without being named.
        save_every: An int counts optimizer steps. A string such as "10m" is a duration. None turns periodic saves off.
        keep: How many checkpoints stay.

    Attributes:
        monitor: The run's `RankMonitorClient`. Timeouts that are calculated on it are saved with the checkpoints.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        save_every: int | str | None = "10m",
        keep: int = 3,
    ) -> None:
        if isinstance(keep, bool) or not isinstance(keep, int) or keep < 1:
            raise ValueError(f"keep is {keep!r}, and must be a count of at least 1")
        self._every_steps, self._every_seconds = _schedule(save_every)
        self._folder, self._keep, self._state = Path(folder).absolute(), keep, State(state)
        self.monitor = RankMonitorClient()
        self._resources: contextlib.ExitStack | None = None
        self._steps = StepCounter([])

    @property
    def step(self) -> int:
        """The number of finished optimizer steps, over all attempts."""
        return self._steps.total

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, from the epoch that was under way."""
        return self._active_loops().epochs(count)

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """Yield the loader's batches that have not been trained on. Heartbeat, save and stop happen between them."""
        return self._active_loops().batches(loader)

    def steps(self, count: int) -> Iterator[int]:
        """Like `range(count)`, from the first turn that was not finished. For loops that have no loader."""
        return self._active_loops().steps(count)

    @contextlib.contextmanager
    def section(self, name: str, timeout: float | str | None = None) -> Iterator[None]:
        """Run code under its own timeout instead of the heartbeat timeout, which also rests for ranks that wait for it.

        Without `timeout`, the launcher's setting for a section of this name applies. Without that, there is no limit.
        """
        self._active_loops()
        limit = parse_duration(timeout) if timeout is not None else self.monitor._section_limit(name) or math.inf
        pulse = self.monitor._pulse
        while name in pulse.open_sections:
            name += "+"
        pulse.open(name, limit)
        try:
            yield
        finally:
            pulse.close(name)

    def save(self) -> Path | None:
        """Save now, and return the checkpoint's path. All ranks must call it.

        The batch or epoch under way counts as finished. Where that cannot be, because the optimizer has yet to step on
        it, the save happens at the next boundary and the result is None.
        """
        loops = self._active_loops()
        self._saves_at_next_boundary = True  # nothing is written then, unless the state has changed again
        step, position = self.step, loops.position
        if loops.is_in_batch:
            if not self._steps.batch_has_stepped:
                return None
            step, position = self._steps.total_with_this_batch(), position._replace(done=position.done + 1)
        elif self._peers.decide(self._steps.has_waiting_gradients(), any):
            return None
        elif loops.is_in_epoch_tail and self._peers.decide(self._fingerprint() != self._at_batches_end, any):
            position = position.next_epoch()
        return self._save(step, position)

    def __enter__(self) -> "Run":
        if self._resources is not None:
            raise RuntimeError("this Run has been entered already")
        self._resources = resources = contextlib.ExitStack()
        try:
            self._enter(resources)
        except BaseException as error:
            self._leave(error)
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._finish()
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._leave(error)

    def _enter(self, resources: contextlib.ExitStack) -> None:
        if not collectives.has_group() and collectives.world_size() > 1:
            raise CheckpointError(
                f"this job has {collectives.world_size()} ranks and no process group: "
                "call torch.distributed.init_process_group before entering Run"
            )
        self.monitor.init_workload_monitoring()
        resources.callback(self.monitor.shutdown_workload_monitoring)
        self._peers = Peers.of_default_group()
        self._agreement = Agreement(self._peers)
        resources.callback(self._agreement.close)
        self._signals = StopSignals(self._on_stop_signal)
        resources.callback(self._signals.restore)
        resources.enter_context(shielding_forked_workers(self._signals.numbers))
        self._checkpoints = Checkpoints(self._peers, self._folder, self._keep)
        resources.callback(self._checkpoints.release)
        self._steps = StepCounter(self._state.optimizers)
        resources.callback(self._steps.close)

        self._loops = Loops(self._steps, self.monitor, self._on_boundary, self._on_batches_end)
        self._last_save: tuple[object, Path] | None = None
        self._at_batches_end: str | None = None
        self._saves_at_next_boundary = False
        with self.section("resume"):
            self._state.capture()  # state that cannot be saved fails now, not at the first save
            if found := self._checkpoints.resume(self._state):
                self._resume(*found)
        self.monitor._pulse.count_steps(self.step)
        self._step_at_boundary, self._saved_at = self.step, time.monotonic()
        self._peers.broadcast(None)  # the folder is tidy, and every rank handles the stop signals

    def _resume(self, path: Path, progress: dict[str, Any]) -> None:
        position, bookmark = Position(*progress["position"]), progress["bookmark"]
        self._steps.settled = progress["step"]
        for optimizer in self._state.optimizers if self.step else ():
            torch_private.mark_as_stepped(optimizer)
        self.monitor.load_state_dict(progress["monitor"])
        saved = Saved(position, progress["rng"], Bookmark(**bookmark) if bookmark else None)
        # A restart after the loops ended must not go back into one that the script broke out of.
        self._loops.resume(saved, is_finished=link.is_supervised() and progress["finished_by"] == _launcher())
        self._last_save = (self.step, position, self._fingerprint(), progress["finished_by"]), path

    def _finish(self) -> None:
        self._steps.settle()
        # At the end of its loops the position says so by itself.
        self._save(self.step, self._loops.position, finished_by=_launcher() if self._loops.was_broken else None)
        if stop_signal := self._peers.decide(self._signals.received, max):
            self._stop(stop_signal)
        self._peers.leave()

    def _leave(self, error: BaseException | None) -> None:
        resources, self._resources = self._resources, None
        if error is not None and (code := _exit_code(error)):
            link.tell("error", **messages.error_fields(error, code))
        if resources is not None:
            resources.close()

    def _on_stop_signal(self, number: int) -> None:
        link.tell("stop", signal=number)
        self._agreement.ask_to_stop(number)

    def _on_batches_end(self) -> None:
        self._at_batches_end = self._fingerprint() if self._loops.is_in_epoch_tail else None

    def _on_boundary(self) -> None:
        step, before, self._step_at_boundary = self.step, self._step_at_boundary, self.step
        if self._peers.rank == 0 and time.monotonic() - self._saved_at >= self._every_seconds:
            self._agreement.ask_to_save()
        wish = self._agreement.at_boundary()
        if wish and wish.stop_signal:
            self._save(step, self._loops.position)
            self._stop(wish.stop_signal)
        is_due = self._every_steps and step // self._every_steps > before // self._every_steps
        if wish or is_due or self._saves_at_next_boundary:
            self._saves_at_next_boundary = False
            try:
                self._save(step, self._loops.position)
            except SaveFailed as error:  # restarting would lose the very work that could not be saved
                self._checkpoints.warn(f"{error}. Training goes on, and the next save will try again.")

    def _stop(self, stop_signal: int) -> None:
        if self._peers.rank == 0 and not link.is_supervised():
            say(f"stopped by {signal.Signals(stop_signal).name} at step {self.step}. The same command resumes.")
        self._peers.broadcast(None)  # torchrun ends all ranks when one exits with an error code
        self._peers.leave()
        self._signals.ignore_from_now_on()
        raise SystemExit(exit_codes.INTERRUPTED if stop_signal == signal.SIGINT else exit_codes.STOPPED)

    def _save(self, step: int, position: Position, finished_by: str | None = None) -> Path:
        """Write a checkpoint, unless the last one holds this very state."""
        self._peers.broadcast(None)  # before the section opens, so that a rank that never comes is not excused
        try:
            with self.section("checkpoint"):
                capture = self._state.capture()
                mark = step, position, self._fingerprint(capture), finished_by
                is_new = self._peers.decide(self._last_save is None or self._last_save[0] != mark, any)
                if is_new or self._last_save is None:
                    progress = {
                        "step": step,
                        "position": list(position),
                        "monitor": self.monitor.state_dict(),
                        "finished_by": finished_by,
                        **self._loops.streams_at(position),
                    }
                    self._last_save = mark, self._checkpoints.save(step, capture, progress)
                return self._last_save[1]
        finally:
            self._saved_at = time.monotonic()

    def _fingerprint(self, capture: Capture | None = None) -> str:
        unnamed = tree.outline([rng.capture(), self.monitor.state_dict()], lambda *_: None)
        return (capture or self._state.capture()).fingerprint(unnamed)

    def _active_loops(self) -> Loops:
        if self._resources is None:
            raise RuntimeError("Run works inside its `with` block only")
        return self._loops


def _schedule(save_every: int | str | None) -> tuple[int, float]:
    """Return the steps between saves, or 0, and the seconds between saves, or infinity."""
    if save_every is None:
        return 0, math.inf
    if isinstance(save_every, int) and not isinstance(save_every, bool) and save_every > 0:
        return save_every, math.inf
    if isinstance(save_every, str) and save_every.strip()[-1:].isalpha():
        return 0, parse_duration(save_every)
    raise ValueError(
        f"save_every is {save_every!r}, and must be a count of steps, such as 500, or a duration with a unit, "
        'such as "10m"'
    )


def _exit_code(error: BaseException) -> int:
    return exit_codes.HOPELESS if isinstance(error, CheckpointError) else messages.exit_code_of(error)


def _launcher() -> str | None:
    """Return what tells this start of the launcher from any other."""
    return os.environ.get(messages.SOCKET_VARIABLE)
