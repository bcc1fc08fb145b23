"""A job's state, as its log of orders has it. Nodes that have read the same orders have the same ledger.

A job goes round two phases, and each ends in a *meeting*, in which every participant answers and the *chair* turns the
answers into the next order. All nodes *muster*, and the seating begins an attempt. Its members then *review* it
whenever one calls, until a verdict ends it. The chair is the first participant, so a lost one needs no election.
"""

import dataclasses
import signal
from collections import Counter
from typing import Any

from msgspec.structs import replace

from ft_supervisor.policy.restarts import FailedAttempt, RestartHistory
from ft_supervisor.policy.updates import (
    AdmitNodes,
    AnalysisReason,
    Assignment,
    AttemptResult,
    Broadcast,
    CollectEvidence,
    CordonNode,
    CreateJob,
    JobEnd,
    JobTerms,
    KeepRunning,
    LeaveJob,
    NodeDesc,
    RemoveNodes,
    RequestAnalysis,
    RoundResult,
    StopJob,
    Update,
)

LEAVING_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class JobState:
    def __init__(self, found: CreateJob, position: int) -> None:
        self.terms: JobTerms = found.terms
        self.job_id = found.this_node.id  # tells this job from any other
        self.position = self.opened = position  # of the last order, and of the one that opened the meeting
        self.tickets = found.tickets
        self.nodes = {found.this_node.id: found.this_node}  # spares in the order in which they get a seat
        self.members: list[NodeDesc] = []  # of the last attempt, with members that have gone since
        self.former_members: list[NodeDesc] = []  # members of the attempt before, which may still hold state
        self.lost: list[NodeDesc] = []  # members whose ranks the last attempt has lost
        self.leaving: dict[str, int] = {}  # members that stay until their ranks have saved, with their signals
        self.cordoned: set[str] = set()
        self.unhealthy: list[str] = []
        self.fault_counts = Counter[str]()
        self.history = RestartHistory()
        self.shared_values: dict[
            str, Any
        ] = {}  # what must hold for the whole job, such as its seed. The first word counts
        self.refusal: str | None = None
        self.attempt = self.generation = -1  # the latter leaves out attempts that were redone before they began
        self.last_step = 0  # that the attempt before has reached
        self.meeting = 0
        self.is_running = False
        self.pending_analysis: AnalysisReason | None = None
        self.reassignment: str | None = None
        self.last_result: AttemptResult | None = None
        self.stop: StopJob | None = None
        self.end: JobEnd | None = None

    @property
    def participants(self) -> list[str]:
        members = [each.id for each in self.members if each.id in self.nodes]
        return members if self.is_running else list(dict.fromkeys([*members, *self.nodes]))

    @property
    def leader(self) -> str | None:
        return next((each.id for each in self.members if each.id in self.nodes), next(iter(self.nodes), None))

    @property
    def spares(self) -> list[str]:
        taken = {*(each.id for each in self.members), *self.unhealthy}
        return [each for each in self.nodes if each not in taken]

    @property
    def is_ending(self) -> bool:
        return bool(
            self.stop or (self.last_result and (self.last_result.give_up or self.last_result.why == "finished"))
        )

    @property
    def is_reassignment_due(self) -> bool:
        """Say whether a spare should get a seat now."""
        return (
            self.reassignment is None
            and (len(self.members) < self.terms.max_nodes or bool(self.cordoned))
            and bool(self.spares)
        )

    def group_rank_of(self, node: str) -> int | None:
        return next((seat for seat, each in enumerate(self.members) if each.id == node), None)

    def name_of(self, node: str) -> str:
        return next((each.name for each in (*self.nodes.values(), *self.members) if each.id == node), node)

    def is_obsolete(self, update: Update) -> bool:
        match update:
            case RequestAnalysis():
                return self.pending_analysis is not None or not self.is_running
            case LeaveJob() | StopJob():
                return bool(self.stop or self.end) or update.node not in self.nodes
        return False

    def apply(self, update: Update) -> None:
        self.position += 1
        match update:
            case AdmitNodes():
                self._admit(update)
            case RemoveNodes():
                self._lose(update)
            case LeaveJob() if not self.is_obsolete(update):
                self._leave(update)
            case StopJob() if not self.is_obsolete(update):
                self.stop = update
            case CordonNode() if self.group_rank_of(update.node) is not None:
                self.cordoned.add(update.node)
            case Broadcast("settle", fields):
                self.shared_values = fields | self.shared_values
            case RequestAnalysis():
                self._open(update.why)
            case RoundResult():
                self.meeting, self.pending_analysis, self.opened = self.meeting + 1, None, self.position
                self._conclude(update)
        if self.is_running and (self.stop or self.leaving or self.lost or self.is_reassignment_due):
            self._open("other")

    def _open(self, why: AnalysisReason) -> None:
        if self.pending_analysis is None and self.is_running:
            self.pending_analysis, self.opened = why, self.position

    def _admit(self, update: AdmitNodes) -> None:
        self.tickets = update.tickets
        if update.refusals and self.attempt < 0:
            self.refusal = update.refusals[0]
        names = {each.name for each in self.nodes.values()}
        for card in update.nodes:
            name, count = card.name, 1
            while name in names:
                name = f"{card.name}#{(count := count + 1)}"
            names.add(name)
            self.nodes.setdefault(card.id, replace(card, name=name))

    def _lose(self, update: RemoveNodes) -> None:
        for node in (*update.silent, *update.gone):
            if node in self.nodes and self.group_rank_of(node) is not None and node not in update.finished:
                self.lost.append(self.nodes[node])
            self._remove(node)
        if self.leaving and not (self.stop or self.end) and self._is_too_small_without():
            self.stop = StopJob(*next(iter(self.leaving.items())))
        if not self.participants:
            self.is_running, self.pending_analysis = False, None

    def _leave(self, update: LeaveJob) -> None:
        if self._is_too_small_without(update.node) or self.nodes[update.node].hosts_store:
            self.stop = StopJob(update.node, update.signal)
        elif self.is_running and update.node in self.participants:
            self.leaving[update.node] = update.signal
        else:
            self._remove(update.node)

    def _is_too_small_without(self, *nodes: str) -> bool:
        return len(self.nodes.keys() - {*nodes, *self.leaving, *self.unhealthy}) < self.terms.min_nodes

    def _remove(self, node: str) -> None:
        self.nodes.pop(node, None)
        self.leaving.pop(node, None)
        self.fault_counts.pop(node, None)
        self.cordoned.discard(node)

    def _conclude(self, outcome: RoundResult) -> None:
        match outcome:
            case KeepRunning():
                self.reassignment = outcome.reassignment or self.reassignment
            case CollectEvidence():
                self.pending_analysis = outcome.why
            case AttemptResult():
                self._judge(outcome)
            case Assignment():
                self._seat(outcome)
            case JobEnd():
                self.end = outcome

    def _judge(self, result: AttemptResult) -> None:
        self.is_running, self.last_result, self.last_step = False, result, result.last_step
        if result.stop and not self.stop:
            self.stop = StopJob(result.node, result.stop[0])
        if result.progressed and not self.history.has_progressed:
            self.history = dataclasses.replace(self.history, has_progressed=True)
        if result.why == "fault" and result.fault:
            failed = FailedAttempt(result.fault, result.progressed, result.refusal, seconds=result.seconds)
            self.history = self.history.after(failed, result.is_outage)
            self.fault_counts[result.node] += result.fault.is_certain
            self.cordoned.update([result.node] if result.is_cordoned else [])

    def _seat(self, assignment: Assignment) -> None:
        for node in list(self.leaving):
            self._remove(node)
        if assignment.members is not None:
            before, self.members = self.members, [self.nodes[each] for each in assignment.members]
            self.former_members = [each for each in before if each.id in self.nodes and each not in self.members]
            for each in self.former_members:  # to the back of the queue, with a clean record
                self.nodes[each.id] = self.nodes.pop(each.id)
                self.fault_counts[each.id] = 0
                self.cordoned.discard(each.id)
        self.generation += not (self.last_result and self.last_result.why == "redo")
        self.attempt, self.is_running, self.unhealthy = self.attempt + 1, True, assignment.unhealthy
        self.lost, self.reassignment, self.last_result = [], None, None


def disagreement(job: JobTerms, node: JobTerms, name: str) -> str | None:
    """Return why a node cannot join a job."""
    if job.protocol != node.protocol:
        return f"{name} runs ft-supervisor {node.release}, which cannot work with the job's {job.release}"
    if (job.min_nodes, job.max_nodes) != (node.min_nodes, node.max_nodes):
        return f"{name} has --nnodes {node.min_nodes}:{node.max_nodes}, and the job has {job.min_nodes}:{job.max_nodes}"
    return None
