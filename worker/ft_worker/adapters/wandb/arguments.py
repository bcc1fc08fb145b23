"""Reads what a call of `wandb.init` asks for, and changes which run it gets.

The choice of a run can be in the call's arguments, in its `settings`, or in the process's settings, which cover WANDB_*
variables, settings files and `wandb.setup`.
"""

import copy
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ft_worker.adapters import hydra
from ft_worker.adapters.wandb.records import Call, digest

# wandb's settings, by the argument of `init` that sets them.
_SETTINGS = {"id": "run_id", "name": "run_name", "group": "run_group", "job_type": "run_job_type", "dir": "root_dir"}
_CHOICES = ("fork_from", "resume_from", "resume", "run_id")  # wandb allows only one of the first three at a time
_ADDRESS = re.compile(" at 0x[0-9a-f]+")


class Arguments:
    def __init__(self, wandb: Any, given: dict[str, Any]) -> None:
        self.given, self._wandb = given, wandb
        self._process = wandb.sdk.wandb_setup._setup(start_service=False).settings
        self._is_trial = self._process.sweep_id or self._process.launch  # wandb then ignores any id but the agent's

    def setting(self, argument: str) -> Any:
        key, sources = _SETTINGS.get(argument, argument), (self.given.get("settings"), self._process)
        found = [each.get(key) if isinstance(each, Mapping) else getattr(each, key, None) for each in sources]
        return next(filter(None, [self.given.get(argument), *found]), None)

    @property
    def folder(self) -> Path:
        """wandb's own, which does not depend on the job's run id."""
        return Path(self.setting("dir") or "", "wandb").absolute()

    @property
    def plain_id(self) -> str | None:
        """The id that the script names, if it neither rewinds nor forks."""
        return None if self._branch else self._id

    @property
    def _id(self) -> Any:
        return (self._is_trial and self._process.run_id) or self.setting("id")

    @property
    def _branch(self) -> list[str]:
        return [str(each) for each in map(self.setting, ("resume_from", "fork_from")) if each]

    def call(self) -> Call:
        config = dict(_leaves(self._wandb.helper.parse_config(self.given.get("config") or {})))
        program, process = os.path.basename(sys.argv[0]), multiprocessing.current_process().name  # as `mp.spawn` has it
        trial = [self._process.run_id] if self._is_trial else []
        names = map(self.setting, ("name", "group", "job_type"))
        return Call(
            place=digest(program, "Pool" in process or process, *map(self.setting, ("entity", "project")), *trial),
            details=digest(*names, sorted(config.items()), [*sys.argv[1:], *filter(None, [hydra.place_in_sweep()])]),
            floats=digest(sorted(item for item in config.items() if isinstance(item[1], float))),
            id=digest(self._id, *self._branch) if self._id or self._branch else "",
        )

    def id_of_a_new_run(self) -> str | None:
        """Return the id in advance, where a second `init` as the script makes it would give another run or fail."""
        run_id, resume = self._id, self.setting("resume")
        if resume not in (None, "allow", "never") or self._branch:
            return None
        if not run_id:
            return str(self._wandb.sdk.lib.runid.generate_id())
        return run_id if resume == "never" else None

    def init_with(self, init: Callable[..., Any], **choice: str | None) -> Any:
        """Call `init` with this choice in place of the script's. In a sweep only the process's own id counts."""
        given = {key: value for key, value in self.given.items() if _SETTINGS.get(key, key) not in _CHOICES}
        if settings := self._given_settings():
            given["settings"] = {key: value for key, value in settings.items() if key not in _CHOICES}
        before = {key: getattr(self._process, key) for key in _CHOICES}
        try:
            self._choose(choice)
            return init(**given)
        finally:
            self._choose(before)

    def init_beside(self, init: Callable[..., Any], run: Any, run_id: str) -> Any:
        """Begin or resume a second run that is only for charts, and leave `wandb.run` as it is."""
        quiet = {"console": "off", "x_disable_stats": True, "x_disable_meta": True, "silent": True}
        own = {"name": f"{run.name or run.id} (repaired)", "reinit": "create_new", "sync_tensorboard": False}
        beside = copy.copy(self)
        beside.given = self.given | own | {"settings": self._given_settings() | quiet}
        return beside.init_with(init, run_id=run_id, resume="allow")

    def _given_settings(self) -> dict[str, Any]:
        if isinstance(settings := self.given.get("settings") or {}, Mapping):
            return dict(settings)
        return {key: getattr(settings, key) for key in settings.model_fields_set}

    def _choose(self, values: dict[str, Any]) -> None:
        for key, value in [*dict.fromkeys(_CHOICES).items(), *values.items()]:
            setattr(self._process, key, value)


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{path}/{key}")
    else:
        yield path, value if isinstance(value, float) else _ADDRESS.sub("", repr(value))
