"""The session of a `Run`, where the script owns the loops, and may save in them or leave them wherever it likes.

A framework knows its objects and keeps to one kind of loop. A script does neither, so this session also looks for what
the script trains with, and refuses what could not be resumed exactly.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ft_worker.checkpoint.manager import CheckpointManager
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError
from ft_worker.identity.identity import Identity, IdentityCheck
from ft_worker.identity.schedules import Schedules
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.protocol import env_vars
from ft_worker.protocol.client import how_to_resume_anyway, notice, notice_inexact
from ft_worker.state import rng, wrappers
from ft_worker.state.freezing import Freezing
from ft_worker.state.serialize import fingerprint
from ft_worker.state.state import State
from ft_worker.training import carried_variables, folder_choice, resume
from ft_worker.training.branch_start import BranchStart
from ft_worker.training.dataset_check import DatasetCheck, fingerprint_of
from ft_worker.training.heap_scan import HeapScanner
from ft_worker.training.loop_checks import IteratorCheck, PersistentLoaders
from ft_worker.training.loops import Position
from ft_worker.training.missing_state import MissingState, refuse
from ft_worker.training.progress import Progress
from ft_worker.training.run_attributes import RunAttributes
from ft_worker.training.run_loops import RunLoops
from ft_worker.training.save_markers import SaveMarkers
from ft_worker.training.schedule import Schedule
from ft_worker.training.session import ANY_LAUNCH, Session
from ft_worker.training.unsaved_iterators import UnsavedIterators, is_of_interest
from ft_worker.training.wrapper_attributes import add_unnamed

_finished: dict[Path, str] = {}  # the folders that this process has finished, with the state that each began with


class RunSession(Session[RunLoops]):
    def __init__(
        self,
        state: State,
        given: Mapping[str, object],
        folder: Path,
        folder_name: str,
        schedule: Schedule,
        monitor: RankMonitorClient,
        start: BranchStart,
    ) -> None:
        """`given` is the script's own dict of `state`, and `folder_name` is the folder as the script has spelled it."""
        state.add_attributes(part := RunAttributes(state))
        super().__init__(state, folder, schedule, monitor)
        self.attributes = part.owner
        self.loops = RunLoops(self)
        self._given, self._folder_name, self._start = given, folder_name, start
        self._scanner, self._iterators = HeapScanner(state), IteratorCheck()
        self._unsaved = UnsavedIterators(state)
        # The state's fingerprint, and the progress, as the latest training loop of an epoch ended.
        self._at_loop_end: tuple[str, dict[str, object]] | None = None
        self._saved_missing_state = self._checked_groups = ""
        self._was_finished_by: str | None = None
        self._step_to_resume: int | None = None
        self._as_loaded = ""  # the state's fingerprint, if the code before the loops must leave it unchanged
        self._has_saved_ahead = False  # by `save`, with a position that the script had yet to reach
        self._has_trained = False
        self._in_training_mode = [each for each in state.owners if isinstance(each, Module) and each.training]

    def step_for_script(self) -> int:
        if not self.loops.has_begun:  # the script may be about to skip that many batches itself
            self.loops.second_loaders.may_skip_to = self.steps.total
        return self.steps.total

    def save(self, metric: float | None, wait: bool) -> Path | None:
        loops, steps = self.loops, self.steps
        if loops.is_fast_forwarding:
            return None  # the attempt that first came this way has made this save
        self._check_groups()
        self._coordinator.meet_to_save()
        loops.restore_postponed_rng()
        step, position, earlier = steps.total, loops.position, None
        if loops.is_in_batch and steps.batch_ends_on_boundary:
            step, position = steps.total_with_this_batch(), position._replace(done=position.done + 1)
        elif loops.is_in_batch or self._peers.decide(steps.has_waiting_gradients(), any):
            if metric is not None and loops.is_in_batch and self._peers.rank == 0:
                notice(
                    "run.save(metric=...) was called in a batch whose optimizer had not stepped, so the checkpoint has "
                    "the weights of the next step. Unless a GradScaler has skipped the step, evaluate after it."
                )
            self._schedule.defer(metric)
            return None
        elif loops.is_in_epoch_tail:
            # A resume cannot begin amid the code after an epoch's loop. It reruns it if that is harmless, or skips it.
            unchanged, earlier = self._at_loop_end or ("", None)
            if self._peers.decide(self._fingerprint() != unchanged, any):
                position, earlier = position.next_epoch(), None
        self._has_saved_ahead = earlier is None
        marker = self._markers.mark_if_needed() if position != loops.position else None
        self._save(step, lambda: earlier or self._progress(step, position) | {"marker": marker}, metric, wait)
        self._on_disk = self._signature(step, position)
        return self._wait_for_save() if wait else None

    # Entering

    def _enter(self) -> None:
        first_rng = rng.capture()
        super()._enter()
        self.loops.postpone_saved_rng(first_rng)
        # The same program has run the code before its loops already. An edited one may mean to change the state there.
        is_same = self.check.is_same_program and not env_vars.resumes_anyway()
        if self._source is not None and self._peers.decide(is_same, all):
            self._as_loaded = self._fingerprint()

    def _open_folder(self) -> CheckpointManager:
        peers = Peers.of_default_group()
        self._start.check_folder(root := folder_choice.agree_on(peers, self._folder_name, self.folder))
        return CheckpointManager(peers, root)

    def _describe_training(self) -> tuple[list[DistributedDataParallel], IdentityCheck]:
        found = self._scanner.scan()
        add_unnamed(self._state, found.unnamed)
        self.persistent_loaders = PersistentLoaders(found.loaders)
        self._resources.callback(self.persistent_loaders.take_back_generators)
        self._missing = MissingState(self._state, self._given, found.missing, found.updaters)
        self._resources.callback(self._missing.watch_optimizers(self.steps).remove)
        self._freezing = Freezing(self._state.owners)
        self._check_for_second_run()
        schedules = Schedules(self._missing.optimizers, self._missing.schedulers)
        ids = set(map(id, schedules.schedulers().values()))
        self._scheduler_names = [name for name, part in self._state.parts.items() if id(part.owner) in ids]
        data = [fingerprint_of(each) for each in found.datasets]
        identity = replace(Identity.of(self._state, schedules, ()), data=data, batches=found.batches_per_epoch)
        check = IdentityCheck(identity, schedules)
        self._datasets = DatasetCheck(check, found.datasets)
        return found.ddp_modules, check

    def _load(self, is_wanted: resume.IsWanted | None = None) -> resume.ResumeResult:
        self._markers = markers = SaveMarkers(self._peers, self.folder)
        if not markers.found or env_vars.resumes_anyway():
            return super()._load(is_wanted)
        resumed = super()._load(markers.is_unmarked)
        has_passed_over = self._peers.broadcast(markers.has_passed_over)
        if has_passed_over and resumed.progress is None and self._schedule.retention.keep == 1:
            raise CheckpointError(
                f"the only checkpoint in {self.folder} is of a run.save() after which the script may have left its "
                "loop, and keep=1 has left none from before. Write keep=2. To train on from it, "
                + how_to_resume_anyway()
            )
        return resumed

    def _load_start(self, found: resume.ResumeResult) -> str | None:
        return self._start.load(self._checkpoints, self._state, self._before_loading, self._restore_buckets, found)

    def _resume_from(self, progress: Progress, saved_ranks: int) -> None:
        self._saved_missing_state, self._was_finished_by = progress["unnamed"], progress["finished_by"]
        self._datasets.resume(progress["data"])
        super()._resume_from(progress, saved_ranks)
        if self._stays_finished():
            self.loops.skip_everything()

    def _before_loading(self, progress: dict[str, Any]) -> None:
        super()._before_loading(progress)
        if (saved := self.check.saved) is not None and not self.check.identity.has_schedulers_of(saved):
            parts, new = self._state.parts, self._state.new_schedulers
            self._state.left_out = {name for name in self._scheduler_names if id(parts[name].owner) in new}
            self._state.left_out |= set(progress["schedulers"][0]).difference(parts)

    def _scheduler_steps(self, place: int, progress: dict[str, Any]) -> int:
        """It steps where the one before it did. Without that, nothing says whether by the step or by the epoch."""
        if steps := progress["schedulers"][1]:
            return int(steps[min(place, len(steps) - 1)])
        if "epoch" not in progress["streams_at"]:
            return int(progress["step"])
        if self._peers.rank == 0:
            notice("the training had no scheduler, so the new one starts from its own beginning.")
        return 0

    def _put_back_set_up(self, progress: dict[str, Any]) -> None:
        super()._put_back_set_up(progress)
        self._freezing.load_state_dict(progress.get("freezing", ()))
        self._checked_groups = self.groups.as_text()

    def _after_loading(self) -> None:
        self._missing.load(self._saved_missing_state)
        super()._after_loading()

    def _stays_finished(self) -> bool:
        """Whether the loops stay left after an earlier `break`. A new launch re-enters them if the program changed."""
        if self._was_finished_by != ANY_LAUNCH:
            return self._was_finished_by is not None and self._was_finished_by == env_vars.launch()
        check, saved = self.check, self.check.saved
        is_launch_new = saved is not None and (saved.launch is None or saved.launch != check.identity.launch)
        if is_launch_new and (not check.is_same_program or env_vars.resumes_anyway()):
            return False
        if is_launch_new and self._peers.rank == 0:
            how = f"change its arguments or source, or {how_to_resume_anyway()}"
            notice(f"the script had left its loops at step {self.steps.total}. To train on, {how}.")
        return True

    def _check_for_second_run(self) -> None:
        """Under a launcher, refuse a folder that an earlier `Run` of this process has finished.

        With no launcher it may be a notebook's cell, which is run again or with more steps. Then it is refused only at
        its end, if it has begun from another state and yet has trained nothing.
        """
        is_second = (
            self.folder in _finished and folder_choice.has_checkpoints(self.folder) and not env_vars.resumes_anyway()
        )
        has_launcher = "TORCHELASTIC_RUN_ID" in os.environ
        if is_second and has_launcher:
            self._refuse_second_run()
        self._first_state = "" if has_launcher else self._fingerprint_at_entry()
        self._is_other_than_finished = is_second and _finished[self.folder] != self._first_state

    def _fingerprint_at_entry(self) -> str:
        """Ignore the write counts of weights that an earlier phase has trained: a second run loads those instead."""
        is_later_phase = any(each.state for each in self._state.optimizers)
        return fingerprint([each.data for each in self._state.parameters]) if is_later_phase else self._fingerprint()

    def _refuse_second_run(self) -> None:
        raise CheckpointError(
            f"an earlier Run of this script has finished its training in {self.folder}, and this one would be handed "
            'that state. Give each Run a folder of its own, as in ft.Run(f"checkpoints/fold-{fold}", state). '
            f"To go on regardless, {how_to_resume_anyway()}"
        )

    # What the loops call

    def on_first_loop(self) -> None:
        found = self._scanner.scan()
        self._missing.refuse_late_objects(found.missing)
        for each in filter(wrappers.is_averager, found.unnamed):
            notice_inexact(f"nothing saves the count of the script's {type(each).__name__}. Add it to the state")
        self._datasets.on_first_loop(found.datasets)
        self.attributes.track_hook_results(is_of_epoch=False, skips_loaded=True)

    def on_pass(self, loader: object, *, is_resumed: bool) -> None:
        if type(loader).__module__ == "accelerate.data_loader":
            raise CheckpointError(
                "Run cannot resume a loader that Accelerate has prepared. Leave it out of accelerator.prepare, and "
                "write DataLoader(data, batch_size, sampler=ft.ResumableDistributedSampler(data))"
            )
        self._missing.check()
        self._unsaved.on_pass(loader)
        self._datasets.on_pass(loader, is_resumed=is_resumed)

    def on_training(self) -> None:
        self._unsaved.on_training(self._iterators.on_training(is_of_interest))
        self._missing.check()
        self._datasets.on_training()
        if self._peers.rank == 0:
            carried_variables.check()
        if not self._has_trained and self._peers.rank == 0:
            folder_choice.remember(self.folder, is_finished=False)
        self._has_trained = True

    def on_training_loop_end(self) -> None:
        if self.loops.is_in_epoch_tail:
            self._at_loop_end = self._fingerprint(), self._progress(self.steps.total, self.loops.position)

    def on_turns_skipped(self) -> None:
        rng.seed_anew(self._given.values())  # or a script that draws its batches at random would draw the same one

    def is_in_eval_mode(self) -> bool:
        return bool(self._in_training_mode) and not any(each.training for each in self._in_training_mode)

    def on_fast_forward(self) -> None:
        self._before_fast_forward = self._as_loaded or self._fingerprint()
        self._step_to_resume = self.steps.finished

    def on_position_reached(self) -> None:
        super().on_position_reached()
        self.attributes.check_restored(is_in_epoch=True)
        if self._step_to_resume is not None:  # the steps that the script has taken on the way are undone too
            self.steps.go_back_to(self._step_to_resume)

    def on_boundary(self) -> None:
        self.persistent_loaders.take_back_generators(only_used=True)
        self._markers.confirm()
        self._unsaved.on_boundary(self.loops.second_loaders.other_iterators)
        self._check_groups()
        super().on_boundary()

    def _check_groups(self) -> None:
        """With a new group, scripts often make a new scheduler too."""
        if (groups := self.groups.as_text()) != self._checked_groups:
            self._checked_groups = groups
            if problem := self.groups.problem():
                refuse(f"{problem}, so a restart could not find it. Make it before Run, a parameter in a model")
            self._missing.refuse_late_objects(self._scanner.scan().missing)

    # Saving and finishing

    def _must_save_again(self, step: int, position: Position) -> bool:
        """`save` has counted the body as finished, and the rest of it may have changed the state since."""
        has_saved_ahead, self._has_saved_ahead = self._has_saved_ahead, False
        return has_saved_ahead and self._peers.decide(self._signature(step, position) != self._on_disk, any)

    def _progress(self, step: int, position: Position, finished_by: str | None = None) -> dict[str, object]:
        progress = super()._progress(step, position, finished_by)
        progress["data"], progress["unnamed"] = self._datasets.text, self._missing.as_text()
        progress["schedulers"] = self._scheduler_names, self.check.schedules.steps_taken()
        progress["freezing"] = self._freezing.state_dict()
        return progress

    def _fingerprint(self) -> str:
        return fingerprint([self._state.values(), self._missing.state_dict(), self._freezing.state_dict()])

    def _is_normal_end(self, error: BaseException | None) -> bool:
        return error is None or (isinstance(error, SystemExit) and error.code in (None, 0))

    def _finish(self) -> None:
        self.loops.restore_postponed_rng()
        self._missing.check()
        if self.loops.has_begun and not self._has_trained and self._is_other_than_finished:
            self._refuse_second_run()
        if self.loops.is_fast_forwarding and self.check.is_same_program and not self._was_final:
            raise CheckpointError(
                "the script has left its loops before they had reached the saved position, since the code between "
                "them has run again for each finished epoch. Write `for epoch in run.epochs(count)`, which skips those"
            )
        self._coordinator.pass_last_boundary()
        super()._finish()
        self._markers.clear()
        _finished.setdefault(self.folder, self._first_state)
        if self._peers.rank == 0:
            folder_choice.remember(self.folder, is_finished=True)

    def _finished_by(self, stop_signal: int) -> str | None:
        loops = self.loops
        is_for_good = self._was_finished_by == ANY_LAUNCH if loops.skips_everything else loops.has_broken_after_work
        return ANY_LAUNCH if is_for_good and loops.has_ended_early else super()._finished_by(stop_signal)
