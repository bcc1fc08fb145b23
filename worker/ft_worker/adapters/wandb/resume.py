"""Lets a script's first call of `wandb.init` choose its run, and gives that run to the same call in later attempts."""

import contextlib
import functools
import inspect
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ft_worker import active_session
from ft_worker.adapters import places
from ft_worker.adapters.wandb import journal, records, rollbacks
from ft_worker.adapters.wandb.arguments import Arguments
from ft_worker.adapters.wandb.records import Call, Record, Repair
from ft_worker.protocol import client, env_vars

_ONLINE = ("online", "run")
_IS_GONE = ("has not been initialized", "does not exist", "and deleted")  # in wandb's errors, which have no codes

_KEPT = "wandb's charts may keep the steps that a rollback has abandoned"

_paths: dict[str, str] = {}  # of the records of this process's runs, by id
_checkpoints: dict[str, object] = {}  # the folder that each has in its record
_continued: set[str] = set()


def wrap(wandb: Any) -> None:
    original, signature = wandb.init, inspect.signature(wandb.init)
    run_class = wandb.sdk.wandb_run.Run

    @functools.wraps(original)
    def init(*positional: Any, **options: Any) -> Any:
        call = None
        if client.is_supervised() and env_vars.run_folder() and (given := _bind(signature, positional, options)):
            with _never_failing():
                call = (arguments := Arguments(wandb, given.arguments)).call()
        # Processes that share a run each have their part in it, and none of them resumes it.
        if call is None or (call.id and arguments.setting("mode") == "shared"):
            return original(*positional, **options)
        return _start(wandb, original, arguments, call)

    wandb.init = init
    for name in ("finish", "__exit__"):
        setattr(run_class, name, _noting_the_finish(getattr(run_class, name)))
    _allow_changes_of(wandb.Config)


def _bind(signature: inspect.Signature, positional: Any, options: Any) -> inspect.BoundArguments | None:
    with contextlib.suppress(TypeError):  # wandb says what is wrong
        return signature.bind(*positional, **options)
    return None


def _start(wandb: Any, init: Callable[..., Any], arguments: Arguments, call: Call) -> Any:
    path, active, earlier, claim = records.own_path(), wandb.run, None, None
    shared = arguments.folder / f"ft-{records.digest(call, os.path.basename(path))}.json"
    # The socket's folder is new at each launch.
    attempt = records.digest(os.environ[env_vars.SOCKET], os.environ[env_vars.ATTEMPT])
    with _never_failing(), records.editing(path) as known:
        earlier = _earlier_run(known, call, attempt)
        if not earlier and call.id and not any(each.has_id_of(call) for each in known):
            earlier = records.left_by_another_job(shared) or (None if known else _from_another_node(arguments, call))
        # `init` takes long enough for another process of the rank to ask too, or for a fault to come.
        if earlier:
            records.put(known, claim := replace(earlier, call=call, attempt=attempt, launch=places.launch()))
            _continued.add(earlier.id)
        elif active is None and (run_id := arguments.id_of_a_new_run()):
            claim = Record(run_id, call, attempt, launch=places.launch(), job_end=records.job_end())
            records.put(known, claim)
    abandoned = None
    with _never_failing(_KEPT):
        abandoned = rollbacks.first_abandoned(earlier) if earlier else None
    end = abandoned[0] if abandoned else None
    try:
        if earlier:
            run = _continue(wandb, init, arguments, earlier, end)
        elif claim:
            run = arguments.init_with(init, run_id=claim.id, resume=arguments.setting("resume"))
        else:
            run = init(**arguments.given)
    except Exception:
        _replace(path, claim, earlier)
        raise
    if run is active:  # wandb has returned a run that was open
        _replace(path, claim, earlier)
        return run
    same = earlier if earlier and earlier.id == run.id else None
    repair = second = None
    if run.settings.mode not in ("disabled", "shared"):
        index = rollbacks.RowIndex(str(journal.path_of(run.id)))
        with _never_failing(_KEPT):
            if same and (repair := _repair_of(run, same, abandoned)):
                steps = range(repair.first, repair.end)
                second = journal.SecondRun(arguments.init_beside(init, run, repair.id), steps)
            if not same or end is not None:
                index.forget_from(end if same and end else 0)
        with _never_failing("a restart may leave a gap in wandb's charts"):
            journal.begin(run, same, end, functools.partial(_note_the_session, run.id, shared, index), second)
    with _never_failing():
        if _replace(path, claim, _record_of(run, call, attempt, same, repair)):
            _paths[run.id] = path
    return run


def _replace(path: str, claim: Record | None, record: Record | None) -> bool:
    with _never_failing():
        with records.editing(path) as known:
            known[:] = [each for each in known if each != claim]
            if record:
                records.put(known, record)
        return True
    return False


def _earlier_run(known: list[Record], call: Call, attempt: str) -> Record | None:
    launch = places.launch()
    ours = [each for each in known if each.launch == launch]
    if not any(each.call == call for each in ours):
        # Whether a launch that has not asked to go on is the same training shows only later, unless it names the run.
        if env_vars.goes_on():
            known[:] = [each for each in known if each.launch == launch or records.resumes(each)]
            ours = known
        else:
            ours = [each for each in known if each in ours or (each.has_id_of(call) and records.resumes(each))]
    earlier = records.to_continue(ours, call, attempt, is_restart=any(each.launch == launch for each in ours))
    if not earlier and sum(each.call == call and each.attempt != attempt for each in ours) > 1:
        text = "several earlier wandb runs have the same name and config, so none is continued."
        client.notice(f"{text} Give each its own name or id.")
    return earlier


def _from_another_node(arguments: Arguments, call: Call) -> Record | None:
    """Where nodes share no log folder, the rank's records may be on the node that had it before."""
    has_moved = env_vars.job() and os.environ[env_vars.ATTEMPT] != "0"
    return Record(run_id, call, "") if has_moved and (run_id := arguments.plain_id) else None


def _continue(wandb: Any, init: Callable[..., Any], arguments: Arguments, earlier: Record, end: int | None) -> Any:
    """Its rows from step `end` on are abandoned."""
    start = functools.partial(arguments.init_with, init)
    is_on_server = earlier.is_online and arguments.setting("mode") in _ONLINE and wandb.run is None
    try:
        # With "must", wandb tells at once that a run is gone. With "allow" it would try to make it again for 90 s.
        run = start(run_id=earlier.id, resume="must" if is_on_server else "allow")
    except wandb.Error as error:
        if not any(each in str(error) for each in _IS_GONE):
            raise
        client.notice(f"the wandb run {earlier.id} has been deleted, so the job goes on in a new one.")
        return start()
    if not (is_on_server and end is not None and journal.next_step(run) > end):
        return run
    run.finish(exit_code=1)  # wandb would keep the abandoned rows, and drop those of the redone steps
    try:
        return start(run_id=earlier.id, resume_from=f"{earlier.id}?_step={max(end - 1, 0)}")
    except wandb.Error:
        client.notice(f"wandb does not rewind its run, so the charts keep the abandoned steps from {end} on.")
        with contextlib.suppress(AttributeError):  # older releases free the id of a failed `init` themselves
            wandb.setup().assert_service().inform_finish(earlier.id)
        return start(run_id=earlier.id, resume="allow")


def _repair_of(run: Any, earlier: Record, abandoned: tuple[int, bool] | None) -> Repair | None:
    """Say which rows the run would drop. Rows that the script does not number are added to it in any case."""
    end = journal.after_delivered(earlier) if run.offline else journal.next_step(run)
    if abandoned and abandoned[1] and abandoned[0] < end:
        repair = Repair(f"{run.id[:48]}-{secrets.token_hex(4)}", abandoned[0], end)
        client.notice(f"the repaired steps {repair.first} to {end - 1} go to the wandb run {repair.id}.")
        return repair
    return earlier.repair if earlier.repair and earlier.repair.end == end else None


def _record_of(run: Any, call: Call, attempt: str, earlier: Record | None, repair: Repair | None) -> Record:
    return Record(
        run.id,
        call,
        attempt,
        launch=places.launch(),
        is_online=run.settings.mode in _ONLINE,
        files="" if run.disabled else run.dir,
        rows=str(journal.path_of(run.id)),
        checkpoints=earlier.checkpoints if earlier else "",
        job_end=records.job_end(),
        rollback=rollbacks.latest_in(earlier.checkpoints) if earlier else "",
        repair=repair,
    )


def _note_the_session(run_id: str, shared: Path, index: rollbacks.RowIndex, row: int, is_named: bool) -> None:
    if not (session := active_session.session) or run_id not in _paths:
        return
    if _checkpoints.get(run_id) != session.folder:
        _checkpoints[run_id] = session.folder
        with _never_failing(), _editing(run_id) as record:
            if record.checkpoints != (folder := os.path.abspath(session.folder)):  # another training counts anew
                record.checkpoints, record.rollback = folder, rollbacks.latest_in(folder)
                index.forget_from(0)
            records.leave_for_other_jobs(shared, record)
    with _never_failing(_KEPT):
        index.add(session.step_under_way, row, is_named)


@contextlib.contextmanager
def _editing(run_id: str) -> Iterator[Record]:
    with records.editing(_paths[run_id]) as known:
        yield {each.id: each for each in known}[run_id]


def _noting_the_finish(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def finish(run: Any, *arguments: Any, **options: Any) -> Any:
        if run.id not in _paths:
            return original(run, *arguments, **options)
        if not (sys.exc_info()[0] or options.get("exit_code") or any(arguments[:1])):
            with _never_failing(), _editing(run.id) as record:
                record.is_finished = True
        try:
            return original(run, *arguments, **options)
        except ConnectionError:  # it would take the place of the exception with which the script stops
            client.notice(journal.SERVICE_HAS_ENDED)
        finally:
            journal.end(run.id)

    return finish


def _allow_changes_of(config_class: Any) -> None:
    """A resumed run has the earlier attempt's config, and would refuse a script's new value for one of its keys."""
    original = config_class._sanitize

    @functools.wraps(original)
    def sanitize(config: Any, key: str, value: Any, allow_val_change: bool | None = None) -> Any:
        return original(config, key, value, allow_val_change=True if _continued else allow_val_change)

    config_class._sanitize = sanitize


@contextlib.contextmanager
def _never_failing(cost: str = "a restart will begin a new wandb run") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        client.notice(f"{cost}: {type(error).__name__}: {error}.")
