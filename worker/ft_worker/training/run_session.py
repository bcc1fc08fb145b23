"""The session of a `Run`, where the script owns the loops, and may save or leave them wherever it likes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ft_worker.errors import CheckpointError
from ft_worker.identity.identity import Identity, IdentityCheck, how_to_resume_anyway
from ft_worker.identity.schedules import Schedules
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.protocol import env_vars
from ft_worker.protocol.client import report
from ft_worker.state import rng
from ft_worker.state.serialize import fingerprint
from ft_worker.state.state import State
from ft_worker.training import dataset_check, folder_choice, heap_scan, resume
from ft_worker.training.dataset_check import TrainedData
from ft_worker.training.heap_scan import Surroundings
from ft_worker.training.loop_checks import OwnIterators, Wrappers
from ft_worker.training.loops import Position
from ft_worker.training.missing_state import Omissions
from ft_worker.training.run_loops import ScriptLoops
from ft_worker.training.save_markers import Markers
from ft_worker.training.schedule import Schedule
from ft_worker.training.session import ANY_LAUNCH, Session
from ft_worker.training.state_saver import Progress, StateSaver

_finished: dict[Path, str] = {}  # the folders that this process has finished, with the state that each began with


class RunSession(Session):
    loops: ScriptLoops

    def __init__(self, state: State, given: Mapping[str, Any], schedule: Schedule, monitor: RankMonitorClient) -> None:
        super().__init__(state, schedule, monitor, lambda steps, monitor, _: ScriptLoops(steps, monitor, self))
        self._given, self._wrappers = given, Wrappers()
        self._iterators = OwnIterators()
        self._at_loop_end: tuple[str, dict[str, Any]] | None = None
        self._unnamed_state: str | None = None  # as it was saved
        self._step_to_resume: int | None = None
        self._as_loaded = ""
        self._must_save_again = self._has_trained = self._has_loader = False

    def open(self, name: str, folder: Path) -> None:
        """`name` is the folder as the script has spelled it."""
        self._name, streams = name, rng.capture()
        self.enter(folder)
        self.loops.put_off_streams(streams)
        # The same program has run the code before its loops already. An edited one may mean to change the state there.
        is_same = bool(self.check and self.check.is_same_program) and not env_vars.resumes_anyway()
        if self._source is not None and self._peers.decide(is_same, all):
            self._as_loaded = self._fingerprint()

    def tell_step(self) -> int:
        if not self.loops.has_begun:  # the script may be about to skip that many batches itself
            self._iterators.ignore()
        return self.steps.total

    def save(self, metric: float | None, wait: bool) -> Path | None:
        loops, steps = self.loops, self.steps
        if loops.is_skipping:
            return None  # the attempt that first came this way has made this save
        self._coordinator.meet_to_save()
        loops.catch_up()
        step, position, progress = steps.total, loops.position, None
        if loops.is_in_batch and steps.batch_ends_on_boundary:
            step, position = steps.total_with_this_batch(), position._replace(done=position.done + 1)
        elif loops.is_in_batch or self._peers.decide(steps.has_waiting_gradients(), any):
            self._schedule.defer(metric)
            return None
        elif loops.is_in_epoch_tail:
            # A tail cannot be entered in its middle. A resumed job runs it again if that is harmless, else not at all.
            unchanged, progress = self._at_loop_end or ("", None)
            if self._peers.decide(self._fingerprint() != unchanged, any):
                position, progress = position.next_epoch(), None
        self._must_save_again = progress is None
        marker = self._markers.mark_if_needed() if position != loops.position else None
        now = self._progress(step, position)
        self._save(step, lambda: progress or now() | {"marker": marker}, metric, wait)
        self._on_disk = self._mark(step, position)
        return self._saved_path() if wait else None

    def finish(self) -> None:
        self.loops.catch_up()
        self._omissions.check_entries()
        if self.loops.has_begun and not self._has_trained and self._is_other_than_finished:
            self._refuse_second_run()
        if self.loops.is_skipping and self.check and self.check.is_same_program and not self._was_final:
            raise CheckpointError(
                "the script has left its loops before they had reached the saved position, since the code between "
                "them has run again for each finished epoch. Write `for epoch in run.epochs(count)`, which skips those"
            )
        self._coordinator.pass_last_boundary()
        super().finish()
        self._markers.clear()
        _finished.setdefault(self.folder, self._first_state)
        if self._peers.rank == 0:
            folder_choice.note(self.folder, is_finished=True)

    def on_first_loop(self) -> None:
        around = heap_scan.look_around(self._state)
        self._omissions.check_late(around.omitted)
        self._data.on_first_loop(around.datasets)

    def on_pass(self, loader: Any, *, is_resumed: bool) -> None:
        if type(loader).__module__ == "accelerate.data_loader":
            raise CheckpointError(
                "Run cannot resume a loader that Accelerate has prepared. Leave it out of accelerator.prepare, and "
                "write DataLoader(data, batch_size, sampler=ft.ResumableDistributedSampler(data))"
            )
        self._omissions.check_entries()
        self._data.on_pass(loader, is_resumed=is_resumed)
        self._has_loader = loader is not None

    def on_training(self) -> None:
        self._wrappers.check()
        self._omissions.check_entries()
        self._data.on_training()
        if not self._has_loader:
            self._iterators.look(self.steps.total)
        if not self._has_trained and self._peers.rank == 0:
            folder_choice.note(self.folder, is_finished=False)
        self._has_trained = True

    def on_training_loop_end(self) -> None:
        if self.loops.is_in_epoch_tail:
            self._at_loop_end = self._fingerprint(), self._progress(self.steps.total, self.loops.position)()

    def on_skipping(self) -> None:
        self._before_skipping = self._as_loaded or self._fingerprint()
        self._step_to_resume = self.steps.settled

    def on_arrival(self) -> None:
        super().on_arrival()
        if self._step_to_resume is not None:  # the steps that the script has taken on the way are undone too
            self.steps.go_back_to(self._step_to_resume)

    def on_boundary(self) -> None:
        self._iterators.check(self.steps.total)
        self._markers.confirm()
        super().on_boundary()

    def _has_changed_since_own_save(self, step: int, position: Position) -> bool:
        must_look, self._must_save_again = self._must_save_again, False
        return must_look and self._peers.decide(self._mark(step, position) != self._on_disk, any)

    def _choose_folder(self, named: Path) -> Path:
        chosen, problem = str(named), ""
        if self._peers.rank == 0:
            try:
                folder_choice.check(self._name, named)
                chosen = str(folder_choice.choose(named))
            except CheckpointError as error:
                problem = str(error)
        chosen, problem, first = self._peers.broadcast([chosen, problem, str(named)])
        if problem:
            raise CheckpointError(problem)
        # Ranks read the clock at different times. Nodes may also know one folder by different paths.
        return Path(chosen) if folder_choice.are_alike(first, str(named)) else named

    def _resume(self, saver: StateSaver, around: Surroundings) -> resume.ResumeResult:
        self._omissions = Omissions(self._state, self._given, around.omitted, around.trainers)
        self._resources.callback(self._omissions.watch(self.steps).remove)
        self._check_for_second_run()
        schedules = Schedules(self._state.optimizers, self._omissions.schedulers)
        identity = replace(
            Identity.of(self._state, schedules, ()),
            data=[dataset_check.fingerprint(each) for each in around.datasets],
            batches=around.batches,
        )
        self.check = IdentityCheck(identity, schedules)
        self._data, self._markers = TrainedData(self.check, around.datasets), Markers(self._peers, self.folder)
        is_wanted = self._markers.is_wanted if self._markers.found and not env_vars.resumes_anyway() else None
        start = resume.resume(
            self._peers, self._checkpoints, saver.pool, saver.node_client, self._state, self.check.verify, is_wanted
        )
        has_passed_over = is_wanted and self._peers.broadcast(self._markers.has_passed_over)
        if has_passed_over and start.progress is None and self._schedule.retention.keep == 1:
            raise CheckpointError(
                f"the only checkpoint in {self.folder} is of a run.save() after which the script may have left its "
                f"loop, and keep=1 has left none from before. Write keep=2. To train on from it, "
                f"{how_to_resume_anyway()}"
            )
        if start.progress is not None:
            self._unnamed_state = start.progress.get("unnamed", "")
            self._data.take_up(start.progress)
        return start

    def _after_loading(self) -> None:
        if self._unnamed_state is not None:
            self._omissions.take(self._unnamed_state)
        super()._after_loading()

    def _is_finished(self, finished_by: str | None) -> bool:
        """A `break` at the bottom of a body holds for the next launch too, unless the script may have moved it."""
        assert self.check is not None
        self._was_finished_by = finished_by
        if finished_by != ANY_LAUNCH:
            return super()._is_finished(finished_by)
        saved = self.check.saved
        is_launch_new = saved is not None and (saved.launch is None or saved.launch != self.check.identity.launch)
        if is_launch_new and (not self.check.is_same_program or env_vars.resumes_anyway()):
            return False
        if is_launch_new and self._peers.rank == 0:
            how = f"change its arguments or source, or {how_to_resume_anyway()}"
            report("notice", text=f"the script had left its loops at step {self.steps.total}. To train on, {how}.")
        return True

    def _finished_by(self, stop_signal: int) -> str | None:
        loops = self.loops
        is_final = self._was_finished_by == ANY_LAUNCH if loops.skips_everything else loops.has_broken_late
        return ANY_LAUNCH if is_final and loops.was_broken else super()._finished_by(stop_signal)

    def _fingerprint(self) -> str:
        return fingerprint([self._state.values(), self._omissions.give()])

    def _progress(self, step: int, position: Position, finished_by: str | None = None) -> Progress:
        plain = super()._progress(step, position, finished_by)
        return lambda: plain() | {"data": self._data.text, "unnamed": self._omissions.as_text()}

    def _check_for_second_run(self) -> None:
        """With no launcher it may be a notebook's cell, which is run again or with more steps. Its end will tell."""
        is_second = (
            self.folder in _finished and folder_choice.has_checkpoints(self.folder) and not env_vars.resumes_anyway()
        )
        has_launcher = "TORCHELASTIC_RUN_ID" in os.environ
        if is_second and has_launcher:
            self._refuse_second_run()
        self._first_state = "" if has_launcher else self._how_it_begins()
        self._is_other_than_finished = is_second and _finished[self.folder] != self._first_state

    def _how_it_begins(self) -> str:
        """A later phase's weights were trained the first time and loaded the next, so their writes do not count."""
        is_later_phase = any(each.state for each in self._state.optimizers)
        return fingerprint([each.data for each in self._state.parameters]) if is_later_phase else self._fingerprint()

    def _refuse_second_run(self) -> None:
        raise CheckpointError(
            f"an earlier Run of this script has finished its training in {self.folder}, and this one would be handed "
            'that state. Give each Run a folder of its own, as in ft.Run(f"checkpoints/fold-{fold}", state). '
            f"To go on regardless, {how_to_resume_anyway()}"
        )
