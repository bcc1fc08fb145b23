"""Runs the node's checks side by side, under one deadline. Only a clear "unhealthy" keeps the node from training."""

import functools
import time
from collections.abc import Callable, Collection
from pathlib import Path

from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.events import schema
from ft_supervisor.events.log import EventLog
from ft_supervisor.health import nvidia
from ft_supervisor.health.checks import (
    Check,
    CheckResult,
    CommandCheck,
    Links,
    ThreadedCheck,
    inconclusive,
    no_answer,
    try_reading,
    try_writing,
)
from ft_supervisor.health.periodic import PeriodicCheck
from ft_supervisor.processes.loop import Loop


class HealthChecker:
    def __init__(self, spec: JobSpec, loop: Loop, log: EventLog) -> None:
        settings = spec.settings
        self._loop, self._log, self._timeout = loop, log, settings.health_timeout
        self.lacks_only_storage = False  # in the last check that failed
        self._folders: dict[Path, Check] = {}
        self._checks: list[Check] = [*nvidia.checks(settings, spec.ranks, loop)]
        if settings.enable_nic_healthcheck and (links := Links(settings.link_state_path_template)):
            self._checks.append(self._threaded("the links", links.probe))
        self._paths = list(filter(None, map(str.strip, settings.storage_healthcheck_path.split(","))))
        for path in self._paths:
            self._checks.append(self._threaded(path, functools.partial(try_reading, path)))
        if settings.health_command:
            self._checks.append(CommandCheck(settings.health_command, loop))
        self.periodic = PeriodicCheck(settings, loop, log)

    def check(self, folders: Collection[Path], is_cancelled: Callable[[], object]) -> str | None:
        """Return why the node is unhealthy, or None. `folders` are the checkpoint folders that are in use."""
        self.periodic.reset()
        for folder in set(folders) - self._folders.keys():
            self._folders[folder] = self._threaded(str(folder), functools.partial(try_writing, folder))
        if not (checks := [*self._checks, *(self._folders[folder] for folder in dict.fromkeys(folders))]):
            return None
        began = time.monotonic()
        results = self._gather(checks, is_cancelled)
        if is_cancelled():
            return None
        failed = {name: each.reason for name, each in results.items() if each.verdict == "unhealthy"}
        unknown = {name: each.reason for name, each in results.items() if each.verdict == "unknown"}
        self.lacks_only_storage = failed.keys() <= {*self._paths, *map(str, folders)}
        verdict = "unhealthy" if failed else "unknown" if unknown else "healthy"
        rows = [schema.HealthCheck(name, each.verdict, each.reason) for name, each in results.items()]
        self._log.emit(schema.Health(verdict, time.monotonic() - began, rows))
        for name, reason in () if failed else unknown.items():
            self._log.warn_once(inconclusive(name, reason))
        return "; ".join(failed.values()) or None

    def _gather(self, checks: list[Check], is_cancelled: Callable[[], object]) -> dict[str, CheckResult]:
        def is_decided() -> bool:
            results = [check.result() for check in checks]
            return None not in results or any(each and each.verdict == "unhealthy" for each in results)

        for check in checks:
            check.start()
        is_in_time = self._loop.until(lambda: is_decided() or is_cancelled(), self._timeout)
        no_result = CheckResult("unknown", "it was not waited for") if is_in_time else no_answer(self._timeout)
        results = {check.name: check.result() or no_result for check in checks}
        for check in checks:
            check.cancel()
        return results

    def _threaded(self, name: str, probe: Callable[[], CheckResult]) -> Check:
        return ThreadedCheck(name, probe, self._timeout / 2)
