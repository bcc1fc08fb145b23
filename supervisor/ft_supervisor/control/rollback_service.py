"""A launcher's part in `ftctl rollback`. The ranks are ended first, so that it works on a stalled job too.

Only rank 0 adds checkpoints and removes them. Once it is gone, its launcher can choose the state and note the rollback
with no race. If there is then no such state, the job resumes as after `ftctl restart --force`.
"""

from pathlib import Path

from msgspec import Struct

from ft_supervisor.control import protocol
from ft_supervisor.control.protocol import Answer
from ft_supervisor.errors import BadInput
from ft_supervisor.events import schema
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.processes.loop import in_background
from ft_worker.errors import CheckpointError
from ft_worker.protocol.messages import Rollback

FAILED = "ftctl rollback has failed: "


class WentBack(Struct):  # broadcast to all nodes
    node: str
    rollback: Rollback | None
    problem: str = ""


def serve(node: Node, request: protocol.RollBack) -> Answer:
    state = node.rdzv.job_state
    if state.is_ending or node.stop:
        return Answer(refusal="the job is ending. Run this again once it has ended")
    if request.attempt != state.attempt or not state.is_running or state.is_restart_forced:
        return Answer(refusal="the job is restarting. Run this again once it has")
    node.rdzv.request_restart(is_forced=True, go_back=request.go_back)
    return Answer()


def after_attempt(node: Node, attempt: Attempt, last_step: int) -> None:
    """Do what `ftctl rollback` has asked for in this attempt, if anything. Call it once the ranks are gone."""
    rdzv, restart = node.rdzv, node.rdzv.job_state.restart
    if not (restart and (request := restart.go_back) and attempt.assignment.group_rank == 0):
        return
    training, from_step = attempt.training, max(last_step, attempt.last_step())
    cache = node.snapshot_service.find(request.folder)

    def roll_back() -> Rollback:
        from ft_supervisor.control.go_back import Training

        if training is None or cache is None or training["folder"] != request.folder or not rdzv.has_lease:
            raise BadInput(f"the job no longer trains in {request.folder}")
        cache.renew()
        found = Training(Path(request.folder), training["lineage"])
        is_in_memory = any(header.step <= request.to_step for header, _, _ in cache.inventory().replicas)
        found.source(request, is_in_memory=is_in_memory, verifies=False)
        return found.roll_back(request, from_step, is_logged=True)

    outcome = in_background("rollback", roll_back, catches=(BadInput, CheckpointError, OSError))
    while not (outcome.done() or node.stop.is_out_of_time):
        node.loop.until(lambda: False, 0.01)
    if outcome.done():
        error = outcome.exception()
        rdzv.broadcast(WentBack(rdzv.this_node.id, None if error else outcome.result(), str(error or "")))


def log(node: Node, message: WentBack) -> None:
    is_echo = message.node != node.rdzv.this_node.id
    if message.rollback:
        node.log.emit(schema.RolledBack(*message.rollback, is_echo=is_echo))
    else:
        node.log.warn(f"{FAILED}{message.problem}.", is_echo)
