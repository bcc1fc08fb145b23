"""`RankMonitorClient`: heartbeats and sections, with the methods of nvidia-resiliency-ext's client."""

import atexit
import enum
import logging
import os
import socket
import sys
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ft_worker.monitor import timeouts
from ft_worker.monitor.pulse import Pulse
from ft_worker.monitor.timeouts import Gaps, HeartbeatTimeouts, MonitorSettings, SectionTimeouts
from ft_worker.protocol import link
from ft_worker.protocol.slot import Slot


class RankMonitorClientError(Exception):
    """The client was used out of order, or cannot do what was asked."""


class WorkloadAction(enum.Enum):
    Continue = 0
    ExcludeThisNode = 1
    ShutdownWorkload = 2


@dataclass
class WorkloadControlRequest:
    """What the launcher should do after the next fault, and why."""

    action: WorkloadAction
    description: str


@dataclass
class RankInfo:
    global_rank: int
    local_rank: int
    host: str
    pid: int


class RankMonitorClient:
    """Tells the launcher that this rank is alive, so that it can restart the job when a timeout passes.

    Timeouts come from the launcher's `--ft-*` settings, unless they have been calculated or loaded. While any rank is
    in a section that has a timeout, that timeout stands in for the heartbeat timeouts. Outside `ft_launcher` every
    method works, but nobody watches.
    """

    CURRENT_TIMEOUTS_STATE_KEY = "current_timeouts"

    def __init__(self) -> None:
        self.cfg = MonitorSettings()
        self.rank_info: RankInfo | None = None
        self.hb_timeouts = HeartbeatTimeouts()
        self.section_timeouts = SectionTimeouts()
        self.loaded_hb_timeouts: HeartbeatTimeouts | None = None
        self.loaded_section_timeouts: SectionTimeouts | None = None
        self.logger = logging.getLogger("RankMonitorClient")
        self._attached: Pulse | None = None

    @property
    def is_initialized(self) -> bool:
        return self._attached is not None

    @property
    def _pulse(self) -> Pulse:
        if self._attached is None:
            raise RankMonitorClientError("RankMonitorClient is not initialized: call init_workload_monitoring() first")
        return self._attached

    def init_workload_monitoring(self, num_warmup_iters: int | None = None) -> None:
        """Start being watched. The first-heartbeat and out-of-section timeouts count from here.

        For the first `num_warmup_iters` openings of the section "step", neither its timeout nor the out-of-section
        timeout applies.
        """
        if self.is_initialized:
            raise RankMonitorClientError("RankMonitorClient is already initialized")
        self._attached = Pulse(self._attach())
        self._warmup_left = num_warmup_iters or 0
        local_rank = int(os.environ.get("LOCAL_RANK", -1))
        self.rank_info = RankInfo(_global_rank(), local_rank, socket.gethostname(), os.getpid())
        cfg = self.cfg
        self.hb_timeouts = HeartbeatTimeouts(cfg.initial_rank_heartbeat_timeout, cfg.rank_heartbeat_timeout)
        self.section_timeouts = SectionTimeouts(dict(cfg.rank_section_timeouts), cfg.rank_out_of_section_timeout)
        self._adopt_loaded()
        # Python can take longer to shut down than a heartbeat is allowed to.
        atexit.register(self.shutdown_workload_monitoring)

    def _attach(self) -> Slot:
        if not link.is_supervised():
            self.logger.info("Not started by ft_launcher: nothing watches the heartbeats.")
            return Slot()
        try:
            answer, (fd,) = link.ask("attach")
        except OSError as error:
            raise RankMonitorClientError(f"cannot reach the launcher: {error}") from error
        self.cfg = MonitorSettings(**answer["settings"])
        try:
            return Slot(fd)
        finally:
            os.close(fd)

    def shutdown_workload_monitoring(self) -> None:
        """Stop being watched. Does nothing if the client is not initialized."""
        # A forked child shares the slot, and must not end the watch on its parent.
        if self._attached is not None and self.rank_info and self.rank_info.pid == os.getpid():
            self._attached.detach()
        self._attached = None
        atexit.unregister(self.shutdown_workload_monitoring)

    def send_heartbeat(self) -> None:
        """Note that this rank is alive. It is one write to shared memory, and never blocks."""
        (self._attached or self._pulse).beat()

    def start_section(self, section: str) -> None:
        """Open a section. Sections may nest and overlap, but one name is open once at a time."""
        limit = None if section == "step" and self._warmup_left else self._section_limit(section)
        try:
            self._pulse.open(section, limit)
        except ValueError as error:
            raise RankMonitorClientError(str(error)) from None

    def end_section(self, section: str) -> None:
        try:
            self._pulse.close(section)
        except ValueError as error:
            raise RankMonitorClientError(str(error)) from None
        if section == "step" and self._warmup_left:
            self._warmup_left -= 1
            self._apply()

    def end_all_sections(self) -> None:
        for section in list(self._pulse.open_sections):
            self.end_section(section)

    def calculate_and_set_hb_timeouts(self, skip_if_not_ready: bool = False) -> bool:
        """Set the heartbeat timeouts to the longest gap on any rank times the safety factor. All ranks must call it.

        A timeout that was calculated before is averaged with the new one. Before two heartbeats, this returns
        False if `skip_if_not_ready`, and otherwise raises.
        """
        new = timeouts.heartbeat_timeouts(self._gaps_of_all_ranks(), self.cfg.safety_factor, self.hb_timeouts)
        if new is None:
            return self._not_ready(skip_if_not_ready, "fewer than two heartbeats have been sent")
        self.hb_timeouts = new
        self._apply()
        return True

    def calculate_and_set_section_timeouts(
        self,
        selected_sections: Collection[str] | None = None,
        calc_out_of_section: bool = True,
        skip_if_not_ready: bool = False,
    ) -> bool:
        """As `calculate_and_set_hb_timeouts`, for sections: by default, all that the settings name."""
        self._pulse.note_time_outside(time.monotonic())
        names = list(self.section_timeouts.section if selected_sections is None else selected_sections)
        gaps = self._gaps_of_all_ranks()
        new = timeouts.section_timeouts(gaps, self.cfg.safety_factor, self.section_timeouts, names, calc_out_of_section)
        if new is None:
            untimed = ", ".join(repr(name) for name in names if not gaps.sections.get(name))
            return self._not_ready(skip_if_not_ready, f"no rank has finished {untimed or 'a time out of section'}")
        self.section_timeouts = new
        self._apply()
        return True

    def state_dict(self) -> dict[str, Any]:
        """Return the calculated timeouts. They are the same on all ranks, and can be written as JSON."""
        return {self.CURRENT_TIMEOUTS_STATE_KEY: timeouts.to_state(self.hb_timeouts, self.section_timeouts)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over calculated timeouts, before or after `init_workload_monitoring`."""
        try:
            loaded = timeouts.from_state(state.get(self.CURRENT_TIMEOUTS_STATE_KEY) or {})
        except (AttributeError, TypeError, ValueError) as error:
            raise RankMonitorClientError(f"this is not the state of a RankMonitorClient: {error}") from error
        self.loaded_hb_timeouts, self.loaded_section_timeouts = loaded
        self._adopt_loaded()

    def send_workload_control_request(self, req: WorkloadControlRequest) -> None:
        """Ask the launcher not to restart after the next fault. On one node, excluding it ends the job too."""
        if req.action is not WorkloadAction.Continue:
            link.tell("no_restart", reason=f"{req.action.name} ({req.description[:500]})")

    def _adopt_loaded(self) -> None:
        if self.loaded_hb_timeouts and self.loaded_hb_timeouts.were_calculated:
            self.hb_timeouts = self.loaded_hb_timeouts
        if self.loaded_section_timeouts:
            self.section_timeouts = timeouts.with_calculated(self.section_timeouts, self.loaded_section_timeouts)
        if self.is_initialized:
            self._apply()

    def _apply(self) -> None:
        heartbeat, sections = self.hb_timeouts, self.section_timeouts
        outside = timeouts.enforced(sections.out_of_section, sections.is_out_of_section_calculated)
        self._pulse.set_limits(
            timeouts.enforced(heartbeat.initial, heartbeat.were_calculated),
            timeouts.enforced(heartbeat.subsequent, heartbeat.were_calculated),
            None if self._warmup_left else outside,
        )

    def _section_limit(self, name: str) -> float | None:
        sections = self.section_timeouts
        return timeouts.enforced(sections.section.get(name), name in sections.calculated_sections)

    def _gaps_of_all_ranks(self) -> Gaps:
        gaps = self._pulse.gaps
        from ft_worker.peers import Peers  # only now: heartbeats need no torch

        peers = Peers.of_default_group()
        everyone = peers.decide(vars(gaps), list)
        peers.leave()
        for theirs in everyone:
            gaps.widen(Gaps(**theirs))
        return gaps

    @staticmethod
    def _not_ready(skip: bool, reason: str) -> bool:
        if skip:
            return False
        raise RankMonitorClientError(f"cannot calculate timeouts yet: {reason}")


def _global_rank() -> int:
    dist = sys.modules.get("torch.distributed")
    return int(dist.get_rank() if dist and dist.is_available() and dist.is_initialized() else os.environ.get("RANK", 0))
