"""Says which files are the user's own code, and where in that code a stack is."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Sequence

Frame = tuple[str, int, str]  # file, line, function

_PACKAGES = re.compile(r"/(site|dist)-packages/")
_NOT_THE_USERS = re.compile(rf"{_PACKAGES.pattern}|[/<]ft_(worker|supervisor)[/,]|/lib(64)?/python3\.\d+t?/|^<frozen ")


def is_user_file(file: str) -> bool:
    return not _NOT_THE_USERS.search(file) and not file.startswith(_installed_on_path())


def is_user_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__")
    return kind.__module__ == "__main__" or (isinstance(file, str) and is_user_file(file))


def place_in(frames: Sequence[Frame]) -> str:
    """Describe the innermost frame that is the user's, or else the innermost. They come outermost first."""
    own = [each for each in frames if is_user_file(each[0])]
    return "".join("{}:{} in {}".format(*each) for each in (own or frames)[-1:])


@functools.cache
def _installed_on_path() -> tuple[str, ...]:
    """Return the libraries in the folders on PYTHONPATH, as `pip install --target` leaves them.

    The user's own code may lie in such a folder too, so only what an installer has recorded counts.
    """
    found = set()
    for entry in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        with contextlib.suppress(OSError):
            folder = os.path.abspath(entry)
            for name in os.listdir(folder):
                if name.endswith(".dist-info"):
                    found |= {os.path.join(folder, top) for top in _recorded_in(os.path.join(folder, name, "RECORD"))}
                elif os.path.islink(path := os.path.join(folder, name)) and _PACKAGES.search(f"/{os.readlink(path)}"):
                    found.add(path + "/" * os.path.isdir(path))
    return tuple(found)


def _recorded_in(record: str) -> set[str]:
    try:
        with open(record, errors="replace") as file:
            return set(re.findall(r"^\w+(?:/|\.[\w.-]+(?=,))", file.read(), re.MULTILINE))
    except OSError:
        return set()
