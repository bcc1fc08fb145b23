"""Finds a fit's checkpoint folder, and whether all ranks can have a `Session` there. In one, that would be an error."""

import contextlib
from pathlib import Path
from typing import Any

from ft_worker import distributed
from ft_worker.adapters import fit_records, record_files
from ft_worker.adapters.fit_records import Record
from ft_worker.adapters.fit_start import Start
from ft_worker.adapters.places import Place
from ft_worker.checkpoint.manager import CheckpointManager
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError
from ft_worker.identity import datasets
from ft_worker.identity.identity import Identity, IdentityCheck
from ft_worker.identity.schedules import Schedules
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.protocol import client, env_vars, files
from ft_worker.protocol.client import report
from ft_worker.state.state import State

# Of a dataset's attributes, such as a flag that it sets on first use. They stay as they are if a fit returns at once.
_changed_by_fits: set[str] = set()


class Claim:
    """All ranks call each method together. Rank 0 keeps the record."""

    def __init__(self, place: Place, start: Start, *, is_unasked: bool) -> None:
        self._place, self._start, self.is_unasked = place, start, is_unasked
        self._record: Record | None = None
        self._turn, self._is_confirmed = 0, False
        self._data: list[tuple[Any, datasets.Fingerprint]] = []
        self.loggers: list[Any] = []  # as the fit that resumes has noted them

    def check_for(self, state: State, schedulers: list[Any], data: list[Any], settings: Any) -> IdentityCheck:
        schedules = Schedules(state.optimizers, schedulers)
        identity = Identity.of(state, schedules, data, settings)
        for each in identity.data:
            for name in _changed_by_fits.intersection(each):
                del each[name]
        self._data = list(zip(data, identity.data, strict=True))
        anew = "use another --ft-run-id" if self._place.run_folder else "use another folder"
        return IdentityCheck(identity, schedules, anew)

    def make(self, check: IdentityCheck | None, problem: str) -> tuple[str, CheckpointManager]:
        """Return the first problem that any rank has, or "", and the folder."""
        peers, folder = Peers.of_default_group(), ""
        if not (problem := peers.first_problem(problem)):
            if peers.rank == 0 and check is not None:
                try:
                    folder = str(self._find(check.identity))
                except OSError as error:
                    problem = f"cannot keep checkpoints in {self._place.folder}: {error.strerror}"
            problem, folder, self.loggers = peers.broadcast([problem, folder, self.loggers])
            if problem and not self.is_unasked:
                raise CheckpointError(problem)
        checkpoints = CheckpointManager(peers, Path(folder))
        if self.is_unasked and env_vars.job() and not problem:
            try:
                checkpoints.claim()
            except CheckpointError as error:
                problem = str(error)
        return problem, checkpoints

    def confirm(self, check: IdentityCheck, loggers: list[Any]) -> None:
        """Call it once the session has admitted the fit. One that is refused leaves the record as it was."""
        if (record := self._record) is None:
            return
        place, self.loggers, self._is_confirmed = self._place, loggers, True
        record.identity, record.start, record.launch = check.identity, self._start, place.launch
        record.turn = record.turn if record.is_finished else self._turn
        self._note(is_finished=False)
        if place.run_folder is not None:
            with contextlib.suppress(OSError):
                (place.run_folder / files.FINISHED).unlink(missing_ok=True)
                for each in (*place.run_folder.glob(files.LAUNCH), *place.run_folder.glob("seed")):
                    record_files.read(each)  # for its copy

    def end(self, loggers: list[Any], *, is_finished: bool) -> None:
        self.loggers = loggers
        self._note(is_finished=is_finished)
        for dataset, before in self._data if is_finished else ():
            now = datasets.fingerprint(dataset)
            _changed_by_fits.update(name for name in before if now.get(name) != before[name])

    def _note(self, *, is_finished: bool) -> None:
        if (record := self._record) is not None and self._is_confirmed:
            record.is_finished, record.loggers = is_finished, self.loggers
            record_files.mend()
            with contextlib.suppress(OSError):  # the checkpoints then speak for it
                fit_records.write(self._place, record)

    def _find(self, identity: Identity) -> Path:
        place = self._place
        with fit_records.editing(place) as known:
            found = fit_records.choose(known, identity, self._start, place)
            self._turn = max((each.turn for each in known), default=0) + 1
            number = max((each.number for each in known), default=-1) + 1
            record = found.record or Record(number, identity, self._start, place.program, place.launch, turn=self._turn)
            record.attempt, record.program = place.attempt, place.program
            fit_records.write(place, record)
            self._record, self.loggers = record, record.loggers
            (folder := fit_records.folder_of(place, record.number)).mkdir(exist_ok=True)
        if (other := found.passed_over) is not None:
            is_ours = place.goes_on or other.launch == place.launch
            if is_ours or fit_records.has_checkpoint(place, other):
                text = f"this training is not the one in {fit_records.folder_of(place, other.number)}: {found.cause}."
                advice = "" if is_ours else f" To resume that one, run its command with {place.flag}."
                report("warning", text=f"{text} It starts anew, and leaves that state alone.{advice}")
        return folder


# Tells the user, and the launcher, that a fit cannot be resumed. By default it is then not restarted.


def go_on_unsaved(monitor: RankMonitorClient, text: str) -> None:
    """Call it when there is no session, or none any more."""
    if client.is_supervised() or distributed.rank() == 0:
        report("notice", text=text)
    if not monitor.is_initialized:
        monitor.init_workload_monitoring()


def lose_attribute(monitor: RankMonitorClient, hook: str, cause: str) -> None:
    """One rank alone may find this, so the session goes on, and its state says what it lacks."""
    advice = (
        f"Make it in {hook} (a submodule in __init__), delete it before the step ends, or keep tensors and plain "
        "values in its place"
    )
    report("warning", text=f"{cause}, which cannot be saved, so the training cannot be resumed exactly. {advice}.")
    if monitor.is_initialized and not env_vars.resumes_anyway():
        monitor.heartbeat_writer.mark_as_unresumable()
