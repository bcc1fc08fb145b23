"""A job's log of updates and its rounds, with no store and no process."""

from ft_supervisor.policy.analysis import AnalysisRules, FaultAnalysis, NodeReport
from ft_supervisor.policy.assignment import JoinTimeouts, NodeReady, assign_ranks
from ft_supervisor.policy.attribution import Evidence
from ft_supervisor.policy.job_state import JobState
from ft_supervisor.policy.restarts import RestartBudget
from ft_supervisor.policy.updates import (
    PROTOCOL,
    AdmitNodes,
    CreateJob,
    JobTerms,
    LogEntry,
    NodeDesc,
)
from ft_supervisor.rendezvous import codec

WAITS_TO_JOIN = JoinTimeouts(join=600.0)
LENIENT = AnalysisRules(RestartBudget(999))


class Log:
    """A job of one rank a node. Its state is given the updates, and `copy` reads them as another node would."""

    def __init__(self, min_nodes, max_nodes, first="a"):
        self._created, self._entries = (
            CreateJob(JobTerms(PROTOCOL, "1.0", min_nodes, max_nodes), NodeDesc(first, first, 1)),
            [],
        )
        self.job_state = JobState(self._created, 1)

    def write(self, update):
        if update is not None:
            self._entries.append(codec.encode(LogEntry("a", update)))
            self.job_state.apply(update)
        return update

    def copy(self):
        job_state = JobState(self._created, 1)
        for entry in self._entries:
            job_state.apply(codec.decode(entry, LogEntry).update)
        return job_state

    def admit(self, *names):
        self.write(AdmitNodes([NodeDesc(each, each, 1) for each in names], self.job_state.tickets + len(names), []))

    def assign_ranks(self, timeouts=WAITS_TO_JOIN, waited=0.0, unhealthy=()):
        answers = {
            each: NodeReady(1, f"{each} is unhealthy" if each in unhealthy else None)
            for each in self.job_state.participants
        }
        return self.write(assign_ranks(self.job_state, answers, timeouts, waited, waited))

    def analyze(self, before=None, rules=LENIENT, now=10.0, **reports):
        """A node's report is given as the fields of `report`."""
        job_state = self.job_state
        answers = {
            each: report(each, job_state.group_rank_of(each), **reports.get(each, {}))
            for each in job_state.participants
        }
        return self.write(FaultAnalysis(job_state, answers, before, rules, now).outcome())

    @property
    def members(self):
        return [each.id for each in self.job_state.members]


def report(node, rank, status=None, error=None, stack_sample=None, **fields):
    state = "running" if status is None else "failed" if status else "finished"
    return NodeReport(
        [Evidence(rank, 100 + rank, status, error, stack_sample=stack_sample, node=node)], state, 10.0, 10.0, **fields
    )


def running(names, min_nodes, max_nodes):
    log = Log(min_nodes, max_nodes, names[0])
    log.admit(*names[1:])
    log.assign_ranks()
    return log
