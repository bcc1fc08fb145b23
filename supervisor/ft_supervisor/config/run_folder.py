"""The run folder, which holds what a job keeps from one launch to the next: the adapters' state, and wandb's ids.

People reuse `--rdzv-id`, and all launches of a Slurm job get its id. So the first job of the run id `7` has that id's
folder, and later ones have those of `7.job2`, `7.job3` and so on, which `--ft-run-id` can name. A launch gets a new
folder, or that of the job which it may be resuming. Whether the training is the same, only the ranks can tell.
"""

import contextlib
import dataclasses
import errno
import fcntl
import glob
import json
import os
import re
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ft_supervisor.config import kubernetes
from ft_supervisor.errors import BadInput
from ft_worker.checkpoint import disk
from ft_worker.errors import DiskError
from ft_worker.protocol import files
from ft_worker.protocol.files import AGREED, FINISHED, LAUNCH

if TYPE_CHECKING:
    from ft_supervisor.config.job_spec import JobSpec

_LOCK = "lock"
_CHOOSING, _LIVE = 0, 1  # bytes of that file
_HOLDS_NO_TRAINING = re.compile(rf"({AGREED}|{LAUNCH}|{FINISHED}|{_LOCK}|seed|wandb|command-).*")
_UID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(frozen=True)
class _Launch:
    """The last launch that used a folder, as stored in it. Its arguments and environment are kept only as digests."""

    run_id: str = ""
    command: str = ""
    script: str = ""
    endpoint: str = ""
    slurm_job: str = ""
    requeues: str = ""
    environment: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class _Job:
    folder: Path
    run_id: str
    launch: _Launch | None  # older releases kept none
    is_live: bool

    @property
    def is_finished(self) -> bool:
        return disk.exists(self.folder / FINISHED)

    def may_have_run(self, command: str) -> bool:
        if self.launch is not None:
            return self.launch.command == command
        return self.folder.name == f"command-{command}" or not self.folder.name.startswith("command-")


def asks_to_resume(own_run_id: str, environment: Mapping[str, str]) -> bool:
    """`own_run_id` is that of `--ft-run-id`. People reuse `--rdzv-id` for jobs that have nothing in common."""
    return bool(own_run_id) or _is_requeued(environment) or kubernetes.is_in_a_jobs_pod(environment)


def of(log_dir: str | None, run_id: str) -> str:
    is_shared = log_dir and log_dir != os.devnull  # perhaps by many runs
    return os.path.abspath(f"{log_dir}/state/{run_id}" if is_shared else f"ft_logs/{run_id}/state")


def claim(spec: "JobSpec", environment: Mapping[str, str]) -> tuple["JobSpec", str]:
    """Return the spec with this job's folder, which the process holds until it ends, and a line for the user or ""."""
    if spec.is_run_id_new:
        return spec, ""
    own = _launch_of(spec, environment)
    try:
        return disk.retry(spec.run_folder, lambda: _claim(spec, own, environment))
    except DiskError as error:  # in any other folder, a training that is to be resumed would start from step 0
        raise BadInput(f"{error}. That folder may have this job's state. Try again, or change --log-dir") from error
    except OSError:  # most jobs keep nothing there, and an adapter that cannot keep its state says so itself
        return spec, ""


def _claim(spec: "JobSpec", own: _Launch, environment: Mapping[str, str]) -> tuple["JobSpec", str]:
    with _choosing(Path(spec.run_folder)) as first_lock:
        jobs = list(_jobs_of(spec, first_lock))
        job = _earlier_job(spec, own, jobs, environment)
        folder, run_id = (job.folder, job.run_id) if job else _unused(spec)
        folder.mkdir(parents=True, exist_ok=True)
        _lock(_open(folder), _LIVE)
        if not (job and job.is_live and job.launch):  # a node that comes to join may yet be refused
            files.write_atomically(folder / LAUNCH, json.dumps(asdict(own) | {"run_id": run_id}))
    return dataclasses.replace(spec, run_folder=str(folder)), "" if job else _about_unfinished(jobs)


def run_id_to_resume(spec: "JobSpec") -> str | None:
    """Return what `--ft-run-id` must be for a launch to go on with this one, or None if nothing depends on that."""
    with contextlib.suppress(OSError):  # the launcher is ending, and does not wait for the disk
        names = _names_in(spec.run_folder)
        if not any(each in (AGREED, "wandb") or not _HOLDS_NO_TRAINING.fullmatch(each) for each in names):
            return None
    return _named_part(spec).name


def mark_as_finished(folder: str) -> None:
    with contextlib.suppress(OSError):  # most jobs have no such folder
        Path(folder, FINISHED).touch()


def _earlier_job(spec: "JobSpec", own: _Launch, jobs: list[_Job], environment: Mapping[str, str]) -> _Job | None:
    def is_same_rendezvous(job: _Job) -> bool:
        """Another node of this job may have claimed the folder first."""
        theirs = job.launch or _Launch()
        is_alike = theirs.script == own.script if job.is_live else theirs.command == own.command
        return bool(own.endpoint) and theirs.endpoint == own.endpoint and is_alike and not job.is_finished

    is_replacement = spec.is_in_a_jobs_pod and spec.asks_to_resume
    if spec.settings.run_id or (is_replacement and _UID.fullmatch(spec.run_id)):
        return _named(spec, own, jobs)
    if joined := next((each for each in jobs if each.is_live and is_same_rendezvous(each)), None):
        return joined
    # A sweep may differ only in its variables.
    idle = sorted((each for each in jobs if not each.is_live), key=lambda each: -_shared_variables(each.launch, own))
    if _is_requeued(environment) and (job := _before_requeue(own, idle)):
        return job
    for job in idle:
        is_same = job.launch is None or job.launch.script == own.script or is_replacement
        has_state = (
            _has_training(job.folder) or is_same_rendezvous(job) or (spec.asks_to_resume and _is_used(job.folder))
        )
        if is_same and has_state and job.may_have_run(own.command) and not job.is_finished:
            return job
    return None


def _named(spec: "JobSpec", own: _Launch, jobs: list[_Job]) -> _Job:
    """Return the job that an id names: its first, unless that is over and another command of the id is meant."""
    same = [each for each in jobs if each.may_have_run(own.command)]
    first = next((each for each in jobs if each.folder == Path(spec.run_folder)), None)
    if first is not None and (first in same or (_has_training(first.folder) and not first.is_finished)):
        return first
    unfinished = [each for each in jobs if not each.is_finished and _has_training(each.folder)]
    found = sorted(same, key=lambda each: each.is_finished) or (unfinished if len(unfinished) == 1 else [])
    return found[0] if found else first or _Job(Path(spec.run_folder), spec.run_id, None, False)


def _before_requeue(own: _Launch, jobs: list[_Job]) -> _Job | None:
    """The batch script runs from its top again, and each launch in it takes the folder that it had."""
    jobs = [each for each in jobs if each.launch is None or each.launch.slurm_job == own.slurm_job]
    waiting = [each for each in jobs if each.launch is None or each.launch.requeues != own.requeues]
    unfinished = [each for each in waiting if not each.is_finished and _has_training(each.folder)]
    # A command may change with no such meaning, as when it holds the time.
    found = [each for each in waiting if each.may_have_run(own.command)] or unfinished * (len(unfinished) == 1)
    return found[0] if found else None


def _about_unfinished(jobs: list[_Job]) -> str:
    left = [each for each in jobs if not (each.is_live or each.is_finished) and _has_training(each.folder)]
    if not left:
        return ""
    return (
        f"an unfinished job with another command or script has its state in {left[-1].folder}. This job leaves it "
        f"alone. To resume that one instead, add --ft-run-id {shlex.quote(left[-1].run_id)}."
    )


def _is_requeued(environment: Mapping[str, str]) -> bool:
    return environment.get("SLURM_RESTART_COUNT", "0") != "0"


def _launch_of(spec: "JobSpec", environment: Mapping[str, str]) -> _Launch:
    script = b""
    if spec.program.kind in ("script", "run_path"):
        with contextlib.suppress(OSError):
            script = Path(spec.program.target).read_bytes() if os.path.isfile(spec.program.target) else b""
    return _Launch(
        command=files.digest([spec.program.target, *spec.program.args]),
        script=files.digest(script),
        endpoint=spec.rendezvous.name if spec.rendezvous else "",
        slurm_job=environment.get("SLURM_JOB_ID", ""),
        requeues=environment.get("SLURM_RESTART_COUNT", "0"),
        environment=[int(files.digest(each), 16) for each in environment.items()],
    )


def _shared_variables(theirs: _Launch | None, own: _Launch) -> int:
    return len(set(theirs.environment) & set(own.environment)) if theirs else 0


def _run_ids(spec: "JobSpec") -> list[str]:
    """Return the run ids of this id's jobs, the oldest first."""
    named = _named_part(spec)
    found = (each.name for each in disk.glob(named.parent, f"{glob.escape(named.name)}.job*"))
    numbers = sorted(int(number) for each in found if (number := each.rpartition(".job")[2]).isdecimal())
    return [spec.run_id, *(f"{spec.run_id}.job{number}" for number in numbers)]


def _named_part(spec: "JobSpec") -> Path:
    """Return the folder that is named after the run id: the run folder itself, or one above it."""
    folder = Path(spec.run_folder)
    folder = folder.parent if folder.name.startswith("command-") and not folder.name.startswith(spec.run_id) else folder
    return folder.parent if folder.name == "state" and folder.parent.parent.name == "ft_logs" else folder


def _folder_of(spec: "JobSpec", run_id: str) -> Path:
    named = _named_part(spec)
    return named.with_name(run_id) / Path(spec.run_folder).relative_to(named)


def _jobs_of(spec: "JobSpec", first_lock: int) -> Iterator[_Job]:
    first = Path(spec.run_folder)
    folders = [(_folder_of(spec, each), each) for each in _run_ids(spec)]
    folders += [(each, spec.run_id) for each in sorted(disk.glob(first, "command-*"))]  # of older releases
    for folder, run_id in folders:
        with disk.suppress_answers():  # it may be another user's
            if _is_used(folder):
                yield _Job(folder, run_id, _read(folder / LAUNCH), _is_live(folder, first_lock, folder == first))


def _unused(spec: "JobSpec") -> tuple[Path, str]:
    run_id, number = spec.run_id, 1
    while _is_used(_folder_of(spec, run_id)):
        run_id = f"{spec.run_id}.job{(number := number + 1)}"
    return _folder_of(spec, run_id), run_id


def _is_used(folder: Path) -> bool:
    return any(each != _LOCK and not each.startswith("command-") for each in _names_in(folder))


def _has_training(folder: Path) -> bool:
    return any(not _HOLDS_NO_TRAINING.fullmatch(each) for each in _names_in(folder))


def _names_in(folder: Path | str) -> list[str]:
    with disk.suppress_answers():
        return os.listdir(folder)
    return []


@contextlib.contextmanager
def _choosing(first: Path) -> Iterator[int]:
    """Launches choose one at a time. The file stays open, since closing it would drop all of this process's locks."""
    first.mkdir(parents=True, exist_ok=True)
    fd = _open(first)
    for _ in range(500):  # and no longer, since its holder may be frozen
        if _lock(fd, _CHOOSING, fcntl.LOCK_EX):
            break
        time.sleep(0.01)
    try:
        yield fd
    finally:
        _lock(fd, _CHOOSING, fcntl.LOCK_UN)


def _is_live(folder: Path, first_lock: int, is_first: bool) -> bool:
    if not disk.exists(folder / _LOCK):
        return False
    fd = first_lock if is_first else _open(folder)
    is_free = _lock(fd, _LIVE, fcntl.LOCK_EX)
    _lock(fd, _LIVE, fcntl.LOCK_UN)
    if not is_first:
        os.close(fd)
    return not is_free


def _open(folder: Path) -> int:
    return os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)


def _lock(fd: int, byte: int, kind: int = fcntl.LOCK_SH) -> bool:
    """On a file system without locks, every folder is free."""
    try:
        fcntl.lockf(fd, kind if kind == fcntl.LOCK_UN else kind | fcntl.LOCK_NB, 1, byte)
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True


def _read(path: Path) -> _Launch | None:
    try:
        return _Launch(**json.loads(path.read_text()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
