"""Hugging Face's `Trainer`. Every process of a job imports this file, so it stays light."""

from types import ModuleType

from ft_worker.startup.imports import when_imported


def install() -> None:
    when_imported("transformers.trainer", _adapt)


def _adapt(module: ModuleType) -> None:
    from ft_worker.adapters.transformers import unchanged

    unchanged.adapt(module.Trainer)
