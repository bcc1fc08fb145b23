"""The step that the status shows and that faults wait for. Without `Run`, it counts the steps of all attempts."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ft_supervisor.node.rank import Rank
from ft_supervisor.policy.orders import Card, Entry, Seating
from ft_supervisor.team.team import Team
from ft_worker.protocol.messages import Message

if TYPE_CHECKING:
    from ft_supervisor.node.attempt import Attempt


class StepCount:
    def __init__(self, team: Team, on_known: Callable[[], None]) -> None:
        self.is_known = True
        self._team, self._on_known = team, on_known
        self._attempt: Attempt | None = None
        self._seats: list[Card] = []  # as of the last order
        self._kept: list[str] = []  # the nodes that have a seat in this attempt, and had one in the last
        self._before = 0
        self._told: Message = {"attempt": None}
        team.on("steps so far", self._hear)
        team.listeners.append(self._follow)

    @property
    def before(self) -> int:
        """The steps of earlier attempts that a rank's own count lacks."""
        return 0 if self._attempt is None or self._attempt.uses_run else self._before

    def of(self, rank: Rank) -> int | None:
        """Return its finished steps."""
        if steps := [each.step for each in rank.readings() if each.step is not None]:
            return steps[-1]
        uses_run = self._attempt is not None and self._attempt.uses_run
        return self._before + rank.probe.steps if rank.probe and self.is_known and not uses_run else None

    def begin(self, attempt: "Attempt") -> None:
        """A node that is new to its seat has missed steps, so the first that has kept its own tells it how many."""
        team, earlier = self._team, self._attempt.roster.everyone if self._attempt else []
        self._before += max((rank.probe.steps for rank in earlier if rank.probe), default=0)
        self._attempt = attempt
        is_due = not attempt.uses_run and 0 < len(self._kept) < len(team.ledger.seats)
        self.is_known = not is_due or team.card.id in self._kept
        if is_due and self._kept[0] == team.card.id:
            team.tell("steps so far", attempt=attempt.number, steps=self._before)
        self._hear(self._told)

    def _follow(self, entry: Entry, _: object) -> None:
        seats = self._team.ledger.seats
        if isinstance(entry.order, Seating):
            earlier = {each.id for each in self._seats}
            self._kept = [each.id for each in seats if each.id in earlier]
        self._seats = seats

    def _hear(self, news: Message) -> None:
        self._told = news
        if not self.is_known and self._attempt is not None and news["attempt"] == self._attempt.number:
            self._before, self.is_known = news["steps"], True
            self._on_known()
