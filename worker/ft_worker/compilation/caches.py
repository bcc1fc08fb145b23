"""Keeps a copy of each of torch's cache artifacts in the launcher's folder, and loads them in later attempts.

They matter where torch's own cache is not there: on a new node, whose launcher fetches the folder from a peer, or in a
script that makes a new cache folder whenever it starts. Nothing is loaded before the first compilation, since only then
has the script made its settings.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from ft_worker import active_session, torch_private
from ft_worker.compilation.shapes import ShapeHistory
from ft_worker.protocol import client, env_vars, files
from ft_worker.startup.import_callbacks import when_imported

_SUFFIX = ".artifact"
_ONE_FOR_A_KEY = ("autotune", "pgo")  # a graph's key has an entry for each set of guards

_loaded: set[tuple[Path, str, bool]] = set()
_shapes = ShapeHistory()


def install() -> None:
    when_imported(torch_private.ARTIFACT_MANAGER, lambda module: torch_private.on_cache_artifact(module, _keep))
    when_imported(torch_private.FRAME_COMPILER, lambda module: torch_private.around_compiling(module, _compiling))


def _folder() -> Path | None:
    """A graph names its GPU, so ranks share only with those that have the same place on another node."""
    if not client.is_supervised() or torch.compiler.config.force_disable_caches:
        return None
    place = int(os.environ[env_vars.LOCAL_RANK])
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        place += max(torch.distributed.get_rank() - int(os.environ[env_vars.RANK]), 0)  # if the script has spawned it
    launchers = Path(os.environ[env_vars.SOCKET]).parent
    if launchers.lstat().st_uid != os.geteuid():  # a cleaner of old files may have removed it
        raise PermissionError(f"{launchers} is another user's")
    (folder := launchers / files.COMPILED / str(place)).mkdir(parents=True, exist_ok=True)
    return folder


@contextlib.contextmanager
def _at_worst_compiling_again() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        client.notice(f"a restart may compile again, since what was compiled cannot be kept or loaded: {error!r:.300}.")


def _keep(artifact: torch_private.CacheArtifact) -> None:
    with _at_worst_compiling_again():
        if folder := _folder():
            is_replaced = artifact.kind in _ONE_FOR_A_KEY
            name = hashlib.sha256(f"{artifact.kind} {artifact.key}".encode() if is_replaced else artifact.serialized)
            path = folder / (name.hexdigest() + _SUFFIX)
            if is_replaced or not path.exists():
                files.write_atomically(path, artifact.serialized)


@contextlib.contextmanager
def _compiling(frame: torch_private.CompiledFrame) -> Iterator[None]:
    history = None
    with _at_worst_compiling_again():
        if folder := _folder():
            is_restart = os.environ[env_vars.ATTEMPT] != "0"
            if is_restart:
                _load(folder)
            history = _shapes.before_compiling(frame, folder, is_restart)
    yield
    if history:
        with _at_worst_compiling_again():
            _shapes.after_compiling(frame, history)


def _load(folder: Path) -> None:
    """A peer's files come only once a session has claimed its checkpoint folder, so they are looked for again then."""
    session = active_session.session
    if (moment := (folder, os.environ[env_vars.ATTEMPT], session is not None)) not in _loaded:
        _loaded.add(moment)
        if session:
            client.request({"kind": "await_compiled"})
        for path in folder.glob(f"*{_SUFFIX}"):
            torch.compiler.load_cache_artifacts(path.read_bytes())
