"""Ranks' output and error files, laid out by torchrun's `LogsSpecs` and copied to the console by its `TailLog`."""

import contextlib
import json
import os
import re
import socket
import sys
import time
from collections.abc import Mapping
from concurrent import futures
from importlib import metadata
from pathlib import Path
from string import Template
from typing import TextIO

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, LogsDest, LogsSpecs, Std
from torch.distributed.elastic.multiprocessing.errors import ErrorHandler
from torch.distributed.elastic.multiprocessing.tail_log import TailLog

from ft_supervisor.config.job_spec import JobSpec, LogOptions
from ft_supervisor.events import removed_files
from ft_supervisor.events.log import EventLog
from ft_supervisor.events.stderr import STDERR
from ft_supervisor.policy.attribution import RankError
from ft_supervisor.processes.loop import in_background
from ft_worker.protocol.exceptions import quotes_outage
from ft_worker.protocol.files import open_private

_NOWHERE = ("", os.devnull)
_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')
_WATCHDOG = re.compile(
    r"(?:watchdog thread terminated with exception:|Aborting process on rank \d+ due to) ((?s:.+))"
    r"|error during \w+ event query: (.+)"  # nccl2 goes on to abort with the same words as for a peer's failure
)
_LAST_WORDS = 1 << 14  # bytes. A native traceback follows the error


class RankLogs:
    def __init__(self, spec: JobSpec, inherited: Mapping[str, str], log: EventLog) -> None:
        self._spec, self._log = spec, log
        self._layout = _layout(spec.logs)
        self._prefix = spec.logs.prefix or inherited.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        self._files, self._first_rank = LogsDest(), 0
        self._tails = contextlib.ExitStack()
        # A tail may wait for the console, and must lose nothing.
        self._stderr = open(STDERR.fd, "w", errors="backslashreplace", buffering=1, closefd=False)  # noqa: SIM115
        self._outputs: list[OutputFile] = []
        self._folders: list[str] = []  # of this attempt's files
        self._closing: list[futures.Future[None]] = []  # the tails of earlier attempts

    def begin_attempt(self, own_variables: list[dict[str, str]]) -> list[dict[int, int]]:
        """Add its error file to each rank's variables. Return its stdout and stderr, which the caller closes."""
        self._end_attempt()
        self._first_rank = int(own_variables[0]["RANK"])
        streams: list[dict[int, int]] = [{} for _ in own_variables]
        for variables in own_variables:
            variables.update(TORCHELASTIC_RUN_ID=self._spec.run_id, TORCHELASTIC_ERROR_FILE="")
        try:
            self._files = files = self._layout.reify(dict(enumerate(own_variables)))
            self._folders = [os.path.dirname(each) for each in files.error_files.values() if each not in _NOWHERE]
            for rank, theirs in enumerate(streams):
                for stream, path in ((1, files.stdouts[rank]), (2, files.stderrs[rank])):
                    if path:
                        self._outputs.append(OutputFile(path))
                        theirs[stream] = os.dup(self._outputs[-1].fd)
            self._start_tails(files.tee_stdouts, sys.stdout, self._spec.logs.stdout_filters, files.filtered_stdout)
            self._start_tails(files.tee_stderrs, self._stderr, self._spec.logs.stderr_filters, files.filtered_stderr)
        except OSError as error:
            self._log.warn(f"cannot make the ranks' log files ({error}). They write to the console.")
        return streams

    def recorded_error(self, rank: int, status: int) -> RankError | None:
        """Return the exception that torch's `@record` wrote down for a rank that has failed."""
        try:
            with open(self._files.error_files[rank - self._first_rank]) as file:
                age, message = time.time() - os.fstat(file.fileno()).st_mtime, json.load(file)["message"]
            kind, _, text = message["message"].partition(": ")
            stack = message["extraInfo"]["py_callstack"]
            frames = _FRAME.findall(stack)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None
        place = "{}:{} in {}".format(*frames[-1]) if frames else ""
        return RankError(kind, text[:2000], place, stack[-4000:], time.monotonic() - age, status, quotes_outage(stack))

    def watchdogs_error(self, rank: int) -> RankError | None:
        """Return why NCCL's watchdog has aborted a rank. It says so only on stderr, which may not go to a file."""
        try:
            with open(self._files.stderrs[rank - self._first_rank], "rb") as file:
                file.seek(max(os.fstat(file.fileno()).st_size - _LAST_WORDS, 0))
                found = _WATCHDOG.search(file.read(_LAST_WORDS).decode(errors="replace"))
        except (OSError, LookupError):
            return None
        return (
            RankError("DistBackendError", (found[1] or found[2])[:2000], "", "", time.monotonic(), 1) if found else None
        )

    def pass_error_up(self, rank: int, status: int) -> None:
        """Copy the culprit's error file to the launcher's own, where whoever started the launcher has named one."""
        if os.environ.get("TORCHELASTIC_ERROR_FILE") and self.recorded_error(rank, status):
            with contextlib.suppress(OSError):
                ErrorHandler().dump_error_file(self._files.error_files[rank - self._first_rank], status)

    def is_intact(self) -> bool:
        return all(map(os.path.isdir, self._folders)) and all(each.is_intact() for each in self._outputs)

    def repair(self) -> None:
        with contextlib.suppress(OSError):
            os.makedirs(self._spec.logs.folder, exist_ok=True)
            for folder in self._folders:
                # torch's own folder for the run is private, and keeps a rank's error file so.
                for each in (*reversed(Path(folder).parents), Path(folder)):
                    if not each.is_dir():
                        each.mkdir(0o700)
        for output in self._outputs:
            output.repair()

    def close(self, deadline: float) -> None:
        """Return once all that the ranks wrote has been copied. The console may be a pipe that nobody reads."""
        self._end_attempt()
        futures.wait(self._closing, max(deadline - time.monotonic(), 0.0))

    def _start_tails(self, files: dict[int, str], console: TextIO, filters: list[str], filtered_path: str) -> None:
        if not (files := {rank: path for rank, path in files.items() if path != os.devnull}):
            return
        role, prefixes = self._spec.role, None
        if self._prefix:
            template, names = Template(self._prefix), {"role_name": role, "hostname": socket.gethostname()}
            prefixes = {
                each: template.safe_substitute(names, rank=self._first_rank + each, local_rank=each) for each in files
            }
        self._tails.callback(TailLog(role, files, console, prefixes).start().stop)
        if filters:
            copy = open(filtered_path, "w", errors="replace", buffering=1, opener=open_private)  # noqa: SIM115
            self._tails.enter_context(copy)
            tail = TailLog(
                role, files, copy, prefixes, log_line_filter=lambda line: any(each in line for each in filters)
            )
            self._tails.callback(tail.start().stop)

    def _end_attempt(self) -> None:
        if not self.is_intact():
            self.repair()
        outputs, self._outputs = self._outputs, []
        for each in outputs:
            each.close()
        # A tail takes up to 0.1 s to stop. A full disk may cost the filtered copy, but not the job.
        closing = in_background("tails", self._tails.pop_all().close, catches=(OSError,))
        self._closing = [*(each for each in self._closing if not each.done()), closing]


def _layout(options: LogOptions) -> LogsSpecs:
    kind = DefaultLogsSpecs
    if options.plug_in is not None:
        kind = metadata.entry_points(group="torchrun.logs_specs")[options.plug_in].load()
    return kind(
        log_dir=options.folder,
        redirects=_as_std(options.redirects),
        tee=_as_std(options.tee),
        local_ranks_filter=set(options.shown_ranks) or None,
    )


def _as_std(streams: int | dict[int, int]) -> Std | dict[int, Std]:
    return Std(streams) if isinstance(streams, int) else {rank: Std(each) for rank, each in streams.items()}


class OutputFile:
    """A file that a rank writes its output to. The rank cannot be given another, so a removed one is copied."""

    def __init__(self, path: str) -> None:
        """Raise OSError if it cannot be made."""
        self._path, self._copied = path, 0
        self._copy: int | None = None
        self.fd = open_private(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)

    def is_intact(self) -> bool:
        if (copy := self._copy) is None:
            return not removed_files.is_removed(self._path, self.fd)
        with contextlib.suppress(OSError):
            return os.fstat(self.fd).st_size <= self._copied and not removed_files.is_removed(self._path, copy)
        return True

    def repair(self) -> None:
        """Bring the copy of a removed file up to date. Its folder must exist."""
        if removed_files.is_removed(self._path, self.fd if self._copy is None else self._copy):
            self._close_copy()
            with contextlib.suppress(OSError):
                self._copy, self._copied = open_private(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 0
        if self._copy is not None:
            self._copied = removed_files.copy(self.fd, self._copy, self._copied)

    def close(self) -> None:
        self._close_copy()
        os.close(self.fd)

    def _close_copy(self) -> None:
        copy, self._copy = self._copy, None
        if copy is not None:
            os.close(copy)
