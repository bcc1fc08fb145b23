"""Before the launcher exits, puts state that is in memory only on disk."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ft_supervisor.events.log import EventLog
from ft_supervisor.processes.loop import Loop


def flush(
    unsaved: Mapping[Path, list[list[int]]], loop: Loop, log: EventLog, is_out_of_time: Callable[[], bool]
) -> Iterator[int]:
    """Yield the steps that were saved. A thread writes, so that signals are heard and a hung disk can be left."""
    for folder, files in unsaved.items():
        began, outcome = time.monotonic(), list[tuple[int, Path] | Exception]()
        thread = threading.Thread(target=_write, args=[folder, files, outcome], daemon=True)
        if not is_out_of_time():
            thread.start()
        while thread.is_alive() and not is_out_of_time():
            loop.until(lambda: False, 0.01)
        if thread.is_alive() or thread.ident is None:
            log.emit("warning", text=f"there was no time to save the newest state in {folder}.")
            return
        for each in outcome:
            if isinstance(each, Exception):
                log.emit("warning", text=f"the newest state is lost: {each}.")
            else:
                log.emit(
                    "saved", step=each[0], path=str(each[1]), seconds=time.monotonic() - began, is_from_launcher=True
                )
                yield each[0]


def _write(folder: Path, files: list[list[int]], outcome: list[tuple[int, Path] | Exception]) -> None:
    try:
        from ft_worker.memory.flush import flush  # only now, since it brings in DCP

        outcome += flush(folder, files)
    except Exception as error:
        outcome.append(error)
