"""Finds a fit's checkpoint folder, and whether all ranks can have a `Session` there. In one, that would be an error."""

import contextlib
from pathlib import Path
from typing import Any

from ft_worker.adapters import choice, notes, records
from ft_worker.adapters.places import Place
from ft_worker.adapters.records import Record
from ft_worker.adapters.start import Start
from ft_worker.checkpoint.checkpoints import Checkpoints
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.checkpoint.state import State
from ft_worker.identity import datasets
from ft_worker.identity.check import IdentityCheck
from ft_worker.identity.identity import Identity
from ft_worker.identity.schedules import Schedules
from ft_worker.peers import Peers
from ft_worker.protocol import run_files, variables
from ft_worker.protocol.reports import report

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

    def make(self, check: IdentityCheck | None, problem: str) -> tuple[str, Checkpoints]:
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
        checkpoints = Checkpoints(peers, Path(folder))
        if self.is_unasked and variables.job() and not problem:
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
                (place.run_folder / run_files.FINISHED).unlink(missing_ok=True)
                for each in (*place.run_folder.glob(run_files.LAUNCH), *place.run_folder.glob("seed")):
                    notes.read(each)  # for its copy

    def end(self, loggers: list[Any], *, is_finished: bool) -> None:
        self.loggers = loggers
        self._note(is_finished=is_finished)
        for dataset, before in self._data if is_finished else ():
            now = datasets.fingerprint(dataset)
            _changed_by_fits.update(name for name in before if now.get(name) != before[name])

    def _note(self, *, is_finished: bool) -> None:
        if (record := self._record) is not None and self._is_confirmed:
            record.is_finished, record.loggers = is_finished, self.loggers
            notes.mend()
            with contextlib.suppress(OSError):  # the checkpoints then speak for it
                records.write(self._place, record)

    def _find(self, identity: Identity) -> Path:
        place = self._place
        with records.editing(place) as known:
            found = choice.choose(known, identity, self._start, place)
            self._turn = max((each.turn for each in known), default=0) + 1
            number = max((each.number for each in known), default=-1) + 1
            record = found.record or Record(number, identity, self._start, place.program, place.launch, turn=self._turn)
            record.attempt, record.program = place.attempt, place.program
            records.write(place, record)
            self._record, self.loggers = record, record.loggers
            (folder := records.folder_of(place, record.number)).mkdir(exist_ok=True)
        if (other := found.passed_over) is not None:
            is_ours = place.goes_on or other.launch == place.launch
            if is_ours or records.has_checkpoint(place, other):
                text = f"this training is not the one in {records.folder_of(place, other.number)}: {found.cause}."
                advice = "" if is_ours else f" To resume that one, run its command with {place.flag}."
                report("warning", text=f"{text} It starts anew, and leaves that state alone.{advice}")
        return folder
