"""Has all ranks fail together while they open a folder, and finds out whether a failing disk is one node's fault."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from ft_worker.checkpoint import disk, folder
from ft_worker.checkpoint.manifest import MANIFEST
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError, DiskError
from ft_worker.protocol import client, env_vars


class _Outcome(NamedTuple):
    rank: int
    node: str
    problem: str = ""
    errno: int = 0  # of a DiskError
    path: str = ""  # relative to the folder, which nodes may know by different paths


_Verdict = tuple[_Outcome, int | None]  # the failure to report, and a rank on a node that has had none


@contextlib.contextmanager
def failing_together(peers: Peers, root: Path, prefix: str = "") -> Iterator[None]:
    """Raise a CheckpointError or a DiskError on all ranks if any rank met one in this scope.

    If another node can read what one node cannot, the job restarts without that node instead.
    """
    cause: Exception | None = None
    mine = _Outcome(peers.rank, os.environ.get("GROUP_RANK", ""))
    try:
        yield
    except CheckpointError as error:
        cause, mine = error, mine._replace(problem=str(error) or repr(error))
    except DiskError as error:
        problem, path = f"{error.strerror} (on {socket.gethostname()})", os.path.relpath(error.filename, root)
        cause, mine = error, mine._replace(problem=problem, errno=error.errno or -1, path=path)
    if (verdict := peers.decide(mine, _judge)) is None:
        return
    failed, witness = verdict
    failed = _Outcome(*failed)
    if not failed.errno:
        raise CheckpointError(prefix + failed.problem) from cause
    path = os.path.normpath(root / failed.path)
    # The failed rank tries last, or the end of an outage of the server would look like its fault.
    is_readable = witness is not None and env_vars.job() and _answers(peers, witness, path)
    if is_readable and not _answers(peers, failed.rank, path):
        reason = f"it keeps failing on {path}, which another node can read: {failed.problem}"
        wait_for_restart(reason if peers.rank == failed.rank else "")
    advice = ""
    if folder.has_checkpoint_name(name := failed.path.partition(os.sep)[0]):
        advice = (
            f". No checkpoint was changed. If the disk has lost this one for good, move {root / name} out of the "
            "folder, and the job resumes from the one before, or with none from step 0"
        )
    raise DiskError(failed.errno, failed.problem + advice, path) from cause


def wait_for_restart(defect: str) -> NoReturn:
    """The launchers restart the job without the nodes on which a rank has given a `defect`."""
    if defect:
        client.send({"kind": "node_unhealthy", "reason": defect})
    while True:
        time.sleep(60)


def _judge(by_rank: list[_Outcome]) -> _Verdict | None:
    """A disk that fails comes first, since what else has gone wrong may follow from it."""
    outcomes = [_Outcome(*each) for each in by_rank]
    if not (failed := sorted((each for each in outcomes if each.problem), key=lambda each: not each.errno)):
        return None
    nodes = {each.node for each in failed}
    return failed[0], next((each.rank for each in outcomes if each.node not in nodes), None)


def _answers(peers: Peers, rank: int, path: str) -> bool:
    """Say whether the disk answers that rank when it reads the whole of a file, or of a directory's manifest."""
    return peers.decide(peers.rank == rank and _can_read(Path(path)), any)


def _can_read(path: Path) -> bool:
    try:
        with contextlib.suppress(NotADirectoryError):
            os.listdir(path)
            path /= MANIFEST
        with open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # the cache may have what the disk has lost
            while file.read(1 << 20):
                pass
    except OSError as error:
        return not disk.is_failure(error)
    return True
