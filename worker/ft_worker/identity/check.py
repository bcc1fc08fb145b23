"""Refuses the state of another training, and lets the same training go on with what its script has changed."""

from typing import Any, NoReturn

from ft_worker import collectives
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.identity.identity import Identity, changed_names
from ft_worker.identity.schedules import Schedules
from ft_worker.protocol import link, variables
from ft_worker.protocol.reports import report

_MOST_NAMED = 4


class IdentityCheck:
    def __init__(self, identity: Identity, schedules: Schedules, how_to_start_anew: str = "use another folder") -> None:
        self.identity, self.text = identity, identity.as_text()
        self.saved: Identity | None = None  # of the state that has been admitted. Older state has none
        self._schedules, self._how_to_start_anew = schedules, how_to_start_anew

    @property
    def is_same_program(self) -> bool:
        return self.saved is not None and not self.identity.changes(self.saved)

    def admit(self, progress: dict[str, Any]) -> None:
        """Raise CheckpointError if another training has made the state."""
        if progress.get("identity"):
            self.saved = saved = Identity.from_text(progress["identity"])
            if differences := self.identity.differences(saved):
                self.object_to(differences, is_about_data=bool(self.identity.difference_in_data(saved)))

    def object_to(self, differences: list[str], *, is_about_data: bool) -> None:
        if not variables.resumes_anyway():
            self._refuse(differences, is_about_data)
        report("notice", text=f"going on as asked, although {_listed(differences)}.")

    def _refuse(self, differences: list[str], is_about_data: bool) -> NoReturn:
        advice, seed = "", self.saved.seed if self.saved else None
        if is_about_data and seed not in (None, self.identity.seed) and link.is_supervised():
            advice = f"If the script draws or splits its data unseeded, add --ft-seed {seed}, which draws as before. "
        elif is_about_data:
            advice = "If the script draws or splits its data unseeded, give that a seed. "
        raise CheckpointError(
            f"it is the state of another training: {_listed(differences)}. {advice}"
            f"To start anew, {self._how_to_start_anew}. To go on regardless, {how_to_go_on()}"
        )

    def after_loading(self) -> None:
        """Loading has replaced the settings of the optimizers and schedulers, of which the script may have new ones."""
        now, saved = self.identity, self.saved
        if saved is None:
            return
        changed = changed_names(now.hyperparameters | now.lengths, saved.hyperparameters | saved.lengths)
        if now.rates != saved.rates or self._schedules.has_any_of(changed):
            self._schedules.apply(saved.rates, changed, now.stretch(saved))

    def report_changes(self) -> None:
        if self.saved is None or collectives.rank() != 0:
            return
        if changes := self.identity.changes(self.saved):
            report(
                "notice", text=f"changed since the state was saved: {' and '.join(changes)}. It resumes all the same."
            )
        if changes := self.identity.changed_schedule(self.saved):
            report("notice", text=f"the script's new schedule holds from here on: {_listed(changes)}.")


def how_to_go_on() -> str:
    return "add --ft-resume-anyway=on" if link.is_supervised() else f"set {variables.RESUME_ANYWAY}=1"


def object_to_data(problem: str) -> None:
    """For a difference that shows only once the loader is read."""
    if not variables.resumes_anyway():
        raise CheckpointError(f"cannot resume: {problem}. To go on regardless, {how_to_go_on()}")
    report("notice", text=f"going on as asked, although {problem}.")


def _listed(phrases: list[str]) -> str:
    rest = len(phrases) - _MOST_NAMED
    return "; ".join(phrases[:_MOST_NAMED] + [f"and {rest} more"] * (rest > 0))
