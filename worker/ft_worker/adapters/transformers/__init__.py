"""Hugging Face's `Trainer`. Every process of a job imports this file, so it stays light."""

from types import ModuleType

from ft_worker.startup.import_callbacks import when_imported


def install() -> None:
    when_imported("transformers.trainer", _adapt)
    when_imported("transformers.utils.hub", _adapt_hub)


def _adapt(module: ModuleType) -> None:
    from ft_worker.adapters.transformers import train_patch

    train_patch.adapt(module.Trainer)


def _adapt_hub(module: ModuleType) -> None:
    from ft_worker.adapters.transformers import hub_cache

    hub_cache.adapt(module)
