"""Keeps the newest rows of a wandb run in a file, and logs again in the next attempt those that wandb has not got.

wandb's service sends every 15 s, and ends with its rank. A restart could wait for it to send the rest, but that takes
as long as wandb's server does. A row is made of *parts*, one for each call of `log`, and each part is one line here.
"""

import base64
import contextlib
import functools
import importlib
import itertools
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ft_worker.adapters.wandb.records import Record
from ft_worker.protocol import client, env_vars, files

SERVICE_HAS_ENDED = "wandb's service has ended. What is logged from now on is sent when the job resumes."
_FILE_SIZE = 8 * 2**20  # the file before it is kept too
_LONGEST_STOP = 300.0
_MEDIA = re.compile(rb'"(media/[^"\\]+)"')

_journals: dict[str, "Journal | None"] = {}  # by the run's id


class Part(NamedTuple):
    step: int
    ends_row: bool
    is_delivered: bool  # to wandb's service
    message: str  # wandb's own, in base64

    @property
    def line(self) -> bytes:
        return f"{json.dumps(self)}\n".encode()

    @property
    def request(self) -> Any:
        """The message that logs it again at the same step."""
        request = _request().FromString(base64.b64decode(self.message))
        request.step.num, request.action.flush = self.step, self.ends_row
        return request


class Steps:
    """Follows the steps that wandb's service gives to parts."""

    def __init__(self, step: int, last_row: Iterable[Part] = ()) -> None:
        """`step` is that of the next row. `last_row` is the one before it, if an earlier attempt made that."""
        self._step = self._first_step = step
        self._last_keys = {item.key for part in last_row for item in part.request.item}

    def place(self, request: Any) -> tuple[Any, Part | None]:
        """Return what to deliver, and its part unless wandb will drop it."""
        step = request.step.num if request.HasField("step") else self._step
        # A service that ends sends a row that is still open. What that row lacks goes in the next, or it would be lost.
        is_late = step == self._first_step - 1 and self._last_keys
        if is_late and (lacking := [each for each in request.item if each.key not in self._last_keys]):
            request = _request(item=lacking, step={"num": (step := step + 1)}, action={"flush": False})
        if step < self._step:
            return request, None
        ends_row = request.action.flush if request.HasField("action") else not request.HasField("step")
        self._step = step + ends_row
        return request, Part(step, ends_row, True, base64.b64encode(request.SerializeToString()).decode())


class SecondRun(NamedTuple):
    """Takes the rows that the job's run would drop, since it has abandoned ones in their place."""

    run: Any
    steps: range


OnPart = Callable[[int, bool], None]  # gets its step, and whether the script has named that


class Journal:
    def __init__(
        self, path: Path, steps: Steps, on_part: OnPart = lambda *_: None, second: SecondRun | None = None
    ) -> None:
        self._path, self._steps, self._on_part, self._fd = path, steps, on_part, _open(path)
        self._second = second
        self._is_lost_since: float | None = None

    def publish(self, request: Any, deliver: Callable[[Any], None]) -> None:
        is_named = request.HasField("step")
        if self._second and is_named and request.step.num in self._second.steps:
            self._deliver(request, _interface(self._second.run)._publish_partial_history)
            self._on_part(request.step.num, True)
            return
        request, part = self._steps.place(request)
        is_delivered = self._deliver(request, deliver)
        if part:
            self._append(part._replace(is_delivered=is_delivered))
            self._on_part(part.step, is_named)

    def _deliver(self, request: Any, deliver: Callable[[Any], None]) -> bool:
        """Slurm's SIGTERM ends the service too, and the script must still come to its save."""
        try:
            deliver(request)
        except ConnectionError:
            if self._is_lost_since is None:
                self._is_lost_since = time.monotonic()
                client.notice(SERVICE_HAS_ENDED)
            elif time.monotonic() > self._is_lost_since + _LONGEST_STOP:
                raise  # it was no stop, and a restart brings a new service
            return False
        return True

    def _append(self, part: Part) -> None:
        try:
            os.write(self._fd, part.line)
            if os.lseek(self._fd, 0, os.SEEK_CUR) > _FILE_SIZE:
                with contextlib.suppress(FileNotFoundError):
                    self._path.replace(_older(self._path))
                os.dup2(fd := _open(self._path), self._fd, inheritable=False)  # another thread may be writing
                os.close(fd)
        except OSError as error:
            client.notice(f"a restart may leave a gap in wandb's charts: {self._path}: {error.strerror}.")

    def close(self) -> None:
        os.close(self._fd)
        if self._second:
            with contextlib.suppress(ConnectionError):
                self._second.run.finish()


def wrap(interface_class: Any) -> None:
    original = interface_class._publish_partial_history

    @functools.wraps(original)
    def publish(interface: Any, request: Any) -> None:
        if journal := _journal_of(interface._stream_id):
            journal.publish(request, functools.partial(original, interface))
        else:
            original(interface, request)

    interface_class._publish_partial_history = publish


def next_step(run: Any) -> int:
    _interface(run)._publish_partial_history(_request(action={"flush": False}))  # until a first part, `step` is 0
    return int(run.step)


def begin(run: Any, earlier: Record | None, end: int | None, on_part: OnPart, second: SecondRun | None) -> None:
    """`earlier` is the record of the attempt that this one continues. Its rows from step `end` on are abandoned."""
    _journals[run.id] = None
    path, deliver = path_of(run.id), _interface(run)._publish_partial_history
    step, parts = next_step(run), []
    if earlier and earlier.rows:
        if run.offline:  # the earlier folder has all that its service got, and `wandb sync` would shift a redone step
            step = after_delivered(earlier) or step
            deliver(_request(step={"num": step}, action={"flush": False}))
        newest = itertools.takewhile(lambda each: each.step >= step - 1, _newest_first(Path(earlier.rows)))
        parts = [each for each in newest if end is None or each.step < end][::-1]
    last_row = [each for each in parts if each.step < step and each.is_delivered]
    steps = Steps(step, last_row)
    missing = [part for each in parts if (part := steps.place(each.request)[1])]
    files.write_atomically(path, b"".join(each.line for each in last_row + missing), make_folder=True)
    _older(path).unlink(missing_ok=True)
    for part in missing:
        deliver(part.request)
        for name in _MEDIA.findall(base64.b64decode(part.message)):
            if earlier and os.path.isfile(file := os.path.join(earlier.files, os.fsdecode(name))):
                run.save(file, base_path=earlier.files, policy="now")
    _journals[run.id] = Journal(path, steps, on_part, second)


def after_delivered(record: Record) -> int:
    """Return the step after the last row that wandb's service got."""
    delivered = (each.step + 1 for each in _newest_first(Path(record.rows)) if each.is_delivered)
    return next(delivered, record.repair.end if record.repair else 0)


def first_not_finite(record: Record, since: int) -> int | None:
    """Return the first step from `since` on that has NaN or an infinity for a key which had been finite before."""
    steps, has_been_finite = dict[str, int](), set[str]()
    for part in _newest_first(Path(record.rows)):
        for item in part.request.item:
            if item.value_json not in ("NaN", "Infinity", "-Infinity"):
                has_been_finite.add(item.key)
            elif item.key not in has_been_finite:
                steps[item.key] = part.step
    return min((step for key, step in steps.items() if key in has_been_finite and step >= since), default=None)


def end(run_id: str) -> None:
    if journal := _journals.pop(run_id, None):
        journal.close()


def _journal_of(run_id: str) -> Journal | None:
    if run_id not in _journals:  # a process that the run was handed to, as with Lightning's `ddp_spawn`
        _journals[run_id] = None
        with contextlib.suppress(OSError):
            if client.is_supervised() and (path := path_of(run_id)).exists():
                step = next((each.step + each.ends_row for each in _newest_first(path)), 0)
                _journals[run_id] = Journal(path, Steps(step))
    return _journals[run_id]


def _newest_first(path: Path) -> Iterator[Part]:
    for each in path, _older(path):
        with contextlib.suppress(FileNotFoundError):
            for line in reversed(each.read_bytes().splitlines()):
                with contextlib.suppress(ValueError, TypeError):  # a lost node or a full disk has cut it short
                    yield Part(*json.loads(line))


def _interface(run: Any) -> Any:
    return run._interface if hasattr(run, "_interface") else run._backend.interface  # as in older releases


def _request(**fields: Any) -> Any:
    return importlib.import_module("wandb.proto.wandb_internal_pb2").PartialHistoryRequest(**fields)


def path_of(run_id: str) -> Path:
    return Path(env_vars.run_folder() or "", "wandb", f"rank-{os.environ[env_vars.RANK]}-{files.digest(run_id)}.rows")


def _older(path: Path) -> Path:
    return path.with_suffix(".older")


def _open(path: Path) -> int:
    return files.open_private(str(path), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
