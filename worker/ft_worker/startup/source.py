"""The user's own Python source, as this process runs it: in a restart, as the launcher has kept it."""

import contextlib
import io
import json
import linecache
import os
import re
import sys
from importlib.util import decode_source

from ft_worker.protocol import client, files, messages, user_code

# Libraries write these, and import them.
_CACHES = re.compile(r"/\.cache/|/(transformers|datasets)_modules/|/torchinductor_|/_remote_module_\w+\.py")

_kept: dict[str, str] | None = None  # files, each with the digest that may run without asking the launcher, or ""
_is_restart = False
_own: set[str] = set()  # files that this process has written or reloads, which it must get as they are
_by_path: dict[str, str] = {}  # digests of what has run
_by_module: dict[str, str] = {}
_scanned = {"__mp_main__"}  # multiprocessing's second name for the script


def connect(table_fd: int | None) -> bool:
    """Learn which files the launcher keeps, and return whether this is a restart. Raise OSError if it is away.

    A warm rank has been sent the table with the request to start, and need not wait for an answer.
    """
    global _kept, _is_restart
    with io.FileIO(client.request({"kind": "list_source"})[1][0] if table_fd is None else table_fd) as file:
        table = json.loads(file.readall())
    _kept, _is_restart = table["files"], bool(table["is_restart"])
    return _is_restart


def kept_files() -> dict[str, str]:
    return _kept or {}


def is_watched(path: str) -> bool:
    return path in kept_files() or (user_code.is_user_file(path) and not _CACHES.search(path))


def take_from_disk(path: str) -> None:
    _own.add(os.path.abspath(path))


def older_text(given: str, *, is_code: bool = True, module: str | None = None) -> bytes | None:
    """Return the text that must stand in for the file, or None if that will do. Exit if neither will."""
    path = os.path.abspath(given)
    if _kept is None or not is_watched(path):
        return None
    found, changed_at, older = None, 0.0, None
    with contextlib.suppress(OSError), io.FileIO(path) as file:
        found, changed_at = file.readall(), os.fstat(file.fileno()).st_ctime
    digest = "" if found is None else files.digest(found)
    if not (digest and digest == _kept.get(path)):
        question = messages.CheckSource(
            kind="check_source", path=path, digest=digest, changed_at=changed_at, is_code=is_code, is_own=path in _own
        )
        older = _ask(path, question)
    if older is not None:
        digest = files.digest(older)
        with contextlib.suppress(SyntaxError, ValueError):
            linecache.cache[given] = len(older), None, decode_source(older).splitlines(keepends=True), given
    if is_code and digest:
        _by_path[path] = digest
        _by_module.update({module: digest} if module and module != "sitecustomize" else {})
    return older


def text_of_script(path: str) -> bytes:
    if (older := older_text(path)) is not None:
        return older
    with io.FileIO(path) as file:
        return file.readall()


def digests() -> dict[str, str]:
    """Return a digest for the script, and for each module of the user's that has been imported, by module name."""
    if _kept is None:
        client.send({"kind": "source_unseen"})
        _scan()
    main = _by_path.get(os.path.abspath(getattr(sys.modules.get("__main__"), "__file__", None) or "."))
    return _by_module | ({"__main__": main} if main else {})


def _ask(path: str, question: messages.CheckSource) -> bytes | None:
    try:
        answer, fds = client.request(question)
    except OSError:  # this process has outlived its attempt, or the launcher's socket has just been removed
        if not (_is_restart and kept_files().get(path)) or path in _own:
            return None
        answer, fds = {"refusal": f"{path} has changed since the launch, and the launcher cannot be reached"}, []
    if answer["refusal"]:
        raise SystemExit(f"ft: {answer['refusal']}.")
    for fd in fds:
        with io.FileIO(fd) as file:
            return file.readall()
    return None


def _scan() -> None:
    """Without our start-up code, only the disk can say what has run."""
    for name in sys.modules.keys() - _scanned:
        _scanned.add(name)
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and name != "sitecustomize" and is_watched(file):
            with contextlib.suppress(OSError), io.FileIO(file) as opened:
                _by_module[name] = files.digest(opened.readall())
