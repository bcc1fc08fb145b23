"""`Session`: the one lifecycle of a training, whether `Run` or a framework owns its loops.

Entering it resumes from the newest saved state. The loops then call `on_boundary` wherever the training could go on
exactly, and it takes a snapshot, saves a checkpoint or stops there. Leaving it normally saves the last step, and
leaving it with an error tells the launcher. `RunSession` and the adapters' `AutoSession` build on it.
"""

import abc
import contextlib
import functools
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

from torch.nn.parallel import DistributedDataParallel

from ft_worker import active_session, distributed, torch_private
from ft_worker.attributes.tracker import AttributeTracker
from ft_worker.checkpoint.manager import CheckpointManager
from ft_worker.checkpoint.rollbacks import Rollback, earliest, skips
from ft_worker.data.workers import shielding_forked_workers
from ft_worker.errors import CheckpointError, NonFiniteState, SaveFailed
from ft_worker.identity.identity import IdentityCheck
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.monitor.sections import own_timeout
from ft_worker.protocol import client, env_vars, exit_codes
from ft_worker.protocol.client import notice_inexact, print_line
from ft_worker.protocol.spike_rule import SpikeRule
from ft_worker.state import restore, rng
from ft_worker.state.groups import Groups
from ft_worker.state.placement import Replicas
from ft_worker.state.schedulers import with_inner
from ft_worker.state.serialize import fingerprint
from ft_worker.state.state import State
from ft_worker.training import exits, resume
from ft_worker.training.coordinator import Coordinator, StopSignals
from ft_worker.training.ddp import BucketOrder, Unreduced, replicated_parameters
from ft_worker.training.local_steps import LocalSteps
from ft_worker.training.loops import Loops, Position
from ft_worker.training.losses import Losses
from ft_worker.training.non_finite import NonFiniteCheck
from ft_worker.training.progress import Progress, upgrade
from ft_worker.training.replica_check import ReplicaCheck
from ft_worker.training.schedule import Schedule
from ft_worker.training.second_loaders import for_added_rank
from ft_worker.training.spikes import SpikeWatch
from ft_worker.training.state_saver import StateSaver
from ft_worker.training.step_counter import StepCounter
from ft_worker.training.wrapper_attributes import track_wrappers

ANY_LAUNCH = "*"  # as `finished_by`: the loops stay finished for later launches too

LoopsT = TypeVar("LoopsT", bound=Loops)


class Session(abc.ABC, Generic[LoopsT]):
    """A context manager for all ranks, which can be entered once."""

    loops: LoopsT  # a subclass makes them
    attributes: AttributeTracker  # and this, which a part of the state saves
    _fit_name = ""  # of the framework's call that trains

    def __init__(self, state: State, folder: Path, schedule: Schedule, monitor: RankMonitorClient) -> None:
        self.folder, self.steps, self.monitor = folder, StepCounter(state.optimizers), monitor
        self.losses = Losses(self.steps)
        self._spikes: SpikeWatch | None = None
        self._state, self._schedule = state, schedule
        self._section = functools.partial(own_timeout, monitor)
        self._resources = contextlib.ExitStack()
        self._source: restore.Source | None = None  # what has been loaded, for as long as it may be needed again
        self._before_fast_forward = ""  # the state's fingerprint
        self._on_disk: object = None  # the signature of the newest checkpoint's content, where that is known
        self._steps_of_new: dict[int, int] = {}  # by the places of the schedulers that are new to the training
        self._resumed_step = 0
        self._was_final = False  # whether the loaded state is that of a training that had finished
        self._has_begun = self._is_finishing = False

    def __enter__(self) -> None:
        try:
            self._enter()
        except BaseException as error:
            self.leave(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._is_normal_end(error):
                self._finish()
            elif isinstance(error, Exception | SystemExit) and not isinstance(error, CheckpointError):
                self._non_finite.after_exception()
        except BaseException as failure:
            error = failure
            raise
        finally:
            self.leave(error)

    def leave(self, error: BaseException | None = None) -> None:
        """Give everything back without a last save."""
        with self._resources:
            code = 0 if error is None else exits.report(error)
            self.losses.flush(may_wait=code in (0, exit_codes.STOPPED))
            if self._has_begun and code not in (0, exit_codes.STOPPED, exit_codes.INTERRUPTED):
                self._saver.after_exception()

    @property
    def step_under_way(self) -> int:
        """The step whose batch the script is in, and between batches the last that is finished."""
        return self.steps.total + (self.loops.is_in_batch and not self.steps.batch_has_stepped)

    def ask_to_save(self) -> None:
        """Have all ranks save at a coming boundary. Any thread may call it."""
        self._coordinator.ask_to_save()

    @property
    def rollbacks(self) -> list[Rollback]:
        """The training's rollbacks in their order, as of the resume."""
        return self._checkpoints.rollbacks

    def ask_to_roll_back(self, rollback: Rollback) -> None:
        """Have all ranks roll back at a coming boundary, and before any save. Any one rank may call it."""
        self._coordinator.ask_to_roll_back(rollback)

    def roll_back(self, rollback: Rollback) -> NoReturn:
        """Have the job restart from the newest state up to `rollback.to_step`. That is no fault.

        All ranks call it before a boundary's snapshot, as they have agreed. With no launcher of ours, it raises.
        """
        self.losses.flush()
        with self._section("checkpoint"):
            self._checkpoints.add_rollback(rollback)
            self._saver.before_restart()
        exits.after_rollback(self._peers, self.signals, rollback)

    def check_finite(self) -> None:
        """Call it before a framework's own save, which may rotate the good ones away, and be loaded by a restart."""
        self._non_finite.check_now()

    # Entering

    @abc.abstractmethod
    def _open_folder(self) -> CheckpointManager:
        """Return the checkpoints that the ranks have agreed to use, which need not be in `self.folder`."""

    @abc.abstractmethod
    def _describe_training(self) -> tuple[list[DistributedDataParallel], IdentityCheck]:
        """Return the DDP modules, in the same order on all ranks, and what refuses another training's state."""

    def _enter(self) -> None:
        resources, monitor = self._resources, self.monitor
        resources.callback(self.steps.close)
        resources.callback(self.loops.close)
        if not distributed.has_group() and distributed.world_size() > 1:
            raise CheckpointError(
                f"this job has {distributed.world_size()} ranks and no process group: "
                "call torch.distributed.init_process_group before entering Run"
            )
        if "trace" in env_vars.features():
            from ft_worker.faults import trace

            trace.check_inside(self.folder)
        monitor.init_workload_monitoring()
        resources.callback(monitor.shutdown_workload_monitoring)
        monitor.heartbeat_writer.set_step_count(0)
        self._checkpoints = checkpoints = self._open_folder()
        self._peers, self.folder = checkpoints.peers, checkpoints.root
        self._coordinator = Coordinator(self._peers)
        resources.callback(self._coordinator.close)
        self.signals = StopSignals(functools.partial(exits.ask_to_stop, self._coordinator))
        resources.callback(self.signals.restore)
        resources.enter_context(shielding_forked_workers(self.signals.numbers))
        resources.enter_context(self.loops.second_loaders.watching())
        resources.callback(checkpoints.release)
        with self._section("resume"):
            self._state.inspect()  # state that cannot be saved fails now, not at the first save
            checkpoints.claim()
            self._begin()
        active_session.session = self
        resources.callback(setattr, active_session, "session", None)
        monitor.heartbeat_writer.set_step_count(self.steps.total)
        self._peers.broadcast(None)  # the folder is tidy, and every rank handles the stop signals

    def _begin(self) -> None:
        ddp_modules, self.check = self._describe_training()
        self._bucket_orders = [BucketOrder(each) for each in ddp_modules]
        self.attributes.add_comm_hooks(ddp_modules)
        track_wrappers(self._state)
        replicas = Replicas(replicated_parameters(self._state, ddp_modules), self._state.optimizers)
        given = self._peers.broadcast(SpikeRule.of_this_job())  # whatever the other nodes' flags
        rule = SpikeRule(*given) if given else None
        retention = self._schedule.retention._replace(back=rule.back if rule else 0)
        self._local_steps = LocalSteps(self._state, ddp_modules)
        self._resources.callback(self._local_steps.close)
        self._replica_check = ReplicaCheck(self._peers, self._state, replicas, self._local_steps, self.roll_back)
        self._saver = StateSaver(self._checkpoints, self._state, replicas, self._replica_check, retention)
        self._resources.callback(self._saver.close)
        self._unreduced = Unreduced(ddp_modules)
        self.groups = Groups(self._state, self.check.schedules.schedulers().values(), lambda: self.loops.is_resuming)
        self._resources.callback(self.groups.close)
        resumed, seconds_since_save = self._load(), 0.0
        if resumed.source is not None and resumed.progress is not None:
            self._source, progress = resumed.source, upgrade(resumed.progress)
            self._resume_from(progress, resumed.source.world_size)
            if resumed.path:
                self._on_disk = self._signature(self.steps.total, self.loops.position, progress["finished_by"])
            elif not resumed.unsaved:  # or frequent faults would put the next timed save off for ever
                seconds_since_save = max(time.monotonic() - progress["saved_at"], 0.0)
        for each in self._bucket_orders:
            each.record()
            self._resources.callback(each.close)
        if rule:
            self._spikes = SpikeWatch(rule, self._state, self._peers)
            self._spikes.begin((resumed.progress or {}).get("spikes", ""), self._checkpoints.lineage, self.steps.total)
            self.losses.norm_after = self._spikes.norm_after
        self.losses.watch(self._resources, is_logged=self._peers.rank == 0)
        self.loops.skips.plan(skips(self.rollbacks))
        self._saver.begin(resumed)
        self._non_finite = NonFiniteCheck(self, self._peers, self._state, self._saver.weights)
        self._resources.callback(self._non_finite.close)
        self._schedule.begin(self.steps.total if resumed.unsaved else self._checkpoints.newest_step, seconds_since_save)
        self._has_begun = True

    def _load(self, is_wanted: resume.IsWanted | None = None) -> resume.ResumeResult:
        saver, verify = self._saver, self._before_loading
        return resume.resume(
            self._peers,
            self._checkpoints,
            saver.pool,
            saver.node_client,
            self._state,
            verify,
            is_wanted,
            self._fit_name,
            self._restore_buckets,
            self._load_start,
        )

    def _load_start(self, found: resume.ResumeResult) -> str | None:
        return None

    def _before_loading(self, progress: dict[str, Any]) -> None:
        # After a `break` at the bottom of its loop, the next trial of a sweep would take a step, and so pass for more.
        self.check.verify(progress, may_retune=progress.get("finished_by") != ANY_LAUNCH)
        self._steps_of_new = {at: self._scheduler_steps(at, progress) for at in self.check.replaced}
        outermost = self.check.schedules.outermost
        self._state.new_schedulers.update(id(each) for at in self.check.replaced for each in with_inner(outermost[at]))
        self._put_back_set_up(progress)

    @abc.abstractmethod
    def _scheduler_steps(self, place: int, progress: dict[str, Any]) -> int:
        """Return how often a scheduler that is new to the training would have stepped by now."""

    def _put_back_set_up(self, progress: dict[str, Any]) -> None:
        """Make the script's objects such that their state fits."""
        self.groups.load(progress.get("groups", ""))

    def _restore_buckets(self, progress: dict[str, Any]) -> None:
        for each, saved in zip(self._bucket_orders, upgrade(progress)["buckets"] or (), strict=False):
            each.load_state_dict(saved)

    def _after_loading(self) -> None:
        self.check.after_loading(self._steps_of_new)

    def _resume_from(self, progress: Progress, saved_ranks: int) -> None:
        """The script's state has been loaded. Put back all that is saved beside it."""
        self._after_loading()
        self.check.report_changes()
        if progress.get("groups") and not self.check.is_same_program and self._peers.rank == 0:
            client.notice("the groups that the training has added to its optimizer keep their own saved settings.")
        self._resumed_step = progress["step"]
        if not self.check.is_put_off:
            self.check.report_retuning(self._resumed_step)
        self._note_unfrozen(progress.get("unfrozen", ()))
        self.steps.finished, self._was_final = progress["step"], progress["is_final"]
        for optimizer in self._state.optimizers if progress["step"] else ():
            torch_private.mark_as_stepped(optimizer)
        self.monitor.load_state_dict(progress["monitor"])
        if saved_ranks != self._peers.size:
            notice_inexact(f"it was saved by {saved_ranks} ranks, and this job has {self._peers.size}")
        elif progress["buckets"] is None and saved_ranks > 2 and self._bucket_orders:
            notice_inexact("a checkpoint of format 1 does not say in which order DDP summed the gradients")
        if self._peers.rank >= saved_ranks:
            progress["rng"] = rng.derive_for_rank(progress["rng"], self._peers.rank)
            progress["second_loaders"] = for_added_rank(progress.get("second_loaders"))
        self.loops.resume(progress)

    # What the loops call

    def on_fast_forward(self) -> None:
        self._before_fast_forward = self._fingerprint()

    def on_position_reached(self) -> None:
        """Undo what the script did on the way, such as stepping a scheduler at the top of the epoch."""
        if self._source is not None:
            is_stale = self._fingerprint() != self._before_fast_forward or self.attributes.is_incomplete
            if self._peers.decide(is_stale, any):
                self._load_again(self._source)
        self.attributes.structure.compile_again(is_same_program=self.check.is_same_program)
        if not self._was_final:
            self._source = None
        self.losses.forget_passes()

    def on_boundary(self) -> None:
        step, position, saver = self.steps.total, self.loops.position, self._saver
        if self.check.is_put_off:
            if step == self._resumed_step:
                return  # the finished training's state must not be saved as this one's
            self.check.report_retuning(self._resumed_step)
        self._source = None
        self._end_step(step)
        saver.time_step()
        self._note_unfrozen()
        for each in self._bucket_orders:
            each.count_step()
        self._non_finite.at_boundary(saver.non_finite_checkpoint)
        if self._peers.rank == 0 and self._schedule.is_due_by_clock():
            self._coordinator.ask_to_save()
        if interval := saver.propose_interval():
            self._coordinator.ask_for_interval(interval)
        if self._local_steps.should_compare(step):
            self._coordinator.ask_to_compare()
        request = self._coordinator.at_boundary()
        if request.rollback:
            self.grant(earliest([request.rollback, self._coordinator.rollback]) or request.rollback)
        saver.is_doubted = self._coordinator.rollback is not None
        is_due, stop_signal = False, request.stop_signal
        if not stop_signal and (self._must_save_again(step, position) or request.save or self._schedule.is_due(step)):
            is_due = True
            stop_signal = saver.wait_for_write_or_stop(lambda: self.signals.received, self._section("checkpoint"))
        if stop_signal:
            self._save_last(None, is_stop=True)
            self._stop(stop_signal)
        if request.interval:
            saver.interval = request.interval
        self._replica_check.at_boundary(step, is_asked=request.compare)
        if self._non_finite.is_before_suspect:
            saver.bring_snapshot_forward()
        progress = functools.partial(self._progress, step, position)
        if is_due:
            self._save(step, progress)
            if not self.loops.is_in_epoch_tail:  # else the position moves on before the script can leave
                self._on_disk = self._signature(step, position)  # so that leaving at this step does not save it again
        elif saver.is_slow_next():
            if saver.needs_all_ranks_next():
                self._peers.broadcast(None)  # before the section opens, so a rank that never comes is not excused
            with self._section("snapshot"):
                saver.at_boundary(step, progress, self.steps.began_at)
        else:
            saver.at_boundary(step, progress, self.steps.began_at)

    def _end_step(self, step: int) -> None:
        """All ranks call it before the step's state is saved in any form. A second call does nothing."""
        passes = self.losses.end_step(step)
        if passes is None or self._spikes is None:
            return
        if rollback := self._spikes.judge(step, passes, self.loops.phase, self.rollbacks):
            self.ask_to_roll_back(rollback)

    def _load_again(self, source: restore.Source) -> None:
        with self._section("resume"):
            restore.restore(source, self._peers.rank, self._peers.size, self._state, self._put_back_set_up)
            self._after_loading()
            self._peers.broadcast(None)

    # Saving

    def _meet_before_save(self) -> None:
        """Return once all ranks are here, unless one has asked for a rollback whose boundary is still to come."""
        if asked := self._peers.decide(self._coordinator.rollback, earliest):
            self.grant(asked)

    def grant(self, asked: Rollback) -> NoReturn:
        """The ranks may hold different requests, so they agree on one first."""
        if asked.cause == "non_finite":
            self._non_finite.arrive()
        asked = Rollback(*self._peers.decide(asked, lambda by_rank: earliest(by_rank) or asked))
        if asked.cause == "non_finite":
            self._non_finite.handle(NonFiniteState(asked.from_step, asked.detail))
        self.roll_back(asked)

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """For all ranks, around whatever waits for a checkpoint and so learns whether its state was finite."""
        try:
            with self._section("checkpoint"):
                yield
        except NonFiniteState as found:
            self._non_finite.handle(found)

    def _note_unfrozen(self, saved: Sequence[int] = ()) -> None:
        if parameters := self._unreduced.newly_unfrozen(saved):
            self._saver.forget_replicas(parameters)
            if self._peers.rank == 0:
                client.notice(
                    "the script has unfrozen weights that were frozen as DDP was made. DDP does not all-reduce their "
                    "gradients, so they differ between ranks, and each rank's copy is saved."
                )

    def _must_save_again(self, step: int, position: Position) -> bool:
        return False

    def _progress(self, step: int, position: Position, finished_by: str | None = None) -> dict[str, object]:
        """Return the entries of `Progress`."""
        return {
            "step": step,
            "monitor": self.monitor.state_dict(),
            "buckets": [each.state_dict() for each in self._bucket_orders],
            "replicas": self._replica_check.state_dict(),
            "identity": self.check.text,
            "groups": self.groups.as_text(),
            "unfrozen": self._unreduced.unfrozen,
            "finished_by": finished_by,
            "is_final": self._is_finishing,
            "saved_at": self._schedule.saved_at,
            "save_seconds": self._saver.save_seconds,
            **({"spikes": self._spikes.as_text()} if self._spikes else {}),
            **self.loops.progress_at(position),
        }

    def _fingerprint(self) -> str:
        return fingerprint(self._state.values())

    def _signature(self, step: int, position: Position, finished_by: str | None = None) -> object:
        """Return a value that stays the same for as long as a new checkpoint would hold nothing new."""
        state = fingerprint([self._state.values(), self.monitor.state_dict()])
        return step, position, finished_by, state, rng.digest()

    def _save(
        self, step: int, progress: Callable[[], dict[str, object]], metric: float | None = None, is_named: bool = False
    ) -> None:
        """Begin a checkpoint. `is_named` says that the script is told its path."""
        self._refuse_finished_weights(step)
        self._end_step(step)
        self._meet_before_save()
        self._note_unfrozen()
        self._replica_check.compare(step)  # before the section, so a rank that never comes is not excused
        with self._saving():
            labels = self._schedule.labels_for(step, metric) | {"is_named": is_named}
            self._saver.save(step, progress, labels)
        self._on_disk = self._source = None

    def _refuse_finished_weights(self, step: int) -> None:
        if step == self._resumed_step:
            self.check.end_without_a_step()

    def _wait_for_save(self) -> Path | None:
        with self._saving():
            if isinstance(outcome := self._saver.wait(), SaveFailed):
                raise outcome
        return outcome

    def _save_last(self, finished_by: str | None, is_stop: bool) -> None:
        """Return with the state on disk, or raise SaveFailed."""
        step, position = self.steps.total, self.loops.position
        self._meet_before_save()
        with self._saving():
            if is_stop:
                self._saver.make_way_for(step)
            is_missing = not self._saver.has_saved(step) or self._schedule.has_deferred
        # The signature comes first, since under FSDP1 all ranks must take it together.
        if self._peers.decide(self._signature(step, position, finished_by) != self._on_disk or is_missing, any):
            self._save(step, functools.partial(self._progress, step, position, finished_by))
            self._wait_for_save()
        else:  # the script goes on to use the live weights
            self._replica_check.compare(step)
        self._saver.release_memory()

    # Finishing and stopping

    def _is_normal_end(self, error: BaseException | None) -> bool:
        return error is None

    def _finish(self) -> None:
        self.steps.count_steps_outside_batch()
        self._refuse_finished_weights(self.steps.total)
        if self._source is not None and self._was_final and self._before_fast_forward:
            # The loops had nothing left, and the code after them has now run twice.
            self._load_again(self._source)
            if self._on_disk is not None:
                self._on_disk = self._signature(self.steps.total, self.loops.position)
        self._is_finishing = True
        stop_signal = self._peers.decide(self.signals.received, max)
        self._save_last(self._finished_by(stop_signal), is_stop=bool(stop_signal))
        self._non_finite.end_replay()
        if stop_signal := self._peers.decide(self.signals.received, max):
            self._stop(stop_signal)
        self._peers.leave()

    def _finished_by(self, stop_signal: int) -> str | None:
        """A restart must not go back into a loop that the script broke out of, and nor must the command that resumes
        after a stop. If the loops have run to their end, the position says so by itself.
        """
        return (ANY_LAUNCH if stop_signal else env_vars.launch()) if self.loops.has_ended_early else None

    def _stop(self, stop_signal: int) -> None:
        if self._peers.rank == 0 and not client.is_supervised():
            name = signal.Signals(stop_signal).name
            print_line(f"stopped by {name} at step {self.steps.total}. The same command resumes.")
        exits.after_stop(self._peers, self.signals, stop_signal)
