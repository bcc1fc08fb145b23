"""What is known of a fault: the kernel's count of OOM kills, and the ranks' evidence as the event log holds it."""

import contextlib
import math
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from ft_supervisor.events import schema, stacks
from ft_supervisor.node.node import Node
from ft_supervisor.policy.attribution import Evidence, RankError
from ft_supervisor.policy.samples import StackSample
from ft_supervisor.policy.updates import AttemptResult
from ft_worker import cgroup

_TIME_TO_DIE = 20.0  # a process with much memory is counted long before its exit is seen
_OOM_FILES = {1: "memory.oom_control", 2: "memory.events"}  # by the version of cgroups
_OOM_COUNT = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)


class OomKills:
    """Whether the kernel has just killed a process for lack of memory. SIGKILL alone is no evidence of that."""

    def __init__(self) -> None:
        files = (folder / _OOM_FILES[version] for folder, version in cgroup.memory_groups())
        self._file = next((each for each in files if _read_count(each) is not None), None)
        self._count, self._rose_at = _read_count(self._file), -math.inf

    def poll(self) -> None:
        if (count := _read_count(self._file)) is not None and count != self._count:
            self._count, self._rose_at = count, time.monotonic()

    def is_recent(self) -> bool:
        self.poll()
        return time.monotonic() - self._rose_at < _TIME_TO_DIE


def _read_count(file: Path | None) -> int | None:
    with contextlib.suppress(OSError):
        if file and (match := _OOM_COUNT.search(file.read_text())):
            return int(match[1])
    return None


def fault_event(result: AttemptResult, ranks: Sequence[Evidence], node: Node) -> schema.Fault:
    """Describe the fault that has ended an attempt. That of a lost node has no culprit among the ranks."""
    job_state, fault = node.rdzv.job_state, result.fault
    culprit, deadline = (fault.culprit, fault.deadline) if fault else (None, None)
    event = schema.Fault(
        cause=fault.cause if fault else "node_lost",
        diagnosis=fault.diagnosis if fault else "node_lost",
        rank=culprit.rank if culprit else None,
        culprit_node=job_state.name_of(result.node) if fault else job_state.lost[0].name,
        pid=culprit.pid if culprit else None,
        status=culprit.status if culprit else None,
        step=culprit.step if culprit else None,
        place=culprit.place if culprit else "",
        is_stopped=culprit is not None and culprit.is_stopped,
        is_certain=fault is None or fault.is_certain,
        error=_logged_error(culprit.error) if culprit else None,
        timeout=schema.Timeout(deadline.kind, deadline.limit, deadline.section) if deadline else None,
        others=[rank for first, last in result.others for rank in range(first, last + 1)],
        ranks=logged_ranks(ranks),
        stacks=stacks_path(node),
        is_echo=not node.rdzv.has_decided,
    )
    if fault is None:
        is_lost = [each in job_state.lost for each in job_state.members for _ in range(each.ranks)]
        event.lost_nodes = [each.name for each in job_state.lost]
        event.lost_ranks = [rank for rank, lost in enumerate(is_lost) if lost]
        event.others = [rank for rank, lost in enumerate(is_lost) if not lost]
    return event


def stacks_path(node: Node) -> str | None:
    folder = node.spec.logs.folder
    return None if folder == os.devnull else os.path.join(folder, stacks.FILE_NAME)


def logged_ranks(ranks: Sequence[Evidence]) -> list[schema.RankEvidence]:
    return [_logged_rank(each, each.stack_sample or StackSample()) for each in ranks]


def _logged_rank(rank: Evidence, sample: StackSample) -> schema.RankEvidence:
    return schema.RankEvidence(
        rank=rank.rank,
        pid=rank.pid,
        is_host=rank.is_host,
        status=rank.status,
        is_stopped=rank.is_stopped,
        optimizer_steps=rank.optimizer_steps,
        place=rank.place,
        error=_logged_error(rank.error),
        waits_in=sample.waits_in_for_user,
        pending=[schema.Collective(each.name, each.group, each.number, each.shapes) for each in sample.pending],
        threads=[schema.Thread(each.name, list(each.frames), list(each.native)) for each in sample.threads],
    )


def _logged_error(error: RankError | None) -> schema.RankError | None:
    return schema.RankError(error.type, error.text, error.place, error.stack, error.exit_code) if error else None
