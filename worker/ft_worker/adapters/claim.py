"""Finds out, before a `Session` is entered, whether all ranks can have one. In a session, that would be an error."""

import os
from pathlib import Path

from ft_worker.checkpoint.checkpoints import Checkpoints
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.peers import Peers
from ft_worker.protocol import variables


def agree_on_folder(problem: str, folder: Path, *, is_unasked: bool) -> tuple[str, Checkpoints]:
    """Return the first problem that any rank has, or "", and rank 0's folder. All ranks call it together."""
    peers = Peers.of_default_group()
    if is_unasked and peers.rank == 0 and not problem:
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            problem = str(error)
    problem, name = peers.decide(problem, lambda all_: [next(filter(None, all_), ""), str(folder)])
    checkpoints = Checkpoints(peers, Path(name))
    if is_unasked and variables.job() and not problem:
        try:
            checkpoints.claim()
        except CheckpointError as error:
            problem = str(error)
    return problem, checkpoints
