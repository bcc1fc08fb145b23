"""Says which files are the user's own code, and where in that code a stack is."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Sequence

from ft_worker.protocol import files

Frame = tuple[str, int, str]  # file, line, function

_NOT_THE_USERS = re.compile(r"-packages/|[/<]ft_(worker|supervisor)[/,]|/lib(64)?/python3\.\d+t?/|^<frozen ")


def is_user_file(file: str) -> bool:
    return not _NOT_THE_USERS.search(file) and not is_installed_on_path(file)


def is_user_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__")
    return kind.__module__ == "__main__" or (isinstance(file, str) and is_user_file(file))


def is_installed_on_path(file: str) -> bool:
    """Say whether it is part of a library in a folder on PYTHONPATH, as `pip install --target` leaves one."""
    return file.startswith(_installed_on_path())


def digest_of(source: bytes | None) -> str:
    return "" if source is None else files.digest(source)


def place_in(frames: Sequence[Frame]) -> str:
    """Describe the innermost frame that is the user's, or else the innermost. They come outermost first."""
    own = [each for each in frames if is_user_file(each[0])]
    return "".join("{}:{} in {}".format(*each) for each in (own or frames)[-1:])


@functools.cache
def _installed_on_path() -> tuple[str, ...]:
    """The user's own code may lie in such a folder too, so only what an installer has recorded counts."""
    found = set()
    for entry in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        with contextlib.suppress(OSError):
            folder = os.path.abspath(entry)
            for name in os.listdir(folder):
                if name.endswith(".dist-info"):
                    found |= {os.path.join(folder, top) for top in _recorded_in(os.path.join(folder, name, "RECORD"))}
                elif os.path.islink(path := os.path.join(folder, name)) and "-packages/" in os.readlink(path):
                    found.add(path + "/" * os.path.isdir(path))
    return tuple(found)


def _recorded_in(record: str) -> set[str]:
    try:
        with open(record, errors="replace") as file:
            return set(re.findall(r"^\w+(?:/|\.[\w.-]+(?=,))", file.read(), re.MULTILINE))
    except OSError:
        return set()
