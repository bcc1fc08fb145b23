"""Trainer's own checkpoints. It writes them in place, so a fault can leave half of one for a restart to load."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ft_worker import distributed
from ft_worker.checkpoint import disk, script_checkpoints
from ft_worker.distributed import Peers
from ft_worker.protocol import files
from ft_worker.protocol.client import notice


class OwnCheckpoints:
    def __init__(self, trainer: Any, folder: Path) -> None:
        """`folder` has a marker for each rank and checkpoint that is under way, or was when its attempt ended."""
        self._trainer = trainer
        self._markers = folder / f"saves-{files.digest(os.fsencode(os.path.abspath(trainer.args.output_dir)))}"
        if not disk.exists(self._markers) and len(older := disk.glob(folder, "train-*-saves")) == 1:  # an old release's
            self._markers = older[0]

    @property
    def next_path(self) -> Path:
        return Path(self._trainer.args.output_dir, f"checkpoint-{self._trainer.state.global_step}")

    def write(self, original: Callable[[], Any]) -> None:
        marker = self._markers / f"checkpoint-{self._trainer.state.global_step}.{distributed.rank()}"
        with contextlib.suppress(OSError):
            self._markers.mkdir(parents=True, exist_ok=True)
            with marker.open("a") as file:  # Trainer may go on to delete old checkpoints, file by file
                file.writelines(f"{each}\n" for each in (self._files() if distributed.rank() == 0 else ()))
        original()
        with contextlib.suppress(OSError):
            marker.unlink()

    def choose_intact(self, given: Any) -> Any:
        """Return `resume_from_checkpoint`, or what replaces it if an earlier attempt has damaged that checkpoint."""
        is_damaged, intact = Peers.of_default_group().broadcast(self._replacement(given))
        return intact if is_damaged else given

    def forget_lost_best(self) -> None:
        """Forget the best checkpoint if it is gone. The steps that were lost may have replaced it by a better one."""
        state = self._trainer.state
        best = state.best_model_checkpoint
        if Peers.of_default_group().broadcast(best is not None and not disk.exists(best)):
            notice(f"the best checkpoint, {best}, is gone, so the weights stay those of the last step.")
            state.best_model_checkpoint = None

    def _replacement(self, given: Any) -> tuple[bool, str | None]:
        if not given or distributed.rank() != 0 or not disk.exists(self._markers):
            return False, None
        output = Path(self._trainer.args.output_dir)
        found = [each for each in disk.glob(output, "checkpoint-*") if re.fullmatch(r"checkpoint-\d+", each.name)]
        found.sort(key=lambda each: int(each.name.partition("-")[2]))
        intact = [each for each in found if self._is_intact(each)]
        if given is True and not found and script_checkpoints.moved_from(output):
            return True, None  # a rollback has abandoned them all
        if given is True:
            named = found[-1] if found else None
        else:
            named = Path(given) if Path(given).parent.resolve() == output.resolve() else None
        if named is None or self._is_intact(named):
            return False, None
        instead = f"Trainer loads {intact[-1]} instead" if intact else "Trainer does not load it"
        notice(f"an earlier attempt has abandoned or deleted {named} or left it unfinished, so {instead}.")
        return True, str(intact[-1]) if intact else None

    def _is_intact(self, checkpoint: Path) -> bool:
        # Rank 0 writes this file last, and may not have begun when another rank has made the folder.
        if not disk.exists(checkpoint / "trainer_state.json") or disk.glob(self._markers, f"{checkpoint.name}.*"):
            return False
        texts = (disk.retry(marker, marker.read_text) for marker in disk.glob(self._markers, "*.0"))
        known = [Path(line) for text in texts for line in text.splitlines()]
        own = [each for each in known if each.parts[:1] == (checkpoint.name,)]
        return all(disk.exists(checkpoint.parent / each) for each in own)

    def _files(self) -> list[Path]:
        """Return those of the checkpoints before this step's, as paths inside the output folder."""
        output, newest = Path(self._trainer.args.output_dir), f"checkpoint-{self._trainer.state.global_step}"
        return [each.relative_to(output) for each in output.glob("checkpoint-*/*") if each.parent.name != newest]
