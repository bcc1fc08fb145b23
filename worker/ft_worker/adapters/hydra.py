"""Keeps a Hydra job in one output folder, and its ranks in the same training of a `--multirun`.

Hydra names its folders after `${now:...}`, which each rank of each attempt would read for itself. Here the launcher
settles one time for each call of a `@hydra.main` function, and one for each training of its sweep. A configuration that
the script composes by itself keeps the real clock, since the script may count on a new name each time.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ft_worker.protocol import client, env_vars, exceptions, files
from ft_worker.startup.import_callbacks import when_imported

_TIME = "ft_time"  # in a configuration's cache of resolved values, which its copies and pickles keep
_FAILURE_TIMEOUT = 5.0  # seconds in which the other ranks must fail alike, for a sweep to go on


class _Calls:
    count = 0  # of `@hydra.main` functions in this process
    time: str | None = None  # of the one under way, while it is Hydra's own code that runs
    sweep_prefix = ""  # names the training of a sweep that is under way, from the second on


def install() -> None:
    # This comes before Hydra's other modules take a reference to its functions.
    when_imported("hydra.core.utils", _adapt_jobs)
    when_imported("hydra._internal.hydra", _adapt_calls)


def place_in_sweep() -> str:
    """Name the training of a `--multirun` that is under way, alike in all attempts. The first one's name is ""."""
    return _Calls.sweep_prefix


def _adapt_calls(module: ModuleType) -> None:
    def with_agreed_time(plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def call(*arguments: Any, **options: Any) -> Any:
            _Calls.count += 1
            _Calls.time = _agreed_time("")
            try:
                return plain(*arguments, **options)
            finally:
                _Calls.time = None

        return call

    for name in ("run", "multirun"):
        setattr(module.Hydra, name, with_agreed_time(getattr(module.Hydra, name)))


def _adapt_jobs(utils: ModuleType) -> None:
    import inspect
    from datetime import datetime

    plain_setup, plain_run, omegaconf = utils.setup_globals, utils.run_job, utils.OmegaConf
    register, failed = omegaconf.register_new_resolver, utils.JobStatus.FAILED  # Hydra 1.0 has neither

    def now(pattern: str, *, _root_: Any) -> Any:
        cache = omegaconf.get_cache(_root_)  # OmegaConf does not cache for a resolver that takes the root
        agreed = cache[_TIME].get(()) or _Calls.time
        moment = datetime.fromisoformat(agreed) if agreed else datetime.now()
        return cache["now"].setdefault((pattern,), moment.strftime(pattern))

    @functools.wraps(plain_setup)
    def setup_globals() -> None:
        plain_setup()
        register("now", now, replace=True)

    @functools.wraps(plain_run)
    def run_job(*arguments: Any, **options: Any) -> Any:
        config = inspect.signature(plain_run).bind(*arguments, **options).arguments["config"]
        agreed, number = _Calls.time, omegaconf.select(config, "hydra.job.num")  # only a sweep's trainings have one
        if agreed is None:  # a launcher plug-in has sent the training to another process
            return plain_run(*arguments, **options)
        omegaconf.get_cache(config)[_TIME] = {(): agreed if number is None else _agreed_time(str(number))}
        key = f"hydra/{_Calls.count}/{number}"
        _Calls.time, _Calls.sweep_prefix = None, key if number else ""
        try:
            result = plain_run(*arguments, **options)
        finally:
            _Calls.time, _Calls.sweep_prefix = agreed, ""
        if number is not None and result.status is failed:
            _raise_unless_all_failed(result, key)
        return result

    vars(utils).update(setup_globals=setup_globals, run_job=run_job)
    when_imported("torch", _separate_groups)


def _agreed_time(training: str) -> str | None:
    from datetime import datetime

    if not client.is_supervised():
        return None
    program = "" if os.getsid(0) == os.getpid() else files.digest(sys.argv)  # a shell script may run several
    name, value = f"hydra {program}/{_Calls.count}/{training}", datetime.now().isoformat()
    with contextlib.suppress(OSError):  # a container may not see the launcher
        value = client.request({"kind": "propose", "name": name, "value": value})[0]["value"]
    return value


def _separate_groups(torch: ModuleType) -> None:
    """A training that makes the process group anew could else read its peers' addresses from the training before."""
    from ft_worker import torch_private

    if torch.distributed.is_available():
        torch_private.prefix_default_store(place_in_sweep)


def _raise_unless_all_failed(result: Any, key: str) -> None:
    """Hydra goes on after a training that has failed. One rank alone must not, or it would join the wrong training."""
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) == 1 or "torch" not in sys.modules:
        return
    error = result._return_value  # the property would also print a line
    found = exceptions.describe(error)
    if not _have_all_come(f"{key}/{found['type']}/{os.path.basename(found['place'])}", ranks):
        _ = result.return_value  # raises it


def _have_all_come(key: str, ranks: int) -> bool:
    """All ranks get the same answer, also if the last one comes just as another gives up."""
    from datetime import timedelta

    import torch.distributed as dist

    host, port, timeout = os.environ["MASTER_ADDR"], int(os.environ[env_vars.STORE_PORT]), _FAILURE_TIMEOUT
    with contextlib.suppress(dist.DistError):
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=timeout))
        if store.add(f"{key}/count", 1) == ranks:
            store.compare_set(key, "", "all")
        deadline = time.monotonic() + timeout
        while not store.check([key]) and time.monotonic() < deadline:  # `wait` would log its timeout
            time.sleep(0.01)
        return store.compare_set(key, "", "some") == b"all"
    return False
