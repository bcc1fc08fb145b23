"""Asks a running job to save, to stop, to restart, to drain a node or to have a fault, and waits for the result."""

import time
from collections.abc import Mapping

from ft_supervisor.control import protocol
from ft_supervisor.control.client import ControlClient, JobStatus, Unreachable, status
from ft_supervisor.errors import BadInput
from ft_supervisor.events.console import describe_drain
from ft_supervisor.events.schema import Drained, Injected
from ft_supervisor.text import listed
from ft_worker.protocol import exit_codes
from ft_worker.protocol.messages import Injection

_POLL = 0.05
_MAX_LISTED = 10


class Failed(Exception):
    """The job took the request, and could not do it."""


def save(client: ControlClient, *, wait: bool = True) -> protocol.Checkpoint | None:
    """Return the checkpoint once it is on disk."""
    now = _wait_until_started(client)
    if not now.uses_run:
        raise BadInput(f"run {client.run} is in no Run or Trainer's loop, so only its script knows how to save")
    began, before, failed_before, asked_in = time.monotonic(), now, now.failed_save, None
    while True:
        # A restart loses the request, so each attempt is asked.
        if asked_in != now.attempt and now.state == "running" and now.step is not None:
            try:
                client.ask(protocol.Save())
            except Unreachable:
                now = status(client)
            asked_in, began, before = now.attempt, time.monotonic(), now
            if not wait:
                return None
        time.sleep(_POLL)
        now = status(client)
        if is_saved(before, now, time.monotonic() - began):
            return now.checkpoint
        if now.summary is not None:
            raise Failed(f"the job ended before it had saved: {now.summary}")
        if now.failed_save not in (None, failed_before):
            raise Failed(now.failed_save)


def is_saved(before: JobStatus, now: JobStatus, waited: float) -> bool:
    """Say whether the requested checkpoint is there. An older one counts only if no rank has stepped since."""
    if not (checkpoint := now.checkpoint) or checkpoint.step < _furthest_step(before):
        return False
    is_new = not before.checkpoint or before.checkpoint.path != checkpoint.path
    return is_new or (checkpoint.step >= _furthest_step(now) and (waited >= protocol.LAG or not now.ranks))


def _furthest_step(now: JobStatus) -> int:
    return max((each.step or 0 for each in now.ranks), default=0)


def stop(client: ControlClient, *, wait: bool = True) -> str | None:
    """Return the job's last line, once this machine's launchers have exited."""
    client.ask(protocol.Stop())
    while wait:
        if (summary := status(client).summary) is not None:
            return summary
        time.sleep(_POLL)
    return None


def restart(client: ControlClient, *, is_forced: bool, wait: bool = True) -> JobStatus | None:
    """Return the status once the new ranks have started, and have resumed if the launcher keeps their state."""
    client.ask(request := protocol.Restart(_wait_until_started(client).attempt or 0, is_forced))
    while wait:
        time.sleep(_POLL)
        now = status(client)
        if now.exit_code == exit_codes.FINISHED and now.attempt != request.attempt:
            return now
        if now.summary is not None:
            raise Failed(f"the job ended before it had restarted: {now.summary}")
        if now.state == "running" and now.attempt != request.attempt and (now.resumed or not now.uses_run):
            return now
        if now.state == "running" and any(each.state == "stalled" for each in now.ranks):
            try:
                client.ask(request)  # to learn whether it would wait for good
            except BadInput as error:
                raise Failed(f"the restart is still to come: {error}") from None
    return None


def drain(client: ControlClient, node: str, *, wait: bool = True) -> Drained | None:
    """Return how it has ended, once the job goes on without the node."""
    _wait_until_started(client)
    answer = client.ask(protocol.Drain(node))
    request = protocol.Drain(answer.name)  # by its id from now on, since node ranks move
    while (end := answer.drain_end) is None:
        if answer.is_waiting and not wait:
            return None
        time.sleep(_POLL)
        try:
            answer = client.ask(request)
        except Unreachable as error:  # it may have been this machine's launcher
            ends = [each for each in client.events if isinstance(each, Drained) and each.target_id == request.node]
            if not ends:
                raise Failed(f"the drain was not seen to its end: {error}") from None
            answer.drain_end = ends[-1]
        except BadInput as error:
            raise Failed(str(error)) from None
    if not end.is_complete:
        raise Failed(describe_drain(end))
    return end


def inject(client: ControlClient, kind: str, fields: Mapping[str, str], timeout: float) -> protocol.Outcome | None:
    """Return the outcome, or None if the fault is for later, or has not come after `timeout` seconds."""
    fault = (request := protocol.Inject(kind, dict(fields))).read()
    _check_target(fault, _wait_until_started(client))
    name = client.ask(request).name
    is_for_later = fault.step is not None or fault.during_save or fault.kind in ("failed-write", "setup-hang")
    deadline = time.monotonic() + (0 if is_for_later else timeout)
    while True:
        try:
            answer = client.ask(protocol.GetOutcome(name))
        except Unreachable:  # the fault may have ended this launcher
            for event in client.events:
                if isinstance(event, Injected) and event.name == name:
                    return protocol.Outcome(event.rank, event.node, event.pid, event.step)
            raise Failed("the job ended before the fault came") from None
        if (outcome := answer.outcome) and outcome.problem:
            raise BadInput(f"rank {outcome.rank} cannot have the fault {fault.kind}: {outcome.problem}")
        if outcome or (answer.is_waiting and time.monotonic() >= deadline):
            return outcome
        time.sleep(_POLL / 5)


def _wait_until_started(client: ControlClient) -> JobStatus:
    while (now := status(client)).state == "starting":
        time.sleep(_POLL)
    if now.summary is not None:
        client.ask(protocol.GetStatus())  # raises Unreachable, with the reason
    return now


def _check_target(fault: Injection, now: JobStatus) -> None:
    ranks = sorted({*range(now.world_size or 0), *(each.rank for each in now.ranks)})
    nodes = sorted({*(each.node for each in now.ranks), *now.idle_nodes})
    if fault.rank is not None and fault.rank not in ranks:
        is_range = len(ranks) > _MAX_LISTED and ranks == list(range(len(ranks)))
        known = f"0 to {ranks[-1]}" if is_range else listed(ranks, _MAX_LISTED)
        raise BadInput(f"there is no rank {fault.rank}. The ranks are {known}")
    if fault.node is not None and fault.node not in nodes:
        raise BadInput(f"there is no node {fault.node!r}. The nodes are {listed(nodes, _MAX_LISTED)}")
    if fault.step is not None and fault.step <= (now.step or 0):
        raise BadInput(f"the job has finished step {now.step} already. Leave the step out for a fault now")
