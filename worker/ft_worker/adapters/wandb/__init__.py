"""Keeps a job in one wandb run across restarts, and lets the template preload wandb."""

from types import ModuleType

from ft_worker.startup.imports import when_imported


def install() -> None:
    when_imported("wandb.sdk.data_types._private", _postpone_media_folder)  # before others take a reference
    when_imported("wandb", _adapt)


def _postpone_media_folder(module: ModuleType) -> None:
    from ft_worker.adapters.wandb import temporary_folders

    temporary_folders.postpone(module, "MEDIA_TMP", "wandb-media")


def _adapt(wandb: ModuleType) -> None:
    if hasattr(wandb, "init"):  # without the package, wandb's folder of logs imports under its name
        from ft_worker.adapters.wandb import continuity, temporary_folders

        temporary_folders.postpone(wandb.Artifact, "_TMP_DIR", "wandb-artifacts")
        continuity.wrap(wandb)
