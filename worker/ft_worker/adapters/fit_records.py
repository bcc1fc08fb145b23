"""The record that each fit has beside its checkpoints, and the choice of which earlier fit a new call is.

A restarted script may skip the fits that it has finished, so the order of its calls decides only between equals. A fit
that is none of the earlier ones is new, unless the job had stopped in another: then it gets that one's folder, where
the session refuses it if there is state to lose, unless only its optimizers' or schedulers' settings are new.
"""

import contextlib
import json
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ft_worker.adapters import record_files
from ft_worker.adapters.fit_start import FitStart
from ft_worker.adapters.places import Place
from ft_worker.checkpoint import disk, folder
from ft_worker.checkpoint.reader import CheckpointReader
from ft_worker.errors import CheckpointError
from ft_worker.identity.identity import Identity
from ft_worker.protocol import client, files
from ft_worker.state import restore, tree
from ft_worker.training.folder_choice import has_checkpoints

_RECORDS = ".ft-records"

LoggerRecord = dict[str, Any]  # where one of a fit's loggers writes. Its keys are the adapter's


class FitRecord(msgspec.Struct):
    number: int
    identity: Identity | None = None  # older releases kept none
    start: FitStart | None = None
    program: str = ""
    launch: str = ""  # the last launch that has had the state
    attempt: str = ""  # the last attempt that has asked for it
    turn: int = 0  # rises with each fit that begins, so the highest is the one that the job had reached
    is_finished: bool = False
    loggers: list[LoggerRecord] = []
    about: dict[str, Any] = {}  # from an older release's state. It has the command line, so it is never written


class RecordKeeper:
    """Keeps the record of one fit. Only rank 0 calls `find`, and the other methods do nothing without that."""

    def __init__(self, place: Place, start: FitStart) -> None:
        self._place, self._start = place, start
        self._record: FitRecord | None = None
        self._turn = 0

    def find(self, identity: Identity) -> tuple[str, list[LoggerRecord]]:
        """Return the checkpoint folder and the loggers of the earlier fit that this is, or those of a new one."""
        place = self._place
        with _editing(place) as known:
            choice = _choose(known, identity, self._start, place)
            self._turn = max((each.turn for each in known), default=0) + 1
            number = max((each.number for each in known), default=-1) + 1
            new = FitRecord(number, identity, self._start, launch=place.launch, turn=self._turn)
            self._record = record = choice.record or new
            record.attempt, record.program = place.attempt, place.program
            _write(place, record)
            disk.retry(path := _folder_of(place, record), lambda: path.mkdir(exist_ok=True))
        if (other := choice.passed_over) is not None:
            is_ours, other_path = place.continues(other.launch), _folder_of(place, other)
            if is_ours or has_checkpoints(other_path):
                text = f"this training is not the one in {other_path}: {choice.cause}."
                advice = "" if is_ours else f" To resume that one, run its command with {place.flag}."
                client.warn(f"{text} It starts anew, and leaves that state alone.{advice}")
        return str(path), record.loggers

    def confirm(self, identity: Identity, loggers: list[LoggerRecord]) -> None:
        """Call it once the session has accepted the fit. One that is refused leaves the record as it was."""
        if (record := self._record) is None:
            return
        record.identity, record.start, record.launch = identity, self._start, self._place.launch
        record.turn = record.turn if record.is_finished else self._turn
        self.update(loggers, is_finished=False)
        if (run_folder := self._place.run_folder) is not None:
            with contextlib.suppress(OSError):
                (run_folder / files.FINISHED).unlink(missing_ok=True)
                for each in (*run_folder.glob(files.LAUNCH), *run_folder.glob("seed")):
                    record_files.read(each)  # so that there is a copy of it

    def take_back(self, identity: Identity | None) -> None:
        """Give the record the identity that it had before `confirm`. Call `update` next."""
        if self._record is not None:
            self._record.identity = identity

    def update(self, loggers: list[LoggerRecord], *, is_finished: bool) -> None:
        if (record := self._record) is not None:
            record.is_finished, record.loggers = is_finished, loggers
            record_files.restore_missing()
            with contextlib.suppress(OSError):  # a record can be made again from the checkpoints
                _write(self._place, record)


def earlier_fit(place: Place, identity: Identity, start: FitStart) -> tuple[Path | None, bool]:
    """Return the folder that `RecordKeeper.find` will give this fit, unless it is new, and if that has finished."""
    with _editing(place) as known:
        record = _choose(known, identity, start, place).record
    return (None, False) if record is None else (_folder_of(place, record), record.is_finished)


def reopen(fit_folder: Path) -> None:
    """Note that a fit, which may have finished, has steps to take again. No job may be using it."""
    path = fit_folder.parent / _RECORDS / f"{fit_folder.name}.json"
    with disk.suppress_answers(msgspec.DecodeError):  # the folder of a `Run` has no record
        record = msgspec.structs.replace(msgspec.json.decode(path.read_bytes(), type=FitRecord), is_finished=False)
        files.write_atomically(path, msgspec.json.encode(record))


def _folder_of(place: Place, record: FitRecord) -> Path:
    return place.folder / f"{place.kind}-{record.number}"


def read(place: Place) -> list[FitRecord]:
    found = []
    for path in disk.glob(place.folder / _RECORDS, f"{place.kind}-*.json"):
        with contextlib.suppress(msgspec.DecodeError, PermissionError):  # it is made again from the checkpoints
            found.append(msgspec.json.decode(record_files.read(path), type=FitRecord))
    return sorted(found, key=lambda each: each.number)


def _write(place: Place, record: FitRecord) -> None:
    text = msgspec.json.encode(msgspec.structs.replace(record, about={})).decode()
    record_files.write(place.folder / _RECORDS / f"{place.kind}-{record.number}.json", text)


@contextlib.contextmanager
def _editing(place: Place) -> Iterator[list[FitRecord]]:
    """Yield the records in the order of their numbers, with one for each checkpoint folder that has none."""
    with record_files.locked(place.folder / _RECORDS / "lock"):
        known = {each.number: each for each in read(place)}
        for path in disk.glob(place.folder, "*"):
            if match := re.fullmatch(rf"{place.kind}-(\d+)", path.name):
                number = int(match[1])
                record = known.setdefault(number, FitRecord(number, program=place.program, turn=number))
                if record.identity is None:
                    _fill_from_checkpoint(record, path)
        yield [known[each] for each in sorted(known)]


def _fill_from_checkpoint(record: FitRecord, path: Path) -> None:
    for entry in folder.entries(path) if has_checkpoints(path) else ():
        # The session reports a damaged one.
        with disk.suppress_answers(CheckpointError, RuntimeError, ValueError, KeyError, EOFError):
            own = CheckpointReader(entry.path, 1).read_rank_file(0)
            progress = restore.progress_in(own)
            record.is_finished = progress.get("is_final", False)
            record.identity = Identity.from_text(progress["identity"]) if progress.get("identity") else None
            record.about = tree.join(tree.items_in(json.loads(own["state"])).get("about")) or {}
            return


class _Choice(NamedTuple):
    record: FitRecord | None = None  # None for a new fit
    passed_over: FitRecord | None = None  # a fit that the user may have expected to resume
    cause: str = ""  # why it does not


def _choose(records: list[FitRecord], identity: Identity, start: FitStart, place: Place) -> _Choice:
    free = [each for each in records if each.attempt != place.attempt]
    ours = [each for each in free if place.continues(each.launch)]
    others = [each for each in free if not place.continues(each.launch)]

    def best(found: list[FitRecord]) -> FitRecord:
        return max(found, key=lambda each: (*_likeness(each, identity, start), -each.number))

    same = [each for each in ours if not _differences(each, identity)]
    same += [each for each in others if not _objections(each, identity, start)]
    last = max((each for each in records if each.program == place.program), key=lambda each: each.turn, default=None)
    pending = last if last in ours and last and not last.is_finished else None
    finished = [each for each in ours if each.is_finished]
    if same:
        record = best(same)
        if pending or not record.is_finished or not _is_next_after(record, identity, place):
            return _Choice(record)
        alike = [each for each in same if not _objections(each, identity, start) and _labels_match(each, start, place)]
        cause = next(iter(_objections(record, identity, start)), "its folders or names differ")
        return _Choice(best(alike)) if alike else _Choice(None, record, cause)
    if pending and finished and pending.launch == place.launch:
        # With the finished fits the script has skipped their random draws, so it cannot make this one again.
        return _Choice(None, pending, _differences(pending, identity)[0])
    if pending:
        # With new hyperparameters it may as well be an earlier phase or trial, which must not get a later one's state.
        earlier = [each for each in finished if each.program == place.program]
        return _Choice(
            best([pending, *(each for each in earlier if not _differences(each, identity, may_retune=True))])
        )
    may_go_past = place.run_folder is not None or client.is_supervised()
    behind = [
        each
        for each in finished
        if not (may_go_past and _is_next_after(each, identity, place)) or _has_only_other_shapes(each, identity, start)
    ]
    if behind:
        return _Choice(best(behind))
    if left := [each for each in others if not each.is_finished]:
        return _Choice(None, left[-1], _objections(left[-1], identity, start)[0])
    return _Choice()


def _is_next_after(record: FitRecord, identity: Identity, place: Place) -> bool:
    """Whether the program that made the record may now be at a later fit."""
    is_unchanged = record.identity is not None and not identity.changes(record.identity)
    if record.launch == place.launch:
        return is_unchanged or client.is_supervised()  # a rank that is a shell script may run several commands
    return is_unchanged and place.is_job_unfinished


def _labels_match(record: FitRecord, start: FitStart, place: Place) -> bool:
    """Labels include the limits of epochs and steps, so they do not count in a folder that the script has named."""
    return record.start is None or place.run_folder is None or record.start.labels == start.labels


def _has_only_other_shapes(record: FitRecord, identity: Identity, start: FitStart) -> bool:
    """Whether only the model's shapes differ, as after an edit. A next fold or trial differs in more than that."""
    if record.identity is None or record.start is None or record.identity.difference_in_data(identity):
        return False
    is_named_alike = record.start.names == start.names and record.start.settings == start.settings
    return is_named_alike and record.identity.shapes != identity.shapes


def _differences(record: FitRecord, identity: Identity, *, may_retune: bool = False) -> list[str]:
    return identity.differences(record.identity, may_retune=may_retune) if record.identity else []


def _objections(record: FitRecord, identity: Identity, start: FitStart) -> list[str]:
    """Say why this is not the very same fit of the very same program."""
    if record.identity is None:
        is_same = record.about.get("command") == shlex.join(sys.argv)
        return [] if is_same else ["the script's arguments have changed"]
    found = _differences(record, identity) + [f"{each} changed" for each in identity.changes(record.identity)]
    if record.start is not None:
        found += ["its settings differ"] * (record.start.settings != start.settings)
        found += ["it sets out from other weights or random numbers"] * (record.start.weights != start.weights)
    return found


def _likeness(record: FitRecord, identity: Identity, start: FitStart) -> tuple[int, ...]:
    if record.identity is None or record.start is None:
        return not _objections(record, identity, start), 0, 0, 0
    return (
        record.identity.command == identity.command,
        len(set(record.start.names) & set(start.names)),
        record.start.settings == start.settings,
        record.start.weights == start.weights,
    )
