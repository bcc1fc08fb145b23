"""Runs the node's checks side by side, under one deadline. Only a clear "unhealthy" keeps the node from training."""

import functools
import time
from collections.abc import Callable, Collection
from pathlib import Path

from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.events.log import EventLog
from ft_supervisor.health import checks as files
from ft_supervisor.health import nvidia
from ft_supervisor.health.checks import Check, CheckResult, CommandCheck, ThreadedCheck
from ft_supervisor.processes.loop import Loop


class HealthChecker:
    def __init__(self, spec: JobSpec, loop: Loop, log: EventLog) -> None:
        settings = spec.settings
        self._loop, self._log, self._timeout = loop, log, settings.health_timeout
        self.lacks_only_storage = False  # in the last check that failed
        self._folders: dict[Path, Check] = {}
        self._checks: list[Check] = [*nvidia.checks(settings, spec.ranks, loop)]
        if settings.enable_nic_healthcheck and (links := files.Links(settings.link_state_path_template)):
            self._checks.append(self._threaded("the links", links.look))
        self._paths = list(filter(None, map(str.strip, settings.storage_healthcheck_path.split(","))))
        for path in self._paths:
            self._checks.append(self._threaded(path, functools.partial(files.try_reading, path)))
        if settings.health_command:
            self._checks.append(CommandCheck(settings.health_command, loop))

    def check(self, folders: Collection[Path], is_cut_short: Callable[[], object]) -> str | None:
        """Return why the node is unhealthy, or None. `folders` are the checkpoint folders that are in use."""
        for folder in set(folders) - self._folders.keys():
            self._folders[folder] = self._threaded(str(folder), functools.partial(files.try_writing, folder))
        if not (checks := [*self._checks, *(self._folders[folder] for folder in dict.fromkeys(folders))]):
            return None
        began = time.monotonic()
        answers = self._gather(checks, is_cut_short)
        if is_cut_short():
            return None
        reasons = [answer.reason for answer in answers.values() if answer.verdict == "unhealthy"]
        failed = {name for name, answer in answers.items() if answer.verdict == "unhealthy"}
        self.lacks_only_storage = failed <= {*self._paths, *map(str, folders)}
        doubts = {name: answer.reason for name, answer in answers.items() if answer.verdict == "unknown"}
        self._log.emit(
            "health",
            verdict="unhealthy" if reasons else "unknown" if doubts else "healthy",
            seconds=time.monotonic() - began,
            checks=[{"name": name, **answer._asdict()} for name, answer in answers.items()],
        )
        for name, doubt in () if reasons else doubts.items():
            self._log.warn_once(f"the health check of {name} is inconclusive: {doubt}. The job goes on.")
        return "; ".join(reasons) or None

    def _gather(self, checks: list[Check], is_cut_short: Callable[[], object]) -> dict[str, CheckResult]:
        def is_decided() -> bool:
            answers = [check.answer() for check in checks]
            return None not in answers or any(each and each.verdict == "unhealthy" for each in answers)

        for check in checks:
            check.start()
        is_in_time = self._loop.until(lambda: is_decided() or is_cut_short(), self._timeout)
        silence = "it was not waited for" if is_in_time else f"no answer in {self._timeout:g} s (--ft-health-timeout)"
        answers = {check.name: check.answer() or CheckResult("unknown", silence) for check in checks}
        for check in checks:
            check.abandon()
        return answers

    def _threaded(self, name: str, look: Callable[[], CheckResult]) -> Check:
        return ThreadedCheck(name, look, self._timeout / 2, self._loop)
