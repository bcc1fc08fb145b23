"""Keeps each row once in the file of a `CSVLogger` that goes on."""

import contextlib
import csv
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

from ft_worker.adapters.lightning import private

_continued: set[str] = set()  # folders in which an earlier attempt has logged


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


def adapt(logger_kind: Any, kind: Any, goes_on: Callable[[Any], bool]) -> None:
    plain_log, plain_experiment = kind.log_metrics, logger_kind.experiment

    @functools.wraps(plain_log)
    def log_metrics(writer: Any, *args: Any, **kwargs: Any) -> None:
        plain_log(writer, *args, **kwargs)
        writer.ft_rows += 1

    def experiment(logger: Any) -> Any:
        if not private.has_begun(logger) and goes_on(logger):
            _continued.add(logger.log_dir)
        return plain_experiment.fget(logger)

    kind.ft_rows, kind.ft_doubtful, kind.log_metrics = 0, range(0), log_metrics
    logger_kind.experiment = property(experiment, doc=plain_experiment.__doc__)
    private.spare_csv_file(kind, _take_over)


def leave(logger: Any) -> None:
    _continued.discard(logger.log_dir)


def first_row(path: str) -> list[str]:
    with open(path, newline="") as file:
        return next(itertools.islice(csv.reader(file), 1, None), [])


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
