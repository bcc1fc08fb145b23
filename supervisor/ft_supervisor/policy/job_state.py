"""A job's state, as its log of updates has it. Nodes that have read the same updates have the same state.

Nodes decide in *rounds*: every participant sends an answer, and the *leader* turns the answers into the next update.
The leader is the first participant, so a lost one needs no election. Between attempts all nodes take part, and the
round picks the *members*, which run ranks (`assignment.py`). The rest are *spares*. During an attempt any member may
request a round of the members, which lets the attempt go on or ends it (`analysis.py`).
"""

import dataclasses
import signal
from collections import Counter
from typing import Any

from msgspec.structs import replace

from ft_supervisor.policy import updates
from ft_supervisor.policy.drains import Drain, Stage
from ft_supervisor.policy.restarts import FailedAttempt, RestartHistory
from ft_supervisor.policy.updates import AnalysisReason, AttemptResult, JobTerms, NodeDesc, StopJob, Update
from ft_supervisor.text import count

LEAVING_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class JobState:
    def __init__(self, created: updates.CreateJob, position: int) -> None:
        self.terms = created.terms
        self.job_id = created.node.id
        self.position = self.round_position = position  # of the last update, and of the one that started the round
        self.round = 0
        self.tickets = created.tickets  # the number of the last join request that has been dealt with
        self.nodes = {created.node.id: created.node}  # with the spares in the order in which they become members
        self.members: list[NodeDesc] = []  # of the last attempt, including those that have gone since
        self.former_members: list[NodeDesc] = []  # of the attempt before, which may still hold state
        self.lost: list[NodeDesc] = []  # members that were removed while they had ranks in the last attempt
        self.leaving: dict[str, int] = {}  # members that stay until their ranks have saved, with their signals
        self.cordoned: set[str] = set()  # members that the next spares replace
        self.drains: dict[str, Drain] = {}  # the last of each node, including those that have gone since
        self.unhealthy: list[str] = []
        self.fault_counts = Counter[str]()
        self.history = RestartHistory()
        self.shared_values: dict[str, Any] = {}  # they hold for the whole job, so the first for each key stands
        self.refusal: str | None = None
        self.attempt = self.generation = -1  # `generation` leaves out the attempts that ended with "redo"
        self.last_step = 0  # that the attempt before has reached
        self.is_running = False
        self.is_resuming = False  # the last attempt's ranks may yet ask the former members for state
        self.pending_analysis: AnalysisReason | None = None
        self.reassignment: str | None = None
        self.restart: updates.RestartAttempt | None = None  # that has been asked for in the last attempt
        self.last_result: AttemptResult | None = None
        self.stop: StopJob | None = None
        self.end: updates.JobEnd | None = None

    @property
    def participants(self) -> list[str]:
        members = [each.id for each in self.members if each.id in self.nodes]
        return members if self.is_running else list(dict.fromkeys([*members, *self.nodes]))

    @property
    def leader(self) -> str | None:
        return next((each.id for each in self.members if each.id in self.nodes), next(iter(self.nodes), None))

    @property
    def spares(self) -> list[str]:
        taken = {*(each.id for each in self.members), *self.unhealthy, *self.drained_or_draining}
        return [each for each in self.nodes if each not in taken]

    @property
    def draining(self) -> list[str]:
        return [node for node, each in self.drains.items() if each.stage == "draining"]

    @property
    def drained_or_draining(self) -> set[str]:
        return {node for node, each in self.drains.items() if each.stage != "called_off"}

    @property
    def is_handing_over(self) -> bool:
        """Say whether the attempt is about to end on request. A fault that comes first then uses up no restart."""
        is_asked = bool(self.restart) or any(self.group_rank_of(each) is not None for each in self.draining)
        return self.reassignment != "never" and is_asked

    @property
    def is_restart_forced(self) -> bool:
        return self.restart is not None and self.restart.is_forced

    @property
    def is_ending(self) -> bool:
        result = self.last_result
        return bool(self.stop or (result and (result.give_up or result.why == "finished")))

    @property
    def is_reassignment_due(self) -> bool:
        """Say whether a spare should become a member now, or a member should give up or restart its ranks."""
        has_room = len(self.members) < self.terms.max_nodes or bool(self.cordoned)
        return self.reassignment is None and (self.is_handing_over or (has_room and bool(self.spares)))

    def group_rank_of(self, node: str) -> int | None:
        return next((group_rank for group_rank, each in enumerate(self.members) if each.id == node), None)

    def name_of(self, node: str) -> str:
        return next((each.name for each in (*self.nodes.values(), *self.members) if each.id == node), node)

    def drain_of(self, node: str) -> Drain | None:
        return self.drains[node] if node in self.drained_or_draining else None

    def drain_refusal(self, node: str) -> str | None:
        """Return why a drain of this node would have no effect."""
        if self.is_ending or self.end:
            return "the job is ending"
        if node not in self.nodes or node in self.leaving or node in self.drained_or_draining:
            return "it is leaving already"
        if self._is_too_small_without(node):
            return f"the job needs {count(self.terms.min_nodes, 'node')} (--nnodes), and has no spare"
        return None

    def is_obsolete(self, update: Update) -> bool:
        match update:
            case updates.RequestAnalysis():
                return self.pending_analysis is not None or not self.is_running
            case updates.LeaveJob() | StopJob():
                return bool(self.stop or self.end) or update.node not in self.nodes
            case updates.DrainNode():
                return self.drain_refusal(update.node) is not None
            case updates.RestartAttempt():
                is_new = self.restart is None or update.is_forced > self.restart.is_forced
                return not (is_new and self.is_running and update.attempt == self.attempt) or self.is_ending
        return False

    def apply(self, update: Update) -> None:
        self.position += 1
        if isinstance(update, updates.RoundResult):
            self.round, self.pending_analysis, self.round_position = self.round + 1, None, self.position
        match update:
            case updates.AdmitNodes():
                self._admit(update)
            case updates.RemoveNodes():
                self._remove_nodes(update)
            case updates.LeaveJob() if not self.is_obsolete(update):
                self._leave(update)
            case StopJob() if not self.is_obsolete(update):
                self.stop = update
            case updates.CordonNode() if self.group_rank_of(update.node) is not None:
                self.cordoned.add(update.node)
            case updates.CountFault() if self.group_rank_of(update.node) is not None:
                self.fault_counts[update.node] += 1
            case updates.DrainNode(node, reason, is_unhealthy) if not self.is_obsolete(update):
                self.drains[node] = Drain(self.nodes[node], reason, is_unhealthy, self.position)
                self._finish_drains()
            case updates.RestartAttempt() if not self.is_obsolete(update):
                self.restart = update
                self._start_analysis("other")
            case updates.Broadcast(updates.SHARE_VALUES, values):
                self.shared_values = values | self.shared_values
            case updates.Broadcast(updates.RunStarted.__name__, {"attempt": self.attempt, "step": int(step)}):
                self.is_resuming = False
                self._finish_drains(step)
            case updates.RequestAnalysis() | updates.CollectEvidence():
                self._start_analysis(update.why)
            case updates.KeepRunning():
                self.reassignment = update.reassignment or self.reassignment
            case AttemptResult():
                self._end_attempt(update)
            case updates.Assignment():
                self._begin_attempt(update)
            case updates.JobEnd():
                self.end = update
        if self.stop or self.leaving or self.lost or self.is_reassignment_due or self.is_restart_forced:
            self._start_analysis("other")

    def _start_analysis(self, why: AnalysisReason) -> None:
        if self.pending_analysis is None and self.is_running:
            self.pending_analysis, self.round_position = why, self.position

    def _admit(self, update: updates.AdmitNodes) -> None:
        self.tickets = update.tickets
        if update.refusals and self.attempt < 0:
            self.refusal = update.refusals[0]
        names = {each.name for each in self.nodes.values()}
        for node in update.nodes:
            name, number = node.name, 1
            while name in names:
                name = f"{node.name}#{(number := number + 1)}"
            names.add(name)
            self.nodes.setdefault(node.id, replace(node, name=name))

    def _remove_nodes(self, update: updates.RemoveNodes) -> None:
        for node in (*update.silent, *update.gone):
            if node in self.nodes and self.group_rank_of(node) is not None and node not in update.finished:
                self.lost.append(self.nodes[node])
            self._remove(node)
        if self.leaving and not (self.stop or self.end) and self._is_too_small_without():
            self.stop = StopJob(*next(iter(self.leaving.items())))
        if not self.participants:
            self.is_running, self.pending_analysis = False, None

    def _leave(self, update: updates.LeaveJob) -> None:
        if self._is_too_small_without(update.node) or self.nodes[update.node].hosts_store:
            self.stop = StopJob(update.node, update.signal)
        elif self.is_running and update.node in self.participants:
            self.leaving[update.node] = update.signal
        else:
            self._remove(update.node)

    def _is_too_small_without(self, *nodes: str) -> bool:
        going = {*nodes, *self.leaving, *self.unhealthy, *self.drained_or_draining}
        return len(self.nodes.keys() - going) < self.terms.min_nodes

    def _set_stage(self, node: str, stage: Stage, step: int | None = None) -> None:
        self.drains[node] = dataclasses.replace(self.drains[node], stage=stage, position=self.position, step=step)

    def _finish_drains(self, step: int | None = None) -> None:
        """Let those nodes go that have no ranks, and no state that new ranks may need."""
        needed = {each.id for each in (*self.members, *(self.former_members if self.is_resuming else ()))}
        for node in self.draining:
            if node not in needed and not self.end:
                self._set_stage(node, "drained", step)
                if not self.nodes[node].hosts_store:
                    self._remove(node)

    def _hand_over(self, before: list[NodeDesc]) -> None:
        """Note what has become of the ranks of the draining nodes, now that the members are no longer `before`."""
        for node in self.draining:
            drain = self.drains[node]
            if drain.node in self.members:
                self._set_stage(node, "called_off")
            elif drain.node in before:
                at = before.index(drain.node)
                successor = "".join(each.name for each in self.members[at : at + 1] if each not in before)
                self.drains[node] = dataclasses.replace(drain, had_ranks=True, successor=successor)
        self._finish_drains()

    def _remove(self, node: str) -> None:
        if node in self.draining:
            self._set_stage(node, "gone")
        self.nodes.pop(node, None)
        self.leaving.pop(node, None)
        self.fault_counts.pop(node, None)
        self.cordoned.discard(node)

    def _end_attempt(self, result: AttemptResult) -> None:
        self.is_running, self.last_result, self.last_step = False, result, result.last_step
        if result.stop and not self.stop:
            self.stop = StopJob(result.node, result.stop[0])
        if result.progressed and not self.history.has_progressed:
            self.history = dataclasses.replace(self.history, has_progressed=True)
        if result.why == "fault" and result.fault and not self.is_handing_over:  # only a fault counts as a restart
            failed = FailedAttempt(result.fault, result.progressed, result.refusal, seconds=result.seconds)
            self.history = self.history.after(failed, result.is_outage)
            self.fault_counts[result.node] += result.fault.is_certain
            self.cordoned.update([result.node] if result.is_cordoned else [])

    def _begin_attempt(self, assignment: updates.Assignment) -> None:
        for node in list(self.leaving):
            self._remove(node)
        before, self.is_resuming = self.members, assignment.uses_run
        if assignment.members is not None:
            self.members = [self.nodes[each] for each in assignment.members]
            former = [*before, *(each for each in self.former_members if each.id in self.draining)]
            self.former_members = [each for each in former if each.id in self.nodes and each not in self.members]
            for each in self.former_members:  # they become the last of the spares, and their faults are forgotten
                self.nodes[each.id] = self.nodes.pop(each.id)
                self.fault_counts[each.id] = 0
                self.cordoned.discard(each.id)
        self._hand_over(before)
        self.generation += not (self.last_result and self.last_result.why == "redo")
        self.attempt, self.is_running, self.unhealthy = self.attempt + 1, True, assignment.unhealthy
        self.lost, self.reassignment, self.restart, self.last_result = [], None, None, None


def disagreement(job: JobTerms, node: JobTerms, name: str) -> str | None:
    """Return why a node cannot join a job."""
    if job.protocol != node.protocol:
        return f"{name} runs ft-supervisor {node.release}, which cannot work with the job's {job.release}"
    if (job.min_nodes, job.max_nodes) != (node.min_nodes, node.max_nodes):
        return f"{name} has --nnodes {node.min_nodes}:{node.max_nodes}, and the job has {job.min_nodes}:{job.max_nodes}"
    return None
