"""Gives `wandb.init` the id of the run that an earlier attempt began, unless the user has chosen otherwise.

A restarted script may skip the runs that it has completed, so the order of its calls says nothing. They are known by
their arguments instead, and in doubt a call begins a new run: two runs can be shown together, but one cannot be split.
"""

import contextlib
import functools
import hashlib
import inspect
import json
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ft_worker.adapters import places, record_files
from ft_worker.protocol import client, env_vars

# wandb's settings, by the argument of `init` that sets them.
_SETTINGS = {"id": "run_id", "name": "run_name", "group": "run_group", "job_type": "run_job_type"}
_USER_CHOICES = ("id", "resume_from", "fork_from", "sweep_id", "launch")
_ADDRESS = re.compile(" at 0x[0-9a-f]+")

_paths: dict[str, str] = {}  # of the records of this process's runs, by id
_continued: set[str] = set()


@dataclass
class Call:
    """Each field is a digest, since a config may hold secrets."""

    place: str  # the program, the process and the project
    details: str  # the run's name, group, job type and config, and the program's arguments
    floats: str  # those in the config


@dataclass
class Record:
    id: str
    call: Call
    attempt: str  # the last one that used it
    is_finished: bool = False
    launch: str = ""


def to_continue(records: list[Record], call: Call, attempt: str, is_restart: bool) -> Record | None:
    found = [each for each in records if each.call == call]
    latest = [each for each in records if each.attempt == records[-1].attempt]
    # Names and folders often hold the time or a new uuid, so the only run of the last attempt need not match.
    if not found and len(latest) == 1 and not latest[0].is_finished and latest[0].call.place == call.place:
        is_another_trial = is_restart and latest[0].call.floats != call.floats  # the same command has drawn new values
        found = [] if is_another_trial else latest
    return found[0] if len(found) == 1 and found[0].attempt != attempt else None


def _put(records: list[Record], record: Record) -> None:
    records[:] = [*(each for each in records if each.id != record.id), record]


@contextlib.contextmanager
def _editing(path: str) -> Iterator[list[Record]]:
    """Yield the file's records, in the order of their last use, and save them afterwards."""
    with record_files.locked(Path(f"{path}.lock")):
        records = []
        with contextlib.suppress(FileNotFoundError), open(path) as file:
            records = [Record(**row | {"call": Call(**row["call"])}) for row in json.load(file)]
        yield records
        record_files.write(Path(path), json.dumps([asdict(each) for each in records]))


def wrap(wandb: Any) -> None:
    original, signature = wandb.init, inspect.signature(wandb.init)
    run_class = wandb.sdk.wandb_run.Run

    @functools.wraps(original)
    def init(*arguments: Any, **options: Any) -> Any:
        call = None
        with _never_failing():
            call = _call_to_track(wandb, signature, arguments, options)
        if call is None:
            return original(*arguments, **options)
        return _start(original, signature.bind(*arguments, **options).arguments, call, wandb.run)

    wandb.init = init
    for name in ("finish", "__exit__"):
        setattr(run_class, name, _noting_the_finish(getattr(run_class, name)))
    _allow_changes_of(wandb.Config)


def _call_to_track(
    wandb: Any, signature: inspect.Signature, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Call | None:
    try:
        given = signature.bind(*arguments, **options).arguments
    except TypeError:
        return None  # wandb says what is wrong
    if not (client.is_supervised() and env_vars.run_folder()):
        return None
    # The process's settings cover WANDB_* variables, settings files and `wandb.setup`.
    sources = given.get("settings"), getattr(wandb.sdk.wandb_setup.singleton(), "settings", None)

    def setting(argument: str) -> Any:
        key = _SETTINGS.get(argument, argument)
        found = [each.get(key) if isinstance(each, Mapping) else getattr(each, key, None) for each in sources]
        return next(filter(None, [given.get(argument), *found, os.environ.get(f"WANDB_{key.upper()}")]), None)

    # With no id, "allow" chooses nothing, and Lightning always passes it.
    if any(map(setting, _USER_CHOICES)) or setting("resume") not in (None, "allow"):
        return None
    config = dict(_leaves(wandb.helper.parse_config(given.get("config") or {})))
    process = multiprocessing.current_process().name  # `mp.spawn` numbers its children
    return Call(
        place=_digest(
            os.path.basename(sys.argv[0]), "Pool" in process or process, *map(setting, ("entity", "project"))
        ),
        details=_digest(*map(setting, ("name", "group", "job_type")), sorted(config.items()), sys.argv[1:]),
        floats=_digest(sorted(item for item in config.items() if isinstance(item[1], float))),
    )


def _start(init: Callable[..., Any], given: dict[str, Any], call: Call, active: object) -> Any:
    path, launch, earlier, run = _records_path(), places.launch(), None, None
    # The socket's folder is new at each launch.
    attempt = _digest(os.environ[env_vars.SOCKET], number := os.environ[env_vars.ATTEMPT])
    with _never_failing(), _editing(path) as known:
        # Whether a launch that has not asked to go on is the same training shows only later, if at all.
        ours = [each for each in known if each.launch == launch]
        if env_vars.goes_on() and not any(each.call == call for each in ours):
            ours = known
        if earlier := to_continue(ours, call, attempt, is_restart=number != "0"):
            # Recorded before `init`, which takes long enough for another process of the rank to ask too.
            _put(known, Record(earlier.id, call, attempt, launch=launch))
            given |= {"id": earlier.id, "resume": "allow"}
            _continued.add(earlier.id)
        elif sum(each.call == call and each.attempt != attempt for each in ours) > 1:
            text = "several earlier wandb runs have the same name and config, so none is continued."
            client.notice(f"{text} Give each its own name or id.")
    try:
        run = init(**given)
    finally:
        with _never_failing(), _editing(path) as known:
            if run is not None and run is not active and run.id not in _paths:
                _put(known, Record(run.id, call, attempt, launch=launch))
                _paths[run.id] = path
            elif earlier:  # it has failed, or has returned a run that was open
                _put(known, earlier)
    return run


def _noting_the_finish(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def finish(run: Any, *arguments: Any, **options: Any) -> Any:
        has_failed = sys.exc_info()[0] or options.get("exit_code") or any(arguments[:1])
        if not has_failed and (path := _paths.get(run.id)):
            with _never_failing(), _editing(path) as known:
                for each in known:
                    each.is_finished |= each.id == run.id
        return original(run, *arguments, **options)

    return finish


def _allow_changes_of(config_class: Any) -> None:
    """A resumed run has the earlier attempt's config, and would refuse a script's new value for one of its keys."""
    original = config_class._sanitize

    @functools.wraps(original)
    def sanitize(config: Any, key: str, value: Any, allow_val_change: bool | None = None) -> Any:
        return original(config, key, value, allow_val_change=True if _continued else allow_val_change)

    config_class._sanitize = sanitize


def _records_path() -> str:
    """Ranks that a script starts itself share the launcher's number, and most have variables of their own."""
    own = _digest(os.environ.get("RANK"), os.environ.get("LOCAL_RANK"))
    return os.path.join(env_vars.run_folder() or "", "wandb", f"rank-{os.environ[env_vars.RANK]}-{own}.json")


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{path}/{key}")
    else:
        yield path, value if isinstance(value, float) else _ADDRESS.sub("", repr(value))


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


@contextlib.contextmanager
def _never_failing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        client.notice(f"a restart will begin a new wandb run: {type(error).__name__}: {error}.")
