"""Carries on the count of epochs that a script keeps for a second loader, in a variable that a restart has reset."""

from typing import Protocol, runtime_checkable

SavedEpochs = tuple[int, int, int | None]  # of the last pass, the sampler's now, and the step from pass to pass


@runtime_checkable
class _HasEpoch(Protocol):
    epoch: int

    def set_epoch(self, epoch: int, /) -> object: ...


class SamplerEpochs:
    """Until a resume, this changes nothing.

    After one, a script that has always moved the epoch on by the same step, and does so again from wherever it now is,
    gets that step from the saved epoch.
    """

    def __init__(self, parts: list[object]) -> None:
        self._parts = [each for each in parts if isinstance(each, _HasEpoch) and type(each.epoch) is int]
        self._scripts: int | None = None  # as the script had set it for the last pass
        self._last = 0
        self._step: int | None = None  # 0 once the steps have differed

    def begin_pass(self) -> None:
        if not self._parts:
            return
        epoch = scripts = self._parts[0].epoch
        if self._scripts is not None:
            step = 1 if self._step is None else self._step
            if step and self._scripts != self._last and scripts - self._scripts == step:
                self._set(epoch := self._last + step)
            self._step = epoch - self._last if self._step in (None, epoch - self._last) else 0
        self._scripts, self._last = scripts, epoch

    def move_on(self, *, is_counted: bool) -> None:
        """Set the epoch of the next pass, in the place of a script that takes it for the one that has resumed."""
        if self._parts:
            self._last += is_counted if self._step is None else self._step
            self._set(self._last)

    def state(self) -> SavedEpochs | None:
        return (self._last, self._parts[0].epoch, self._step) if self._parts else None

    def before_resume(self, saved: SavedEpochs | None) -> int | None:
        """Set the epoch of the pass that resumes. Return the one to give `after_resume`."""
        if not (self._parts and saved):
            return None
        scripts, (self._last, now, self._step) = self._parts[0].epoch, saved
        is_set_since = self._scripts is not None and scripts != self._scripts and scripts > now
        self._scripts = scripts
        self._set(self._last)
        return scripts if is_set_since else now

    def after_resume(self, epoch: int | None) -> None:
        if epoch is not None and epoch != self._last:
            self._set(epoch)

    def _set(self, epoch: int) -> None:
        for each in self._parts:
            each.set_epoch(epoch)
