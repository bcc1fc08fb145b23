"""Rolls a folder of checkpoints back by hand, for `ftctl` or for a launcher whose ranks are gone. It imports torch."""

from pathlib import Path

from ft_supervisor.errors import BadInput
from ft_supervisor.policy.updates import GoBack
from ft_supervisor.text import listed
from ft_worker.adapters import framework_checkpoints
from ft_worker.checkpoint import branch, folder, retention, rollbacks
from ft_worker.checkpoint.manifest import Manifest
from ft_worker.checkpoint.rollbacks import Rollback
from ft_worker.errors import DamagedCheckpoint

_MAX_LISTED = 5


class Training:
    """The one that would resume from a folder."""

    def __init__(self, root: Path, lineage: str = "") -> None:
        if framework_checkpoints.are_in(root):
            raise BadInput(f"the training in {root} has no exact resume, but only its framework's own checkpoints")
        found = folder.entries(root)
        self.root, self._lineage = root, lineage or retention.choose_lineage(root, found)
        self.rollbacks = rollbacks.read(root).of(self._lineage, found)
        abandoned = retention.abandoned(self._lineage, self.rollbacks, found)
        self._entries = [each for each in retention.resumable(self._lineage, found) if each.path not in abandoned]
        self._origin = branch.origin_of(root)

    @property
    def step(self) -> int:
        """The furthest that the folder shows it to have reached."""
        steps = [each.step for each in self._entries] + [each.to_step for each in self.rollbacks[-1:]]
        return max([*steps, self._origin.step if self._origin else 0])

    def source(self, request: GoBack, *, is_in_memory: bool, verifies: bool) -> str:
        """Say what on disk it would resume from. Raise BadInput if it would start anew, and that was not asked for."""
        step, start = request.to_step, self._origin
        if start and step < start.step:
            raise BadInput(
                f"this branch begins at step {start.step}. To go further back, begin another from its parent"
            )
        damage = ""
        for each in (each for each in self._entries if each.step <= step):
            try:
                if verifies:
                    Manifest.read(each.path).verify(each.path)
                return f"step {each.step} (checkpoint {each.path})"
            except DamagedCheckpoint as error:
                damage = (
                    damage or f"{each.path} is damaged ({error}), and there is no whole checkpoint up to step {step}"
                )
        if damage:
            raise BadInput(damage)
        first = f"step {start.step} (the branch's start)" if start else "its start"
        if is_in_memory or request.is_forced or step == (start.step if start else 0):
            return first
        steps = sorted({each.step for each in self._entries})
        others = f"Its checkpoints are of the steps {listed(steps, _MAX_LISTED)}. " * bool(steps)
        raise BadInput(
            f"{self.root} has no checkpoint up to step {step}. {others}With --force, the job trains again from {first}"
        )

    def roll_back(self, request: GoBack, from_step: int, *, is_logged: bool) -> Rollback:
        """The caller holds the folder's lock, and no rank is alive."""
        from_step = max(from_step, self.step, request.to_step)
        rollback = Rollback("manual", from_step, request.to_step, request.skip, "ftctl rollback has asked for it")
        retention.add_rollback(self.root, self._lineage, self.rollbacks, rollback, is_logged=is_logged)
        return rollback
