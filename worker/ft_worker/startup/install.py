"""Switches on the features that the launcher has asked for."""

import os
import sys
from collections.abc import Collection
from importlib import import_module

from ft_worker.protocol import client, env_vars, ipc
from ft_worker.startup import seeding, socket_folders, source_hooks

_HOMES = {
    "probe": "ft_worker.probe.probe",
    "trace": "ft_worker.faults.trace",
    "lightning": "ft_worker.adapters.lightning",
    "nvidia": "ft_worker.adapters.nvidia",
    "spawn": "ft_worker.adapters.spawn",
    "transformers": "ft_worker.adapters.transformers",
    "wandb": "ft_worker.adapters.wandb",
}

imported: set[str] = set()  # the modules that Python would not have loaded before the script, but for us


def install() -> None:
    """It also runs in the template, where there is no rank yet and no thread may be started."""
    if client.is_supervised():
        source_hooks.install()
        source_hooks.replace_changed_script()
        seeding.install()
    socket_folders.install()
    for feature in env_vars.features():
        if feature in _HOMES:
            import_module(_HOMES[feature]).install()


def become_rank(source_table_fd: int) -> None:
    """Do in a fork of the template what `install` has left out."""
    source_hooks.install(source_table_fd)
    seeding.begin(os.environ[ipc.SENDER_VARIABLE])
    if "probe" in env_vars.features():
        import_module(_HOMES["probe"]).attach()


def make_way_for_script(loaded: Collection[str]) -> None:
    """Forget those of the `loaded` modules of which the script has its own, since its folder is not on the path yet."""
    script = sys.argv[0] if getattr(sys, "argv", None) else ""
    folder = os.path.dirname(os.path.realpath(script)) if os.path.isfile(script) else "."
    imported.update(loaded)
    for name in loaded:
        path = os.path.join(folder, name.partition(".")[0])
        if not name.startswith("ft_worker") and any(map(os.path.exists, (f"{path}.py", f"{path}/__init__.py"))):
            del sys.modules[name]
