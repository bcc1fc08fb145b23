"""Writes one checkpoint at a time on a side thread, while training goes on."""

import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from ft_worker.checkpoint import writer
from ft_worker.checkpoint.checkpoints import Checkpoints
from ft_worker.checkpoint.finite import NonFinite
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.checkpoint.writer import SaveFailed
from ft_worker.memory.image import Image
from ft_worker.memory.site import Site
from ft_worker.protocol.reports import report
from ft_worker.training import divergence


class Background:
    def __init__(self, checkpoints: Checkpoints, site: Site) -> None:
        self._peers, self._checkpoints, self._site = checkpoints.peers.for_another_thread("writer"), checkpoints, site
        self._thread: threading.Thread | None = None
        self._outcome: Path | BaseException | None = None

    def start(self, read: Callable[[], Image], when_done: Callable[[bool], None]) -> None:
        """All ranks call it, once `wait` has returned."""

        def work() -> None:
            began = time.monotonic()
            try:
                image, site = read(), self._site
                if site.count > 1:
                    image.keep_replicas(lambda key: zlib.crc32(ascii(key).encode()) % site.count == site.number)
                self._outcome = path = self._write(image)
                if self._peers.rank == 0:
                    report("saved", step=image.progress["step"], path=str(path), seconds=time.monotonic() - began)
            except BaseException as error:
                self._outcome = error
                if isinstance(error, SaveFailed) and self._peers.rank == 0:
                    report("warning", text=f"{error}.")
            finally:
                when_done(isinstance(self._outcome, Path))

        self._outcome = None
        # A daemon, because it waits for the other ranks, of which one may be dead.
        self._thread = threading.Thread(target=work, name="ft-writer", daemon=True)
        self._thread.start()

    def wait(self) -> Path | SaveFailed | None:
        """Return how the last write ended, which is the same on all ranks."""
        self.is_idle(None)
        if isinstance(self._outcome, BaseException) and not isinstance(self._outcome, SaveFailed):
            raise self._outcome
        return self._outcome

    def raise_if_diverged(self) -> None:
        """It does not wait, and is quick enough for every step."""
        if isinstance(self._outcome, (FloatingPointError, CheckpointError)):
            self.wait()

    def is_idle(self, timeout: float | None) -> bool:
        if self._thread is not None:
            self._thread.join(timeout)
        return self._thread is None or not self._thread.is_alive()

    def _write(self, image: Image) -> Path:
        try:
            return writer.write(self._peers, self._checkpoints.root, image, self._checkpoints.confirm)
        except NonFinite as flaw:
            attempt, step = image.notes["attempt"], image.progress["step"]
            raise divergence.error_for(self._peers, self._site, attempt, step, str(flaw)) from None
