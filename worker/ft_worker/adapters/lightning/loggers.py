"""Has a restarted script's TensorBoard and CSV loggers go on in the folders that their fit had.

Lightning opens them before the fit can say which it is, so they are moved on the evidence that there is by then, and
moved back if that has misled.
"""

import contextlib
import functools
import json
import os
import zlib
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from ft_worker.adapters import places
from ft_worker.adapters.lightning import private, rows
from ft_worker.protocol.client import report

if TYPE_CHECKING:
    from ft_worker.adapters.fit_records import Record
    from ft_worker.adapters.fit_start import Start

_made = Counter[str]()


def adapt(package: ModuleType) -> None:
    for kind in (package.loggers.TensorBoardLogger, package.loggers.CSVLogger):
        _adapt_logger(kind)
    rows.adapt(package.loggers.CSVLogger, package.loggers.csv_logs.ExperimentWriter, _has_logged_before)


def notes_on(trainer: Any, *, has_ended: bool = False) -> list[Any]:
    found = []
    for each in _adapted(trainer.loggers) if trainer.is_global_zero else ():
        if has_ended and hasattr(type(each.experiment), "ft_rows"):
            with contextlib.suppress(OSError):
                each.experiment.save()
        folder = private.folder_of(each)
        note = {"name": each.ft_name, "folder": folder, "path": os.path.abspath(each.log_dir)}
        found += [note | {"oldest": _oldest_in(note["path"])}] * (folder[2] is not None)
    return found


def go_on_with_fit(loggers: list[Any], place: places.Place, start: "Start", data: Any) -> None:
    """Move those that are still where the script has put them, if an earlier fit had set out just like this one."""
    from ft_worker.identity import datasets

    waiting = [each for each in _adapted(loggers) if not private.has_begun(each) and not each.ft_has_moved]
    alike = [
        each
        for each in (_earlier(place) if waiting else ())
        if each.start and (each.start.weights, each.start.settings) == (start.weights, start.settings)
    ]
    alike = [each for each in alike if not each.is_finished or (each.start or start).labels == start.labels]
    if alike and isinstance(data, DataLoader):
        now = datasets.fingerprint(data.dataset)
        alike = [
            each
            for each in alike
            if each.identity and not any(datasets.difference(now, saved) for saved in each.identity.data[:1])
        ]
    if alike:
        notes = list(max(alike, key=lambda each: len({*start.names} & {*(each.start or start).names})).loggers)
        for logger in waiting:
            if note := next((each for each in notes if each["name"][0] == logger.ft_name[0]), None):
                notes.remove(note)
                _move(logger, note)


def leave_others(trainer: Any, notes: list[Any]) -> None:
    """`notes` are those of the fit that this has turned out to be."""
    if not trainer.is_global_zero:
        return
    for logger in _adapted(trainer.loggers):
        if logger.ft_has_moved == "by a record" and all(each["folder"] != private.folder_of(logger) for each in notes):
            wrong, logger.ft_has_moved = logger.log_dir, ""
            rows.leave(logger)
            private.move_logger(logger, *logger.ft_own)
            private.begin_again(logger)
            for each in trainer.checkpoint_callbacks:
                if Path(getattr(each, "dirpath", None) or "").resolve().is_relative_to(Path(wrong).resolve()):
                    each.dirpath = os.path.join(logger.log_dir, os.path.relpath(each.dirpath, wrong))


def _adapt_logger(kind: Any) -> None:
    plain = kind.__init__

    @functools.wraps(plain)
    def init(logger: Any, *args: Any, **kwargs: Any) -> None:
        plain(logger, *args, **kwargs)
        if (place := places.in_run_folder("lightning", "fit")) is not None:
            logger.ft_name, logger.ft_own = [kind.__name__, _made[kind.__name__]], private.folder_of(logger)
            logger.ft_has_moved, _made[kind.__name__] = "", _made[kind.__name__] + 1
            _go_on_at_once(logger, place)

    kind.__init__ = init


def _go_on_at_once(logger: Any, place: places.Place) -> None:
    """The script may ask for the folder before its fit. While it has had only one, it cannot have skipped a logger."""
    known = _records(place)
    if len(known) == 1 and not known[0].is_finished and _earlier(place):
        for note in known[0].loggers:
            if note["name"] == logger.ft_name:
                _move(logger, note)
    elif place.goes_on and (folder := _of_older_release(logger, place)) and len(known) <= logger.ft_name[1]:
        logger.ft_has_moved = "by its number"
        private.move_logger(logger, *folder)


def _move(logger: Any, note: dict[str, Any]) -> None:
    if _is_still_ours(note):
        logger.ft_has_moved = "by a record"
        if private.move_logger(logger, *note["folder"]):
            text = f"the script names a new folder for its log, which goes on in {logger.log_dir} instead."
            report("notice", text=text)


def _has_logged_before(logger: Any) -> bool:
    """Also in a launch that has not asked for the state, since the fit may yet resume."""
    if "ft_name" not in vars(logger) or (place := places.in_run_folder("lightning", "fit", even_in_fit=True)) is None:
        return False
    if logger.ft_has_moved or _of_older_release(logger, place) == private.folder_of(logger):
        return True
    notes = [note for each in _records(place) if each.attempt != place.attempt for note in each.loggers]
    return any(each["folder"] == private.folder_of(logger) and _is_still_ours(each) for each in notes)


def _records(place: places.Place) -> "list[Record]":
    from ft_worker.adapters import fit_records
    from ft_worker.adapters import record_files as notes

    notes.mend()
    try:
        return fit_records.read(place)
    except OSError:
        return []


def _earlier(place: places.Place) -> "list[Record]":
    free = [each for each in _records(place) if each.attempt != place.attempt]
    return [each for each in free if place.goes_on or each.launch == place.launch]


def _of_older_release(logger: Any, place: places.Place) -> Any:
    try:
        return json.loads((place.folder / "{}-{}".format(*logger.ft_name)).read_text())
    except (OSError, ValueError):
        return None


def _is_still_ours(note: dict[str, Any]) -> bool:
    """The folder may have been removed, and its number have gone to another experiment."""
    return not note["oldest"] or _oldest_in(note["path"]) in ("", note["oldest"])


def _oldest_in(folder: str) -> str:
    """Return a digest of TensorBoard's first file name, or else of the values in the first row."""
    found: Any = sorted(each.name for each in Path(folder).glob("events.out.tfevents.*"))[:1]
    with contextlib.suppress(OSError, ValueError):
        found = found or sorted(filter(None, rows.first_row(os.path.join(folder, "metrics.csv"))))
    return f"{zlib.crc32(ascii(found).encode()):08x}" if found else ""


def _adapted(loggers: list[Any]) -> list[Any]:
    return [each for each in loggers if "ft_name" in vars(each)]
