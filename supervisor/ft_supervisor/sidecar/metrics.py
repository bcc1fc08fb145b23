"""This launcher's metrics, made from its events. Counters start at zero with each launch."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping

import msgspec
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from ft_supervisor.events import schema
from ft_supervisor.events.reader import upgrade
from ft_supervisor.report.model import Totals
from ft_supervisor.report.summary import RunningTotals
from ft_supervisor.text import printable
from ft_worker.protocol import exit_codes

_GAUGES = {
    "ft_start_timestamp_seconds": "When the launcher started",
    "ft_membership_timestamp_seconds": "When the nodes that run ranks last changed, or else when the launcher started",
    "ft_exit_code": "The code with which the launcher is about to exit",
    "ft_attempt": "The number of the attempt",
    "ft_ranks": "Ranks on this node",
    "ft_restarts": "Restarts after a fault",
    "ft_max_restarts": "The number of the last restart that is allowed so far",
    "ft_step": "Finished steps",
    "ft_step_seconds": "The median time of the latest steps",
    "ft_step_timestamp_seconds": "When the latest step ended",
    "ft_checkpoint_step": "The step of the newest checkpoint that this node has reported",
    "ft_checkpoint_timestamp_seconds": "When that checkpoint was complete",
    "ft_checkpointing_timestamp_seconds": "Since when the launcher, and not only the script, is to save checkpoints",
    "ft_save_failure_timestamp_seconds": "When a save last failed",
    "ft_goodput_ratio": "The share of this launch's wall time that went to steps that were kept",
}
_OF_A_SPARE = ("ft_start_timestamp_seconds", "ft_checkpoint_step", "ft_checkpoint_timestamp_seconds")
_OUTCOMES = {
    exit_codes.FINISHED: "finished",
    **dict.fromkeys((exit_codes.STOPPED, exit_codes.INTERRUPTED), "stopped"),
    **dict.fromkeys((exit_codes.DRAINED, exit_codes.UNHEALTHY), None),  # the job goes on, or a new pod comes
}

Labels = tuple[tuple[str, object], ...]


class Metrics(Collector):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._common: Labels = ()
        self._values: dict[str, float | None] = {}
        self._faults = Counter[Labels]()
        self._stalls = self._save_failures = 0
        self._requests = Counter[Labels]()
        self._rollbacks = Counter[Labels]()
        self._drains = Counter[Labels]()
        self._has_ranks = self._is_spare = False
        self._end: tuple[str, float] | None = None  # how and when the job has ended for this node
        self._busy: dict[Labels, float] = {}
        self._stragglers: dict[int, str] = {}
        self._running: RunningTotals | None = None

    @property
    def outcome(self) -> str | None:
        """`finished`, `stopped` or `failed`, once that is known. A spare's own end says nothing of the job."""
        return self._end[0] if self._end and not self._is_spare else None

    def handle(self, record: schema.Record) -> None:
        with self._lock:
            if record["kind"] == "step_sample":
                sample = msgspec.convert(record, schema.StepSample, str_keys=True)
                self._values.update(ft_step=sample.step, ft_step_seconds=sample.step_time)
                self._values.update(ft_step_timestamp_seconds=sample.at)
                self._busy = {(("rank", rank),): seconds for rank, seconds in sample.busy.items()}
            else:
                self._add(upgrade(record), self._values)

    def _add(self, event: schema.Event, values: dict[str, float | None]) -> None:
        self._common = ("run", event.run), ("node", event.node)
        self._running = self._running or RunningTotals(event)
        self._running.add(event)
        match event:
            case schema.JobStarted():
                values.update(ft_start_timestamp_seconds=event.time, ft_membership_timestamp_seconds=event.time)
                values.update(ft_ranks=0)
            case schema.AttemptStarted():
                values.update(ft_attempt=event.attempt, ft_ranks=len(event.pids))
                values.update(ft_restarts=event.restart, ft_max_restarts=event.max_restarts)
                self._busy, self._stragglers, self._has_ranks = {}, {}, True
            case schema.Joined() if event.node in event.nodes:
                self._is_spare = True  # until it is among the members
            case schema.Membership() if event.node in event.members:
                values.update(ft_membership_timestamp_seconds=event.time)
                self._is_spare = False
            case schema.Membership():
                # What a spare knows of the job ages from now on, and would keep an alert firing, or mask one.
                self._values = {name: values[name] for name in values if name in _OF_A_SPARE} | {"ft_ranks": 0}
                self._busy, self._stragglers, self._has_ranks, self._is_spare = {}, {}, False, True
            case schema.Began() | schema.Resumed():
                values.setdefault("ft_checkpointing_timestamp_seconds", event.time)
            case schema.Saved():
                values.update(ft_checkpoint_step=event.step, ft_checkpoint_timestamp_seconds=event.time)
            case schema.SaveFailed():
                values.update(ft_save_failure_timestamp_seconds=event.time)
                self._save_failures += 1
            case schema.StopRequested():  # already now, since the save may leave no time for a last scrape
                self._end = "stopped", event.time
            case schema.JobEnded(exit_code=int(code)):
                values.update(ft_exit_code=code)
                self._note_end(_OUTCOMES.get(code, "failed"), event)
            case schema.Drained():
                self._drains[(("drained_node", event.target),)] += 1
            case schema.Fault():
                self._faults[("cause", event.diagnosis), ("culprit_node", event.culprit_node)] += 1
            case schema.RestartRequested():
                self._requests[()] += 1
            case schema.RolledBack():
                self._rollbacks[(("cause", event.cause),)] += 1
            case schema.Stall():
                self._stalls += 1
            case schema.Straggler():
                self._stragglers[event.rank] = event.culprit_node
            case schema.StragglerRecovered():
                self._stragglers.pop(event.rank, None)

    def _note_end(self, outcome: str | None, event: schema.JobEnded) -> None:
        """A node that has lost the others exits as after a stop, and one that leaves keeps the time of its request."""
        self._is_spare &= not event.closes_job
        if outcome != "stopped" or (self._end and event.closes_job):
            self._end = (outcome, event.time) if outcome else None

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            return iter(list(self._families(self._running.totals())) if self._running else [])

    def _families(self, totals: Totals) -> Iterator[Metric]:
        values = self._values | {"ft_goodput_ratio": totals.goodput if self._has_ranks else None}
        for name, meaning in _GAUGES.items():
            if (value := values.get(name)) is not None:
                yield self._family(name, meaning, {(): value})
        uses: dict[Labels, float] = {(("use", use),): seconds for use, seconds in totals.seconds.items()}
        slow: dict[Labels, float] = {(("rank", rank), ("culprit_node", n)): 1 for rank, n in self._stragglers.items()}
        yield self._family("ft_time_seconds", "This launch's wall time, by its use", uses if self._has_ranks else {})
        yield self._family("ft_rank_busy_seconds", "A rank's median time outside collectives in a step", self._busy)
        yield self._family("ft_straggler", "1 for a rank that holds the others up", slow)
        yield self._family(
            "ft_faults_total", "The whole job's faults, in attempts that this node took part in", self._faults
        )
        end: dict[Labels, float] = {(("outcome", self.outcome),): self._end[1]} if self._end and self.outcome else {}
        yield self._family("ft_end_timestamp_seconds", "When the job finished, failed or was asked to stop", end)
        yield self._family("ft_save_failures_total", "Saves that have failed", {(): self._save_failures})
        yield self._family("ft_drains_total", "Nodes that have been drained", self._drains)
        yield self._family("ft_requested_restarts_total", "Restarts that were asked for", self._requests)
        yield self._family("ft_rollbacks_total", "Times that the training has gone back", self._rollbacks)
        yield self._family("ft_stalls_total", "Warnings that the job makes no progress", {(): self._stalls})

    def _family(self, name: str, meaning: str, samples: Mapping[Labels, float]) -> Metric:
        family = Metric(name.removesuffix("_total"), meaning, "counter" if name.endswith("_total") else "gauge")
        for labels, value in samples.items():
            family.add_sample(name, {key: printable(str(text)) for key, text in (*self._common, *labels)}, value)
        return family
