"""`RankMonitorClient`: heartbeats and sections, with the methods of nvidia-resiliency-ext's client."""

import atexit
import enum
import logging
import os
import socket
import sys
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ft_worker.monitor import nvrx_relay, timeouts
from ft_worker.monitor.config import FaultToleranceConfig
from ft_worker.monitor.heartbeat import HeartbeatWriter
from ft_worker.monitor.nvrx_relay import NvrxRelay
from ft_worker.monitor.timeouts import Gaps, HeartbeatTimeouts, SectionTimeouts
from ft_worker.protocol import client
from ft_worker.protocol.messages import MonitorSettings
from ft_worker.protocol.slot import Slot

_NOT_SEEN = -1.0
_NO_LIMITS: MonitorSettings = {
    "initial_rank_heartbeat_timeout": None,
    "rank_heartbeat_timeout": None,
    "rank_section_timeouts": {},
    "rank_out_of_section_timeout": None,
    "safety_factor": 5.0,
    "num_warmup_iterations": 0,
    "given": {},
}


class RankMonitorClientError(Exception):
    """The client was used out of order, or cannot do what was asked."""


class WorkloadAction(enum.Enum):
    Continue = 0
    ExcludeThisNode = 1
    ShutdownWorkload = 2


@dataclass
class WorkloadControlRequest:
    """What the launcher should do with this node or the job, and why."""

    action: WorkloadAction
    description: str = "no reason given"


@dataclass
class RankInfo:
    global_rank: int
    local_rank: int
    host: str
    pid: int

    @property
    def rank(self) -> int:
        return self.global_rank

    @staticmethod
    def get_for_current_rank() -> "RankInfo":
        dist = sys.modules.get("torch.distributed")
        rank = dist.get_rank() if dist and dist.is_available() and dist.is_initialized() else os.environ.get("RANK", 0)
        return RankInfo(int(rank), int(os.environ.get("LOCAL_RANK", -1)), socket.gethostname(), os.getpid())


class TimeoutsCalc:
    """What a client has timed so far, under the names of NVIDIA's `timeouts_calc`."""

    def __init__(self, gaps: Gaps, sections: Collection[str], safety_factor: float) -> None:
        self.safety_factor = safety_factor
        self._gaps, self._sections = gaps, list(sections)

    @property
    def initial_max_time(self) -> float:
        return self._gaps.initial or _NOT_SEEN

    @property
    def subsequent_max_time(self) -> float:
        return self._gaps.subsequent or _NOT_SEEN

    @property
    def out_of_section_max_time(self) -> float:
        return self._gaps.out_of_section or _NOT_SEEN

    @property
    def section_to_max_time(self) -> dict[str, float]:
        return dict.fromkeys(self._sections, _NOT_SEEN) | self._gaps.sections

    def synchronize_all(self) -> None:
        """Take on the longest gaps of any rank. All ranks must call it."""
        from ft_worker.distributed import Peers  # imported late, since heartbeats need no torch

        def longest(by_rank: list[dict[str, Any]]) -> dict[str, Any]:
            for theirs in by_rank[1:]:
                self._gaps.merge(Gaps(**theirs))
            return vars(self._gaps)

        peers = Peers.of_default_group()
        self._gaps.merge(Gaps(**peers.decide(vars(self._gaps), longest)))
        peers.leave()

    def can_get_hb_timeouts(self) -> bool:
        return timeouts.heartbeat_timeouts(self._gaps, self.safety_factor, HeartbeatTimeouts()) is not None

    can_get_timeouts = can_get_hb_timeouts

    def can_get_section_timeouts(
        self, selected_sections: Collection[str] | None = None, calc_out_of_section: bool = True
    ) -> bool:
        names = self._sections if selected_sections is None else selected_sections
        return bool(timeouts.section_timeouts(self._gaps, 1, SectionTimeouts(), names, calc_out_of_section))


class RankMonitorClient:
    """Tells the launcher that this rank is alive, so that it can restart the job when a timeout passes.

    Timeouts come from the launcher's `--ft-*` settings, unless they have been calculated or loaded. While any rank is
    in a section that has a timeout, that timeout stands in for the heartbeat timeouts. Under NVIDIA's launcher,
    its settings apply and its monitor watches. Elsewhere every method works, but nobody watches.
    """

    CURRENT_TIMEOUTS_STATE_KEY = "current_timeouts"

    def __init__(self) -> None:
        self.cfg = self._config_from(_NO_LIMITS)
        self.timeouts_calc: TimeoutsCalc | None = None
        self.rank_info: RankInfo | None = None
        self.hb_timeouts = HeartbeatTimeouts()
        self.section_timeouts = SectionTimeouts()
        self.loaded_hb_timeouts: HeartbeatTimeouts | None = None
        self.loaded_section_timeouts: SectionTimeouts | None = None
        self.logger = logging.getLogger("RankMonitorClient")
        # NVIDIA's client has these too. It never sets the first two, and we have no connections to put in the others.
        self.iter_idx = 0
        self.chkpt_manager = self.rank_monitor_socket = self.launcher_connector = None
        self._attached: HeartbeatWriter | None = None

    @property
    def timeouts(self) -> HeartbeatTimeouts:
        """The name of `hb_timeouts` in NVIDIA's release 0.2."""
        return self.hb_timeouts

    @property
    def loaded_timeouts(self) -> HeartbeatTimeouts | None:
        return self.loaded_hb_timeouts

    @property
    def is_initialized(self) -> bool:
        return self._attached is not None

    @property
    def heartbeat_writer(self) -> HeartbeatWriter:
        """For `Run` and the adapters, which also count steps. It is no part of NVIDIA's interface."""
        if self._attached is None:
            raise RankMonitorClientError("RankMonitorClient is not initialized: call init_workload_monitoring() first")
        return self._attached

    def init_workload_monitoring(self, num_warmup_iters: int | None = None) -> None:
        """Start being watched. The first-heartbeat and out-of-section timeouts count from here.

        For the first `num_warmup_iters` openings of the section "step", it has the timeout of the section "warmup", if
        any, and the out-of-section timeout does not apply. The default is the setting `num_warmup_iterations`.
        """
        if self.is_initialized:
            raise RankMonitorClientError("RankMonitorClient is already initialized")
        self._attached = self._attach()
        self.rank_info, cfg = RankInfo.get_for_current_rank(), self.cfg
        self._warmup_left = cfg.num_warmup_iterations if num_warmup_iters is None else num_warmup_iters
        self.timeouts_calc = TimeoutsCalc(self._attached.gaps, cfg.rank_section_timeouts, cfg.safety_factor)
        self.hb_timeouts = HeartbeatTimeouts(cfg.initial_rank_heartbeat_timeout, cfg.rank_heartbeat_timeout)
        self.section_timeouts = SectionTimeouts(dict(cfg.rank_section_timeouts), cfg.rank_out_of_section_timeout)
        self._use_loaded_timeouts()
        # Python can take longer to shut down than a heartbeat is allowed to.
        atexit.register(self.shutdown_workload_monitoring)

    def _attach(self) -> HeartbeatWriter:
        if not client.is_supervised():
            if connection := nvrx_relay.connect():
                self.cfg = FaultToleranceConfig.from_kwargs(**{"num_warmup_iterations": 0} | vars(connection.cfg))
                return NvrxRelay(connection)
            self.logger.info("Not started by ft_launcher: nothing watches the heartbeats.")
            return HeartbeatWriter(Slot())
        try:
            settings, (fd,) = client.request({"kind": "attach"})
        except OSError as error:
            raise RankMonitorClientError(f"cannot reach the launcher: {error}") from error
        self.cfg = self._config_from(settings)
        try:
            return HeartbeatWriter(Slot(fd))
        finally:
            os.close(fd)

    def _config_from(self, settings: MonitorSettings) -> FaultToleranceConfig:
        return FaultToleranceConfig.from_kwargs(True, **{**settings["given"], **settings})

    def shutdown_workload_monitoring(self) -> None:
        """Stop being watched. Does nothing if the client is not initialized."""
        # A forked child shares the slot, and must not end the watch on its parent.
        if self._attached is not None and self.rank_info and self.rank_info.pid == os.getpid():
            self._attached.detach()
        self._attached = None
        atexit.unregister(self.shutdown_workload_monitoring)

    def send_heartbeat(self) -> None:
        """Note that this rank is alive. It is one write to shared memory, and never blocks."""
        (self._attached or self.heartbeat_writer).beat()

    def start_section(self, section: str) -> None:
        """Open a section. Sections may nest and overlap, but one name is open once at a time."""
        limit = self.section_limit("warmup" if section == "step" and self._warmup_left else section)
        try:
            self.heartbeat_writer.open(section, limit)
        except ValueError as error:
            raise RankMonitorClientError(str(error)) from None

    def end_section(self, section: str) -> None:
        try:
            self.heartbeat_writer.close(section)
        except ValueError as error:
            raise RankMonitorClientError(str(error)) from None
        if section == "step" and self._warmup_left:
            self._warmup_left -= 1
            self._enforce_timeouts()

    def end_all_sections(self) -> None:
        for section in list(self.heartbeat_writer.open_sections):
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
        self._enforce_timeouts()
        return True

    def calculate_and_set_timeouts(self, skip_if_not_ready: bool = False) -> bool:
        """The name of `calculate_and_set_hb_timeouts` in NVIDIA's release 0.2."""
        return self.calculate_and_set_hb_timeouts(skip_if_not_ready)

    def calculate_and_set_section_timeouts(
        self,
        selected_sections: Collection[str] | None = None,
        calc_out_of_section: bool = True,
        skip_if_not_ready: bool = False,
    ) -> bool:
        """As `calculate_and_set_hb_timeouts`, for sections: by default, all that the settings name."""
        self.heartbeat_writer.note_time_outside(time.monotonic())
        names = list(self.section_timeouts.section if selected_sections is None else selected_sections)
        gaps = self._gaps_of_all_ranks()
        new = timeouts.section_timeouts(gaps, self.cfg.safety_factor, self.section_timeouts, names, calc_out_of_section)
        if new is None:
            untimed = ", ".join(repr(name) for name in names if not gaps.sections.get(name))
            return self._not_ready(skip_if_not_ready, f"no rank has finished {untimed or 'a time out of section'}")
        self.section_timeouts = new
        self._enforce_timeouts()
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
        self._use_loaded_timeouts()

    def send_workload_control_request(self, req: WorkloadControlRequest) -> None:
        """Have this node drained, or the job ended at its next fault. A job of one node takes both for the latter."""
        action, description = req.action.name, str(req.description)[:500]  # by name, since it may be NVIDIA's class
        if isinstance(self._attached, NvrxRelay):
            self._attached.connection.request(action, description)
        elif action == WorkloadAction.ExcludeThisNode.name:
            client.send({"kind": "exclude_node", "reason": f"{action} ({description})"})
        elif action != WorkloadAction.Continue.name:
            client.send({"kind": "no_restart", "reason": f"{action} ({description})"})

    def _use_loaded_timeouts(self) -> None:
        if self.loaded_hb_timeouts and self.loaded_hb_timeouts.were_calculated:
            self.hb_timeouts = self.loaded_hb_timeouts
        if self.loaded_section_timeouts:
            self.section_timeouts = timeouts.with_calculated(self.section_timeouts, self.loaded_section_timeouts)
        if self.is_initialized:
            self._enforce_timeouts()

    def _enforce_timeouts(self) -> None:
        heartbeat, sections = self.hb_timeouts, self.section_timeouts
        outside = timeouts.enforced(sections.out_of_section, sections.is_out_of_section_calculated)
        initial = timeouts.enforced(heartbeat.initial, heartbeat.were_calculated)
        subsequent = timeouts.enforced(heartbeat.subsequent, heartbeat.were_calculated)
        self.heartbeat_writer.set_limits(initial, subsequent, None if self._warmup_left else outside)
        if isinstance(self._attached, NvrxRelay):
            limits = {name: self.section_limit(name) for name in sections.section}
            self._attached.set_calculated(
                replace(heartbeat, initial=initial, subsequent=subsequent),
                replace(sections, section=limits, out_of_section=outside),
            )

    def section_limit(self, name: str) -> float | None:
        """Return the timeout that the launcher enforces for this section, if any."""
        sections = self.section_timeouts
        return timeouts.enforced(sections.section.get(name), name in sections.calculated_sections)

    def _gaps_of_all_ranks(self) -> Gaps:
        gaps = self.heartbeat_writer.gaps
        assert self.timeouts_calc is not None
        self.timeouts_calc.synchronize_all()
        return gaps

    @staticmethod
    def _not_ready(skip: bool, reason: str) -> bool:
        if skip:
            return False
        raise RankMonitorClientError(f"cannot calculate timeouts yet: {reason}")


class AdapterClient(RankMonitorClient):
    """Watches a script that has not asked for it. Unlike a script's own client, it does not imply that it resumes."""

    def _attach(self) -> HeartbeatWriter:
        writer = super()._attach()
        writer.mark_as_from_adapter()
        return writer
