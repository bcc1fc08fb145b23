"""The user's Python source as it was at launch, in the launcher's memory, from where restarted ranks get it.

The first attempt reads the disk, as under torchrun. A file is kept as that attempt first ran it, or else as it was at
launch. One that it ran in a later version may be a file that the job generates, so a restart takes it from the disk if
it has been written since that restart began.
"""

import json
import os
import shutil
import sys
import time
import zipfile
from itertools import islice
from typing import Any

from ft_supervisor.config.job_spec import Program
from ft_supervisor.node import source_files
from ft_supervisor.processes.loop import Loop
from ft_supervisor.team.team import Team
from ft_worker.protocol.places import digest_of

_MOST_AT_LAUNCH, _MOST_FILES = 2000, 20_000
_LARGEST_FILE, _MOST_BYTES = 4 << 20, 64 << 20
_IS_SEEN, _IS_UNSEEN = "a rank has our start-up code", "a rank lacks our start-up code"
_BATCH_TIME = 0.2


class Changed(Exception):
    """A file has changed, and the restart cannot have it as it was."""

    def __init__(self, path: str, why: str) -> None:
        super().__init__(
            f"{path} has changed since the job was launched, and {why}. Undo the change to go on with the old code, "
            "or launch the job again to go on with the new"
        )


class KeptSource:
    def __init__(self, program: Program, python_path: str, team: Team, loop: Loop) -> None:
        self._program, self._team, self._loop = program, team, loop
        self._launched_at = self._attempt_began_at = time.time()
        self._folder = os.path.join(os.getcwd(), "")
        self._digests: dict[str, str] = {}
        self._texts: dict[str, bytes] = {}
        self._has_run: set[str] = set()
        self._rewritten: set[str] = set()  # the job has run another version than the launch had
        self._generated: set[str] = set()  # of those, the ones that the launch did not have
        self._untold: dict[str, str] = {}  # digests, for nodes that join later
        self._table: bytes | None = None
        self._bytes = 0
        self._is_restart = self._is_first_node = False
        self._has_joined_late: bool | None = None
        named = [os.path.abspath(script)] if (script := _script_of(program)) else []
        self._links = {each: os.path.realpath(each) for each in named}
        # Python runs these without reading source, or another program does.
        self._foreign = [each for each in named if _is_foreign(each, program)]
        self._foreign += source_files.named_by(program, (".sh",)) * (program.kind == "executable")
        self._search = source_files.Search()
        found = self._search.files_in(source_files.roots_of(program, python_path))
        for path in (*named, *self._foreign, *source_files.named_by(program, (".py",))):
            self._keep_from_disk(path)
        for path in islice(found, _MOST_AT_LAUNCH):
            self._keep_from_disk(path)

    def begin_attempt(self, is_restart: bool, is_first_node: bool) -> None:
        """Raise Changed if the ranks would run other source than at launch, with no way to ask for the old."""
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
                raise Changed(path, "a link now leads to another file")
        settled = self._team.ledger.settled
        is_unseen = _IS_UNSEEN in settled or (self._may_be_unseen and _IS_SEEN not in settled)
        for path in self._digests if is_unseen else self._foreign:
            if path in self._digests and (is_unseen or path not in self._has_run):
                self._check_with_job(path, self._digests[path])
                if digest_of(_read(path)) != self._digests[path]:
                    raise Changed(path, "what runs it cannot be given the old one")

    def table(self) -> bytes:
        """Return the kept files, each with the digest with which a rank may run it without asking, if it has one."""
        if self._may_be_unseen:
            self._settle(_IS_SEEN)
        if self._table is None:
            kept = self._digests.items()
            files = {path: digest * (path in self._has_run) for path, digest in kept if path not in self._generated}
            self._table = json.dumps({"is_restart": self._is_restart, "files": files}).encode()
        return self._table

    def note_unseen(self) -> None:
        """A rank runs without `ft_worker.startup`, as when a wrapper replaces PYTHONPATH."""
        self._settle(_IS_UNSEEN)

    def text_to_run(self, path: str, digest: str, changed_at: float, is_code: bool, is_own: bool) -> bytes | None:
        """Return what a rank must take for the file that it has found, or None for that itself. Raise Changed.

        `is_code` is false if the rank is only opening the file. `is_own` is true if it has written the file.
        """
        kept, is_just_written = self._digests.get(path), changed_at >= self._attempt_began_at
        if not self._is_restart or is_own or (is_just_written and (kept is None or path in self._rewritten)):
            self._note_version(path, digest, changed_at, is_code)
            return None
        if kept is None:
            is_as_job_has_it = self._team.ledger.settled.get(self._key(path)) == digest
            is_new_data = not is_code and self._search.would_have_found(path)
            if changed_at > self._launched_at and not (is_as_job_has_it or is_new_data or self._is_copy(path, digest)):
                raise Changed(path, "the old one was not kept")
            if changed_at > self._launched_at or not digest:
                return None
            self._keep(path, kept := digest)
        self._check_with_job(path, kept)
        if digest != kept and path not in self._texts:
            raise Changed(path, "the old one was not kept")
        self._note_run(path)
        return None if digest == kept else self._texts[path]

    def _is_copy(self, path: str, digest: str) -> bool:
        """A script may copy its configuration to its output folder, and load it from there when it resumes."""
        folders = {os.path.dirname(each) for each in self._digests.keys() - self._generated}
        return digest in self._digests.values() and os.path.dirname(path) not in folders

    def _note_version(self, path: str, digest: str, changed_at: float, is_code: bool) -> None:
        """A rank takes the file as it is on the disk."""
        kept = self._digests.get(path)
        if not digest or (kept is None and (len(self._digests) >= _MOST_FILES or not is_code)):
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

    def _keep_from_disk(self, path: str) -> None:
        if path not in self._digests and (text := _read(path)) is not None:
            self._digests[path] = digest_of(text)
            self._keep_text(path, text)

    def _keep(self, path: str, digest: str) -> None:
        self._digests[path], self._table = digest, None
        self._bytes -= len(self._texts.pop(path, b""))
        if (text := _read(path)) is not None and digest_of(text) == digest:  # the rank may see another file there
            self._keep_text(path, text)
        self._share(path)

    def _keep_text(self, path: str, text: bytes) -> None:
        if self._bytes + len(text) <= _MOST_BYTES:
            self._texts[path] = text
            self._bytes += len(text)

    @property
    def _may_be_unseen(self) -> bool:
        return self._program.kind == "executable" or self._program.python != sys.executable

    def _settle(self, fact: str) -> None:
        if fact not in self._team.ledger.settled and (self._is_first_node or fact == _IS_UNSEEN):
            self._team.tell("settle", **{fact: True})

    def _key(self, path: str) -> str:
        """Nodes may have their copies in different folders."""
        return f"source {digest_of(os.fsencode(path.removeprefix(self._folder)))}"

    def _check_with_job(self, path: str, digest: str) -> None:
        is_checked = self._has_joined_late and path not in self._has_run
        if is_checked and self._team.ledger.settled.get(self._key(path), digest) != digest:
            raise Changed(path, f"{self._team.card.name} has joined since and has only the new one")

    def _share(self, path: str) -> None:
        if self._is_first_node and not self._team.is_alone and self._key(path) not in self._team.ledger.settled:
            if not self._untold:
                self._loop.after(_BATCH_TIME * bool(self._has_run), self._tell)
            self._untold[self._key(path)] = self._digests[path]

    def _tell(self) -> None:
        untold: dict[str, Any] = self._untold
        self._untold = {}
        self._team.tell("settle", **untold)


def _script_of(program: Program) -> str | None:
    if program.kind != "executable":
        return None if program.kind == "module" else program.target
    path = shutil.which(program.target)
    return path if path and (_read(path) or b"").startswith(b"#!") else None


def _is_foreign(path: str, program: Program) -> bool:
    return program.kind == "executable" or path.endswith(".pyc") or zipfile.is_zipfile(path)


def _read(path: str) -> bytes | None:
    try:
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_FILE:
            with open(path, "rb") as file:
                return file.read()
    except OSError:
        pass
    return None
