"""A *drain* takes a node out of a job that goes on, at a step boundary. `JobState` moves each through its stages.

The node is "draining" from the request on. Its attempt ends as for any change of nodes, and the next one begins without
it. It stays until the new ranks have resumed, since after a fault or a failed save they need what is in its memory.
Then it is "drained", and leaves unless it hosts the store.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ft_supervisor.errors import BadInput
from ft_supervisor.policy.updates import NodeDesc
from ft_supervisor.text import listed

# "called_off": the node that was to replace it has gone. "gone": it has left, or was lost, while it was draining.
Stage = Literal["draining", "drained", "called_off", "gone"]
_MAX_LISTED = 10


@dataclass(frozen=True)
class Drain:
    node: NodeDesc
    reason: str
    is_unhealthy: bool  # it must not keep its ranks, even if the job turns out to need it
    position: int  # of the update with which it came to its stage
    stage: Stage = "draining"
    had_ranks: bool = False
    successor: str = ""  # the name of the node that has its ranks, if the job has not shrunk
    step: int | None = None  # from which the job has resumed


def response_to_failures(
    failures: int, has_lasted: bool, has_room: bool, can_save: bool
) -> Literal["drain", "save", "stop"] | None:
    """Say what to do once the health command has failed so often in a row during training.

    One failure may be the command's own. If the job cannot do without the node, a short spell of failures costs only a
    checkpoint. One that has lasted stops the job before the node takes steps with it, unless the stop would lose them.
    """
    if failures < 2:
        return None
    if has_room:
        return "drain"
    if failures == 2:
        return "save"
    return "stop" if has_lasted and can_save else None


def node_named(name: str, nodes: Sequence[NodeDesc], members: Sequence[NodeDesc]) -> NodeDesc:
    """Return the node with this name or id, or else with this node rank, host or address. Raise BadInput."""

    def is_on_host(node: NodeDesc) -> bool:
        """Either side may lack the domain."""
        given, host = name.lower(), node.name.partition("#")[0].lower()
        is_alike = given.startswith(f"{host}.") or host.startswith(f"{given}.")
        return bool(name) and (given in (host, node.address) or is_alike)

    numbered = {str(number): each for number, each in enumerate(members) if each in nodes}
    found = [each for each in nodes if name in (each.name, each.id)]
    found = found or ([numbered[name]] if name in numbered else list(filter(is_on_host, nodes)))
    if len(found) == 1:
        return found[0]
    numbers = {each.id: f" (node rank {number})" for number, each in numbered.items()}
    known = listed([each.name + numbers.get(each.id, "") for each in found or nodes], _MAX_LISTED)
    if found:
        raise BadInput(f"{name!r} could be any of {known}")
    raise BadInput(f"there is no node {name!r}. The nodes are {known}")
