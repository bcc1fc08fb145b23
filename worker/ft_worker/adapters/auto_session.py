"""`AutoSession`: a `Session` around one fit of a framework, which resumes it exactly.

An adapter is one `Driver`. It patches its framework, enters an `AutoSession` around the fit, and tells the session's
loops of each batch. All ranks must do so together. Where the fit's state cannot be saved, the adapter falls back on a
`FrameworkSession`, and where its folder cannot be used, on heartbeats.
"""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel

from ft_worker import distributed
from ft_worker.adapters.extra_state import FitState
from ft_worker.adapters.fit_data import FitData
from ft_worker.adapters.fit_records import LoggerRecord, RecordKeeper
from ft_worker.adapters.fit_start import FitStart
from ft_worker.adapters.places import Place
from ft_worker.checkpoint import file_system, script_checkpoints
from ft_worker.checkpoint.failures import failing_together
from ft_worker.checkpoint.manager import CheckpointManager
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError, DiskError, SaveFailed
from ft_worker.identity.identity import Identity, IdentityCheck
from ft_worker.identity.schedules import Schedules
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.protocol import client, env_vars
from ft_worker.training.loops import Loops
from ft_worker.training.schedule import Schedule
from ft_worker.training.session import LoopsT, Session

LoopsT_co = TypeVar("LoopsT_co", bound=Loops, covariant=True)


class Driver(Protocol[LoopsT_co]):
    """What an `AutoSession` needs to know of a framework. It asks in this order, and once."""

    name: str  # of the call that trains, for messages
    first_hook: str  # the one that a training begins with, for messages

    def problem(self) -> str:
        """Say why this fit cannot be resumed exactly, or return "". The ranks need not agree."""

    def state(self, on_unsaved: Callable[[str], None]) -> FitState:
        """Return all that must be saved. Its attribute tracker is to call `on_unsaved`."""

    def identity(self) -> tuple[list[Any], dict[str, Any]]:
        """Return what the training is known by, besides its state and its schedules: its datasets and settings."""

    def schedules(self) -> Schedules:
        """Return the optimizers and schedulers. It is also asked before the framework loads a checkpoint."""

    def scheduler_steps(self, scheduler: object, progress: dict[str, Any]) -> int:
        """Return how often a scheduler that is new to the training would have stepped by that progress."""

    def on_fit_found(self, records: list[LoggerRecord]) -> None:
        """It is now known which earlier fit this is, if any. `records` are those of its loggers."""
        return

    def loops(self, session: Session[Any]) -> LoopsT_co: ...

    def ddp_modules(self) -> list[DistributedDataParallel]: ...

    def logger_records(self, *, has_ended: bool) -> list[LoggerRecord]:
        """Return where the framework logs. It is asked as the fit begins, and again as it ends."""
        return []


class Fit(NamedTuple):
    """One call of a framework's `fit` or `train`."""

    place: Place
    start: FitStart
    schedule: Schedule
    monitor: RankMonitorClient
    is_required: bool  # the script has asked for checkpoints, so a folder that cannot be written is an error


class AutoSession(Generic[LoopsT]):
    def __init__(self, driver: Driver[LoopsT], fit: Fit, fall_back: Callable[[str], None]) -> None:
        """`fall_back` gets the reason, if the fit's state turns out to be such that it cannot be saved."""
        self.loops: LoopsT | None = None  # None while there is no exact resume
        self._fall_back = fall_back
        self._schedules: Schedules | None = None
        self._driver, self._fit, self._records = driver, fit, RecordKeeper(fit.place, fit.start)
        self._session: Session[LoopsT] | None = None

    def __enter__(self) -> None:
        """Resume the fit, or fall back."""
        if (session := self._make_session()) is None:
            return
        session.monitor.shutdown_workload_monitoring()  # steps before the fit, such as a tuner's, may have started it
        self._session, self.loops = session, session.loops  # already, since loading runs the script's hooks
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._forget_session)
            on_error.enter_context(session)
            self._records.confirm(session.check.identity, self._driver.logger_records(has_ended=False))
            on_error.pop_all()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._session is not None:
            try:
                self._session.__exit__(kind, error, traceback)
            finally:
                self._end(is_finished=error is None)

    def give_up(self, message: str) -> None:
        """Go on with heartbeats only, since a restarted script could not load the state as it is now."""
        if self._session is not None:
            self._session.leave()
            self._end(is_finished=False)
            fall_back_to_heartbeats(self._fit.monitor, message)

    def before_own_load(self, load: Callable[[], object]) -> None:
        """The framework is about to load a checkpoint that the script has named, which would hide its new settings."""
        with contextlib.suppress(Exception):  # `_inspect` meets it again
            self._schedules = self._driver.schedules()
        load()

    def problem_with_groups(self) -> str:
        return self._session.groups.problem() if self._session else ""

    def check_finite(self) -> None:
        if self._session is not None:
            self._session.check_finite()

    def note_own_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Call it before the framework writes one for the script, so that a rollback can take it out of the way."""
        if (session := self._session) is not None and distributed.rank() == 0:
            script_checkpoints.note(session.folder, path, session.steps.total, session.rollbacks)

    def _make_session(self) -> Session[LoopsT] | None:
        """Return a session on all ranks, or on none."""
        fit, training, peers = self._fit, self._inspect(), Peers.of_default_group()
        problem = peers.first_problem(training if isinstance(training, str) else "")
        if problem or isinstance(training, str):
            self._fall_back(problem)
            return None
        state, check = training
        if isinstance(claimed := claim_folder(fit, peers, lambda: self._records.find(check.identity)), str):
            use_heartbeats_only(fit.monitor, self._driver.name, claimed)
            return None
        self._driver.on_fit_found(claimed[1])
        return _FitSession(self._driver, fit, state, check, claimed[0])

    def _inspect(self) -> tuple[FitState, IdentityCheck] | str:
        """Return the fit's state and identity, or why it cannot be saved. An unchanged script must run even so."""
        if problem := self._driver.problem():
            return problem
        try:
            state = self._driver.state(self._on_unsaved_attribute)
            if problem := state.attributes.problem():
                return problem
            state.inspect()
            data, settings = self._driver.identity()
            schedules = self._driver.schedules()
            if (first := self._schedules) and first.has_objects_of(schedules):
                schedules = first
            identity = Identity.of(state, schedules, data, settings)
        except (torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError):
            raise  # a fault, which another attempt may not meet
        except Exception as error:
            return str(error) if isinstance(error, CheckpointError | OSError) and str(error) else repr(error)
        self._data = FitData(data, identity)
        return state, IdentityCheck(identity, schedules, self._fit.place.how_to_start_anew)

    def _on_unsaved_attribute(self, cause: str) -> None:
        """One rank alone may find this, so the session goes on, and its state says what it lacks."""
        client.warn(
            f"{cause}, which cannot be saved, so the training cannot be resumed exactly. Make it in "
            f"{self._driver.first_hook} (a submodule in __init__), delete it before the step ends, or keep tensors and "
            "plain values in its place."
        )
        if self._fit.monitor.is_initialized and not env_vars.resumes_anyway():
            self._fit.monitor.heartbeat_writer.mark_as_unresumable()

    def _forget_session(self) -> None:
        self._session = self.loops = None

    def _end(self, *, is_finished: bool) -> None:
        if self._session and (check := self._session.check).is_put_off:  # the state is still the finished fit's
            self._records.take_back(check.saved)
        self._forget_session()
        self._records.update(self._driver.logger_records(has_ended=True), is_finished=is_finished)
        if is_finished:
            self._data.note_changes()


class _FitSession(Session[LoopsT]):
    def __init__(
        self, driver: Driver[LoopsT], fit: Fit, state: FitState, check: IdentityCheck, checkpoints: CheckpointManager
    ) -> None:
        super().__init__(state, checkpoints.root, fit.schedule, fit.monitor)
        self._driver, self._is_required, self.check, self._checkpoints = driver, fit.is_required, check, checkpoints
        self._fit_name, self.attributes, self.loops = driver.name, state.attributes, driver.loops(self)

    def _open_folder(self) -> CheckpointManager:
        return self._checkpoints

    def _describe_training(self) -> tuple[list[DistributedDataParallel], IdentityCheck]:
        return self._driver.ddp_modules(), self.check

    def _scheduler_steps(self, place: int, progress: dict[str, Any]) -> int:
        return self._driver.scheduler_steps(self.check.schedules.outermost[place], progress)

    def _finish(self) -> None:
        try:
            super()._finish()
        except SaveFailed:  # it has been reported, and the script's own saves may yet succeed
            if self._is_required:
                raise


def claim_folder(
    fit: Fit, peers: Peers, find: Callable[[], tuple[str, list[LoggerRecord]]]
) -> tuple[CheckpointManager, list[LoggerRecord]] | str:
    """Return, on all ranks alike, what rank 0 finds with `find`, or the reason why that folder cannot be used."""
    problem, folder, loggers = "", "", list[LoggerRecord]()
    with failing_together(peers, fit.place.folder):
        try:
            if peers.rank == 0:
                folder, loggers = find()
                file_system.check(Path(folder))
        except DiskError:
            raise  # a fault. To go on with heartbeats only would train from step 0
        except OSError as error:
            problem = f"cannot keep checkpoints in {fit.place.folder}: {error.strerror}"
        except CheckpointError as error:
            problem = str(error)
    problem, folder, loggers = peers.broadcast((problem, folder, loggers))
    if problem and fit.is_required:
        raise CheckpointError(problem)
    if problem:
        return problem
    checkpoints = CheckpointManager(peers, Path(folder))
    if env_vars.job() and not fit.is_required:
        try:
            checkpoints.claim()  # the nodes may not share the folder, and in the session that would be an error
        except CheckpointError as error:
            return str(error)
    return checkpoints, loggers


def use_heartbeats_only(monitor: RankMonitorClient, name: str, problem: str) -> None:
    """For a fit that gets no session. By default the launcher then does not restart it."""
    fall_back_to_heartbeats(monitor, f"{name} sends heartbeats, but is not saved or resumed: {problem}.")


def fall_back_to_heartbeats(monitor: RankMonitorClient, message: str) -> None:
    if client.is_supervised() or distributed.rank() == 0:
        client.notice(message)
    if not monitor.is_initialized:
        monitor.init_workload_monitoring()
