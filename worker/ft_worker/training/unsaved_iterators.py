"""Names the streams and loaders that a script advances itself under `Run`, and whose place nothing saves.

Those are all but torch's own DataLoader, unless they are in the state. Under a framework they would be in attributes,
which are checked there.
"""

import gc
import inspect
import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from types import GeneratorType

from torch.nn import Module
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ft_worker import torch_private
from ft_worker.attributes.loader_iterators import held_by
from ft_worker.protocol.client import notice_inexact
from ft_worker.protocol.user_code import is_user_class
from ft_worker.state.state import State
from ft_worker.training import heap_scan

_MOST_VISITS, _MOST_MEMBERS = 20_000, 256


class UnsavedIterators:
    def __init__(self, state: State) -> None:
        self._state, self._source = state, list[object]()
        self._has_looked = False
        self._counts = weakref.WeakKeyDictionary[object, int]()  # of batches, at the last boundary

    def on_pass(self, source: object) -> None:
        self._source = [] if self._has_looked else [source, *held_by(source)]

    def on_training(self, found: list[object]) -> None:
        """Look once, at the first boundary. `found` has the heap's objects that are of interest, and is used up."""
        if not self._has_looked and self._bare_streams(found):
            found.clear()
            gc.collect()  # they may be garbage
            for name in self._bare_streams(heap_scan.objects_of(is_of_interest)):
                advice = "Read it through a DataLoader, or add it to the state if it has a state_dict"
                notice_inexact(f"nothing saves the script's place in {name}. {advice}", if_drawn=True)
        self._has_looked, self._source = True, []

    def on_boundary(self, iterators: MutableMapping[Iterator[object], bool]) -> None:
        """One that has moved on between two boundaries feeds the training, and is not left from a peek."""
        for iterator in [each for each, is_scripts in iterators.items() if is_scripts] if iterators else ():
            before, self._counts[iterator] = self._counts.get(iterator), torch_private.iterator_progress(iterator)[1]
            if before and before < self._counts[iterator]:
                iterators[iterator] = False
                if id(iterator) not in _reached_from(self._saved(), {}):
                    name = f"the loader over {type(torch_private.dataset_of(iterator)).__name__}"
                    advice = "Add the loader to the state, and make its iterator inside Run's block"
                    notice_inexact(f"nothing saves the script's place in {name}. {advice}")

    def _saved(self) -> list[object]:
        return [part.owner for part in self._state.parts.values()]

    def _bare_streams(self, found: list[object]) -> list[str]:
        readers: dict[int, list[object]] = {}  # the generators that are under way, by the id of a stream that they hold
        streams = [each for each in found if issubclass(type(each), IterableDataset) and hasattr(each, "__next__")]
        for each in found:
            if type(each) is GeneratorType and inspect.getgeneratorstate(each) == inspect.GEN_SUSPENDED:
                for stream in (held for held in held_by(each) if issubclass(type(held), IterableDataset)):
                    streams.append(stream)
                    readers.setdefault(id(stream), []).append(each)
        if not streams:
            return []
        loaded = [vars(each).get("dataset") for each in found if issubclass(type(each), DataLoader)]
        watched = filter(torch_private.is_loader_iterator, found)
        covered = _reached_from([*self._source, *self._saved(), *loaded, *watched], readers)
        return [type(each).__name__ for each in streams if id(each) not in covered]


def is_of_interest(kind: type) -> bool:
    return issubclass(kind, GeneratorType | DataLoader | Dataset) or kind in torch_private.LOADER_ITERATORS


def _reached_from(roots: Iterable[object], readers: dict[int, list[object]]) -> set[int]:
    queue, seen = list(roots), set[int]()
    for each in queue:
        if id(each) not in seen and len(seen) < _MOST_VISITS:
            seen.add(id(each))
            queue += [*held_by(each), *readers.get(id(each), ())] if _may_lead_on(each) else []
    return seen


def _may_lead_on(value: object) -> bool:
    if type(value) is dict or type(value) is list or type(value) is tuple:
        return len(value) <= _MOST_MEMBERS
    is_data = issubclass(kind := type(value), Iterator | IterableDataset | DataLoader)
    return is_data or (is_user_class(kind) and not issubclass(kind, Module))
