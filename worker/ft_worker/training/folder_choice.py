"""Remembers the folders in which a program's `Run`s have made progress, for a restart that names another.

Hydra, and many scripts, name their output folder after the time. Each folder has a record in the run's own folder.
"""

import contextlib
import os
import re
import shlex
import sys
import time
import zlib
from pathlib import Path

import msgspec

from ft_worker.checkpoint import folder as checkpoint_folder
from ft_worker.errors import CheckpointError
from ft_worker.protocol import env_vars, files, ipc
from ft_worker.protocol.client import report

# A date, a time of day, a uuid, or a name that `tempfile` has made.
_STAMP = re.compile(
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


def choose(named: Path) -> Path:
    """Return the folder to use in the place of `named`, or raise CheckpointError if progress would be dropped."""
    records = _records()
    for each in records:  # the script has gone on to the next, whatever became of these
        if each.is_of_this_attempt and not each.is_finished and each.folder != str(named):
            note(Path(each.folder), is_finished=True)
    known = next((each for each in records if each.folder == str(named)), None)
    if known is None and not has_checkpoints(named):
        known = _stand_in_for(named, [each for each in records if not each.is_of_this_attempt])
        if known is None:
            note(named, is_finished=True)  # so that a restart knows this name, and takes no other folder for it
    if known is None:
        return named
    if known.folder == str(named) and not known.is_of_this_attempt:
        _named_again.add(_STAMP.sub("*", known.folder))
    note(Path(known.folder), is_finished=known.is_finished)
    return Path(known.folder)


def are_alike(one: str, other: str) -> bool:
    return _STAMP.sub("*", one) == _STAMP.sub("*", other)


def note(folder: Path, *, is_finished: bool) -> None:
    if (home := _home()) is None:
        return
    began_at = next((each.began_at for each in _records() if each.folder == str(folder)), time.time())
    path = home / f"{zlib.crc32(os.fsencode(folder)):08x}.json"
    with contextlib.suppress(OSError, UnicodeError):  # the launcher says so if the run's folder cannot be written
        files.write(path, msgspec.json.encode(_Record(str(folder), *_this_attempt(), began_at, is_finished)).decode())


def _stand_in_for(named: Path, left_out: list[_Record]) -> _Record | None:
    for each in left_out:
        if are_alike(each.folder, str(named)) and not _may_be_sibling(each, str(named)):
            report("notice", text=f"the script names a new folder, but its checkpoints go on in {each.folder}.")
            with contextlib.suppress(OSError):  # for a script that goes on to read from the folder that it has named
                named.parent.mkdir(parents=True, exist_ok=True)
                named.symlink_to(each.folder)
            return each
    unfinished = [each.folder for each in left_out if not each.is_finished]
    if unfinished and not env_vars.resumes_anyway():
        raise CheckpointError(
            f"this run has an unfinished training in {unfinished[0]}, and the script now names {named}, where it would "
            "start from step 0. Give Run the same folder at each start. To start anew, use another --ft-run-id"
        )
    return None


def _may_be_sibling(record: _Record, named: str) -> bool:
    """A script may skip the trainings of a sweep that it has finished, and the next must not be handed their state."""
    if not record.is_finished and record.launch == env_vars.launch():
        return False
    stamps = zip(_STAMP.finditer(record.folder), _STAMP.finditer(named), strict=False)
    differing = [each[0] for pair in stamps if pair[0][0] != pair[1][0] for each in pair]
    is_of_today = re.search(time.strftime("%y[-_]?%m[-_]?%d"), named)
    return _STAMP.sub("*", named) in _named_again or (not is_of_today and all(map(_SETTING.fullmatch, differing)))


def _records() -> list[_Record]:
    """Return them in the order in which they began. Another launch's count only if this one goes on with it."""
    found, home = [], _home()
    for path in home.glob("*.json") if home else ():
        with contextlib.suppress(OSError, msgspec.DecodeError):
            found.append(msgspec.json.decode(path.read_bytes(), type=_Record))
    ours = [each for each in found if each.launch == env_vars.launch() or env_vars.goes_on()]
    return sorted(ours, key=lambda each: each.began_at)


def _home() -> Path | None:
    """A rank that is a shell script may run several programs, and each has records of its own."""
    program = zlib.crc32(ascii([_STAMP.sub("*", each) for each in sys.argv]).encode())
    return Path(folder, "run-folders", f"{program:08x}") if (folder := env_vars.run_folder()) else None


def _this_attempt() -> tuple[str | None, str | None]:
    return env_vars.launch(), os.environ.get(ipc.ATTEMPT_VARIABLE)


# Refuses a folder in which checkpoints would be lost or missed.


_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:+/")  # `pathlib` drops one of the two slashes
_STEP = re.compile(r"step-\d+(\.\d+)?")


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
        source = shlex.quote(str(path)) if path.exists() else f"{shlex.quote(str(path.parent))}/step-NNNNNNNN"
        raise CheckpointError(
            f"{path} names one checkpoint, and not a folder of them. To resume from the newest, give the folder "
            f"{path.parent}. To go back to this one, run `mkdir earlier && cp -r {source} earlier/`, "
            'and give the folder "earlier"'
        )


def has_checkpoints(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return bool(checkpoint_folder.entries(path))
    return False
