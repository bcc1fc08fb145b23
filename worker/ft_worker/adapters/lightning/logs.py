"""Has a restarted script's TensorBoard and CSV loggers go on in the folders of the run's first attempt."""

import contextlib
import csv
import functools
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from ft_worker.adapters import places
from ft_worker.adapters.lightning import private
from ft_worker.protocol.reports import report

_continued: set[str] = set()  # folders in which an earlier attempt has logged


def adapt(package: ModuleType) -> None:
    for kind in (package.loggers.TensorBoardLogger, package.loggers.CSVLogger):
        _adapt_logger(kind, package.utilities.rank_zero_only)
    _adapt_writer(package.loggers.CSVLogger, package.loggers.csv_logs.ExperimentWriter)


def count_rows(loggers: list[Any]) -> list[int]:
    return [each.ft_rows for each in private.csv_writers(loggers)]


def keep_rows(counts: list[int], loggers: list[Any]) -> None:
    """They are those of a fit that had finished."""
    for writer, count in zip(private.csv_writers(loggers), counts, strict=False):
        writer.ft_doubtful = range(count, writer.ft_doubtful.stop)


def forget_rows(counts: list[int] | None, loggers: list[Any]) -> None:
    """What is about to be redone will be logged again: all after `counts`, or without them all of this fit."""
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


def _adapt_logger(kind: Any, rank_zero_only: Any) -> None:
    plain_init, plain_version = kind.__init__, kind.version

    @functools.wraps(plain_init)
    def init(logger: Any, *args: Any, **kwargs: Any) -> None:
        plain_init(logger, *args, **kwargs)
        if (place := places.next_place("lightning", kind.__name__)) is not None and not _go_on(logger, place):
            logger.ft_place = place

    def version(logger: Any) -> Any:
        found = plain_version.fget(logger)
        if "ft_place" in vars(logger) and rank_zero_only.rank == 0:
            _remember(vars(logger).pop("ft_place"), [logger.save_dir, logger.name, found])
        return found

    kind.__init__, kind.version = init, property(version, doc=plain_version.__doc__)


def _go_on(logger: Any, place: Path) -> bool:
    try:
        folder, name, version = json.loads(place.read_text())
    except (OSError, ValueError):
        return False
    logger.ft_goes_on = True
    if private.move_logger(logger, folder, name, version):
        report("notice", text=f"the script names a new folder for its log, which goes on in {logger.log_dir} instead.")
    return True


def _remember(place: Path, folder: list[Any]) -> None:
    with contextlib.suppress(OSError, TypeError):  # the fit says so if the run's folder cannot be written
        place.parent.mkdir(parents=True, exist_ok=True)
        (scratch := place.with_suffix(f".{os.getpid()}")).write_text(json.dumps(folder))
        scratch.replace(place)


def _adapt_writer(logger_kind: Any, kind: Any) -> None:
    plain_log, plain_experiment = kind.log_metrics, logger_kind.experiment

    @functools.wraps(plain_log)
    def log_metrics(writer: Any, *args: Any, **kwargs: Any) -> None:
        plain_log(writer, *args, **kwargs)
        writer.ft_rows += 1

    def experiment(logger: Any) -> Any:
        if getattr(logger, "ft_goes_on", False):  # on the logger, which `ddp_spawn` hands to another process
            _continued.add(logger.log_dir)
        return plain_experiment.fget(logger)

    kind.ft_rows, kind.ft_doubtful, kind.log_metrics = 0, range(0), log_metrics
    logger_kind.experiment = property(experiment, doc=plain_experiment.__doc__)
    private.spare_csv_file(kind, _take_over)


def _take_over(writer: Any) -> bool:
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
    with open(f"{path}.new", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    os.replace(f"{path}.new", path)
