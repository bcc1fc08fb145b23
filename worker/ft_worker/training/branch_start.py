"""Loads the start of a branch, for a `Run` that has found no state of its own. All ranks call each method."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from torch.optim.lr_scheduler import LRScheduler

from ft_worker.checkpoint import branch, disk, folder, rollbacks
from ft_worker.checkpoint.branch import Origin
from ft_worker.checkpoint.manager import CheckpointManager
from ft_worker.checkpoint.reader import CheckpointReader, open_checkpoint
from ft_worker.errors import CheckpointError
from ft_worker.identity.identity import Identity
from ft_worker.protocol import client, env_vars
from ft_worker.state import restore
from ft_worker.state.state import State
from ft_worker.training import resume


class BranchStart:
    def __init__(self, given: str | os.PathLike[str] | None, parts: Iterable[str] | None, state: State) -> None:
        """Raise ValueError for arguments of `Run` that make no sense. Without `given`, an earlier start holds."""
        names = None if parts is None else sorted({parts} if isinstance(parts, str) else set(parts))
        if names is not None and given is None:
            raise ValueError("start_parts names what is taken from start_from, which is not given")
        if names is not None and not (names and set(names) <= state.parts.keys()):
            raise ValueError(f"start_parts is {names}, and must name some of the state {sorted(state.parts)}")
        self._given, self._parts = None if given is None else Path(given).absolute(), names

    def check_folder(self, root: Path) -> None:
        """Call it before anything is written there."""
        if self._given is None:
            return
        own, given = root.resolve(), self._given.resolve()
        if own == given or (own == given.parent and (given.name.startswith("step-") or folder.is_checkpoint(given))):
            raise CheckpointError(
                f"start_from is {self._given}, which is in the branch's own folder {root}. Give the branch a new "
                "folder. To go back in the same one, run `ftctl rollback --to STEP`"
            )

    def load(
        self,
        checkpoints: CheckpointManager,
        state: State,
        check: restore.Check,
        prepare: restore.Check,
        result: resume.ResumeResult,
    ) -> str | None:
        """Fill `result` in, unless it has the branch's own state or only parts are taken. Return the state's origin."""
        root, peers, is_needed = checkpoints.root, checkpoints.peers, result.source is None
        found: tuple[str, Origin | None] = branch.START, None
        with checkpoints.failing_together(f"cannot start from {self._given or root / branch.START}: "):
            if peers.rank == 0:
                found = self._choose(checkpoints, is_needed)
        name, origin = msgspec.convert(peers.broadcast(found), tuple[str, Origin | None])
        if origin is None:
            return None
        checkpoints.newest_step = max(checkpoints.newest_step, origin.step)
        if not is_needed:
            return None
        try:
            manifest, problem = checkpoints.verify(path := root / name)
            if manifest is None:
                raise CheckpointError(f"{path} is damaged: {problem}. Remove it to have it made again")
            reader, prefix = CheckpointReader(path, manifest.world_size), f"cannot start from {origin.checkpoint}: "
            if origin.parts is None:
                progress = resume.load(checkpoints, reader, state, _as_of_a_parent(check), prepare, prefix)
                result.progress = progress | {"finished_by": None}
            else:
                with checkpoints.failing_together(prefix), _keeping_settings(state, origin.parts):
                    restore.restore(reader, peers.rank, peers.size, state, only=origin.parts)
            if name != branch.START:
                checkpoints.rollbacks = list(origin.rollbacks)
                with checkpoints.failing_together(prefix):
                    if peers.rank == 0:
                        _commit(checkpoints)
        except CheckpointError:
            if peers.rank == 0:
                branch.discard(root)
            raise
        if origin.parts is None:
            result.source = CheckpointReader(root / branch.START, reader.world_size)
            result.path = root / branch.START
            return f"the branch's start, from {origin.checkpoint}"
        if peers.rank == 0:
            client.notice(f"the branch takes {', '.join(map(repr, origin.parts))} from {origin.checkpoint}.")
        return None

    def _choose(self, checkpoints: CheckpointManager, is_needed: bool) -> tuple[str, Origin | None]:
        """A new launch may name another start, for as long as nothing has come of the earlier one."""
        root, asked = checkpoints.root, Origin(str(self._given), self._parts, env_vars.launch())
        origin = branch.origin_of(root)
        if self._given is None or (origin and origin[:2] == asked[:2]):
            return branch.START, origin
        is_of_this_launch = origin is not None and origin.launch is not None and origin.launch == asked.launch
        if not is_needed or is_of_this_launch or (origin and len(checkpoints.rollbacks) > len(origin.rollbacks)):
            client.notice(f"the training in {root} has begun already, so nothing is taken from {self._given}.")
            return branch.START, origin
        try:
            checkpoints.confirm_lock()
            scratch, origin = branch.prepare(root, asked, open_checkpoint(self._given, None).path)
        except OSError as error:
            branch.discard(root)
            raise error if disk.is_failure(error) else CheckpointError(str(error)) from None
        return scratch.name, origin


def _commit(checkpoints: CheckpointManager) -> None:
    root = checkpoints.root
    if checkpoints.rollbacks or disk.exists(root / rollbacks.FILE):
        rollbacks.write(root, checkpoints.lineage, checkpoints.rollbacks)
    branch.commit(root)


def _as_of_a_parent(check: restore.Check) -> restore.Check:
    """Even where the parent is of this launch, the branch may change its settings, and go on past its `break`."""

    def change_and_check(progress: dict[str, Any]) -> None:
        progress["finished_by"] = None
        if progress.get("identity"):
            progress["identity"] = replace(Identity.from_text(progress["identity"]), launch="parent").as_text()
        check(progress)

    return change_and_check


@contextlib.contextmanager
def _keeping_settings(state: State, parts: list[str]) -> Iterator[None]:
    """Give the optimizers the script's settings back, except those whose scheduler is loaded too."""
    loaded = [state.parts[name].owner for name in parts if name in state.parts]
    scheduled = [each.optimizer for each in loaded if isinstance(each, LRScheduler)]
    before = [(each, list(map(dict, each.param_groups))) for each in state.optimizers if each not in scheduled]
    yield
    for optimizer, groups in before:
        for group, settings in zip(optimizer.param_groups, groups, strict=True):
            group.pop("initial_lr", None)
            group.update(settings)
