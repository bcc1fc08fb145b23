"""Finds the log folder of the run that a command is about."""

from pathlib import Path

from ft_supervisor.config import log_root
from ft_supervisor.errors import BadInput
from ft_supervisor.events.reader import log_files

_MAX_LISTED = 10


def find_run(name_or_folder: str | None) -> Path:
    """Take a log folder, a run id under ft_logs/, or None for the run there that wrote last. Raise BadInput."""
    root = Path(log_root.DEFAULT)  # which may be there to read, also where a launcher could not write
    roots = dict.fromkeys([root, Path(log_root.choose())])
    if name_or_folder:
        for folder in (Path(name_or_folder), *(each / name_or_folder for each in roots)):
            if _last_write(folder):
                return folder
    known = sorted((run for each in roots for run in each.glob("*") if _last_write(run)), key=_last_write, reverse=True)
    if known and not name_or_folder:
        return known[0]
    problem = f"there is no run {name_or_folder!r}" if name_or_folder else "there is no run"
    if not known:
        raise BadInput(f"{problem} under {root}/. Name the folder that was given to --log-dir")
    names = ", ".join(repr(each.name)[1:-1] for each in known[:_MAX_LISTED])
    more = f" and {len(known) - _MAX_LISTED} older" * (len(known) > _MAX_LISTED)
    raise BadInput(f"{problem}. The runs under {root}/ are {names}{more}")


def _last_write(folder: Path) -> float:
    try:
        return max((path.stat().st_mtime for path in log_files(folder)), default=0.0)
    except OSError:
        return 0.0
