"""Has a restarted script's TensorBoard and CSV loggers go on in the folders that their fit had, with each row once.

Lightning opens them before the fit can say which it is, so they are moved on the evidence that there is by then, and
moved back if that has misled. Each logger gets three attributes: `ft_name` is its class and number, `ft_own` is where
the script had put it, and `ft_has_moved` says on what evidence it was moved, if it was.
"""

import contextlib
import csv
import functools
import io
import itertools
import json
import locale
import os
import time
import weakref
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from ft_worker.adapters import event_files, places, record_files
from ft_worker.adapters.fit_start import FitStart
from ft_worker.adapters.lightning import private
from ft_worker.identity import datasets
from ft_worker.protocol import files
from ft_worker.protocol.client import notice
from ft_worker.startup import setup_end

if TYPE_CHECKING:
    from ft_worker.adapters.fit_records import FitRecord, LoggerRecord

_made = Counter[str]()  # the loggers of this process, by class
_continued: set[str] = set()  # folders in which an earlier attempt has logged


def adapt(package: ModuleType) -> None:
    for kind in (package.loggers.TensorBoardLogger, package.loggers.CSVLogger):
        _adapt_logger(kind)
    _adapt_csv(package.loggers.CSVLogger, package.loggers.csv_logs.ExperimentWriter)


def records_of(trainer: Any, *, has_ended: bool) -> "list[LoggerRecord]":
    found = []
    for each in _adapted(trainer.loggers) if trainer.is_global_zero else ():
        if has_ended and hasattr(type(each.experiment), "ft_rows"):
            with contextlib.suppress(OSError):
                each.experiment.save()
        folder = private.folder_of(each)
        record = {"name": each.ft_name, "folder": folder, "path": os.path.abspath(each.log_dir)}
        found += [record | {"oldest": _oldest_in(record["path"])}] * (folder[2] is not None)
    return found


def move_to_earlier_fit(loggers: list[Any], place: places.Place, start: FitStart, data: Any) -> None:
    """Move those that are still where the script has put them, if an earlier fit had started just like this one."""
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
        records = list(max(alike, key=lambda each: len({*start.names} & {*(each.start or start).names})).loggers)
        for logger in waiting:
            if record := next((each for each in records if each["name"][0] == logger.ft_name[0]), None):
                records.remove(record)
                _move(logger, record)


def undo_wrong_moves(trainer: Any, records: "list[LoggerRecord]") -> None:
    """Move back the loggers that are not in `records`, which are those of the fit that this has turned out to be."""
    if not trainer.is_global_zero:
        return
    folders = [each["folder"] for each in records]
    for logger in _adapted(trainer.loggers):
        if logger.ft_has_moved == "by a record" and private.folder_of(logger) not in folders:
            wrong, logger.ft_has_moved = logger.log_dir, ""
            _continued.discard(logger.log_dir)
            private.move_logger(logger, *logger.ft_own)
            private.begin_again(logger)
            for each in trainer.checkpoint_callbacks:
                if Path(getattr(each, "dirpath", None) or "").resolve().is_relative_to(Path(wrong).resolve()):
                    each.dirpath = os.path.join(logger.log_dir, os.path.relpath(each.dirpath, wrong))


def _adapt_logger(kind: Any) -> None:
    original = kind.__init__

    @functools.wraps(original)
    def init(logger: Any, *args: Any, **kwargs: Any) -> None:
        original(logger, *args, **kwargs)
        if (place := places.in_run_folder("lightning", "fit")) is not None:
            logger.ft_name, logger.ft_own = [kind.__name__, _made[kind.__name__]], private.folder_of(logger)
            logger.ft_has_moved, _made[kind.__name__] = "", _made[kind.__name__] + 1
            _move_at_once(logger, place)
            setup_end.in_later_attempt.append(functools.partial(_move_if_unused, weakref.ref(logger)))

    kind.__init__ = init


def _move_if_unused(reference: "weakref.ref[Any]") -> None:
    """A logger from before the set-up's fork has been made when there was no earlier attempt."""
    logger, place = reference(), places.in_run_folder("lightning", "fit")
    if logger is not None and place and private.folder_of(logger)[2] is None:
        _move_at_once(logger, place)


def _move_at_once(logger: Any, place: places.Place) -> None:
    """Move a new logger before the script asks for its folder. That is safe while the job has had only one fit."""
    known = _records(place)
    if len(known) == 1 and not known[0].is_finished and _earlier(place):
        for record in known[0].loggers:
            if record["name"] == logger.ft_name:
                _move(logger, record)
    elif place.goes_on and (folder := _of_older_release(logger, place)) and len(known) <= logger.ft_name[1]:
        logger.ft_has_moved = "by its number"
        private.move_logger(logger, *folder)


def _move(logger: Any, record: "LoggerRecord") -> None:
    if _is_still_ours(record):
        logger.ft_has_moved = "by a record"
        if private.move_logger(logger, *record["folder"]):
            notice(f"the script names a new folder for its log, which goes on in {logger.log_dir} instead.")


def _has_logged_before(logger: Any) -> bool:
    """Whether an earlier attempt has logged in its folder. Other launches count too, since the fit may yet resume."""
    if "ft_name" not in vars(logger) or (place := places.in_run_folder("lightning", "fit", even_in_fit=True)) is None:
        return False
    if logger.ft_has_moved or _of_older_release(logger, place) == private.folder_of(logger):
        return True
    records = [record for each in _records(place) if each.attempt != place.attempt for record in each.loggers]
    return any(each["folder"] == private.folder_of(logger) and _is_still_ours(each) for each in records)


def _records(place: places.Place) -> "list[FitRecord]":
    from ft_worker.adapters import fit_records  # only now, since it brings in DCP

    record_files.restore_missing()
    try:
        return fit_records.read(place)
    except OSError:
        return []


def _earlier(place: places.Place) -> "list[FitRecord]":
    return [each for each in _records(place) if each.attempt != place.attempt and place.continues(each.launch)]


def _of_older_release(logger: Any, place: places.Place) -> Any:
    try:
        return json.loads((place.folder / "{}-{}".format(*logger.ft_name)).read_text())
    except (OSError, ValueError):
        return None


def _is_still_ours(record: "LoggerRecord") -> bool:
    """The folder may have been removed, and its number have gone to another experiment."""
    return not record["oldest"] or _oldest_in(record["path"]) in ("", record["oldest"])


def _oldest_in(folder: str) -> str:
    """Return a digest of TensorBoard's first file name, or else of the values in the first row."""
    found: Any = sorted(each.name for each in Path(folder).glob("events.out.tfevents.*"))[:1]
    if not found:
        with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, "metrics.csv"), newline="") as file:
            found = sorted(filter(None, next(itertools.islice(csv.reader(file), 1, None), [])))
    return files.digest(found) if found else ""


def _adapted(loggers: list[Any]) -> list[Any]:
    return [each for each in loggers if "ft_name" in vars(each)]


def cut_abandoned_events(loggers: list[Any], state_folder: Path, has_gone_back: bool, saved_at: float | None) -> None:
    """Call it on rank 0 as a fit begins. `saved_at` is the time of the state that it resumes from, if there is one."""
    began = state_folder / "tensorboard-began"
    for logger in (each for each in _adapted(loggers) if each.ft_name[0] == "TensorBoardLogger"):
        try:
            if has_gone_back:
                event_files.cut_after(Path(logger.log_dir), saved_at or float(record_files.read(began)))
            elif saved_at is None and not began.exists():
                record_files.write(began, str(time.time()))
        except (OSError, ValueError, ImportError) as error:
            notice(f"TensorBoard may also show the steps that a rollback has abandoned: {error}.")


# The rows of a CSVLogger. Its writer counts them in `ft_rows`, and `ft_doubtful` are those that may be logged again.


def count_rows(loggers: list[Any]) -> list[int]:
    return [each.ft_rows for each in private.csv_writers(loggers)]


def write_rows(loggers: list[Any]) -> None:
    for writer in private.csv_writers(loggers):
        with contextlib.suppress(OSError):
            writer.save()


def keep_rows(counts: list[int], loggers: list[Any]) -> None:
    """The first `counts` rows are those of a fit that had finished, and will not be logged again."""
    for writer, count in zip(private.csv_writers(loggers), counts, strict=False):
        writer.ft_doubtful = range(count, writer.ft_doubtful.stop)


def drop_rows(counts: list[int] | None, loggers: list[Any]) -> None:
    """Drop the rows that are about to be logged again: those after `counts`, or with None all of this fit's."""
    for index, writer in enumerate(private.csv_writers(loggers)):
        gone = range(counts[index], writer.ft_rows) if counts and index < len(counts) else writer.ft_doubtful
        writer.ft_doubtful = range(0)
        if gone and writer.log_dir in _continued:
            with contextlib.suppress(OSError, ValueError):
                writer.save()
                header, *rows = _read_rows(writer.metrics_file_path)
                del rows[gone.start : gone.stop]
                _write_rows(writer.metrics_file_path, [header, *rows])
                writer.ft_rows = len(rows)


def _adapt_csv(logger_kind: Any, kind: Any) -> None:
    original_log, original_experiment = kind.log_metrics, logger_kind.experiment

    @functools.wraps(original_log)
    def log_metrics(writer: Any, *args: Any, **kwargs: Any) -> None:
        original_log(writer, *args, **kwargs)
        writer.ft_rows += 1

    def experiment(logger: Any) -> Any:
        setup_end.fork_before("the first use of a CSVLogger")  # whose writer must count the rows that it finds
        if not private.has_begun(logger) and _has_logged_before(logger):
            _continued.add(logger.log_dir)
        return original_experiment.fget(logger)

    kind.ft_rows, kind.ft_doubtful, kind.log_metrics = 0, range(0), log_metrics
    logger_kind.experiment = property(experiment, doc=original_experiment.__doc__)
    private.spare_csv_file(kind, _keep_file)


def _keep_file(writer: Any) -> bool:
    if writer.log_dir not in _continued:
        return False
    with contextlib.suppress(OSError):
        if rows := _read_rows(writer.metrics_file_path):
            writer.metrics_keys, writer.ft_rows = rows[0], len(rows) - 1
            writer.ft_doubtful = range(writer.ft_rows)  # until a fit finds its state
    return True


def _read_rows(path: str) -> list[list[str]]:
    with open(path, newline="") as file:
        return list(csv.reader(file))


def _write_rows(path: str, rows: list[list[str]]) -> None:
    csv.writer(text := io.StringIO()).writerows(rows)
    files.write_atomically(path, text.getvalue().encode(locale.getpreferredencoding(False)), is_private=False)
