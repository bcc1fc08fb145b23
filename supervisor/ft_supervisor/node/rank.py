"""What the launcher knows of one rank of one attempt."""

import os
from dataclasses import dataclass, field

from ft_supervisor.policy.blame import Error, Evidence
from ft_supervisor.policy.hangs import Watched
from ft_supervisor.processes import linux
from ft_worker.protocol import slot
from ft_worker.protocol.slot import Reading, Slot

_MOST_SLOTS = 16


@dataclass
class Rank:
    number: int
    pid: int
    status: int | None = None  # its exit code, or minus its signal
    error: Error | None = None
    agrees_on_stop: bool = False  # `Run` has taken a stop signal, and needs all ranks to act on it
    _slots: list[Slot] = field(default_factory=list)
    _stopped_since: float | None = None

    @property
    def is_alive(self) -> bool:
        return self.status is None

    @property
    def is_in_run(self) -> bool:
        """It then stops with all ranks or not at all. It may be too deep in a wait for them to say so."""
        return self.agrees_on_stop or any(each.attached_at and each.step is not None for each in self.readings())

    def attach(self) -> int:
        """Return the descriptor of a new slot, which the caller closes."""
        fd = slot.create_memory()
        if len(self._slots) >= _MOST_SLOTS:
            self._slots.remove(min(self._slots, key=lambda each: each.read().attached_at is not None))
        try:
            self._slots.append(Slot(fd))
        except OSError:
            os.close(fd)
            raise
        self.error = None  # the script has caught it, and goes on
        return fd

    def note_error(self, error: Error) -> None:
        """Keep the first report of one failure: `Run`'s says more than the interpreter's, or than a `sys.exit`."""
        if self.error is None or error.type not in ("SystemExit", self.error.type):
            self.error = error

    def readings(self) -> list[Reading]:
        return [each.read() for each in self._slots]

    def watched(self, now: float) -> Watched:
        is_stopped = linux.state_of(self.pid).is_stopped
        self._stopped_since = (self._stopped_since or now) if is_stopped else None
        return Watched(self.number, self.readings(), self._stopped_since)

    def evidence(self) -> Evidence:
        readings, state = self.readings(), linux.state_of(self.pid) if self.is_alive else linux.ProcessState()
        status = state.dying_status if self.is_alive else self.status
        return Evidence(
            self.number,
            self.pid,
            status,
            None if status == 0 else self.error,
            is_stopped=state.is_stopped,
            step=next((each.step for each in reversed(readings) if each.step is not None), None),
            is_attached=any(each.attached_at is not None for each in readings),
        )

    def has_progressed(self) -> bool | None:
        """None for a rank that has no way to show it."""
        readings = self.readings()
        if any(each.last_heartbeat for each in readings):
            return True
        return False if any(each.shows_progress for each in readings) else None
