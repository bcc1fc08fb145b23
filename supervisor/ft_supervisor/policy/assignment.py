"""Decides which nodes run the next attempt and with which group ranks, or that the job ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ft_supervisor.policy.job_state import JobState
from ft_supervisor.policy.updates import Assignment, JobEnd
from ft_supervisor.text import count
from ft_worker.protocol import exit_codes


@dataclass(frozen=True)
class NodeReady:
    """A node's answer in the round between two attempts, which it sends once its ranks are gone."""

    port: int = 0  # of a store that no rank has used
    problem: str | None = None  # why it cannot run ranks
    uses_run: bool = False
    saved_step: int | None = None
    unsaved: list[str] = field(default_factory=list)
    seed: int | None = None  # that the next attempt must have
    has_setup_forks: bool = False  # that are ready for the next attempt


@dataclass(frozen=True)
class JoinTimeouts:
    join: float = 0.0
    last_call: float = 0.0  # the wait for more nodes once the minimum has joined, at the first start only
    duplicate_rank: float | None = None  # with static: for one of two nodes with the same --node-rank to be lost


def assign_ranks(
    job_state: JobState, answers: Mapping[str, NodeReady], timeouts: JoinTimeouts, waited: float, since_arrival: float
) -> Assignment | JobEnd | None:
    """Return None to wait for more nodes.

    `waited` and `since_arrival` are the seconds since the round began and since the last node came.
    """
    terms, result = job_state.terms, job_state.last_result
    uses_run = any(each.uses_run for each in answers.values())

    def end(exit_code: int, summary: str) -> JobEnd:
        steps = [each.saved_step for each in answers.values() if each.saved_step is not None]
        unsaved = sorted({folder for each in answers.values() for folder in each.unsaved})
        first = next(iter(answers))
        writers = list(answers) if unsaved else []
        address, port = job_state.nodes[first].address, answers[first].port
        return JobEnd(exit_code, summary, uses_run, max(steps, default=None), unsaved, writers, address, port)

    if result and result.give_up and result.fault:
        give_up = result.give_up
        return end(give_up.exit_code, f"the job failed at rank {result.fault.culprit.rank}: {give_up.reason}.")
    if result and result.why == "finished":
        restarts = len(job_state.history)
        return end(exit_codes.FINISHED, f"finished after {count(restarts, 'restart')}." if restarts else "finished.")
    if job_state.stop:
        return end(exit_codes.STOPPED, "")
    if job_state.refusal:
        return end(exit_codes.BAD_INPUT, f"the nodes disagree: {job_state.refusal}.")
    problems = {node: each.problem for node, each in answers.items() if each.problem}
    going = {*problems, *job_state.leaving, *job_state.drained_or_draining}
    healthy = [node for node in job_state.nodes if node not in going]
    # If a spare has gone since a drain began, the job goes on without that drain rather than not at all.
    able = [node for node in job_state.draining if node not in problems and node not in job_state.leaving]
    healthy += able[: max(terms.min_nodes - len(healthy), 0)]
    is_first = job_state.attempt < 0
    if is_first and timeouts.duplicate_rank is not None and (duplicate := _duplicate_rank(job_state, healthy)):
        return end(exit_codes.BAD_INPUT, duplicate) if since_arrival >= timeouts.duplicate_rank else None
    if len(healthy) < terms.min_nodes:
        if waited < timeouts.join:
            return None
        if problems:
            return end(exit_codes.UNRECOVERABLE, f"the job failed: {next(iter(problems.values()))}.")
        have = f"{len(healthy)} of the {terms.min_nodes} nodes that it needs"
        return end(exit_codes.STOPPED, f"the job has only {have} after {timeouts.join:g} s.")
    if is_first and len(healthy) < terms.max_nodes and since_arrival < timeouts.last_call:
        return None
    members = _members(job_state, healthy, is_static=timeouts.duplicate_rank is not None)
    is_same = members == [each.id for each in job_state.members]
    seed = next((each.seed for each in answers.values() if each.seed is not None), None)
    # Ranks that skip their set-up would wait for those that do not, and a set-up may count on the other ranks' own.
    is_after_setup = is_same and all(answers[each].has_setup_forks for each in members if each in answers)
    port = answers[members[0]].port
    return Assignment(None if is_same else members, port, list(problems), uses_run, seed, is_after_setup)


def _members(job_state: JobState, healthy: list[str], is_static: bool) -> list[str]:
    """A member keeps its group rank, and so its ranks' numbers, unless the job shrinks."""

    def sort_key(node: str) -> tuple[int, bool]:
        return job_state.nodes[node].node_rank or 0, not job_state.nodes[node].hosts_store

    members = [each.id for each in job_state.members]
    current, staying = set(members), set(healthy)
    spares = [node for node in healthy if node not in current]
    if not members:
        spares.sort(key=sort_key)
    members = [node if node in staying else spares.pop(0) for node in members if node in staying or spares]
    while spares and len(members) < job_state.terms.max_nodes:
        members.append(spares.pop(0))
    members = [spares.pop(0) if spares and node in job_state.cordoned else node for node in members]
    return sorted(members, key=sort_key) if is_static else members


def _duplicate_rank(job_state: JobState, healthy: list[str]) -> str | None:
    names: dict[int | None, str] = {}
    for node in map(job_state.nodes.__getitem__, healthy):
        if (other := names.setdefault(node.node_rank, node.name)) != node.name:
            return f"the nodes disagree: {other} and {node.name} both have --node-rank {node.node_rank}."
    return None
