"""PyTorch Lightning, under both of its import names. Every process of a job imports this file, so it stays light."""

from types import ModuleType

from ft_worker.startup.import_callbacks import when_imported

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def install() -> None:
    for name in PACKAGES:
        when_imported(name, _adapt)


def _adapt(package: ModuleType) -> None:
    from ft_worker.adapters.lightning import fit_patch

    fit_patch.adapt(package)
