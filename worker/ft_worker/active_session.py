"""The training session that this process is in, for the layers below `training` that must reach it."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from pathlib import Path


class StepCount(Protocol):
    @property
    def total(self) -> int: ...


class Session(Protocol):
    @property
    def folder(self) -> "Path": ...
    @property
    def steps(self) -> StepCount: ...
    @property
    def step_under_way(self) -> int: ...
    def ask_to_save(self) -> None: ...


session: Session | None = None
