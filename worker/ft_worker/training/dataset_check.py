"""Finds out which of the script's datasets it trains on, and refuses a resume in which those differ.

A dataset's fingerprint is taken when it is first seen: as `Run` is entered, at the first loop, or at a pass over it.
The script has run the same code by then in each attempt, whatever it does to the dataset later.
"""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from ft_worker.identity import datasets
from ft_worker.identity.datasets import Fingerprint
from ft_worker.identity.identity import Identity, IdentityCheck
from ft_worker.training.heap_scan import nearest_inside


def fingerprint_of(dataset: object) -> Fingerprint:
    return datasets.fingerprint(dataset, is_in_use=True)


class _Seen:
    """The datasets that were first seen at one moment."""

    def __init__(self, by_id: dict[int, Fingerprint]) -> None:
        self.by_id = by_id
        self.trained_on: list[Fingerprint] = []

    def match(self, saved: list[Fingerprint]) -> None:
        """Count those as trained on that an earlier attempt had trained on."""
        for theirs in saved:
            candidates = datasets.most_similar(list(self.by_id.values()), theirs)
            self.trained_on += [each for each in candidates if not datasets.difference(each, theirs)][:1]


class DatasetCheck:
    def __init__(self, check: IdentityCheck, at_entry: Iterable[object]) -> None:
        """`check.identity` has the fingerprints of `at_entry`. Those of later datasets are saved in `text`."""
        self.text = ""
        self._check = check
        self._at_entry = _Seen(dict(zip(map(id, at_entry), check.identity.data, strict=True)))
        self._at_first_loop = _Seen({})
        self._of_pass: list[Fingerprint] = []
        self._saved_at_first_loop: list[Fingerprint] = []
        self._saved_of_pass: list[Fingerprint] = []
        self._current: int | None = None  # the id of the dataset that the loop under way reads
        self._put_in_identity(check.identity.data[:1])  # the likeliest, which stands if no loop names its loader

    def resume(self, text: str) -> None:
        if saved := self._check.saved:
            self.text = text
            self._saved_at_first_loop, self._saved_of_pass = msgspec.json.decode(text) if text else ([], [])
            self._at_entry.match(saved.data)
            self._put_in_identity(self._at_entry.trained_on)

    def on_first_loop(self, found: Iterable[object]) -> None:
        earlier = self._at_entry.by_id
        new = self._at_first_loop.by_id = {id(each): fingerprint_of(each) for each in found if id(each) not in earlier}
        self._compare([*new.values(), *earlier.values()], self._saved_at_first_loop)
        self._at_first_loop.match(self._saved_at_first_loop)

    def on_pass(self, loader: object, *, is_resumed: bool) -> None:
        dataset = getattr(loader, "dataset", loader)
        self._current, self._of_pass = None if loader is None else id(dataset), []
        seen = self._at_entry.by_id | self._at_first_loop.by_id
        if loader is None or id(dataset) in seen:
            return
        if inside := nearest_inside(dataset, seen):
            self._current = next(each for each in seen if each in inside)  # the likeliest
        if not hasattr(dataset, "state_dict"):
            self._of_pass = [fingerprint_of(dataset)]
            if is_resumed:
                self._compare(self._of_pass, self._saved_of_pass)

    def on_training(self) -> None:
        if self._current is None:  # a loop with no loader
            return
        for seen in self._at_entry, self._at_first_loop:
            current = seen.by_id.get(self._current)
            if current is not None and not any(each is current for each in seen.trained_on):
                seen.trained_on.append(current)
        self._put_in_identity(self._at_entry.trained_on)
        self.text = msgspec.json.encode([self._at_first_loop.trained_on, self._of_pass]).decode()

    def _put_in_identity(self, data: list[Fingerprint]) -> None:
        self._check.text = replace(self._check.identity, data=data).as_text()

    def _compare(self, now: list[Fingerprint], saved: list[Fingerprint]) -> None:
        check = self._check
        if check.saved is not None:
            theirs = Identity(data=saved, world_size=check.saved.world_size)
            if problem := replace(check.identity, data=now).difference_in_data(theirs):
                check.refuse_or_warn([f"the data differ ({problem})"], is_about_data=True)
