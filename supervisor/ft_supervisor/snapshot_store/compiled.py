"""What the node's ranks have compiled: the files that they keep in the launcher's folder, which a new node fetches."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from ft_supervisor.processes.listener import make_private
from ft_worker.protocol import files

_NAME = re.compile(r"\d{1,6}/[0-9a-f]{64}\.[a-z]+")  # a file that is being written has a longer one


class CompiledFiles:
    """Any thread may use it."""

    def __init__(self, launchers_folder: Path) -> None:
        self._folder = launchers_folder / files.COMPILED

    def read(self) -> Iterator[tuple[str, bytes]]:
        """Yield each file's name and content."""
        make_private(str(self._folder.parent))
        for path in self._folder.glob("*/*"):
            if _NAME.fullmatch(name := str(path.relative_to(self._folder))):
                with contextlib.suppress(FileNotFoundError):
                    yield name, path.read_bytes()

    def add(self, name: str, content: bytes) -> None:
        """Keep a peer's file, unless a rank here has made its own. Raise ValueError for a name that no rank gives."""
        if not _NAME.fullmatch(name):
            raise ValueError("it has sent a file that no rank would write")
        make_private(str(self._folder.parent))
        if not (self._folder / name).exists():
            files.write_atomically(self._folder / name, content, make_folder=True)
