"""`TimeoutsCalc`: what a client has timed so far, under the names of NVIDIA's `timeouts_calc`."""

from collections.abc import Collection

from ft_worker.monitor import timeouts
from ft_worker.monitor.timeouts import Gaps, HeartbeatTimeouts, SectionTimeouts

_NOT_SEEN = -1.0


class TimeoutsCalc:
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
        from ft_worker.peers import Peers  # only now: heartbeats need no torch

        peers = Peers.of_default_group()
        everyone = peers.decide(vars(self._gaps), list)
        peers.leave()
        for theirs in everyone:
            self._gaps.widen(Gaps(**theirs))

    def can_get_hb_timeouts(self) -> bool:
        return timeouts.heartbeat_timeouts(self._gaps, self.safety_factor, HeartbeatTimeouts()) is not None

    can_get_timeouts = can_get_hb_timeouts

    def can_get_section_timeouts(
        self, selected_sections: Collection[str] | None = None, calc_out_of_section: bool = True
    ) -> bool:
        names = self._sections if selected_sections is None else selected_sections
        return bool(timeouts.section_timeouts(self._gaps, 1, SectionTimeouts(), names, calc_out_of_section))
