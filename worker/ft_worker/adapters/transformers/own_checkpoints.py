"""Trainer's own checkpoints. It writes them in place, so a fault can leave half of one for a restart to load."""

import contextlib
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ft_worker import distributed
from ft_worker.distributed import Peers
from ft_worker.protocol.client import report


class Saves:
    def __init__(self, trainer: Any, folder: Path) -> None:
        """Inside `folder` is a file for each rank and checkpoint that is under way, or was when its attempt ended."""
        self._trainer = trainer
        self._marks = folder / f"saves-{zlib.crc32(os.fsencode(os.path.abspath(trainer.args.output_dir))):08x}"
        if not self._marks.is_dir() and len(older := list(folder.glob("train-*-saves"))) == 1:  # an older release's
            self._marks = older[0]

    def write(self, plain: Callable[[], Any]) -> None:
        mark = self._marks / f"checkpoint-{self._trainer.state.global_step}.{distributed.rank()}"
        with contextlib.suppress(OSError):
            self._marks.mkdir(parents=True, exist_ok=True)
            with mark.open("a") as file:  # Trainer may go on to delete old checkpoints, file by file
                file.writelines(f"{each}\n" for each in (self._files() if distributed.rank() == 0 else ()))
        plain()
        with contextlib.suppress(OSError):
            mark.unlink()

    def whole_start(self, given: Any) -> Any:
        """Return `resume_from_checkpoint`, or what takes its place if an earlier attempt has spoilt that checkpoint."""
        is_spoilt, whole = Peers.of_default_group().broadcast(self._replacement(given))
        return whole if is_spoilt else given

    def forget_lost_best(self) -> None:
        """The steps that were lost may have found a better one, and deleted this."""
        state = self._trainer.state
        best = state.best_model_checkpoint
        if Peers.of_default_group().broadcast(best is not None and not os.path.isdir(best)):
            report("notice", text=f"the best checkpoint, {best}, is gone, so the weights stay those of the last step.")
            state.best_model_checkpoint = None

    def _replacement(self, given: Any) -> tuple[bool, str | None]:
        if not given or distributed.rank() != 0 or not self._marks.is_dir():
            return False, None
        output = Path(self._trainer.args.output_dir)
        found = [each for each in output.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", each.name)]
        found.sort(key=lambda each: int(each.name.partition("-")[2]))
        whole = [each for each in found if self._is_whole(each)]
        if given is True:
            named = found[-1] if found else None
        else:
            named = Path(given) if Path(given).parent.resolve() == output.resolve() else None
        if named is None or (named.is_dir() and self._is_whole(named)):
            return False, None
        instead = f"Trainer loads {whole[-1]} instead" if whole else "Trainer does not load it"
        report("notice", text=f"an earlier attempt has deleted {named} or left it unfinished, so {instead}.")
        return True, str(whole[-1]) if whole else None

    def _is_whole(self, checkpoint: Path) -> bool:
        # Rank 0 writes this file last, and may not have begun when another rank has made the folder.
        is_written = (checkpoint / "trainer_state.json").exists() and not any(self._marks.glob(f"{checkpoint.name}.*"))
        known = [Path(line) for mark in self._marks.glob("*.0") for line in mark.read_text().splitlines()]
        own = [each for each in known if each.parts[:1] == (checkpoint.name,)]
        return is_written and all((checkpoint.parent / each).exists() for each in own)

    def _files(self) -> list[Path]:
        """Return those of the checkpoints before this step's, as paths inside the output folder."""
        output, newest = Path(self._trainer.args.output_dir), f"checkpoint-{self._trainer.state.global_step}"
        return [each.relative_to(output) for each in output.glob("checkpoint-*/*") if each.parent.name != newest]
