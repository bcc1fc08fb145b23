"""The limit on open files. A store's server needs one for each connection, which is more than the usual 1,024."""

import contextlib
import resource

_inherited: int | None = None


def raise_own() -> int:
    """Raise this process's soft limit as far as it may, and return it."""
    global _inherited
    _inherited, hard = of_children(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(OSError, ValueError):  # the hard limit is above fs.nr_open
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def of_children() -> int:
    """Return the soft limit that this process was started with. `select` fails on descriptors from 1,024 on."""
    return _inherited or resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def restore() -> None:
    """Call it in a child, before it runs its program."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(of_children(), hard), hard))
