"""Takes `ftctl restart`'s request, unless the restart would lose the training."""

from collections.abc import Iterable

from ft_supervisor.control import protocol
from ft_supervisor.control.protocol import Answer, NodeStatus
from ft_supervisor.node.node import Node
from ft_supervisor.policy.restarts import RestartBudget, Resumability


def serve(node: Node, request: protocol.Restart, statuses: Iterable[NodeStatus]) -> Answer:
    """`ftctl` repeats the request if the job stalls meanwhile."""
    state = node.rdzv.job_state
    if state.is_ending or node.stop:
        return Answer(refusal="the job is ending")
    if request.attempt < state.attempt or (state.restart and not state.is_running):
        return Answer()  # that attempt is over
    if request.attempt > state.attempt or not state.is_running:
        return Answer(refusal="the job is restarting already")
    members = [each for each in statuses if each.attempt == state.attempt and each.ranks]
    if not request.is_forced and (loss := _loss(members, node.spec.budget)):
        return Answer(refusal=f"{loss}. --force restarts it all the same")
    node.rdzv.request_restart(request.is_forced)
    return Answer()


def _loss(members: list[NodeStatus], budget: RestartBudget) -> str | None:
    """As after a fault, `--max-restarts` is the user's word that the script resumes by itself."""
    can_resume = max((each.resumability for each in members), default=Resumability.UNKNOWN).is_possible
    if not (can_resume or (budget.is_given and budget.max_restarts)):
        return "nothing shows that the script would resume, so it may train from the start and overwrite what it saved"
    if members and all(each.lacks_state for each in members):
        return "the job is stalled and cannot save, and it has no state in memory or on disk, so it would start anew"
    return None
