"""Timeouts: set by the user, or calculated from the longest gaps seen. No clock and no I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

# A loop of 1 ms steps calculates a limit of 5 ms, which one garbage collection would exceed.
SHORTEST_CALCULATED_LIMIT = 1.0


@dataclass
class HeartbeatTimeouts:
    """Seconds allowed until the first heartbeat, and between later ones. None is no limit."""

    initial: float | None = None
    subsequent: float | None = None
    were_calculated: bool = False

    @property
    def are_valid(self) -> bool:
        return self.initial is not None and self.subsequent is not None


@dataclass
class SectionTimeouts:
    """Seconds allowed in each section, and outside all of them. None is no limit."""

    section: dict[str, float | None] = field(default_factory=dict)
    out_of_section: float | None = None
    calculated_sections: set[str] = field(default_factory=set)
    is_out_of_section_calculated: bool = False

    @property
    def were_calculated(self) -> bool:
        return self.is_out_of_section_calculated and self.calculated_sections == set(self.section)

    @property
    def are_valid(self) -> bool:
        return self.out_of_section is not None and None not in self.section.values()


@dataclass
class Gaps:
    """The longest times seen so far. Zero means none was seen."""

    initial: float = 0.0
    subsequent: float = 0.0
    out_of_section: float = 0.0
    sections: dict[str, float] = field(default_factory=dict)

    def merge(self, other: "Gaps") -> None:
        self.initial = max(self.initial, other.initial)
        self.subsequent = max(self.subsequent, other.subsequent)
        self.out_of_section = max(self.out_of_section, other.out_of_section)
        for name, gap in other.sections.items():
            self.sections[name] = max(self.sections.get(name, 0.0), gap)


def enforced(limit: float | None, calculated: bool) -> float | None:
    """Return the limit that the launcher applies for this timeout."""
    return max(limit, SHORTEST_CALCULATED_LIMIT) if calculated and limit is not None else limit


def heartbeat_timeouts(gaps: Gaps, factor: float, current: HeartbeatTimeouts) -> HeartbeatTimeouts | None:
    """Return new heartbeat timeouts, or None before two heartbeats have been seen."""
    if not (gaps.initial and gaps.subsequent):
        return None
    return HeartbeatTimeouts(
        _blend(gaps.initial * factor, current.initial, current.were_calculated),
        _blend(gaps.subsequent * factor, current.subsequent, current.were_calculated),
        were_calculated=True,
    )


def section_timeouts(
    gaps: Gaps, factor: float, current: SectionTimeouts, names: Collection[str], out_of_section: bool
) -> SectionTimeouts | None:
    """Return `current` with new timeouts for `names`, or None while one of them has not been timed."""
    if not all(gaps.sections.get(name) for name in names) or (out_of_section and not gaps.out_of_section):
        return None
    limits = {
        name: _blend(gaps.sections[name] * factor, current.section.get(name), name in current.calculated_sections)
        for name in names
    }
    new = replace(current, section={**current.section, **limits})
    new.calculated_sections = current.calculated_sections | set(names)
    if out_of_section:
        was_calculated = current.is_out_of_section_calculated
        new.out_of_section = _blend(gaps.out_of_section * factor, current.out_of_section, was_calculated)
        new.is_out_of_section_calculated = True
    return new


def _blend(new: float, old: float | None, old_was_calculated: bool) -> float:
    return (new + old) / 2 if old_was_calculated and old is not None else new


def to_state(heartbeat: HeartbeatTimeouts, sections: SectionTimeouts) -> dict[str, dict[str, object]]:
    """Return what was calculated, in the shape that nvidia-resiliency-ext saves."""
    state = {}
    if heartbeat.were_calculated:
        state["heartbeat"] = dict(vars(heartbeat))
    if sections.calculated_sections or sections.is_out_of_section_calculated:
        copies = {"section": dict(sections.section), "calculated_sections": sorted(sections.calculated_sections)}
        state["section"] = vars(sections) | copies
    return state


def from_state(state: Mapping[str, Any]) -> tuple[HeartbeatTimeouts | None, SectionTimeouts | None]:
    """Read `to_state`'s result. Raise ValueError or TypeError for anything else."""
    # Release 0.2 of nvidia-resiliency-ext kept the heartbeat's fields at the top level.
    saved_heartbeat = state if "initial" in state else state.get("heartbeat")
    heartbeat = HeartbeatTimeouts(**saved_heartbeat) if saved_heartbeat else None
    sections = SectionTimeouts(**state["section"]) if state.get("section") else None
    limits = [heartbeat.initial, heartbeat.subsequent] if heartbeat else []
    if sections:
        sections.section, sections.calculated_sections = dict(sections.section), set(sections.calculated_sections)
        limits += [sections.out_of_section, *sections.section.values()]
    for limit in limits:
        if limit is not None and not (isinstance(limit, int | float) and limit > 0):
            raise ValueError(f"{limit!r} is not a timeout")
    return heartbeat, sections


def with_calculated(configured: SectionTimeouts, loaded: SectionTimeouts) -> SectionTimeouts:
    """Return `configured` with the calculated part of `loaded` on top. Its other values are an old configuration."""
    calculated = {name: limit for name, limit in loaded.section.items() if name in loaded.calculated_sections}
    outside = loaded if loaded.is_out_of_section_calculated else configured
    return SectionTimeouts(
        configured.section | calculated,
        outside.out_of_section,
        configured.calculated_sections | set(calculated),
        outside.is_out_of_section_calculated,
    )
