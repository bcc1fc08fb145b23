"""Keeps a job in one wandb run across restarts, and lets the template preload wandb."""

import functools
import tempfile
from types import ModuleType

from ft_worker.startup.import_callbacks import when_imported


def install() -> None:
    when_imported("wandb.sdk.data_types._private", _postpone_media_folder)  # before others take a reference
    when_imported("wandb", _adapt)


def _postpone_media_folder(module: ModuleType) -> None:

    postpone(module, "MEDIA_TMP", "wandb-media")


def _adapt(wandb: ModuleType) -> None:
    if hasattr(wandb, "init"):  # without the package, wandb's folder of logs imports under its name
        from ft_worker.adapters.wandb import resume

        postpone(wandb.Artifact, "_TMP_DIR", "wandb-artifacts")
        resume.wrap(wandb)


# wandb makes temporary folders as it is imported. That keeps it out of the template, and a killed rank leaves them.


def postpone(owner: object, name: str, suffix: str) -> None:
    if isinstance(folder := getattr(owner, name, None), tempfile.TemporaryDirectory):
        folder.cleanup()
        setattr(owner, name, _MadeOnFirstUse(suffix))


class _MadeOnFirstUse:
    def __init__(self, suffix: str) -> None:
        self._suffix = suffix

    @functools.cached_property
    def _folder(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(self._suffix)

    @property
    def name(self) -> str:
        return self._folder.name

    def cleanup(self) -> None:
        if "_folder" in vars(self):
            self._folder.cleanup()
