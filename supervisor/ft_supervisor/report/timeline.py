"""Cuts a run's wall time into spans, each with one use. They leave no gap, so the uses add up to the whole."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ft_supervisor.events import schema
from ft_supervisor.report.history import Attempt, Launch, Stretch

Use = Literal["kept", "redone", "paused", "detection", "restart", "start_up", "shutdown", "between_launches", "unseen"]
USES: dict[Use, str] = {
    "kept": "steps that were kept",
    "redone": "steps that were redone",
    "paused": "pauses between steps",
    "detection": "detection",
    "restart": "restarts",
    "start_up": "start-up",
    "shutdown": "shutdown",
    "between_launches": "between launches",
    "unseen": "no steps seen",
}
_EXIT_DELAY = 3.0  # from an exception to the end of its process, and then of its peers


@dataclass(eq=False, slots=True)
class Span:
    start: float
    end: float
    use: Use
    attempt: Attempt | None

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass
class Cost:
    """Of the end of an attempt, in seconds."""

    began: float  # when the fault came about, as closely as the log tells
    detection: float = 0.0
    restart: float = 0.0
    redone: float = 0.0
    steps_redone: int | None = None  # None while no later attempt has said where it resumed
    recovery: float | None = None  # from `began` to the end of the next step


@dataclass
class _Work:
    """Steps that count as kept, until an attempt resumes from before them."""

    span: Span
    after: int  # the step before the first
    last: int

    def absorb(self, later: "_Work") -> "_Work":
        self.span.end, self.last = self.span.end + later.span.seconds, max(self.last, later.last)
        later.span.end = later.span.start
        return self


class Timeline:
    """It is made launch by launch, and within a launch attempt by attempt."""

    def __init__(self, start: float) -> None:
        self.costs: dict[Attempt, Cost] = {}
        self.stretches: dict[Attempt, list[Stretch]] = {}
        self.start = self.end = start
        self.spans: list[Span] = []
        self._carried = 0  # the number of spans that `forget` has kept
        self._kept: list[_Work] = []
        self._worked_last: Attempt | None = None  # which is charged for a resume from an earlier step
        self._unrecovered: list[Cost] = []
        self._last: Attempt | None = None  # of the launch under way

    def new_spans(self) -> list[Span]:
        """Return those that have come since the last `forget`, in the order of their times."""
        return sorted((each for each in self.spans[self._carried :] if each.seconds > 0), key=lambda each: each.start)

    def begin_launch(self, launch: Launch) -> None:
        self._cover(launch.started, "between_launches", None)
        self._last, self._unrecovered = None, []

    def add_attempt(self, attempt: Attempt, until: float, is_last: bool = False) -> None:
        """`until` is the start of the next attempt, or else the time of the launch's last event."""
        before = self.costs[self._last] if self._last else None
        if attempt.number > (self._last.number + 1 if self._last else 0):
            self._cover(attempt.started, "unseen", None)  # those in between were on nodes whose logs are not here
            self._kept, self._worked_last, self._unrecovered = [], None, []
            before = Cost(self.end)
        stretches = self.stretches[attempt] = attempt.stretches()
        usual = statistics.median([each.median for each in stretches if each.seconds] or [0.0])
        ready = (
            stretches[0].ended - usual if stretches else attempt.resumed.time if attempt.resumed else attempt.started
        )
        began = _onset(attempt.fault, attempt.silences, stretches, usual) if attempt.fault else None
        if began is not None and not stretches and self._worked_last:  # it never got going
            ready = began
        spent = self._cover(ready, "restart" if before else "start_up", attempt).seconds
        if before:
            before.restart = spent
        self._add_steps(attempt, stretches)

        rest: Use = "redone" if stretches else "unseen"
        if began is not None and attempt.fault:
            unfinished = self._cover(began, rest, attempt).seconds  # the step that was under way
            cost = Cost(self.end, redone=unfinished * bool(stretches))
            cost.detection = self._cover(attempt.fault.time, "detection", attempt).seconds
            self._unrecovered.append(cost)
        else:
            if not stretches and (is_last or not self._worked_last):
                self._cover(until, rest, attempt)
            if attempt.restart_requested_at:  # a stall that has lasted until then is no cost of the restart
                self._cover(attempt.restart_requested_at, "paused" if stretches else "unseen", attempt)
            cost = Cost(self.end)
        self.costs[attempt], self._last = cost, attempt

    def end_launch(self, launch: Launch) -> None:
        """Add its last attempt, and what came after that."""
        last = launch.attempts[-1] if launch.attempts else None
        if last:
            self.add_attempt(last, launch.last_time, is_last=True)
        if last and launch.last_attempt > last.number:
            self._cover(launch.last_time, "unseen", None)
        elif last and last.fault and launch.end is None:
            self.costs[last].restart = self._cover(launch.last_time, "restart", last).seconds
        self._cover(launch.last_time, "start_up" if last is None else "shutdown" if launch.end else "paused", last)

    def final_attempts(self) -> list[Attempt]:
        """Return those whose cost no later attempt can change."""
        return [each for each in self.costs if each not in (self._last, self._worked_last)]

    def forget(self, attempts: Sequence[Attempt], limit: int) -> list[Span]:
        """Drop these final attempts, and the spans that no later one can change, which are returned.

        What is left has fewer than `limit` spans. It is good for totals, and no longer for a chart.
        """
        for each in attempts:
            del self.costs[each], self.stretches[each]
        self._unrecovered = [each for each in self.costs.values() if any(each is one for one in self._unrecovered)]
        while len(kept := self._kept) >= limit:  # join the neighbours in its older half
            half = len(kept) // 4 * 2
            self._kept = [*map(_Work.absorb, kept[:half:2], kept[1:half:2]), *kept[half:]]
        open_spans = [each.span for each in self._kept]
        for span in open_spans:
            span.attempt = None
        final, self.spans = list(set(self.spans) - set(open_spans)), open_spans
        self._carried = len(open_spans)
        return final

    def _add_steps(self, attempt: Attempt, stretches: Sequence[Stretch]) -> None:
        if stretches and stretches[0].counted_by != "attempt":
            self._go_back_to(stretches[0].step - stretches[0].steps)
        elif stretches:
            self._kept = []  # there is no telling where it has resumed
        elif attempt.resumed:
            self._go_back_to(attempt.resumed.step if isinstance(attempt.resumed, schema.Resumed) else 0)
        for cost in self._unrecovered if stretches else ():
            cost.recovery = stretches[0].ended - cost.began
        for index, each in enumerate(stretches):
            self._worked_last, self._unrecovered = attempt, []
            if each.seconds is None and index:  # another count begins, as in a sweep
                self._kept = []
            self._cover(each.ended if each.seconds is None and index else self.end + each.paused, "paused", attempt)
            span = self._cover(each.ended, "kept", attempt)
            if each.counted_by != "attempt":
                self._kept.append(_Work(span, each.step - each.steps, each.step))

    def _go_back_to(self, step: int) -> None:
        """Count the kept steps after this one as redone."""
        if self._worked_last is None or self.stretches[self._worked_last][-1].counted_by == "attempt":
            return
        cost = self.costs[self._worked_last]
        cost.steps_redone = cost.steps_redone or 0
        while self._kept and (work := self._kept[-1]).last > step:
            lost, span = work.last - max(work.after, step), work.span
            seconds = span.seconds * lost / (work.last - work.after)
            self.spans.append(Span(span.end - seconds, span.end, "redone", span.attempt))
            cost.redone, cost.steps_redone = cost.redone + seconds, cost.steps_redone + lost
            span.end, work.last = span.end - seconds, work.last - lost
            if work.last == work.after:
                self._kept.pop()

    def _cover(self, until: float, use: Use, attempt: Attempt | None) -> Span:
        """Add a span up to `until`. Time never runs backwards here, whatever the nodes' clocks say."""
        span = Span(self.end, max(until, self.end), use, attempt)
        self.spans.append(span)
        self.end = span.end
        return span


def _onset(fault: schema.Fault, silences: dict[str, float], stretches: Sequence[Stretch], usual: float) -> float:
    """Return when the fault came about: a limit before it was noticed, and before the next step would have ended."""
    limit = fault.timeout.limit if fault.timeout else 0.0
    if fault.cause == "node_lost":  # a node that has said that it leaves was never silent
        limit = silences.get(fault.culprit_node, limit)
    latest = fault.time - limit
    if not stretches:
        return latest
    due = stretches[-1].ended + usual
    # Much later than that, the ranks were at something else, such as a validation.
    is_in_step = latest - due <= _EXIT_DELAY + limit / 10
    return min(latest, due) if is_in_step else latest
