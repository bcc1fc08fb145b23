"""Switches on, in each Python process of a job, the features that the launcher has asked for."""

import contextlib
import functools
import os
import sys
from collections.abc import Collection
from importlib import import_module
from types import ModuleType

from ft_worker.protocol import client, env_vars
from ft_worker.startup import seeding, source_hooks
from ft_worker.startup.import_callbacks import when_imported

_FEATURE_MODULES = {
    "probe": "ft_worker.probe.probe",
    "compile": "ft_worker.compilation",
    "trace": "ft_worker.faults.trace",
    **{name: f"ft_worker.adapters.{name}" for name in env_vars.ADAPTERS},
}
_LONGEST_SOCKET_FOLDER = 107 - len("/pymp-12345678/listener-12345678")  # a socket's path has 107 bytes at most

imported: set[str] = set()  # the modules that Python would not have loaded before the script, but for us


def install() -> None:
    """It also runs in the template, where there is no rank yet and no thread may be started."""
    if client.is_supervised():
        source_hooks.install()
        source_hooks.replace_changed_script()
        seeding.install()
    if 0 < len(os.fsencode(folder := os.path.dirname(os.environ.get(env_vars.SOCKET, "")))) <= _LONGEST_SOCKET_FOLDER:
        when_imported("multiprocessing.util", functools.partial(_redirect_socket_folders, folder))
    for feature in env_vars.features():
        if feature in _FEATURE_MODULES:
            import_module(_FEATURE_MODULES[feature]).install()


def become_rank(source_table_fd: int) -> None:
    """Do in a fork of the template what `install` has left out."""
    source_hooks.install(source_table_fd)
    seeding.begin(os.environ[env_vars.RANK])
    _attach_probe()


def become_rank_again(source_table_fd: int) -> None:
    """Do in a rank that comes from a set-up fork what belongs to its attempt."""
    source_hooks.install(source_table_fd)
    _attach_probe()


def probe_descriptors() -> list[int]:
    """Return that of the probe's connection, if it is open. The probe then has a thread too."""
    probe = sys.modules.get(_FEATURE_MODULES["probe"])
    return list(probe.descriptors()) if probe else []


def _attach_probe() -> None:
    if "probe" in env_vars.features():
        import_module(_FEATURE_MODULES["probe"]).attach()


def make_way_for_script(loaded: Collection[str]) -> None:
    """Unload the `loaded` modules that would shadow the script's own. Its folder is not on the path yet."""
    script = sys.argv[0] if getattr(sys, "argv", None) else ""
    folder = os.path.dirname(os.path.realpath(script)) if os.path.isfile(script) else "."
    imported.update(loaded)
    for name in loaded:
        path = os.path.join(folder, name.partition(".")[0])
        if not name.startswith("ft_worker") and any(map(os.path.exists, (f"{path}.py", f"{path}/__init__.py"))):
            del sys.modules[name]


def _redirect_socket_folders(launchers: str, util: ModuleType) -> None:
    """Have `multiprocessing` make its socket folders inside the launcher's, which is removed when the job ends.

    The launcher cannot tell whose a dead process's socket was. A loader worker often leaves one: when its rank dies it
    exits, while its queue's thread is still opening that socket.
    """
    plain = util.get_temp_dir

    @functools.wraps(plain)
    def get_temp_dir() -> object:
        import shutil
        import tempfile

        config = getattr(util.process.current_process(), "_config", {})
        # A script that has chosen another TMPDIR keeps it.
        if config.get("tempdir") is None and tempfile.gettempdir() == os.path.dirname(launchers):
            with contextlib.suppress(OSError):  # as in a container that does not see the folder
                config["tempdir"] = own = tempfile.mkdtemp(prefix="pymp-", dir=launchers)
                util.Finalize(None, shutil.rmtree, (own,), {"ignore_errors": True}, exitpriority=-100)
        return plain()

    vars(util).update(get_temp_dir=get_temp_dir)
