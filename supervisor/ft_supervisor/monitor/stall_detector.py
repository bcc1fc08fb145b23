"""Finds the hangs of a script that sets no timeout, by gathering the facts on which `policy.stalls` decides.

While steps are made it only reads counters. Once they stand still it samples the ranks' stacks, CPU time and I/O.
"""

import math
import time
from collections.abc import Callable

from ft_supervisor.node.node import Node
from ft_supervisor.policy import stalls
from ft_supervisor.policy.analysis import StallStatus
from ft_supervisor.policy.hangs import Deadline
from ft_supervisor.policy.samples import StackSample
from ft_supervisor.policy.stalls import StallClock, StallLimits, Usage, Waiting
from ft_supervisor.processes import linux, usage
from ft_supervisor.ranks.group import RankGroup
from ft_supervisor.ranks.rank import Rank

_TIME_TO_ATTACH = 30.0


class StallDetector:
    def __init__(self, node: Node, group: RankGroup, world_size: int, is_cancelled: Callable[[], object]) -> None:
        settings = node.spec.settings
        self._limits = StallLimits(
            settings.freeze_timeout,
            settings.collective_timeout,
            settings.idle_timeout,
            settings.stall_warning,
            settings.gap_factor,
            world_size,
        )
        self._node, self._group, self._is_cancelled = node, group, is_cancelled
        self._ranks_elsewhere = world_size - node.spec.ranks
        self._began = self._sampled_at = time.monotonic()
        self.clock = StallClock(self._limits, node.longest_gaps, self._began)
        self.is_warning_due = False
        self._markers: object = self._current_markers()
        self._counts: dict[int, tuple[int, int]] = {}  # of collectives and forward passes, by pid
        self._usage: dict[int, Usage] | None = None  # at the last sample of this stall
        self._py_spy_at: dict[Rank, float] = {}  # for ranks that only py-spy can tell to be waiting

    def check(self, now: float, has_timeout: bool) -> list[Deadline]:
        """Return the limits that are running. One has passed only if a sample of the ranks has just confirmed it."""
        self._read_markers(now)
        running = self._deadlines(now, has_timeout)
        is_due = now >= max(self.clock.progress_at, self._sampled_at) + self._limits.sample_period
        if is_due or (running and running[0].at <= now):
            self._sample()
            self._read_markers(time.monotonic())
            running = self._deadlines(now, has_timeout)
            self._warn(now, has_timeout)
        return running

    def stall(self, now: float, has_timeout: bool) -> StallStatus:
        self._read_markers(now)
        is_idle = self.clock.is_idle(self._sampled_at)  # py-spy may have taken seconds since
        return StallStatus(self.clock.is_stalled(now, self._shows_progress(), has_timeout), is_idle)

    def is_still_stalled(self, now: float, has_timeout: bool) -> bool:
        self._read_markers(now)
        return self.clock.is_still_stalled(now, self._shows_progress(), has_timeout)

    def is_asleep(self, now: float) -> bool:
        """A rank that polls is awake now and then, so one sample is not enough."""
        since = now - (self._limits.idle or 0.0)
        return all(rank.slept_at is not None and rank.slept_at > since for rank in self._group.trainers)

    def _shows_progress(self) -> bool:
        return any(rank.probe and rank.probe.may_train for rank in self._group.all_ranks)

    def _read_markers(self, now: float) -> None:
        if (markers := self._current_markers()) != self._markers:
            self._markers, self._usage, self._py_spy_at = markers, None, {}
            for rank in self._group.living:
                rank.stack_sample = rank.slept_at = None
            self._note_progress(now)

    def _deadlines(self, now: float, has_timeout: bool) -> list[Deadline]:
        trainers = self._group.trainers
        others = [rank for rank in self._group.all_ranks if rank not in trainers]
        self.clock.ignore_time_before(self._node.loop.awake_since)
        if not self._ranks_elsewhere and all(rank.stopped_since is not None for rank in trainers):
            self.clock.ignore_time_before(now)
        return self.clock.deadlines([each for rank in [*trainers, *others] if (each := rank.symptoms())], has_timeout)

    def _current_markers(self) -> object:
        return [marker for rank in self._group.all_ranks if any(marker := rank.progress_marker())]

    def _note_progress(self, now: float) -> None:
        self.clock.ignore_time_before(self._node.loop.awake_since)
        ranks = self._group.all_ranks
        readings = [each for rank in ranks for each in rank.readings()]
        sections = {f"section {each.name}" for reading in readings for each in reading.sections if each.name != "step"}
        has_stepped = any(rank.probe and rank.probe.steps for rank in ranks) or any(r.last_heartbeat for r in readings)
        self.clock.note_progress(now, sections or ["step" if has_stepped else "start-up"])

    def _sample(self) -> None:
        before = {rank.pid: rank.stack_sample for rank in self._group.living}
        for rank in self._group.living if self._limits.idle else ():
            rank.slept_at = time.monotonic() if rank.probe and linux.is_in_timed_sleep(rank.pid) else rank.slept_at
        self._sample_stacks()
        ranks, now = self._group.living, time.monotonic()
        threads = {rank.pid: rank.probe.thread for rank in ranks if rank.probe and rank.probe.thread}
        earlier, self._usage = self._usage, usage.measure(self._node.own_sessions(), threads)
        seconds, self._sampled_at = now - self._sampled_at, now
        if any(linux.is_traced(rank.pid) or (rank.stack_sample and rank.stack_sample.is_in_debugger) for rank in ranks):
            self.clock.ignore_time_before(now)
        samples = {rank.pid: rank.probe.stack_sample for rank in ranks if rank.probe and rank.probe.stack_sample}
        counts = {pid: (sample.collectives, sample.forwards) for pid, sample in samples.items()}
        if any(each != self._counts.get(pid, (0, 0)) for pid, each in counts.items()):
            self._note_progress(now)
        self._counts = counts
        current = {rank: rank.stack_sample for rank in ranks if rank.stack_sample}
        failed = next((rank.number for rank, sample in current.items() if sample.nccl_error), None)
        if earlier is None:
            self.clock.note_sample(now, waiting=Waiting(failed=failed))
            return
        uses = {pid: each.since(earlier.get(pid, Usage())) for pid, each in self._usage.items()}
        spinning = {
            rank.pid for rank, each in current.items() if each.spins_since(before.get(rank.pid) or StackSample())
        }
        on_nccl = {pid for pid, sample in samples.items() if sample.uses_nccl}
        is_active = uses.keys() != earlier.keys() or any(
            stalls.is_active(use, seconds, uses_nccl=pid in on_nccl, spins=pid in spinning) for pid, use in uses.items()
        )
        has_work = any(stalls.is_working(use, seconds, spins=pid in spinning) for pid, use in uses.items())
        in_setup = [rank for rank, sample in current.items() if sample.is_in_setup]
        burning = {pid for pid in spinning & uses.keys() if stalls.is_working(uses[pid], seconds, spins=False)}
        spinner = next((rank.number for rank in in_setup if rank.pid in burning), None)
        group_timeout = max((each.group_timeout for each in samples.values()), default=0.0)
        waiting = Waiting(bool(in_setup), spinner, failed, group_timeout)
        is_deadlocked = self._all_wait() and not has_work
        self.clock.note_sample(now, is_active=is_active, is_deadlocked=is_deadlocked, waiting=waiting)

    def _sample_stacks(self) -> None:
        """py-spy pauses the ranks, so it runs only once for a rank, when that has been unclear for a whole limit."""
        now, limit = time.monotonic(), self._limits.collective or math.inf
        is_thorough = any(each <= now for each in self._py_spy_at.values())
        self._group.sample_stacks(is_thorough=is_thorough, is_cancelled=self._is_cancelled)
        self._py_spy_at = {
            rank: math.inf if is_thorough else self._py_spy_at.get(rank, now + limit)
            for rank in self._group.trainers
            if (rank.stack_sample.may_wait_unseen if rank.stack_sample else rank.probe and rank.probe.is_awaited)
        }

    def _all_wait(self) -> bool:
        """Say whether all wait in collectives. A group with members outside this job may have some at work."""
        here = sum(not rank.is_host for rank in self._group.all_ranks)
        known = here + here * self._ranks_elsewhere // self._node.spec.ranks
        samples = [rank.stack_sample for rank in self._group.trainers]
        return all(
            each and each.waits_in and (each.is_from_outside or 0 < each.group_size <= known) for each in samples
        )

    def _warn(self, now: float, has_timeout: bool) -> None:
        ranks, log = self._group.all_ranks, self._node.log
        time_to_attach = min(_TIME_TO_ATTACH, self._limits.warning or math.inf)
        are_opaque = self._group.are_wrappers and not any(rank.probe or rank.readings() for rank in ranks)
        if are_opaque and now - self._began >= time_to_attach / 2:
            log.warn_once("no rank reports steps or collectives, so only processes, CPU use and I/O are watched.")
        self.is_warning_due |= self.clock.take_warning(now, self._shows_progress(), has_timeout)
