"""What each injected fault cost, from the event log and the times of the steps around it."""

from dataclasses import dataclass

from ft_supervisor.drill.record import Record
from ft_supervisor.events.log import Event


@dataclass(frozen=True)
class Cost:
    injected: Event
    detection: float | None = None  # None if the launcher saw no fault
    restart: float | None = None  # until the next step began. None if there was none
    resumed_from: int | None = None
    steps_redone: int = 0
    total: float = 0.0


def costs(events: list[Event], record: Record, step_time: float) -> list[Cost]:
    faults = {each["attempt"]: each for each in events if each["kind"] == "fault"}
    injected = [each for each in events if each["kind"] == "injected"]
    return [_cost(each, faults.get(each["attempt"]), record, step_time) for each in injected]


def _cost(injected: Event, fault: Event | None, record: Record, step_time: float) -> Cost:
    if fault is None:
        return Cost(injected)
    detection = max(fault["time"] - injected["time"], 0.0)
    first = next((row for row in record.rows.get(injected["rank"], ()) if row["attempt"] > fault["attempt"]), None)
    if first is None:
        return Cost(injected, detection, total=detection)
    finished = injected["step"] if injected["during_save"] else injected["step"] - 1
    restart, redone = max(first["time"] - step_time - fault["time"], 0.0), max(finished - (first["step"] - 1), 0)
    return Cost(injected, detection, restart, first["step"] - 1, redone, detection + restart + redone * step_time)
