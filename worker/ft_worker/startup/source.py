"""The user's own Python source, as this process has run it."""

import contextlib
import sys
import zlib
from pathlib import Path

from ft_worker.protocol import places


def digests() -> dict[str, str]:
    """Return a digest for the script, and for each module of the user's that has been imported, by module name."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and places.is_users(file):
            with contextlib.suppress(OSError):
                found[name] = f"{zlib.crc32(Path(file).read_bytes()):08x}"
    return found
