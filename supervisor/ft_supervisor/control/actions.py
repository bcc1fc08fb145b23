"""Asks a running job to save, to stop or to have a fault, and waits for the result."""

import time
from collections.abc import Mapping

from ft_supervisor.control.client import ControlClient, Unreachable, status
from ft_supervisor.control.injector import FaultInjector
from ft_supervisor.errors import BadInput
from ft_supervisor.text import listed
from ft_worker.protocol.ipc import Message

_POLL = 0.05
_LAG = 3.0  # of another node's part of the status
_MOST_LISTED = 10


class Failed(Exception):
    """The job took the request, and could not do it."""


def save(remote: ControlClient, *, wait: bool = True) -> Message | None:
    """Return the checkpoint once it is on disk."""
    now = _once_running(remote)
    if not now["uses_run"]:
        raise BadInput(f"run {remote.run} is in no Run or Trainer's loop, so only its script knows how to save")
    began, before, failed_before, asked_in = time.monotonic(), now, now["failed_save"], None
    while True:
        # A request is lost with the ranks that had it.
        if asked_in != now["attempt"] and now["state"] == "running" and now["step"] is not None:
            try:
                remote.ask("save")
            except Unreachable:
                now = status(remote)
            asked_in, began, before = now["attempt"], time.monotonic(), now
            if not wait:
                return None
        time.sleep(_POLL)
        now = status(remote)
        if is_saved(before, now, time.monotonic() - began):
            return dict(now["checkpoint"])
        if not now["ranks"] and now["summary"]:
            raise Failed(f"the job ended before it had saved: {now['summary']}")
        if now["failed_save"] not in (None, failed_before):
            raise Failed(now["failed_save"])


def is_saved(before: Message, now: Message, waited: float) -> bool:
    """Other nodes' steps come late, so the checkpoint from before counts only once no rank can be beyond it."""
    if not (checkpoint := now["checkpoint"]) or checkpoint["step"] < _furthest(before):
        return False
    is_new = not before["checkpoint"] or before["checkpoint"]["path"] != checkpoint["path"]
    return is_new or (checkpoint["step"] >= _furthest(now) and (waited >= _LAG or not now["ranks"]))


def _furthest(now: Message) -> int:
    return max((each["step"] or 0 for each in now["ranks"]), default=0)


def stop(remote: ControlClient, *, wait: bool = True) -> Message | None:
    """Return the status once this machine's launchers have exited."""
    remote.ask("stop")
    while wait:
        if (now := status(remote))["summary"]:
            return now
        time.sleep(_POLL)
    return None


def inject(remote: ControlClient, kind: str, fields: Mapping[str, str], timeout: float) -> Message | None:
    """Return the outcome, or None if the fault is for later, or has not come after `patience`."""
    try:
        fault = FaultInjector.read(kind, fields)
    except ValueError as error:
        raise BadInput(str(error)) from None
    _check_target(fault.rank, fault.node, fault.step, _once_running(remote))
    name = remote.ask("inject", fault=kind, fields=dict(fields))["name"]
    is_for_later = fault.step is not None or fault.during_save or fault.kind == "failed-write"
    deadline = time.monotonic() + (0 if is_for_later else timeout)
    while True:
        try:
            answer = remote.ask("outcome", name=name)
        except Unreachable:  # the fault has ended this launcher
            if not (
                found := [each for each in remote.events if each["kind"] == "injected" and each.get("name") == name]
            ):
                raise Failed("the job ended before the fault came") from None
            return found[0]
        if (outcome := answer["outcome"]) and "problem" in outcome:
            raise BadInput(f"rank {outcome['rank']} cannot have the fault {fault.kind}: {outcome['problem']}")
        if outcome or (answer["is_waiting"] and time.monotonic() >= deadline):
            return outcome and dict(outcome)
        time.sleep(_POLL / 5)


def _once_running(remote: ControlClient) -> Message:
    while (now := status(remote))["state"] == "starting":
        time.sleep(_POLL)
    if now["summary"]:
        remote.ask("status")  # which raises with the reason
    return now


def _check_target(rank: int | None, node: str | None, step: int | None, now: Message) -> None:
    ranks = sorted({*range(now["world_size"]), *(each["rank"] for each in now["ranks"])})
    nodes = sorted({*(each["node"] for each in now["ranks"]), *now["idle_nodes"]})
    if rank is not None and rank not in ranks:
        is_run = len(ranks) > _MOST_LISTED and ranks == list(range(len(ranks)))
        known = f"0 to {ranks[-1]}" if is_run else listed(ranks, _MOST_LISTED)
        raise BadInput(f"there is no rank {rank}. The ranks are {known}")
    if node is not None and node not in nodes:
        raise BadInput(f"there is no node {node!r}. The nodes are {listed(nodes, _MOST_LISTED)}")
    if step is not None and step <= (now["step"] or 0):
        raise BadInput(f"the job has finished step {now['step']} already. Leave the step out for a fault now")
