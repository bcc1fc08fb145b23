"""What the launcher knows of one rank of one attempt."""

import time
from dataclasses import dataclass, field

from ft_supervisor.policy.attribution import Evidence, RankError
from ft_supervisor.policy.hangs import MonitoredRank
from ft_supervisor.policy.restarts import Resumability
from ft_supervisor.policy.samples import StackSample
from ft_supervisor.policy.stalls import RankSymptoms
from ft_supervisor.processes import linux
from ft_supervisor.ranks.probe_client import ProbeClient
from ft_worker.protocol import exit_codes
from ft_worker.protocol.slot import Cell, Reading, Slot, StepTimings

_MAX_SLOTS = 16


@dataclass(eq=False)
class Rank:
    number: int
    pid: int
    status: int | None = None  # its exit code, or minus its signal
    error: RankError | None = None
    has_stop_signal: bool = False  # `Run` has received a stop signal, and needs all ranks to act on it
    ended_at: float | None = None
    stopped_since: float | None = None
    slept_at: float | None = None  # when it was last found in `time.sleep`
    probe: ProbeClient | None = None
    stack_sample: StackSample | None = None  # None if it did not answer the last request for one
    process_group: str = ""  # the name of the one that it has joined
    parent: "Rank | None" = None  # for a rank that the script has spawned
    children: list["Rank"] = field(default_factory=list)
    _slots: list[Slot] = field(default_factory=list)
    _raised_at: float | None = None

    @property
    def is_alive(self) -> bool:
        return self.status is None

    @property
    def is_host(self) -> bool:
        """It has spawned ranks, and is not one of their group."""
        return bool(self.children) and not self.process_group

    @property
    def peers(self) -> list["Rank"]:
        """The others of a group that the script has spawned."""
        head, group = self.parent or self, self.process_group
        return [each for each in (head, *head.children) if each is not self and group and each.process_group == group]

    @property
    def step(self) -> int | None:
        """The finished steps of its latest Run."""
        return next((each.step for each in reversed(self.readings()) if each.step is not None), None)

    @property
    def is_in_run(self) -> bool:
        """Whether it trains under `Run`, where ranks stop only together. A blocked one may not report a signal."""
        return self.has_stop_signal or any(each.attached_at and each.step is not None for each in self.readings())

    @property
    def is_exiting(self) -> bool:
        """Its main thread has ended on an exception of its own, and exit handlers or other threads still run."""
        return self.is_alive and self._raised_at is not None and not (self.error and self.error.is_caused_by_a_peer)

    @property
    def is_managed(self) -> bool:
        """It is under `Run` or an adapter, or has just failed there."""
        return any((each.attached_at or self.error) and not each.is_scripts_own for each in self.readings())

    def resumability(self) -> Resumability:
        """Say whether a restart would resume. A script that sends heartbeats itself was written to be restarted."""
        readings = [each for each in self.readings() if each.outside_since]
        if any(each.is_scripts_own for each in readings):
            return Resumability.YES
        if not readings:
            return Resumability.UNKNOWN
        if (last := readings[-1]).cannot_resume:
            return Resumability.INCOMPLETE
        if last.step is None:
            return Resumability.NO
        if last.attached_at:
            return Resumability.YES
        # An optimizer step after its last Run has ended is in no saved state.
        latest = self.probe.timings.since(max(self.probe.timings.count - 1, 0))[1] if self.probe else []
        return Resumability.NO if latest and latest[-1].at > last.excused_until else Resumability.EARLIER

    def attach(self, new: Slot) -> None:
        """Read the slot of a client that has just started."""
        if len(self._slots) >= _MAX_SLOTS:
            self._slots.remove(min(self._slots, key=lambda each: each.read().attached_at is not None))
        self._slots.append(new)
        self.error = None  # the script has caught it, and goes on

    def note_error(self, error: RankError, is_uncaught: bool) -> None:
        """Keep the first report of one failure: `Run`'s says more than the interpreter's, or than a `sys.exit`."""
        if self.error is None or error.type not in ("SystemExit", self.error.type):
            self.error = error
        if is_uncaught and error.exit_code not in (exit_codes.STOPPED, exit_codes.INTERRUPTED):
            self._raised_at = self._raised_at or time.monotonic()

    def readings(self) -> list[Reading]:
        return [each.read() for each in self._slots]

    def run_step_timings(self) -> StepTimings | None:
        """Return those of the latest client that counts steps."""
        return next((each.timings for each in reversed(self._slots) if each.count(Cell.STEPS)), None)

    def read_timers(self, now: float) -> MonitoredRank:
        """Return its heartbeats and sections, and note whether it is stopped."""
        is_stopped = linux.state_of(self.pid).is_stopped
        self.stopped_since = (self.stopped_since or now) if is_stopped else None
        return MonitoredRank(self.number, self.readings(), self.stopped_since)

    def symptoms(self) -> RankSymptoms | None:
        """Return None for a rank that has ended, unless it has failed and its peers may wait for it."""
        if self.is_alive:
            return RankSymptoms(self.number, self.stopped_since, self._raised_at)
        is_awaited = self.parent and any(each.is_alive for each in self.peers)
        return RankSymptoms(self.number, deserted_at=self.ended_at) if self.status and is_awaited else None

    def progress_marker(self) -> tuple[object, ...]:
        """Return what changes whenever the rank makes a step, sends a heartbeat, or opens or closes a section."""
        readings = [
            (each.last_heartbeat, each.outside_since, each.excused_until, each.sections) for each in self.readings()
        ]
        return self.probe.steps if self.probe else 0, readings

    def evidence(self, node: str) -> Evidence:
        state = linux.state_of(self.pid) if self.is_alive else linux.ProcessState()
        status = state.dying_status if self.is_alive else self.status
        return Evidence(
            self.number,
            self.pid,
            status,
            None if status == 0 else self.error,
            is_stopped=state.is_stopped,
            step=self.step,
            is_attached=any(each.attached_at is not None for each in self.readings()),
            stack_sample=self.stack_sample,
            optimizer_steps=self.probe.steps if self.probe else None,
            is_spawned=self.parent is not None,
            is_host=self.is_host,
            ended_at=self.ended_at or (None if status is None else time.monotonic()),
            node=node,
        )

    def has_progressed(self) -> bool | None:
        """Return None for a rank that has no way to show it."""
        readings = self.readings()
        if any(each.last_heartbeat for each in readings):
            return True
        return False if any(each.shows_progress for each in readings) else None
