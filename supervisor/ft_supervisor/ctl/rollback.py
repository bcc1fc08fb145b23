"""`ftctl rollback`. A running job does it through its launchers, and a stopped one has it done in its folder."""

import contextlib
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ft_supervisor.control import actions, protocol, rollback_service
from ft_supervisor.control.client import ControlClient, JobStatus, status
from ft_supervisor.ctl import checkpoint_folders
from ft_supervisor.ctl.log_folder import find_run
from ft_supervisor.errors import BadInput
from ft_supervisor.events import reader, schema
from ft_supervisor.policy.updates import GoBack
from ft_supervisor.terminal import one_line
from ft_supervisor.text import count
from ft_worker.checkpoint import disk, folder, rollbacks
from ft_worker.checkpoint.lock import FolderLock
from ft_worker.errors import CheckpointError
from ft_worker.protocol import files

if TYPE_CHECKING:
    from ft_supervisor.control.go_back import Training

_POLL = 0.05
_LARGEST = 2**53 - 1  # that the event log holds


def roll_back(run: str | None, to_step: int, skip: int, force: bool, no_wait: bool) -> int:
    for flag, value in {"--to": to_step, "--skip": skip}.items():
        if not 0 <= value <= _LARGEST:
            raise BadInput(f"{flag} is {value}, and must be a count from 0 on")
    request = GoBack("", to_step, skip, force)
    if run and Path(run).is_dir() and not reader.log_files(run) and not (run := _live_run_in(path := Path(run))):
        line = _in_folder(path, request)
    elif (now := _settled(client := ControlClient(logs := find_run(run)))).summary is None:
        line = _of_running_job(client, logs, now, request, no_wait)
    else:
        line = _in_folder(logs, request)
    print(one_line(line))
    return 0


def _live_run_in(root: Path) -> str | None:
    """Return the log folder of the newest run, if that is training there."""
    with contextlib.suppress(BadInput):
        if (used := status(ControlClient(logs := find_run(None))).folder) and root.samefile(used):
            return str(logs)
    return None


def _settled(client: ControlClient) -> JobStatus:
    """Another node's status may be from before its ranks had their state."""
    deadline = time.monotonic() + protocol.LAG
    while (now := status(client)).summary is None:
        if now.state == "running" and (now.folder or time.monotonic() > deadline):
            break
        time.sleep(_POLL)
    return now


def _of_running_job(client: ControlClient, logs: Path, now: JobStatus, request: GoBack, no_wait: bool) -> str:
    from ft_supervisor.control.go_back import Training

    if now.folder is None:
        raise BadInput(f"run {client.run} is not in a Run, or a fit that resumes exactly, so it has no state to go to")
    training, request = Training(Path(now.folder)), request._replace(folder=now.folder)
    step = max((each.step or 0 for each in now.ranks), default=0)
    _check_step(training, request.to_step, step)
    source = training.source(request, is_in_memory=request.to_step >= (now.step or 0) > 0, verifies=True)
    began = time.time()
    client.ask(protocol.RollBack(attempt := now.attempt or 0, request))
    if no_wait:
        return f"the job is going back to step {request.to_step}, from {source} or a later snapshot."
    while (now := status(client)).summary is None and not (now.attempt != attempt and now.resumed):
        time.sleep(_POLL)
    went_back, problem = None, now.summary or "it has lost a node meanwhile"
    resumed = f"step {now.resumed.step}" if now.resumed else None  # a spare's log does not say from where
    for event in (each for each in reader.stream_events(logs) if each.time >= began and each.run == client.run):
        if isinstance(event, schema.Warning) and event.text.startswith(rollback_service.FAILED):
            problem = event.text.removeprefix(rollback_service.FAILED)
        elif isinstance(event, schema.RolledBack) and event.cause == "manual":
            went_back = f"rolled back from step {event.from_step} to step {event.to_step}."
        elif went_back and isinstance(event, schema.Began | schema.Resumed):
            resumed = f"step {event.step} ({event.origin})" if isinstance(event, schema.Resumed) else "its start"
            break
    if went_back is None:
        raise actions.Failed(f"the job has not gone back: {problem}")
    outcome = f"has resumed from {resumed}" if resumed else f"has ended, and resumes from {source} or a later step"
    return f"{went_back} The job {outcome}.{_about_skips(training.root, request)}"


def _in_folder(path: Path, request: GoBack) -> str:
    from ft_supervisor.control.go_back import Training

    if folder.is_checkpoint(path):
        raise BadInput(f"{path} is one checkpoint. Name its folder, and give its step with --to")
    root = checkpoint_folders.last(path).absolute()
    if not checkpoint_folders.holds_any(root):
        raise BadInput(f"{path} holds no checkpoint to go back to. {' '.join(checkpoint_folders.frameworks_own(path))}")
    try:
        lock = disk.retry(root, lambda: FolderLock(root))  # it waits until the lock of a job that was killed is stale
    except CheckpointError as error:
        in_use = str(error).partition(". Stop")[0]
        raise BadInput(f"{in_use}. Name its run id or log folder on one of its nodes, or stop it first") from None
    with contextlib.ExitStack() as undo:
        undo.callback(lock.release)
        training = Training(root)
        step = 0 if rollbacks.read(root).unlogged else _last_step_in(path)
        _check_step(training, request.to_step, step)
        source = training.source(request, is_in_memory=False, verifies=True)
        done = training.roll_back(request, step, is_logged=False)
        run_id = _reopen(root)
    command = f"Its command, with --ft-run-id {shlex.quote(run_id)}," if run_id else "The same command"
    went_back = f"rolled {root} back from step {done.from_step} to step {done.to_step}."
    return f"{went_back} {command} resumes from {source}.{_about_skips(root, request)}"


def _reopen(root: Path) -> str:
    """Make a fit that has finished one that was stopped. Return the run id that leads to it, if it needs one."""
    from ft_worker.adapters import fit_records

    fit_records.reopen(root)
    if root.parent.name not in ("lightning", "transformers") or "state" not in root.parts[-4:-2]:
        return ""
    run_folder = root.parents[1]
    (run_folder / files.FINISHED).unlink(missing_ok=True)
    return run_folder.parent.name if run_folder.name == "state" else run_folder.name


def _check_step(training: "Training", to_step: int, known_step: int) -> None:
    if to_step > (step := max(training.step, known_step)):
        raise BadInput(f"the training is at step {step}, so it cannot go back to step {to_step}")


def _last_step_in(logs: Path) -> int:
    """A job that was killed has got further than its last checkpoint."""
    step = 0
    for event in reader.stream_events(logs):
        if isinstance(event, schema.Resumed | schema.Steps | schema.Fault):
            step = event.step or step
        elif isinstance(event, schema.Began | schema.RolledBack):
            step = 0
    return step


def _about_skips(root: Path, request: GoBack) -> str:
    """Those of an earlier rollback to the same step count too."""
    batches = rollbacks.skips(rollbacks.read(root).rollbacks).get(request.to_step, 0)
    return f" It skips {count(batches, 'batch')} after step {request.to_step}." * bool(batches)
