"""Keeps a job in one whole wandb run, lets wandb's Stop button stop it, and lets the template preload wandb."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ft_worker.startup.import_callbacks import when_imported


def install() -> None:
    # This comes before wandb's other modules take a reference to the folder.
    when_imported("wandb.sdk.data_types._private", lambda module: _postpone_folder(module, "MEDIA_TMP", "wandb-media"))
    when_imported("wandb.sdk.interface.interface_sock", _keep_rows)
    when_imported("wandb.sdk.lib.interrupt", _stop_the_job_instead)
    when_imported("wandb.sdk.lib.service.service_process", _detach_service)
    when_imported("wandb", _adapt)


def _adapt(wandb: ModuleType) -> None:
    if hasattr(wandb, "init"):  # without the package, wandb's folder of logs imports under its name
        from ft_worker.adapters.wandb import resume

        _postpone_folder(wandb.Artifact, "_TMP_DIR", "wandb-artifacts")
        resume.wrap(wandb)


def _keep_rows(module: Any) -> None:
    from ft_worker.adapters.wandb import journal

    journal.wrap(module.InterfaceSock)


def _stop_the_job_instead(module: Any) -> None:
    """The Stop button interrupts only the process that logs, unless the script has given wandb a `stop_fn`."""
    from ft_worker.protocol import client

    original = module.interrupt_main

    def stop() -> None:
        if client.is_supervised():
            client.send({"kind": "stop_job", "cause": "wandb's Stop button"})
        else:
            original()

    module.interrupt_main = stop


def _detach_service(module: Any) -> None:
    """wandb's service would exit with a killed rank, and drop what it has not written. The launcher ends it instead."""
    if hasattr(module, "start_detached"):  # older releases drop that whatever ends them
        module.start = functools.partial(module.start_detached, idle_timeout="30s")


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
