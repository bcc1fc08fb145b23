"""The user's Python source as it was at launch, in the launcher's memory, from where restarted ranks get it.

The first attempt reads the disk, as under torchrun. A file is kept as that attempt first ran it, or else as it was at
launch. One that it ran in a later version may be a file that the job generates, so a restart takes it from the disk if
it has been written since that restart began.
"""

import contextlib
import itertools
import json
import os
import shutil
import sys
import time
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from ft_supervisor.config.job_spec import Program
from ft_supervisor.processes.loop import Loop
from ft_supervisor.rendezvous.handler import RendezvousHandler
from ft_worker.protocol import files, messages, user_code

_MAX_AT_LAUNCH, _MAX_FILES = 2000, 20_000
_LARGEST_FILE, _MAX_BYTES = 4 << 20, 64 << 20
_HAS_STARTUP, _LACKS_STARTUP = "a rank has our start-up code", "a rank lacks our start-up code"
_BATCH_TIME = 0.2
# The working directory may be a home, or hold a dataset. What these limits leave out is kept when it is first run.
_MAX_IN_A_FOLDER, _MAX_ENTRIES, _MAX_SECONDS = 1000, 20_000, 3.0


class SourceChanged(Exception):
    """A file has changed, and the restart cannot have it as it was."""

    def __init__(self, path: str, why: str) -> None:
        super().__init__(
            f"{path} has changed since the job was launched, and {why}. Undo the change to go on with the old code, "
            "or launch the job again to go on with the new"
        )


class KeptSource:
    def __init__(self, program: Program, python_path: str, rdzv: RendezvousHandler, loop: Loop) -> None:
        self._rdzv, self._loop = rdzv, loop
        self._may_lack_startup = program.kind == "executable" or program.python != sys.executable
        self._launched_at = self._attempt_began_at = time.time()
        self._folder = os.path.join(os.getcwd(), "")
        self._digests: dict[str, str] = {}
        self._texts: dict[str, bytes] = {}
        self._has_run: set[str] = set()
        self._rewritten: set[str] = set()  # the job has run another version than the launch had
        self._generated: set[str] = set()  # those of `_rewritten` that did not exist at launch
        self._unshared: dict[str, str] = {}  # digests, for nodes that join later
        self._table: bytes | None = None
        self._bytes = 0
        self._is_restart = self._is_first_node = False
        self._has_joined_late: bool | None = None
        named = [os.path.abspath(script)] if (script := _script_of(program)) else []
        self._links = {each: os.path.realpath(each) for each in named}
        # Python runs these without reading source, or another program does.
        self._not_replaceable = [each for each in named if each.endswith(".pyc") or zipfile.is_zipfile(each)]
        if program.kind == "executable":
            self._not_replaceable = [*named, *_named_by(program, (".sh",))]
        self._search = _Search()
        found = itertools.islice(self._search.files_in(_roots_of(program, python_path)), _MAX_AT_LAUNCH)
        for path in (*named, *self._not_replaceable, *_named_by(program, (".py",)), *found):
            if path not in self._digests and (text := _read(path)) is not None:
                self._digests[path] = files.digest(text)
                self._keep_text(path, text)

    def begin_attempt(self, is_restart: bool, is_first_node: bool) -> None:
        """Raise SourceChanged if the ranks would run other source than at launch, with no way to ask for the old."""
        self._attempt_began_at, self._is_first_node = time.time(), is_first_node
        if self._has_joined_late is None:
            self._has_joined_late = is_restart
            for path in self._digests:
                self._share(path)
        if is_restart != self._is_restart:
            self._is_restart, self._table = is_restart, None
        if not is_restart:
            return
        for path, real in self._links.items():
            if os.path.realpath(path) != real and os.path.exists(path):
                raise SourceChanged(path, "a link now leads to another file")
        shared = self._rdzv.job_state.shared_values
        cannot_ask = _LACKS_STARTUP in shared or (self._may_lack_startup and _HAS_STARTUP not in shared)
        for path in self._digests if cannot_ask else self._not_replaceable:
            if path in self._digests and (cannot_ask or path not in self._has_run):
                self._check_with_job(path, self._digests[path])
                if (text := _read(path)) is None or files.digest(text) != self._digests[path]:
                    raise SourceChanged(path, "what runs it cannot be given the old one")

    def table(self) -> bytes:
        """Return the kept files, each with the digest with which a rank may run it without asking, if it has one."""
        if self._may_lack_startup:
            self._share_fact(_HAS_STARTUP)
        if self._table is None:
            kept = self._digests.items()
            table = {path: digest * (path in self._has_run) for path, digest in kept if path not in self._generated}
            self._table = json.dumps({"is_restart": self._is_restart, "files": table}).encode()
        return self._table

    def note_rank_without_startup(self) -> None:
        """A rank runs without `ft_worker.startup`, as when a wrapper replaces PYTHONPATH."""
        self._share_fact(_LACKS_STARTUP)

    def text_to_run(self, found: messages.CheckSource) -> bytes | None:
        """Return what a rank must take for the file that it has found, or None for that itself. Raise SourceChanged.

        `is_code` is false if the rank is only opening the file. `is_own` is true if it has written the file.
        """
        path, digest, changed_at, is_code = found["path"], found["digest"], found["changed_at"], found["is_code"]
        kept, is_just_written = self._digests.get(path), changed_at >= self._attempt_began_at
        if not self._is_restart or found["is_own"] or (is_just_written and (kept is None or path in self._rewritten)):
            self._note_version(path, digest, changed_at, is_code)
            return None
        if kept is None:
            is_as_job_has_it = self._rdzv.job_state.shared_values.get(self._key(path)) == digest
            is_new_data = not is_code and self._search.would_have_found(path)
            if changed_at > self._launched_at and not (is_as_job_has_it or is_new_data or self._is_copy(path, digest)):
                raise SourceChanged(path, "the old one was not kept")
            if changed_at > self._launched_at or not digest:
                return None
            self._keep(path, kept := digest)
        self._check_with_job(path, kept)
        if digest != kept and path not in self._texts:
            raise SourceChanged(path, "the old one was not kept")
        self._note_run(path)
        return None if digest == kept else self._texts[path]

    def _is_copy(self, path: str, digest: str) -> bool:
        """A script may copy its configuration to its output folder, and load it from there when it resumes."""
        folders = {os.path.dirname(each) for each in self._digests.keys() - self._generated}
        return digest in self._digests.values() and os.path.dirname(path) not in folders

    def _note_version(self, path: str, digest: str, changed_at: float, is_code: bool) -> None:
        """A rank takes the file as it is on the disk."""
        kept = self._digests.get(path)
        if not digest or (kept is None and (len(self._digests) >= _MAX_FILES or not is_code)):
            return
        if digest != kept and (kept or changed_at > self._launched_at):
            self._rewritten.add(path)
            self._generated.update([] if kept else [path])
        if digest != kept and (self._is_restart or path not in self._has_run):
            self._keep(path, digest)
        self._note_run(path)

    def _note_run(self, path: str) -> None:
        if path not in self._has_run:
            self._has_run.add(path)
            self._table = None

    def _keep(self, path: str, digest: str) -> None:
        self._digests[path], self._table = digest, None
        self._bytes -= len(self._texts.pop(path, b""))
        if (text := _read(path)) is not None and files.digest(text) == digest:  # the rank may see another file there
            self._keep_text(path, text)
        self._share(path)

    def _keep_text(self, path: str, text: bytes) -> None:
        if self._bytes + len(text) <= _MAX_BYTES:
            self._texts[path] = text
            self._bytes += len(text)

    def _share_fact(self, fact: str) -> None:
        if fact not in self._rdzv.job_state.shared_values and (self._is_first_node or fact == _LACKS_STARTUP):
            self._rdzv.share_values({fact: True})

    def _key(self, path: str) -> str:
        """Nodes may have their copies in different folders."""
        return f"source {files.digest(os.fsencode(path.removeprefix(self._folder)))}"

    def _check_with_job(self, path: str, digest: str) -> None:
        is_checked = self._has_joined_late and path not in self._has_run
        if is_checked and self._rdzv.job_state.shared_values.get(self._key(path), digest) != digest:
            raise SourceChanged(path, f"{self._rdzv.this_node.name} has joined since and has only the new one")

    def _share(self, path: str) -> None:
        is_shared = self._rdzv.is_single_node or self._key(path) in self._rdzv.job_state.shared_values
        if self._is_first_node and not is_shared:
            if not self._unshared:
                self._loop.after(_BATCH_TIME * bool(self._has_run), self._send_digests)
            self._unshared[self._key(path)] = self._digests[path]

    def _send_digests(self) -> None:
        unshared, self._unshared = self._unshared, {}
        self._rdzv.share_values(unshared)


def _script_of(program: Program) -> str | None:
    if program.kind != "executable":
        return None if program.kind == "module" else program.target
    path = shutil.which(program.target)
    return path if path and (_read(path) or b"").startswith(b"#!") else None


def _read(path: str) -> bytes | None:
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_FILE:
            return Path(path).read_bytes()
    return None


def _named_by(program: Program, endings: tuple[str, ...]) -> list[str]:
    """Return the files of these kinds that the arguments name, also as in `--config=small.py`."""
    words = (word.rpartition("=")[2] for each in program.args for word in each.split())
    return [os.path.abspath(each) for each in words if each.endswith(endings) and os.path.isfile(each)]


def _roots_of(program: Program, python_path: str) -> list[str]:
    scripts = [program.target] * os.path.exists(program.target) + _named_by(program, (".py",))
    roots = [each if os.path.isdir(each) else os.path.dirname(os.path.realpath(each)) for each in scripts]
    others = [".", *filter(None, python_path.split(os.pathsep)), *sys.path[1:]]  # which has editable installs
    if program.kind == "module" and (spec := PathFinder.find_spec(program.target.partition(".")[0], others)):
        roots += spec.submodule_search_locations or ()  # it is the user's, wherever it is installed
    roots += [each for each in others if user_code.is_user_file(os.path.join(os.path.abspath(each), ""))]
    return list(dict.fromkeys(map(os.path.abspath, roots)))


class _Search:
    """Finds the user's Python source at launch, before any rank has said what it imports."""

    def __init__(self) -> None:
        self._is_listed: dict[str, bool] = {}  # for each folder that has been seen, whether all of it was listed

    def files_in(self, roots: Iterable[str]) -> Iterator[str]:
        waiting, entries, deadline = deque(roots), 0, time.monotonic() + _MAX_SECONDS
        while waiting and entries < _MAX_ENTRIES and time.monotonic() < deadline:
            if self._is_listed.get(folder := waiting.popleft()):
                continue
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                found = list(itertools.islice(listing, _MAX_IN_A_FOLDER))
                sources = [each.path for each in found if each.name.endswith(".py") and each.is_file()]
                folders = [each for each in found if each.is_dir(follow_symlinks=False) or each.is_symlink()]
                yield from sources
                entries += len(found)
                for each in folders:
                    self._is_listed.setdefault(each.path, False)
                self._is_listed[folder] = len(found) < _MAX_IN_A_FOLDER
                is_installed = not user_code.is_user_file(f"{folder}/")
                inner = [each.path for each in folders if _may_hold_source(each, is_installed)]
                (waiting.extendleft if sources else waiting.extend)(inner)  # source lies near source

    def would_have_found(self, path: str) -> bool:
        while path != "/":
            if (path := os.path.dirname(path)) in self._is_listed:
                return self._is_listed[path]
        return False


def _may_hold_source(folder: os.DirEntry[str], is_parent_installed: bool) -> bool:
    is_plain = not folder.is_symlink() and not folder.name.startswith((".", "__pycache__"))
    return is_plain and (is_parent_installed or user_code.is_user_file(f"{folder.path}/"))
