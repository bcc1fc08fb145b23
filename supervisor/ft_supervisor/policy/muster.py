"""Which nodes get the seats of the next attempt, or whether the job ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ft_supervisor.policy.ledger import Ledger
from ft_supervisor.policy.orders import End, Seating
from ft_worker.protocol import exit_codes


@dataclass(frozen=True)
class Ready:
    """A node's answer, once it has no rank left."""

    port: int = 0  # of a store that no rank has used
    ailment: str | None = None
    uses_run: bool = False
    saved_step: int | None = None
    unsaved: list[str] = field(default_factory=list)
    seed: int | None = None  # that the next attempt must have


@dataclass(frozen=True)
class Patience:
    join: float = 0.0
    last_call: float = 0.0  # for more than the least number of nodes, at the first start only
    twins: float | None = None  # with static: for one of two nodes with the same number to turn out dead


def muster(
    ledger: Ledger, answers: Mapping[str, Ready], patience: Patience, waited: float, since_arrival: float
) -> Seating | End | None:
    """Return None to wait for more nodes."""
    terms, verdict = ledger.terms, ledger.verdict
    uses_run = any(each.uses_run for each in answers.values())

    def end(exit_code: int, summary: str) -> End:
        steps = [each.saved_step for each in answers.values() if each.saved_step is not None]
        unsaved = sorted({folder for each in answers.values() for folder in each.unsaved})
        first = next(iter(answers))
        writers = list(answers) if unsaved else []
        address, port = ledger.nodes[first].address, answers[first].port
        return End(exit_code, summary, uses_run, max(steps, default=None), unsaved, writers, address, port)

    if verdict and verdict.give_up and verdict.fault:
        return end(
            verdict.give_up.exit_code, f"the job failed at rank {verdict.fault.culprit.rank}: {verdict.give_up.reason}."
        )
    if verdict and verdict.why == "finished":
        count = len(ledger.history)
        return end(
            exit_codes.FINISHED, f"finished after {count} restart{'s' * (count != 1)}." if count else "finished."
        )
    if ledger.stop:
        return end(exit_codes.STOPPED, "")
    if ledger.refusal:
        return end(exit_codes.BAD_INPUT, f"the nodes disagree: {ledger.refusal}.")
    ailments = {node: each.ailment for node, each in answers.items() if each.ailment}
    fit = [node for node in ledger.nodes if node not in ailments and node not in ledger.leaving]
    if ledger.attempt < 0 and patience.twins is not None and (twin := _twin(ledger, fit)):
        return end(exit_codes.BAD_INPUT, twin) if since_arrival >= patience.twins else None
    if len(fit) < terms.least:
        if waited < patience.join:
            return None
        if ailments:
            return end(exit_codes.HOPELESS, f"the job failed: {next(iter(ailments.values()))}.")
        have = f"{len(fit)} of the {terms.least} nodes that it needs"
        return end(exit_codes.STOPPED, f"the job has only {have} after {patience.join:g} s.")
    if ledger.attempt < 0 and len(fit) < terms.most and since_arrival < patience.last_call:
        return None
    seats = _seats(ledger, fit, is_static=patience.twins is not None)
    is_same = seats == [each.id for each in ledger.seats]
    seed = next((each.seed for each in answers.values() if each.seed is not None), None)
    return Seating(None if is_same else seats, answers[seats[0]].port, list(ailments), uses_run, seed)


def _seats(ledger: Ledger, fit: list[str], is_static: bool) -> list[str]:
    """A member keeps its seat, and so its ranks' numbers, unless the job shrinks."""

    def place(node: str) -> tuple[int, bool]:
        return ledger.nodes[node].node_rank or 0, not ledger.nodes[node].hosts_store

    seats, is_fit = [each.id for each in ledger.seats], set(fit)
    seated = set(seats)
    spares = [node for node in fit if node not in seated]
    if not seats:
        spares.sort(key=place)
    empty = [seat for seat, node in enumerate(seats) if node not in is_fit]
    for seat in empty:
        seats[seat] = spares.pop(0) if spares else ""
    seats = list(filter(None, seats))
    while spares and len(seats) < ledger.terms.most:
        seats.append(spares.pop(0))
    seats = [spares.pop(0) if spares and node in ledger.shunned else node for node in seats]
    return sorted(seats, key=place) if is_static else seats


def _twin(ledger: Ledger, fit: list[str]) -> str | None:
    names: dict[int | None, str] = {}
    for card in map(ledger.nodes.__getitem__, fit):
        if (other := names.setdefault(card.node_rank, card.name)) != card.name:
            return f"the nodes disagree: {other} and {card.name} both have --node-rank {card.node_rank}."
    return None
