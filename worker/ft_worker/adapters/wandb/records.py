"""The wandb runs that a rank has begun, and which of them a call of `wandb.init` continues.

A restarted script may skip the runs that it has completed, so the order of its calls says nothing. They are known by
their arguments instead, and in doubt a call begins a new run: two runs can be shown together, but one cannot be split.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ft_worker.adapters import record_files
from ft_worker.checkpoint import disk
from ft_worker.protocol import env_vars, files


@dataclass
class Call:
    """Each field is a digest, since a config may hold secrets."""

    place: str  # the program, the process, the project and a sweep's trial
    details: str  # the run's name, group, job type and config, the program's arguments, and the place in Hydra's sweep
    floats: str  # those in the config
    id: str = ""  # the id and the point to rewind to or fork from, if the script names any


@dataclass
class Repair:
    """Rows that are logged again after a rollback go to a second run, if wandb cannot rewind the first."""

    id: str
    first: int
    end: int  # the step after the last


@dataclass
class Record:
    id: str
    call: Call
    attempt: str  # the last one that used it
    is_finished: bool = False
    launch: str = ""
    is_online: bool = False  # the server has had it
    files: str = ""  # wandb's folder for that attempt's media
    rows: str = ""  # that attempt's journal
    checkpoints: str = ""  # the folder of the `Run` or fit that has logged to it
    job_end: int = 0  # what `job_end` gave in that attempt
    rollback: str = ""  # the latest in that folder, as that attempt began
    repair: Repair | None = None

    def has_id_of(self, call: Call) -> bool:
        return bool(call.id) and call.id in (self.call.id, digest(self.id)) and call.place == self.call.place


def to_continue(records: list[Record], call: Call, attempt: str, is_restart: bool) -> Record | None:
    if named := [each for each in records if each.has_id_of(call)]:
        return named[-1] if named[-1].attempt != attempt else None
    found = [each for each in records if each.call == call]
    latest = [each for each in records if each.attempt == records[-1].attempt]
    # Names, folders and ids often hold the time or a new uuid, so the only run of the last attempt need not match.
    if not found and len(latest) == 1 and not latest[0].is_finished and latest[0].call.place == call.place:
        is_another_trial = is_restart and latest[0].call.floats != call.floats  # the same command has drawn new values
        is_another_run = call.id and not is_restart
        found = [] if is_another_trial or is_another_run else latest
    return found[0] if len(found) == 1 and found[0].attempt != attempt else None


def resumes(record: Record) -> bool:
    """Say whether the training that an earlier launch has logged to this run goes on, and does not start anew."""
    if not record.checkpoints:
        return job_end() in (0, record.job_end)
    # A plain script's environment may lack their imports.
    from ft_worker.adapters import framework_checkpoints
    from ft_worker.checkpoint.folder import has_checkpoint_name

    with disk.suppress_answers():
        has_ours = any(map(has_checkpoint_name, os.listdir(record.checkpoints)))
        return has_ours or framework_checkpoints.are_in(Path(record.checkpoints))
    return False


def leave_for_other_jobs(path: Path, record: Record) -> None:
    """A `Run` resumes under any run id. Its script would name the same wandb run again, and overwrite or rewind it."""
    if record.call.id and not Path(record.checkpoints).is_relative_to(env_vars.run_folder() or ""):
        files.write_atomically(path, json.dumps(asdict(record)), make_folder=True)


def left_by_another_job(path: Path) -> Record | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return record if resumes(record := _parse(json.loads(path.read_text()))) else None
    return None


def job_end() -> int:
    """Return a number that changes whenever the job's script runs to its end, or 0."""
    with disk.suppress_answers():
        return Path(env_vars.run_folder() or "", files.FINISHED).stat().st_mtime_ns
    return 0


def put(records: list[Record], record: Record) -> None:
    records[:] = [*(each for each in records if each.id != record.id), record]


@contextlib.contextmanager
def editing(path: str) -> Iterator[list[Record]]:
    """Yield the file's records, in the order of their last use, and save them afterwards."""
    with record_files.locked(Path(f"{path}.lock")):
        records = []
        with contextlib.suppress(FileNotFoundError), open(path) as file:
            records = [_parse(row) for row in json.load(file)]
        yield records
        record_files.write(Path(path), json.dumps([asdict(each) for each in records]))


def _parse(row: dict[str, Any]) -> Record:
    row.pop("has_diverged", None)  # of earlier releases
    repair = row.pop("repair", None)
    return Record(call=Call(**row.pop("call")), repair=repair and Repair(**repair), **row)


def own_path() -> str:
    """Ranks that a script starts itself share the launcher's number, and most have variables of their own."""
    own = digest(os.environ.get("RANK"), os.environ.get("LOCAL_RANK"))
    return os.path.join(env_vars.run_folder() or "", "wandb", f"rank-{os.environ[env_vars.RANK]}-{own}.json")


def digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]
