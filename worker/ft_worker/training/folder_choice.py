"""Chooses the folder of a `Run`'s checkpoints, and refuses one in which they would be lost or missed.

Many scripts name their output folder after the time, so a restart names another. Each folder that a program has used
therefore has a record in the launcher's run folder, by which the restart finds the earlier one.
"""

import contextlib
import os
import re
import shlex
import sys
import time
from pathlib import Path

import msgspec

from ft_worker.checkpoint import disk
from ft_worker.checkpoint import folder as checkpoint_folder
from ft_worker.checkpoint.failures import failing_together
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError
from ft_worker.identity.identity import refuse_unless_resuming_anyway
from ft_worker.protocol import env_vars, files
from ft_worker.protocol.client import notice

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:+/")  # `pathlib` drops one of the two slashes
_STEP = re.compile(r"step-\d+(\.\d+)?")
# What varies from one start to the next: a date, a time of day, a uuid, or a name that `tempfile` has made.
_VARYING = re.compile(
    r"(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)\d\d|\d{2,4}([-_:T hm]\d\d){2,}([-_.]\d+)?"
    r"|(?<=/)tmp\w{8}|(?<![.\d])(?=[a-f]*\d)[0-9a-f]{6,}(-[0-9a-f]{4,})*"
)
# What a sweep may well put in the names of its folders: a day, or a number such as a seed or a size.
_SETTING = re.compile(r"\d{4}([-_]\d\d){2}|\d{6,8}")


class _Record(msgspec.Struct):
    folder: str
    launch: str | None
    attempt: str | None  # the last that has entered it
    began_at: float
    is_finished: bool = False  # or has made no progress yet

    @property
    def is_of_this_attempt(self) -> bool:
        return (self.launch, self.attempt) == _this_attempt()


_named_again: set[str] = set()  # the patterns of folders whose names have proved to be the same in each attempt


def agree_on(peers: Peers, name: str, named: Path) -> Path:
    """All ranks call it. `name` is the folder `named` as the script has spelled it."""
    chosen = str(named)
    with failing_together(peers, named):
        if peers.rank == 0:
            check(name, named)
            chosen = str(choose(named))
    chosen, first = peers.broadcast((chosen, str(named)))
    # Ranks read the clock at different times. Nodes may also know one folder by different paths.
    return Path(chosen) if _pattern_of(first) == _pattern_of(str(named)) else named


def check(name: str, path: Path | None = None) -> None:
    """Raise CheckpointError unless `name`, as the script has spelled it, can be a folder of checkpoints."""
    if _URL.match(name):
        raise CheckpointError(
            f"the folder {name.partition('?')[0].rpartition('@')[2]} is a URL, and checkpoints can only be kept on a "
            'file system. Give a path, such as "checkpoints", on a disk that outlasts the job'
        )
    path = path or Path(name).absolute()
    if not has_checkpoints(path) and (
        checkpoint_folder.is_checkpoint(path) or (_STEP.fullmatch(path.name) and has_checkpoints(path.parent))
    ):
        raise CheckpointError(
            f"{path} names one checkpoint, and not a folder of them. To resume from the newest, give the folder "
            f"{path.parent}. To go back to this one, run `ftctl rollback --to STEP {shlex.quote(str(path.parent))}` "
            "first. To begin a branch from it, give Run a new folder, and the checkpoint as start_from"
        )


def has_checkpoints(path: Path) -> bool:
    with disk.suppress_answers():
        return bool(checkpoint_folder.scan(path))
    return False


def choose(named: Path) -> Path:
    """Return the folder to use in the place of `named`, or raise CheckpointError if progress would be dropped."""
    records = _records()
    for each in records:  # the script has gone on to the next, whatever became of these
        if each.is_of_this_attempt and not each.is_finished and each.folder != str(named):
            remember(Path(each.folder), is_finished=True)
    known = next((each for each in records if each.folder == str(named)), None)
    if known is None and not has_checkpoints(named):
        known = _earlier_folder_for(named, [each for each in records if not each.is_of_this_attempt])
        if known is None:
            remember(named, is_finished=True)  # so that a restart knows this name, and takes no other folder for it
    if known is None:
        return named
    if known.folder == str(named) and not known.is_of_this_attempt:
        _named_again.add(_pattern_of(known.folder))
    remember(Path(known.folder), is_finished=known.is_finished)
    return Path(known.folder)


def remember(folder: Path, *, is_finished: bool) -> None:
    """Record that this attempt uses the folder."""
    if (records := _records_folder()) is None:
        return
    path = records / f"{files.digest(os.fsencode(folder))}.json"
    began_at = earlier.began_at if (earlier := _read(path)) else time.time()
    with contextlib.suppress(OSError, UnicodeError):  # the launcher says so if the run's folder cannot be written
        record = _Record(str(folder), *_this_attempt(), began_at, is_finished)
        files.write_atomically(path, msgspec.json.encode(record), make_folder=True)


def _pattern_of(name: str) -> str:
    return _VARYING.sub("*", name)


def _earlier_folder_for(named: Path, earlier: list[_Record]) -> _Record | None:
    """Return the folder of an earlier attempt that the script means by a new name, if there is one."""
    for each in earlier:
        if _pattern_of(each.folder) == _pattern_of(str(named)) and not _may_be_next_in_sweep(each, str(named)):
            notice(f"the script names a new folder, but its checkpoints go on in {each.folder}.")
            with contextlib.suppress(OSError):  # for a script that goes on to read from the folder that it has named
                named.parent.mkdir(parents=True, exist_ok=True)
                named.symlink_to(each.folder)
            return each
    if unfinished := [each.folder for each in earlier if not each.is_finished]:
        refuse_unless_resuming_anyway(
            f"this run has an unfinished training in {unfinished[0]}, and the script now names {named}, where it would "
            "start from step 0. Give Run the same folder at each start. To start anew, use another --ft-run-id"
        )
    return None


def _may_be_next_in_sweep(record: _Record, named: str) -> bool:
    """A script may skip the trainings of a sweep that it has finished, and the next must not be handed their state."""
    if not record.is_finished and record.launch == env_vars.launch():
        return False
    varying = zip(_VARYING.finditer(record.folder), _VARYING.finditer(named), strict=False)
    differing = [each[0] for pair in varying if pair[0][0] != pair[1][0] for each in pair]
    is_of_today = re.search(time.strftime("%y[-_]?%m[-_]?%d"), named)
    return _pattern_of(named) in _named_again or (not is_of_today and all(map(_SETTING.fullmatch, differing)))


def _records() -> list[_Record]:
    """Return them in the order in which they began."""
    paths = disk.glob(records, "*.json") if (records := _records_folder()) else ()
    return sorted(filter(None, map(_read, paths)), key=lambda each: each.began_at)


def _read(path: Path) -> _Record | None:
    """Another launch's record counts only if this launch goes on with it."""
    with disk.suppress_answers(msgspec.DecodeError):
        record = msgspec.json.decode(disk.retry(path, path.read_bytes), type=_Record)
        return record if record.launch == env_vars.launch() or env_vars.goes_on() else None
    return None


def _records_folder() -> Path | None:
    """A rank that is a shell script may run several programs, and each has records of its own."""
    program = files.digest([_pattern_of(each) for each in sys.argv])
    return Path(folder, "run-folders", program) if (folder := env_vars.run_folder()) else None


def _this_attempt() -> tuple[str | None, str | None]:
    return env_vars.launch(), os.environ.get(env_vars.ATTEMPT)
