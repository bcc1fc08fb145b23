"""The job, as one node takes part in it: muster after muster, with an attempt between each two, until one ends it."""

import contextlib
import time
from collections.abc import Mapping

from ft_supervisor.node import recovery
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.ending import Ending, Endings
from ft_supervisor.node.monitor import Monitor
from ft_supervisor.node.node import Node
from ft_supervisor.policy.muster import Patience, Ready, muster
from ft_supervisor.policy.orders import End, Seating
from ft_supervisor.team.team import Dropped, Parted
from ft_worker.protocol import exit_codes

_BETWEEN_CHECKS = 2.0


class Job:
    def __init__(self, node: Node, program: list[str], arguments: list[str]) -> None:
        """`program` and `arguments` are the launcher's own command line."""
        self._node, self._spec, self._team = node, node.spec, node.team
        self._endings = Endings(node, program, arguments)
        self._attempt: Attempt | None = None
        self._defect: str | None = None  # what keeps this node from ever running ranks again
        self._patience = Patience()
        if meeting := node.spec.rendezvous:
            self._patience = Patience(meeting.join_timeout, meeting.last_call, meeting.twin_patience)

    def run(self) -> Ending:
        with contextlib.closing(self._node.folders):
            return self._run()

    def _run(self) -> Ending:
        node = self._node
        try:
            node.make_contact()
        except Parted as error:
            return self._endings.parted(error, None)
        while True:
            try:
                return self._take_part()
            except (Dropped, Parted) as error:
                if self._attempt is not None and node.teardown is not None:
                    self._defect = self._defect or recovery.kill(self._attempt, node)
                if isinstance(error, Parted) or node.stop:
                    return self._endings.parted(error if isinstance(error, Parted) else None, self._attempt)
                node.log.emit("warning", text="the other nodes took this one for lost, and went on. It joins again.")

    def _take_part(self) -> Ending:
        team = self._team
        ailment = self._get_ready()  # before it joins, so that nobody waits for this node
        team.join()
        is_checked = not team.ledger.is_running
        while True:
            if self._attempt is None and team.ledger.attempt >= 0:
                self._node.pool.expect_restart()
            team.wait_for_muster()
            if not is_checked:
                self._back_off()
                ailment = None if team.ledger.is_ending else self._get_ready()
            is_checked = False
            if isinstance(outcome := self._muster(ailment), End):
                return self._endings.ended(outcome)
            if team.ledger.is_running and team.ledger.seat_of(team.card.id) is not None:
                self._run_attempt(outcome)

    def _back_off(self) -> None:
        node, team, verdict = self._node, self._team, self._team.ledger.verdict
        if verdict and verdict.delay and (outage := team.ledger.history.outage) and not team.ledger.is_ending:
            limit = self._spec.settings.outage_timeout
            echo = {} if team.has_decided else {"is_echo": True}
            node.log.emit("backing_off", seconds=verdict.delay, waited=outage.seconds, limit=limit, **echo)
            self._wait(verdict.delay)

    def _wait(self, seconds: float) -> bool:
        """Return False if the job, or this node's part in it, ends first."""
        node, team = self._node, self._team
        return not node.loop.until(lambda: node.stop or team.ledger.is_ending or team.is_out, seconds)

    def _get_ready(self) -> str | None:
        """Return what ails the store's host, or a node that is alone. Any other node leaves because of it."""
        node = self._node
        if self._attempt is not None:
            recovery.wait_for_gpus(self._attempt, node)
        if ailment := self._defect or self._ailment():
            if not self._team.is_needed:
                raise Parted(exit_codes.HOPELESS, f"this node leaves the job: {ailment}.")
            return ailment
        node.pool.prepare(lambda: node.stop)
        return None

    def _ailment(self) -> str | None:
        node = self._node
        folders, deadline = [each.path for each in node.folders.depots], self._end_of_outage()
        while (reason := node.health.check(folders, lambda: node.stop)) and node.health.lacks_only_storage:
            if (left := deadline - time.monotonic()) <= 0:
                break
            node.log.warn_once(f"{reason}. Waiting for it to come back (--ft-outage-timeout).")
            if not self._wait(min(_BETWEEN_CHECKS, left)):
                return None
        return reason and f"node {self._team.card.name} is unhealthy: {reason}"

    def _end_of_outage(self) -> float:
        """The server that has failed the ranks may hold the folders that are checked, too."""
        ledger = self._team.ledger
        if not (ledger.verdict and ledger.verdict.is_outage and ledger.history.outage):
            return 0.0
        return self._node.attempt_ended_at + self._spec.settings.outage_timeout - ledger.history.outage.seconds

    def _muster(self, ailment: str | None) -> Seating | End:
        node, team, attempt, began = self._node, self._team, self._attempt, time.monotonic()
        arrival = (0, began)

        def judge(answers: Mapping[str, Ready]) -> Seating | End | None:
            nonlocal arrival
            now, ledger = time.monotonic(), team.ledger
            is_news = len(answers) != arrival[0]
            arrival = (len(answers), now if len(answers) > arrival[0] else arrival[1])
            outcome = muster(ledger, answers, self._patience, now - began, now - arrival[1])
            if outcome is None and is_news and (meeting := self._spec.rendezvous):
                have = sum(not each.ailment for each in answers.values())
                node.log.emit("waiting", endpoint=meeting.name, have=have, least=meeting.least, most=meeting.most)
            return outcome

        port = 0
        try:
            port = 0 if team.is_alone else node.stores.offer()
        except OSError as error:
            ailment = f"the ranks' store cannot be started: {error}"
        # With other nodes, any muster may end the job after this answer: a stop may come, or too few nodes.
        unsaved = [each.name for each in node.folders.unsaved()] if team.ledger.is_ending or not team.is_alone else []
        uses_run, saved_step = (attempt.uses_run, attempt.saved_step) if attempt else (False, None)
        seed = team.ledger.settled.get("seed", node.environment.seed.kept)
        return team.meet(Ready(port, ailment, uses_run, saved_step, unsaved, seed), judge)

    def _run_attempt(self, seating: Seating) -> None:
        """Return with the attempt's processes gone."""
        node = self._node
        standbys = node.pool.take(lambda: node.stop)
        node.upkeep.mend()
        self._attempt = attempt = Attempt(node, seating, self._attempt)
        node.teardown = attempt.teardown
        try:
            attempt.start(standbys)
        except OSError as error:
            attempt.defect = f"its ranks cannot be started: {error}"
        verdict = Monitor(node, attempt).watch()
        self._defect = recovery.end_ranks(attempt, verdict, node) or attempt.defect or self._defect
