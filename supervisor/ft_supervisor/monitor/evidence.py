"""Evidence as the event log holds it."""

import contextlib
import math
import os
import re
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ft_supervisor.events import stacks
from ft_supervisor.node.node import Node
from ft_supervisor.policy.attribution import Evidence, RankError, StackSample
from ft_supervisor.policy.job_state import JobState
from ft_supervisor.policy.updates import AttemptResult


def fields(ranks: Sequence[Evidence], node: Node) -> dict[str, Any]:
    folder = node.spec.logs.folder
    path = None if folder == os.devnull else os.path.join(folder, stacks.FILE_NAME)
    return {"ranks": [_of_rank(each) for each in ranks], "stacks": path}


def of_fault(result: AttemptResult, culprit_node: str) -> dict[str, Any]:
    assert result.fault is not None
    fault, culprit, deadline = result.fault, result.fault.culprit, result.fault.deadline
    return {
        "cause": fault.cause,
        "diagnosis": fault.diagnosis,
        "rank": culprit.rank,
        "culprit_node": culprit_node,
        "pid": culprit.pid,
        "status": culprit.status,
        "step": culprit.step,
        "place": culprit.place,
        "is_stopped": culprit.is_stopped,
        "is_certain": fault.is_certain,
        "error": _of_error(culprit.error),
        "timeout": deadline and {"kind": deadline.kind, "limit": deadline.limit, "section": deadline.section},
        "others": [rank for first, last in result.others for rank in range(first, last + 1)],
    }


def of_loss(job_state: JobState) -> dict[str, Any]:
    """Return a fault that is no rank's."""
    nodes = [card for card in job_state.members for _ in range(card.ranks)]
    return dict.fromkeys(("rank", "pid", "status", "step", "error", "timeout")) | {
        "cause": "node_lost",
        "diagnosis": "node_lost",
        "culprit_node": job_state.lost[0].name,
        "lost_nodes": [card.name for card in job_state.lost],
        "lost_ranks": [rank for rank, card in enumerate(nodes) if card in job_state.lost],
        "place": "",
        "is_stopped": False,
        "is_certain": True,
        "others": [rank for rank, card in enumerate(nodes) if card not in job_state.lost],
    }


def _of_rank(rank: Evidence) -> dict[str, Any]:
    stack_sample = rank.stack_sample or StackSample()
    return {
        "rank": rank.rank,
        "pid": rank.pid,
        "is_host": rank.is_host,
        "status": rank.status,
        "is_stopped": rank.is_stopped,
        "optimizer_steps": rank.optimizer_steps,
        "place": rank.place,
        "error": _of_error(rank.error),
        "waits_in": stack_sample.waits_in,
        "pending": [asdict(each) for each in stack_sample.pending],
        "threads": [asdict(each) for each in stack_sample.threads],
    }


def _of_error(error: RankError | None) -> dict[str, Any] | None:
    return {key: value for key, value in asdict(error).items() if key not in ("at", "is_outage")} if error else None


# Whether the kernel has just killed a process for lack of memory. SIGKILL alone is no evidence of that.


CGROUPS = Path("/sys/fs/cgroup")
_TIME_TO_DIE = 20.0  # a process with much memory is counted long before its exit is seen
_COUNT = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)


class OomKills:
    """Make one when an attempt starts, and `look` now and then."""

    def __init__(self) -> None:
        self._counter = next((each for each in _counters() if _read(each) is not None), None)
        self._count, self._rose_at = _read(self._counter), -math.inf

    def look(self) -> None:
        if (count := _read(self._counter)) is not None and count != self._count:
            self._count, self._rose_at = count, time.monotonic()

    def is_recent(self) -> bool:
        self.look()
        return time.monotonic() - self._rose_at < _TIME_TO_DIE


def _counters() -> list[Path]:
    """Return where this cgroup's count may be, in version 1 or 2. A container may have its own cgroup for a root."""
    found = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("memory", ""):
                root, name = CGROUPS / controllers, "memory.oom_control" if controllers else "memory.events"
                own = root / path.lstrip("/")
                found += [each / name for each in (own, *own.parents) if each.is_relative_to(root)]
    return found


def _read(counter: Path | None) -> int | None:
    with contextlib.suppress(OSError):
        if counter and (match := _COUNT.search(counter.read_text())):
            return int(match[1])
    return None
