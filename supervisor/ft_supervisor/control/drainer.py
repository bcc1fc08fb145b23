"""Asks for drains: of any node for `ftctl drain`, and of this node when its health command fails during training."""

import signal
from dataclasses import dataclass

from ft_supervisor.control import protocol
from ft_supervisor.control.protocol import Answer
from ft_supervisor.errors import BadInput
from ft_supervisor.node.membership_log import drain_event
from ft_supervisor.node.node import Node
from ft_supervisor.policy import drains
from ft_supervisor.policy.updates import NodeDesc


@dataclass(frozen=True)
class HealthChanged:
    """A node's health command has begun to fail, or passes again."""

    node: str
    attempt: int
    is_failing: bool


class Drainer:
    def __init__(self, node: Node) -> None:
        self._node, self._rdzv = node, node.rdzv
        self._health: dict[str, HealthChanged] = {}
        node.rdzv.subscribe(HealthChanged, self._on_health_change)
        node.health.periodic.begin(self._is_training, self._on_failure)

    def serve(self, request: protocol.Drain) -> Answer:
        """`ftctl` repeats the request until the drain is over. Raise BadInput to refuse it."""
        state = self._rdzv.job_state
        known = state.drains.get(request.node)
        node = known.node if known else drains.node_named(request.node, self._nodes(), state.members)
        if drain := state.drain_of(node.id):
            if drain.stage == "draining":
                return Answer(name=node.id, is_waiting=True)
            return Answer(name=node.id, drain_end=drain_event(drain))
        if refusal := state.drain_refusal(node.id):
            raise BadInput(f"node {node.name} cannot be drained: {refusal}")
        self._rdzv.drain(node.id, "ftctl drain")
        return Answer(name=node.id)

    def names_at(self, stage: drains.Stage) -> list[str]:
        by_id = self._rdzv.job_state.drains
        return [each.name for each in self._nodes() if each.id in by_id and by_id[each.id].stage == stage]

    def _nodes(self) -> list[NodeDesc]:
        """Return the job's nodes, and the drained ones whose names no other has taken."""
        state = self._rdzv.job_state
        drained = [each.node for each in state.drains.values() if each.stage == "drained"]
        return list({each.name: each for each in (*drained, *state.nodes.values())}.values())

    def _is_training(self) -> bool:
        rdzv, state = self._rdzv, self._rdzv.job_state
        is_in_job = rdzv.has_lease and not state.drain_of(rdzv.this_node.id)
        return is_in_job and state.is_running and not (self._node.stop or state.is_ending)

    def _on_health_change(self, change: HealthChanged) -> None:
        self._health[change.node] = change
        if change.is_failing and change.node != self._rdzv.this_node.id:
            self._node.health.periodic.run_soon()  # so that the other node learns in time whether it is the only one

    def _fails_everywhere(self) -> bool:
        state = self._rdzv.job_state
        others = state.nodes.keys() - state.drained_or_draining - {self._rdzv.this_node.id}
        return all(self._health.get(each) == HealthChanged(each, state.attempt, True) for each in others)

    def _on_failure(self, reason: str, failures: int, has_lasted: bool) -> None:
        node, rdzv = self._node, self._rdzv
        if failures < 2 and not rdzv.is_single_node:
            rdzv.broadcast(HealthChanged(rdzv.this_node.id, rdzv.job_state.attempt, failures > 0))
        refusal = rdzv.job_state.drain_refusal(rdzv.this_node.id)
        refusal = refusal or ("the command fails on every node" if self._fails_everywhere() else None)
        can_save = node.group is not None and any(rank.is_in_run for rank in node.group.living)
        start = f"node {rdzv.this_node.name} is unhealthy: {reason}. It cannot be drained: {refusal}."
        match drains.response_to_failures(failures, has_lasted, refusal is None, can_save):
            case "drain":
                rdzv.drain(rdzv.this_node.id, reason, is_unhealthy=True)
            case "save" if can_save:
                node.log.warn(f"{start} The job saves, and stops if this lasts.")
                rdzv.broadcast(protocol.Save())
            case "save":
                node.log.warn(f"{start} The job goes on.")
            case "stop":
                node.stop.command = f"--ft-health-command on {rdzv.this_node.name}"
                rdzv.broadcast(protocol.Stop(node.stop.command))
                node.stop.request(signal.SIGUSR1)
