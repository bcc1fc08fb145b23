"""Keeps a job in one wandb run across restarts, and lets the template preload wandb."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ft_worker.startup.import_callbacks import when_imported


def install() -> None:
    # This comes before wandb's other modules take a reference to the folder.
    when_imported("wandb.sdk.data_types._private", lambda module: _postpone_folder(module, "MEDIA_TMP", "wandb-media"))
    when_imported("wandb", _adapt)


def _adapt(wandb: ModuleType) -> None:
    if hasattr(wandb, "init"):  # without the package, wandb's folder of logs imports under its name
        from ft_worker.adapters.wandb import resume

        _postpone_folder(wandb.Artifact, "_TMP_DIR", "wandb-artifacts")
        resume.wrap(wandb)


def _postpone_folder(owner: object, name: str, suffix: str) -> None:
    """wandb makes temporary folders as it is imported. Ranks forked from the template would share and leak them."""
    import tempfile  # imported late, since this module loads in every process

    if isinstance(folder := getattr(owner, name, None), tempfile.TemporaryDirectory):
        folder.cleanup()
        setattr(owner, name, _MadeOnFirstUse(functools.partial(tempfile.TemporaryDirectory, suffix)))


class _MadeOnFirstUse:
    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._folder: Any = None

    @property
    def name(self) -> Any:
        self._folder = self._folder or self._make()
        return self._folder.name

    def cleanup(self) -> None:
        if self._folder:
            self._folder.cleanup()
