"""The life of one entered `Run`: it resumes, acts at each boundary, and finishes or stops."""

import contextlib
import functools
import signal
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ft_worker import active_session, distributed, torch_private
from ft_worker.checkpoint.manager import CheckpointManager
from ft_worker.data.workers import shielding_forked_workers
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError, SaveFailed
from ft_worker.identity.identity import IdentityCheck
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.monitor.sections import own_timeout
from ft_worker.protocol import client, env_vars, exit_codes, ipc, user_code
from ft_worker.protocol.client import notice_inexact, print_line
from ft_worker.state import restore, rng
from ft_worker.state.placement import Replicas
from ft_worker.state.serialize import fingerprint
from ft_worker.state.state import State
from ft_worker.training import heap_scan, resume
from ft_worker.training.coordinator import Coordinator, StopSignals
from ft_worker.training.ddp import Buckets
from ft_worker.training.heap_scan import Surroundings
from ft_worker.training.loops import Listener, Loops, Position
from ft_worker.training.schedule import Schedule
from ft_worker.training.state_saver import Progress, StateSaver
from ft_worker.training.step_counter import StepCounter

ANY_LAUNCH = "*"


class Session:
    def __init__(
        self,
        state: State,
        schedule: Schedule,
        monitor: RankMonitorClient,
        make_loops: Callable[[StepCounter, RankMonitorClient, Listener], Loops] = Loops,
        survey: Callable[[State], Surroundings] = heap_scan.survey,
    ) -> None:
        """A framework that runs the loops itself brings its own `make_loops` and `survey`."""
        self._state, self._schedule, self._monitor, self._survey = state, schedule, monitor, survey
        self._section = functools.partial(own_timeout, monitor)
        self._resources = contextlib.ExitStack()
        self.steps = StepCounter(state.optimizers)
        self._resources.callback(self.steps.close)
        self.loops = make_loops(self.steps, monitor, self)
        self._resources.callback(self.loops.close)
        self._saver: StateSaver | None = None
        self._source: restore.Source | None = None  # until the loops have arrived
        self._before_skipping = ""
        self._on_disk: object = None  # the mark of the state in the newest checkpoint, where that is known
        self._was_final = self._is_finishing = False

    def enter(
        self, folder: Path, checkpoints: CheckpointManager | None = None, check: IdentityCheck | None = None
    ) -> None:
        """An adapter brings the `checkpoints` in `folder`, which the ranks have met to agree on, and its `check`."""
        self.check = check
        if not distributed.has_group() and distributed.world_size() > 1:
            raise CheckpointError(
                f"this job has {distributed.world_size()} ranks and no process group: "
                "call torch.distributed.init_process_group before entering Run"
            )
        if "trace" in env_vars.features():
            from ft_worker.faults import trace

            trace.check_inside(folder)
        resources = self._resources
        self._monitor.init_workload_monitoring()
        resources.callback(self._monitor.shutdown_workload_monitoring)
        self._monitor.heartbeat_writer.set_step_count(0)
        self._peers = checkpoints.peers if checkpoints else Peers.of_default_group()
        self._checkpoints = checkpoints or CheckpointManager(self._peers, self._choose_folder(folder))
        self.folder = folder = self._checkpoints.root
        self._coordinator = Coordinator(self._peers)
        resources.callback(self._coordinator.close)
        self.signals = StopSignals(self._on_stop_signal)
        resources.callback(self.signals.restore)
        resources.enter_context(shielding_forked_workers(self.signals.numbers))
        resources.callback(self._checkpoints.release)
        with self._section("resume"):
            self._state.inspect()  # state that cannot be saved fails now, not at the first save
            self._checkpoints.claim()
            self._begin(folder)
        active_session.session = self
        resources.callback(setattr, active_session, "session", None)
        self._monitor.heartbeat_writer.set_step_count(self.steps.total)
        self._peers.broadcast(None)  # the folder is tidy, and every rank handles the stop signals

    def ask_to_save(self) -> None:
        """Have all ranks save at a coming boundary. Any thread may call it."""
        self._coordinator.ask_to_save()

    def check_finite(self) -> None:
        """Call it before a framework's own save, which may rotate the good ones away, and be loaded by a restart."""
        assert self._saver is not None
        self._saver.check_finite(self.steps.total)

    def finish(self) -> None:
        self.steps.settle()
        if self._source is not None and self._was_final and self._before_skipping:
            # The loops had nothing left, and the code after them has now run twice.
            is_saved = self._on_disk is not None
            self._restore_again(self._source)
            self._on_disk = self._mark(self.steps.total, self.loops.position) if is_saved else None
        self._is_finishing = True
        stop_signal = self._peers.decide(self.signals.received, max)
        self._save_last(self._finished_by(stop_signal))
        if stop_signal := self._peers.decide(self.signals.received, max):
            self._stop(stop_signal)
        self._peers.leave()

    def leave(self, error: BaseException | None) -> None:
        with self._resources:
            if error is not None and (code := _exit_code(error)):
                client.tell("error", **ipc.error_fields(error, code) | {"place": _place_of(error)})
                if self._saver is not None and code not in (exit_codes.STOPPED, exit_codes.INTERRUPTED):
                    self._saver.after_exception()

    def on_boundary(self) -> None:
        assert self._saver is not None
        step, position, saver = self.steps.total, self.loops.position, self._saver
        self._source = None
        for each in self._buckets:
            each.count_step()
        if self._peers.rank == 0 and self._schedule.is_due_by_clock():
            self._coordinator.ask_to_save()
        if interval := saver.propose_interval():
            self._coordinator.ask_for(interval)
        wish = self._coordinator.at_boundary()
        if wish.stop_signal:
            self._save_last(None)
            self._stop(wish.stop_signal)
        saver.interval = wish.interval or saver.interval
        has_changed = self._has_changed_since_own_save(step, position)
        if self._schedule.is_due(step) or wish.save or has_changed:
            self._save(step, self._progress(step, position))
            if not self.loops.is_in_epoch_tail:  # else the position moves on before the script can leave
                self._on_disk = self._mark(step, position)  # so that leaving at this step does not save it again
        elif saver.is_slow_next():
            if saver.needs_all_ranks_next():
                self._peers.broadcast(None)  # before the section opens, so that a rank that never comes is not excused
            with self._section("snapshot"):
                saver.at_boundary(step, self._progress(step, position), self.steps.began_at)
        else:
            saver.at_boundary(step, self._progress(step, position), self.steps.began_at)

    def on_skipping(self) -> None:
        self._before_skipping = self._fingerprint()

    def on_arrival(self) -> None:
        """Undo what the script did on the way, such as stepping a scheduler at the top of the epoch."""
        if self._source is not None and self._peers.decide(self._fingerprint() != self._before_skipping, any):
            self._restore_again(self._source)
        self._source = self._source if self._was_final else None

    def _restore_again(self, source: restore.Source) -> None:
        with self._section("resume"):
            restore.restore(source, self._peers.rank, self._peers.size, self._state)
            self._after_loading()
            self._peers.broadcast(None)

    def _begin(self, folder: Path) -> None:
        around = self._survey(self._state)
        self._buckets = [Buckets(each) for each in around.wrappers]
        replicas = Replicas(around.replicated, self._state.optimizers)
        self._saver = saver = StateSaver(self._checkpoints, self._state, replicas, self._schedule.retention)
        self._resources.callback(saver.close)
        start = self._resume(saver, around)
        if start.source is not None and start.progress is not None:
            self._source = start.source
            self._after_loading()
            if self.check:
                self.check.report_changes()
            self._take_up(start.progress, start.source.world_size, is_on_disk=bool(start.path))
        for each in self._buckets:
            each.watch()
            self._resources.callback(each.close)
        saver.begin(start)
        saved_step = self.steps.total if start.unsaved else self._checkpoints.newest_step
        self._schedule.begin(saved_step, 0.0 if start.path or start.unsaved else self._age_of_last_save(start.progress))

    def _take_up(self, progress: dict[str, Any], world_size: int, is_on_disk: bool) -> None:
        self.steps.settled, self._was_final = progress["step"], progress.get("is_final", False)
        for optimizer in self._state.optimizers if progress["step"] else ():
            torch_private.mark_as_stepped(optimizer)
        self._monitor.load_state_dict(progress["monitor"])
        if world_size != self._peers.size:
            notice_inexact(f"it was saved by {world_size} ranks, and this job has {self._peers.size}")
        elif "buckets" not in progress and world_size > 2 and self._buckets:
            notice_inexact("a checkpoint of format 1 does not say in which order DDP summed the gradients")
        for each, saved in zip(self._buckets, progress.get("buckets", ()), strict=False):
            each.restore(saved)
        if self._peers.rank >= world_size:
            progress["rng"] = rng.derive_for_rank(progress["rng"], self._peers.rank)
        self.loops.resume(progress, is_finished=self._is_finished(progress["finished_by"]))
        if is_on_disk:
            self._on_disk = self._mark(self.steps.total, self.loops.position, progress["finished_by"])

    def _choose_folder(self, named: Path) -> Path:
        return named

    def _resume(self, saver: StateSaver, around: Surroundings) -> resume.ResumeResult:
        admit = self.check.verify if self.check else None
        return resume.resume(self._peers, self._checkpoints, saver.pool, saver.node_client, self._state, admit)

    def _after_loading(self) -> None:
        if self.check:
            self.check.after_loading()

    def _finished_by(self, stop_signal: int) -> str | None:
        """A restart must not go back into a loop that the script broke out of, and nor must the command that resumes
        after a stop. At the end of its loops the position says so by itself.
        """
        return (ANY_LAUNCH if stop_signal else env_vars.launch()) if self.loops.was_broken else None

    def _is_finished(self, finished_by: str | None) -> bool:
        return finished_by is not None and finished_by in (env_vars.launch(), ANY_LAUNCH)

    def _has_changed_since_own_save(self, step: int, position: Position) -> bool:
        return False

    def _fingerprint(self) -> str:
        return fingerprint(self._state.values())

    @staticmethod
    def _age_of_last_save(progress: dict[str, Any] | None) -> float:
        """Or frequent faults would put the next timed save off for ever."""
        return max(time.monotonic() - progress["saved_at"], 0.0) if progress else 0.0

    def _progress(self, step: int, position: Position, finished_by: str | None = None) -> Progress:
        return lambda: {
            "step": step,
            "monitor": self._monitor.state_dict(),
            "buckets": [each.state() for each in self._buckets],
            "identity": self.check.text if self.check else "",
            "finished_by": finished_by,
            "is_final": self._is_finishing,
            "saved_at": self._schedule.saved_at,
            **self.loops.progress_at(position),
        }

    def _mark(self, step: int, position: Position, finished_by: str | None = None) -> object:
        return (
            step,
            position,
            finished_by,
            fingerprint([self._state.values(), self._monitor.state_dict()]),
            rng.digest(),
        )

    def _save(self, step: int, progress: Progress, metric: float | None = None, is_named: bool = False) -> None:
        assert self._saver is not None
        likeness = self._saver.compare_replicas()  # before the section, so that a rank that never comes is not excused
        with self._section("checkpoint"):
            labels = self._schedule.labels_for(step, metric) | {"is_named": is_named}
            self._saver.save(step, progress, labels, likeness)
        self._on_disk = self._source = None

    def _save_last(self, finished_by: str | None) -> None:
        """Return with the state on disk, or raise SaveFailed."""
        assert self._saver is not None
        step, position = self.steps.total, self.loops.position
        self._peers.broadcast(None)
        with self._section("checkpoint"):
            has_failed = not self._saver.has_saved(step) or self._schedule.has_deferred
        # The mark comes first, since under FSDP1 all ranks must take it together.
        if self._peers.decide(self._mark(step, position, finished_by) != self._on_disk or has_failed, any):
            self._save(step, self._progress(step, position, finished_by))
            self._saved_path()
        self._saver.release_memory()

    def _saved_path(self) -> Path | None:
        assert self._saver is not None
        with self._section("checkpoint"):
            if isinstance(outcome := self._saver.wait(), SaveFailed):
                raise outcome
        return outcome

    def _on_stop_signal(self, number: int) -> None:
        client.tell("stop", signal=number)
        self._coordinator.ask_to_stop(number)

    def _stop(self, stop_signal: int) -> None:
        if self._peers.rank == 0 and not client.is_supervised():
            print_line(
                f"stopped by {signal.Signals(stop_signal).name} at step {self.steps.total}. The same command resumes."
            )
        self._peers.broadcast(None)  # torchrun ends all ranks when one exits with an error code
        self._peers.leave()
        self.signals.ignore_from_now_on()
        raise SystemExit(exit_codes.INTERRUPTED if stop_signal == signal.SIGINT else exit_codes.STOPPED)


def _place_of(error: BaseException) -> str:
    """The traceback of an error in `__enter__` or `__exit__` has not reached the script yet."""
    frames = [*traceback.extract_stack(), *traceback.extract_tb(error.__traceback__)]
    return user_code.place_in([(each.filename, each.lineno or 0, each.name) for each in frames])[-1000:]


def _exit_code(error: BaseException) -> int:
    return exit_codes.UNRECOVERABLE if isinstance(error, CheckpointError) else ipc.exit_code_of(error)
