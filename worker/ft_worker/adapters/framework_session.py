"""`FrameworkSession`: resumes a fit from its framework's own checkpoints, where an `AutoSession` cannot be had.

It uses only the framework's public API, so it runs on any release and in any set-up. The adapter gives the fit the
checkpoint that `choose` returns, tells the session of each step, and has the framework save when the session says so.
"""

import contextlib
import dataclasses
import functools
import os
import secrets
import time
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import torch.distributed as dist

from ft_worker import active_session, distributed
from ft_worker.adapters import fit_records, framework_checkpoints
from ft_worker.adapters.auto_session import Fit, claim_folder, fall_back_to_heartbeats, use_heartbeats_only
from ft_worker.adapters.fit_data import FitOutline
from ft_worker.adapters.fit_records import LoggerRecord, RecordKeeper
from ft_worker.adapters.fit_start import FitStart
from ft_worker.adapters.framework_checkpoints import FrameworkCheckpoints
from ft_worker.adapters.places import Place
from ft_worker.checkpoint import disk
from ft_worker.data.workers import shielding_forked_workers
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError
from ft_worker.identity.identity import Identity, IdentityCheck, refuse_unless_resuming_anyway
from ft_worker.identity.schedules import Schedules
from ft_worker.protocol import client, env_vars, spike_rule
from ft_worker.training import exits
from ft_worker.training.coordinator import Coordinator, StopSignals, stop_signals
from ft_worker.training.folder_choice import has_checkpoints
from ft_worker.training.step_counter import LongestStep

T = TypeVar("T")

_WEIGHTS_ONLY_OFF = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"


class Resume(NamedTuple):
    """What a fit gets as it is called."""

    outline: FitOutline
    problem: str = ""  # why the earlier fit that this is had no exact resume
    path: str | None = None
    step: int = 0
    seconds: float = 0.0  # that the checkpoint took to write
    written_at: float = 0.0
    notes: dict[str, Any] | None = None
    identity: str = ""  # of the training that wrote the checkpoint
    is_finished: bool = False


def choose(place: Place, start: FitStart, outline: FitOutline, rank: int, size: int) -> Resume:
    """Return the newest whole checkpoint of the earlier fit that this is. All ranks call it, even with no group yet."""
    fits = disk.glob(place.folder, f"{place.kind}-*")
    if not any(disk.exists(each / framework_checkpoints.SUBFOLDER) for each in fits):
        return Resume(outline)
    refusal, found = "", list[Any]()
    if rank == 0:
        try:
            found = list(_find(place, start, outline)[1:])
        except CheckpointError as error:
            refusal = str(error)
    refusal, found = _from_rank_0((refusal, found), rank, size)
    if refusal:
        exits.report(failure := CheckpointError(refusal))
        raise failure
    return Resume(outline, *found)


def _find(place: Place, start: FitStart, outline: FitOutline) -> Resume:
    identity = outline.with_data().identity
    folder, is_finished = fit_records.earlier_fit(place, identity, start)
    if folder is None or (newest := (checkpoints := FrameworkCheckpoints(folder)).newest()) is None:
        return Resume(outline)
    check = IdentityCheck(identity, Schedules([], []), place.how_to_start_anew)
    check.verify({"identity": newest.identity}, may_retune=not is_finished)
    check.report_changes()
    path, notes = str(checkpoints.folder / newest.path), newest.notes
    return Resume(
        outline,
        notes["problem"],
        path,
        newest.step,
        newest.seconds,
        newest.written_at,
        notes,
        newest.identity,
        is_finished,
    )


def _from_rank_0(value: T, rank: int, size: int) -> T:
    """With no group, rank 0 does not wait, since it may have yet to start the other ranks."""
    if size == 1 or distributed.has_group():
        return value if size == 1 else Peers.of_default_group().broadcast(value)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ[env_vars.STORE_PORT]), wait_for_workers=False)
    peers, key = Peers(store, rank, size, "ft/fit"), str(store.add(f"ft/fits of/{rank}", 1))
    if rank == 0:
        peers.post(key, value)
    return cast(T, peers.wait_for(key))


@dataclasses.dataclass
class _Steps:
    total: int


class FrameworkSession:
    """It does nothing until it has been given a `problem`, and has then begun. All ranks make the same calls."""

    def __init__(self, undo: contextlib.ExitStack, name: str, framework: str, fit: Fit, resume: Resume) -> None:
        """Make it before the framework loads the checkpoint. `name` is that of the call that trains."""
        self.problem, self.is_running = resume.problem, False
        self.steps, self._saved_step = _Steps(resume.step), resume.step
        self._name, self._framework, self._fit, self._resume = name, framework, fit, resume
        self._seconds, self._saved_at = resume.seconds, time.monotonic() - max(time.time() - resume.written_at, 0)
        self._is_wanted, self._stop_signal, self._longest_step = False, 0, LongestStep()
        self._has_checkpoint = resume.path is not None
        self._retuned: IdentityCheck | None = None
        self._records = RecordKeeper(fit.place, fit.start)
        self._resources, self._while_loading = contextlib.ExitStack(), undo.enter_context(contextlib.ExitStack())
        undo.push(lambda _kind, error, _traceback: self.leave(error))
        if resume.path:
            self.use(resume.problem)
        # Older releases rely on `torch.load` taking any pickle, as it once did. This file is the job's own.
        if resume.path and not {_WEIGHTS_ONLY_OFF, "TORCH_FORCE_WEIGHTS_ONLY_LOAD"} & os.environ.keys():
            os.environ[_WEIGHTS_ONLY_OFF] = "1"
            self._while_loading.callback(os.environ.pop, _WEIGHTS_ONLY_OFF, None)

    def use(self, problem: str) -> None:
        """`problem` is why the fit cannot be resumed exactly."""
        self.problem = problem
        self._resources.enter_context(shielding_forked_workers(set(stop_signals())))

    def check_optimizers(self, optimizers: list[Any], schedulers: list[Any], *, may_retune: bool) -> None:
        """Call it before the framework loads their state, which would undo a new learning rate without a word.

        The framework cannot load one kind of scheduler into another.
        """
        resume, outline = self._resume, self._resume.outline
        try:
            schedules = Schedules(optimizers, schedulers)
            identity = outline.identity.with_schedules(schedules)
        except Exception:  # they may be just why the fit has no exact resume
            schedules, identity = Schedules([], []), outline.identity
        self._resume = resume._replace(outline=outline._replace(identity=identity))
        if resume.identity:
            saved = Identity.from_text(resume.identity)
            may_retune &= bool(identity.set_up and saved.set_up) and identity.has_schedulers_of(saved)
            check = IdentityCheck(identity, schedules, self._fit.place.how_to_start_anew)
            check.verify({"identity": resume.identity}, may_retune=may_retune and not resume.is_finished)
            self._retuned = check if may_retune else None

    def begin(self, step: int, loggers: list[LoggerRecord]) -> None:
        """With a `problem`, call it just before the first step. A framework may install signal handlers until then."""
        problem, self.problem, fit = self.problem, "", self._fit
        if self._retuned:
            self._retuned.after_loading({})
        self._data, self._peers = self._resume.outline.with_data(), (peers := Peers.of_default_group())
        claimed = claim_folder(fit, peers, lambda: self._records.find(self._data.identity))
        if isinstance(claimed, str):
            use_heartbeats_only(fit.monitor, self._name, claimed)
            return
        manager, self._problem = claimed[0], problem
        self._resources.callback(manager.release)
        manager.claim()
        self.folder = manager.root
        with manager.failing_together():
            if peers.rank == 0:
                self._open_folder()
        if peers.decide(self._resume.path, lambda paths: len(set(paths))) > 1:
            raise RuntimeError(f"the ranks have not all found the checkpoints in {self.folder}")
        self._records.confirm(self._data.identity, loggers)
        self.steps.total = self._saved_step = step
        self._start_listening(step)
        if peers.rank == 0:
            self._report_start()
        if self._retuned:
            self._retuned.report_retuning(step)
        peers.broadcast(None)  # every rank handles the stop signals

    def at_boundary(self, step: int) -> bool:
        """While it runs, call it wherever the framework could save. Return whether it should, until it has."""
        self._while_loading.close()  # Trainer loads its generators only as the first step begins
        self._longest_step.at_boundary(is_told=os.environ.get(env_vars.LOCAL_RANK) == "0")
        is_new, schedule = step > self._saved_step, self._fit.schedule
        if self._peers.rank == 0 and is_new and not self._is_wanted and self._is_due_by_clock():
            self._coordinator.ask_to_save()
        request = self._coordinator.at_boundary()
        self._stop_signal = self._stop_signal or request.stop_signal
        if self._stop_signal and not is_new:
            self._stop()
        self._is_wanted |= request.save or schedule.is_due(step) or bool(self._stop_signal)
        return self._is_wanted and is_new

    def count_step(self, step: int) -> None:
        if self.is_running:
            self.steps.total = step
            self._fit.monitor.heartbeat_writer.end_batch(step)

    @property
    def is_stopping(self) -> bool:
        return bool(self._stop_signal)

    @property
    def step_under_way(self) -> int:
        return self.steps.total

    def ask_to_save(self) -> None:
        self._coordinator.ask_to_save()

    def new_folder(self, step: int) -> Path:
        """Return where the framework is to write a checkpoint that the script has not asked for."""
        name = self._peers.broadcast(f"step-{step:08}-{secrets.token_hex(3)}")  # a step may be saved twice
        return self.folder / framework_checkpoints.SUBFOLDER / name

    def on_saved(self, step: int, path: Path, began: float, notes: dict[str, Any], error: Exception | None) -> None:
        """The framework has written a checkpoint there since the time `began`, or has failed with `error`."""
        problem = self._peers.first_problem(_describe(error))
        if self._peers.rank == 0:
            problem = problem or self._add(step, path, began, notes)
            self._checkpoints.remove_unlisted()
        if (problem := self._peers.broadcast(problem)) and not path.is_relative_to(self.folder):
            return  # a callback may have moved the script's checkpoint away
        self._seconds, self._saved_at, self._is_wanted = time.monotonic() - began, time.monotonic(), False
        self._fit.schedule.begin(step, 0.0)
        if problem:
            self._on_failed_save(step, problem)
        else:
            self._saved_step, self._has_checkpoint = step, True
            if self._peers.rank == 0:
                client.report({"kind": "saved", "step": step, "path": str(path), "seconds": self._seconds})
            client.send({"kind": "earlier_save", "seconds": self._seconds})
        if self._stop_signal:
            self._stop()

    def add_scripts_checkpoint(self, step: int, path: Path, began: float, notes: dict[str, Any]) -> None:
        """For one that the script may overwrite, so that it spares no save. One rank may call it alone."""
        if self._peers.rank == 0:
            self._add(step, path, began, notes)

    def finish(self, loggers: list[LoggerRecord]) -> None:
        """The training has run to its end."""
        if self.is_running:
            self._records.update(loggers, is_finished=True)
            self._data.note_changes()
            self._stop_signal = self._peers.decide(self._signals.received, max)
            if self._stop_signal:
                self._stop()
            self._peers.leave()
        self.leave(None)

    def leave(self, error: BaseException | None) -> None:
        if error is not None and (self.is_running or isinstance(error, CheckpointError)):
            exits.report(error)
        self.is_running = False
        self._resources.close()

    def _add(self, step: int, path: Path, began: float, notes: dict[str, Any]) -> str:
        """Return why it could not be listed, or ""."""
        identity, notes = self._data.identity.as_text(), notes | {"problem": self._problem}
        try:
            self._checkpoints.add(
                step, path, identity, time.monotonic() - began, notes, self._fit.schedule.retention.keep
            )
        except OSError as error:
            return _describe(error)
        return ""

    def _open_folder(self) -> None:
        if self._resume.path is None and has_checkpoints(self.folder):
            refuse_unless_resuming_anyway(
                f"the state in {self.folder} needs an exact resume, and {self._problem}. "
                f"Undo that change, or to start anew, {self._fit.place.how_to_start_anew}"
            )
        self._checkpoints = FrameworkCheckpoints(self.folder)
        self._checkpoints.remove_unlisted()
        self._checkpoints.folder.mkdir(exist_ok=True)

    def _start_listening(self, step: int) -> None:
        monitor, resources = self._fit.monitor, self._resources
        if not monitor.is_initialized:
            monitor.init_workload_monitoring()
        monitor.heartbeat_writer.set_step_count(step)
        self._fit.schedule.begin(step, 0.0)
        self._coordinator = Coordinator(self._peers)
        resources.callback(self._coordinator.close)
        self._signals = StopSignals(functools.partial(exits.ask_to_stop, self._coordinator))
        resources.callback(self._signals.restore)
        active_session.session, self.is_running = self, True
        resources.callback(setattr, active_session, "session", None)

    def _report_start(self) -> None:
        own, resume = f"{self._framework}'s own checkpoint", self._resume
        client.notice(f"{self._name} resumes from {own}s, and not exactly: {self._problem}.")
        if spike_rule.SpikeRule.of_this_job():
            client.notice(spike_rule.NO_EFFECT)
        if resume.path:
            origin = f"{own} {resume.path}"
            client.report({"kind": "resumed", "step": resume.step, "origin": origin, "path": resume.path})
            client.send({"kind": "earlier_save", "seconds": resume.seconds})
        else:
            client.report({"kind": "began", "folder": str(self.folder)})

    @functools.cached_property
    def _budget(self) -> float:
        """Return the part of the time that saves may take. They stand in for snapshots, so that is their budget."""
        if not client.is_supervised():
            return 0.0
        return client.request({"kind": "snapshot_settings", "world_size": self._peers.size})[0]["snapshot_budget"] / 100

    def _is_due_by_clock(self) -> bool:
        """The first save comes at once. It shows that saving works, and how much time a stop will need."""
        if self._fit.is_required or not self._budget:
            return self._fit.schedule.is_due_by_clock()
        return time.monotonic() - self._saved_at >= self._seconds / self._budget

    def _on_failed_save(self, step: int, problem: str) -> None:
        """A script that runs under torchrun must not fail of a save that it has not asked for."""
        text = f"{self._framework} could not save step {step}: {problem}"
        if self._peers.rank == 0:
            client.report({"kind": "save_failed", "step": step, "text": f"{text}."})
        if not self._has_checkpoint and not self._stop_signal:
            self.leave(None)
            self._fit.monitor.shutdown_workload_monitoring()
            fall_back_to_heartbeats(self._fit.monitor, f"{self._name} goes on, but is not saved or resumed.")

    def _stop(self) -> None:
        exits.after_stop(self._peers, self._signals, self._stop_signal)


def _describe(error: Exception | None) -> str:
    return "" if error is None else f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
