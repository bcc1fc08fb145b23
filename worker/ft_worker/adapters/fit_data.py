"""A fit's identity as far as its data go, and what can be known of a fit as it is called."""

import contextlib
from typing import Any, NamedTuple

import msgspec
import torch

from ft_worker.identity import datasets
from ft_worker.identity.identity import Identity
from ft_worker.identity.schedules import Schedules

# The names of datasets' attributes that a fit has changed, such as a flag that is set on first use. After a restart
# that fit may return at once and leave them as they were, so they are left out of the identity of the fits after it.
_changed_by_fits: set[str] = set()


class FitData:
    def __init__(self, data: list[Any], identity: Identity) -> None:
        """It removes from the identity what earlier fits have changed."""
        for each in identity.data:
            for name in _changed_by_fits.intersection(each):
                del each[name]
        self.identity, self._datasets = identity, list(zip(data, identity.data, strict=True))

    def note_changes(self) -> None:
        """Call it once the fit has finished."""
        for dataset, before in self._datasets:
            now = datasets.fingerprint(dataset)
            _changed_by_fits.update(name for name in before if now.get(name) != before[name])


class FitOutline(NamedTuple):
    """It is taken before the framework wraps the model, and before it has optimizers or loaders."""

    identity: Identity  # without the data, which only a `FrameworkSession` needs
    data: list[Any]

    @classmethod
    def of(cls, model: torch.nn.Module, data: list[Any], settings: dict[str, Any]) -> "FitOutline":
        weights = [each for each in model.parameters() if not torch.nn.parameter.is_lazy(each)]
        return cls(Identity.of_models([model], weights, Schedules([], []), [], settings), data)

    def with_data(self) -> FitData:
        with contextlib.suppress(Exception):  # it may be just why the fit has no exact resume
            fingerprints = [datasets.fingerprint(each) for each in self.data]
            return FitData(self.data, msgspec.structs.replace(self.identity, data=fingerprints))
        return FitData([], self.identity)
