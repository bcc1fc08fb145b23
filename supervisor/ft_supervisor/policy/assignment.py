"""Which nodes get the seats of the next attempt, or whether the job ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ft_supervisor.policy.job_state import JobState
from ft_supervisor.policy.updates import Assignment, JobEnd
from ft_worker.protocol import exit_codes


@dataclass(frozen=True)
class NodeReady:
    """A node's answer, once it has no rank left."""

    port: int = 0  # of a store that no rank has used
    problem: str | None = None
    uses_run: bool = False
    saved_step: int | None = None
    unsaved: list[str] = field(default_factory=list)
    seed: int | None = None  # that the next attempt must have


@dataclass(frozen=True)
class JoinTimeouts:
    join: float = 0.0
    last_call: float = 0.0  # for more than the least number of nodes, at the first start only
    duplicate_rank: float | None = None  # with static: for one of two nodes with the same number to turn out dead


def assign_ranks(
    job_state: JobState, answers: Mapping[str, NodeReady], patience: JoinTimeouts, waited: float, since_arrival: float
) -> Assignment | JobEnd | None:
    """Return None to wait for more nodes."""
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
        return end(
            result.give_up.exit_code, f"the job failed at rank {result.fault.culprit.rank}: {result.give_up.reason}."
        )
    if result and result.why == "finished":
        count = len(job_state.history)
        return end(
            exit_codes.FINISHED, f"finished after {count} restart{'s' * (count != 1)}." if count else "finished."
        )
    if job_state.stop:
        return end(exit_codes.STOPPED, "")
    if job_state.refusal:
        return end(exit_codes.BAD_INPUT, f"the nodes disagree: {job_state.refusal}.")
    ailments = {node: each.problem for node, each in answers.items() if each.problem}
    fit = [node for node in job_state.nodes if node not in ailments and node not in job_state.leaving]
    if job_state.attempt < 0 and patience.duplicate_rank is not None and (twin := _twin(job_state, fit)):
        return end(exit_codes.BAD_INPUT, twin) if since_arrival >= patience.duplicate_rank else None
    if len(fit) < terms.min_nodes:
        if waited < patience.join:
            return None
        if ailments:
            return end(exit_codes.UNRECOVERABLE, f"the job failed: {next(iter(ailments.values()))}.")
        have = f"{len(fit)} of the {terms.min_nodes} nodes that it needs"
        return end(exit_codes.STOPPED, f"the job has only {have} after {patience.join:g} s.")
    if job_state.attempt < 0 and len(fit) < terms.max_nodes and since_arrival < patience.last_call:
        return None
    seats = _seats(job_state, fit, is_static=patience.duplicate_rank is not None)
    is_same = seats == [each.id for each in job_state.members]
    seed = next((each.seed for each in answers.values() if each.seed is not None), None)
    return Assignment(None if is_same else seats, answers[seats[0]].port, list(ailments), uses_run, seed)


def _seats(job_state: JobState, fit: list[str], is_static: bool) -> list[str]:
    """A member keeps its seat, and so its ranks' numbers, unless the job shrinks."""

    def place(node: str) -> tuple[int, bool]:
        return job_state.nodes[node].node_rank or 0, not job_state.nodes[node].hosts_store

    seats, is_fit = [each.id for each in job_state.members], set(fit)
    seated = set(seats)
    spares = [node for node in fit if node not in seated]
    if not seats:
        spares.sort(key=place)
    empty = [seat for seat, node in enumerate(seats) if node not in is_fit]
    for seat in empty:
        seats[seat] = spares.pop(0) if spares else ""
    seats = list(filter(None, seats))
    while spares and len(seats) < job_state.terms.max_nodes:
        seats.append(spares.pop(0))
    seats = [spares.pop(0) if spares and node in job_state.cordoned else node for node in seats]
    return sorted(seats, key=place) if is_static else seats


def _twin(job_state: JobState, fit: list[str]) -> str | None:
    names: dict[int | None, str] = {}
    for card in map(job_state.nodes.__getitem__, fit):
        if (other := names.setdefault(card.node_rank, card.name)) != card.name:
            return f"the nodes disagree: {other} and {card.name} both have --node-rank {card.node_rank}."
    return None
