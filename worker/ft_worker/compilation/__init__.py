"""Lets a restarted rank, on any node, compile nothing that the job has compiled already."""

from types import ModuleType

from ft_worker.startup.import_callbacks import when_imported


def install() -> None:
    when_imported("torch", _adapt)


def _adapt(_torch: ModuleType) -> None:
    from ft_worker.compilation import builds, caches

    builds.install()
    caches.install()
