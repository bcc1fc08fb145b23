"""Finds out which of the script's datasets it trains on, and refuses a resume in which those differ.

A dataset is looked at when it is first seen: as `Run` is entered, at the first loop, or at a pass. The script has run
the same code by then in each attempt, whatever it does to the dataset later.
"""

import gc
import itertools
from collections.abc import Container, Iterable
from types import FunctionType, ModuleType
from typing import Any

import msgspec
from msgspec.structs import replace

from ft_worker.identity import datasets
from ft_worker.identity.datasets import Fingerprint
from ft_worker.identity.identity import Identity, IdentityCheck

_DEEPEST, _MOST_HELD = 5, 256


def fingerprint(dataset: Any) -> Fingerprint:
    return datasets.fingerprint(dataset, is_in_use=True)


class TrainedData:
    def __init__(self, check: IdentityCheck, at_entry: Iterable[Any]) -> None:
        """`check.identity` has the fingerprints of `at_entry`."""
        self._check = check
        self._at_entry = dict(zip(map(id, at_entry), check.identity.data, strict=True))
        self._at_first_loop: dict[int, Fingerprint] = {}
        self._used: tuple[list[Fingerprint], list[Fingerprint]] = [], []  # of either kind
        self._of_pass: list[Fingerprint] = []
        self._saved: tuple[list[Fingerprint], list[Fingerprint]] = [], []  # at the first loop, and of the pass
        self._passing: int | None = None
        self.text = ""
        self._describe(check.identity.data[:1])  # the likeliest, which stands if no loop names its loader

    def take_up(self, progress: dict[str, Any]) -> None:
        if saved := self._check.saved:
            self.text = progress.get("data", "")
            self._saved = msgspec.json.decode(self.text) if self.text else ([], [])
            self._used[0].extend(_matching(self._at_entry.values(), saved.data))
            self._describe(self._used[0])

    def on_first_loop(self, found: Iterable[Any]) -> None:
        self._at_first_loop = {id(each): fingerprint(each) for each in found if id(each) not in self._at_entry}
        self._compare([*self._at_first_loop.values(), *self._at_entry.values()], self._saved[0])
        self._used[1].extend(_matching(self._at_first_loop.values(), self._saved[0]))

    def on_pass(self, loader: Any, *, is_resumed: bool) -> None:
        dataset = getattr(loader, "dataset", loader)
        self._passing, self._of_pass = None if loader is None else id(dataset), []
        seen = self._at_entry | self._at_first_loop
        if loader is None or id(dataset) in seen:
            return
        if inside := _nearest_inside(dataset, seen):
            self._passing = next(each for each in seen if each in inside)  # the likeliest
        if not hasattr(dataset, "state_dict"):
            self._of_pass = [fingerprint(dataset)]
            if is_resumed:
                self._compare(self._of_pass, self._saved[1])

    def on_training(self) -> None:
        if self._passing is None:  # a loop with no loader
            return
        for seen, used in zip((self._at_entry, self._at_first_loop), self._used, strict=True):
            if self._passing in seen and not any(each is seen[self._passing] for each in used):
                used.append(seen[self._passing])
        self._describe(self._used[0])
        self.text = msgspec.json.encode([self._used[1], self._of_pass]).decode()

    def _describe(self, data: list[Fingerprint]) -> None:
        self._check.text = replace(self._check.identity, data=data).as_text()

    def _compare(self, now: list[Fingerprint], saved: list[Fingerprint]) -> None:
        check = self._check
        if check.saved is not None:
            theirs = Identity(data=saved, world_size=check.saved.world_size)
            if problem := replace(check.identity, data=now).difference_in_data(theirs):
                check.refuse_or_warn([f"the data differ ({problem})"], is_about_data=True)


def _nearest_inside(wrapper: Any, ids: Container[int]) -> set[int]:
    """Look for known datasets in a prefetcher, a generator, a `zip`, or a subset that is made for one epoch."""
    level = [wrapper]
    for _ in range(_DEEPEST):
        held = (gc.get_referents(each) for each in level if not isinstance(each, type | ModuleType | FunctionType))
        level = list(itertools.islice(itertools.chain.from_iterable(held), _MOST_HELD))
        if found := {id(each) for each in level if id(each) in ids}:
            return found
    return set()


def _matching(now: Iterable[Fingerprint], saved: list[Fingerprint]) -> list[Fingerprint]:
    candidates = list(now)
    found = (
        next(
            (each for each in datasets.most_similar(candidates, theirs) if not datasets.difference(each, theirs)), None
        )
        for theirs in saved
    )
    return [each for each in found if each is not None]
