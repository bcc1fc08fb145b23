"""What has changed among the attributes of one object."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ft_worker.adapters.attributes import kinds
from ft_worker.adapters.attributes.origins import Contents, Origins
from ft_worker.adapters.attributes.values import LEFT, Decoder, Encoder, Missing, Unsaveable

_ABSENT = object()
_GONE = ("gone",)
_LARGE, _SMALL = 1 << 20, 1024  # elements


class Table:
    """One object's attributes, or a module's buffers."""

    is_strict = skips_large = False

    def __init__(
        self,
        name: str,
        owner: str,
        live: dict[str, Any],
        counts: Callable[[Any], bool],
        origins: Origins,
        is_broadcast: bool = False,
    ) -> None:
        self.changed: set[str] = set()
        self._name, self.owner, self._live, self._counts, self._origins = name, owner, live, counts, origins
        self._ids = self._first_ids = [*map(id, live.values())]
        self.renewed: set[str] = set()  # by the hooks that begin each epoch
        self._begun: dict[str, Any] = {}  # as the hooks that begin the training have set them
        self._first = {key: value for key, value in live.items() if counts(key)}
        self._contents: dict[str, Contents] = {}
        self._undo: dict[str, Any] = {}
        self._iterators = {key for key, value in self._first.items() if kinds.is_under_way(value)}
        for key, value in self._first.items():
            if type(value) not in kinds.SCALARS:
                contents = origins.add(f"{name}/{key}", value, is_broadcast=is_broadcast)
                if contents.views or contents.lengths or contents.writable:
                    self._contents[key] = contents
                if contents.views and not contents.lengths and len(contents.members) <= _SMALL:
                    with contextlib.suppress(Unsaveable):
                        self._undo[key] = Encoder(origins).encode(value)

    def unknown(self) -> list[str]:
        """Return the attributes that may hold objects that have been made since the last look."""
        live, known = self._live, self._origins.paths
        if not self._contents and [*map(id, live.values())] == self._first_ids:
            return []
        return [
            key
            for key, value in live.items()
            if type(value) not in kinds.SCALARS
            and (id(value) not in known or (key in self._contents and not self._contents[key].is_as_it_was(set())))
            and self._counts(key)
        ]

    def adopt(self, keys: Iterable[str]) -> None:
        for key in self._live.keys() & keys:
            self._origins.add(f"+{self._name}/{key}", self._live[key], is_written=True)
            if kinds.is_under_way(self._live[key]):
                self._iterators.add(key)

    def note_settings(self, keys: Iterable[str] | None = None) -> None:
        """Without `keys`, take the whole numbers, round numbers and texts that have just been set."""
        live = self._live
        if keys is None:
            keys = [key for key, value in live.items() if _is_round(value) and value is not self._first.get(key)]
        self._begun = {key: live[key] for key in keys if key in live and self._counts(key)}

    def settings(self) -> list[str]:
        """Return those of the noted attributes that training has never changed."""
        self._begun = {key: value for key, value in self._begun.items() if self._live.get(key) is value}
        return sorted(self._begun)

    def plain_attributes(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """Return the live ones and the first, if it is only an assignment that can change them and there was none."""
        return None if self.changed or self._contents or self._iterators else (self._live, self._first)

    def iterators(self) -> list[str]:
        return [f"{self.owner}.{key} is an iterator" for key in sorted(self._iterators) if self.is_strict]

    def give(self, encoder: Encoder, lost: list[str]) -> dict[str, Any] | None:
        live = self._live
        is_same = [*map(id, live.values())] == self._ids
        if is_same and not (self.changed or self._contents or self._iterators):
            return None
        self.changed.update(self._changes(is_same))
        lost += self.iterators()
        saved = {}
        for key in sorted(self.changed):
            seen, elements = len(encoder.seen), encoder.elements
            try:
                node = encoder.encode(live[key], key) if key in live else _GONE
            except Unsaveable as error:
                node = LEFT
                lost += [f"{self.owner}.{key} holds a {error.args[0].__name__}"] * self.is_strict
            if node is LEFT or (self.skips_large and encoder.elements - elements > _LARGE):
                node = LEFT
                while len(encoder.seen) > seen:
                    encoder.seen.popitem()
            saved[key] = node
        return saved

    def take(self, saved: dict[str, Any], decoder: Decoder) -> list[str]:
        """Return the attributes that cannot be put back, or not yet."""
        live, missing = self._live, []
        # The earlier attempt had these at their first values, as with a flag that an epoch sets and a step clears.
        for key in {*self.changed, *self._changes(False)}.difference(saved).intersection(self._first):
            live[key] = self._first[key]
            if key in self._undo:
                with contextlib.suppress(Missing):
                    Decoder(self._origins).decode(self._undo[key])
        self.changed.update(saved)
        for key, node in saved.items():
            if type(node) is tuple and node[0] in (_GONE[0], LEFT[0]):
                if node[0] == _GONE[0]:
                    live.pop(key, None)
                continue
            try:
                live[key] = decoder.decode_named(node, live.get(key))
            except Missing:
                missing.append(f"{self.owner}.{key}")
        return missing

    def _changes(self, is_same: bool) -> Iterator[str]:
        live, first, written = self._live, self._first, self._origins.written
        if not is_same:
            self._ids = [*map(id, live.values())]
            yield from (
                key for key, value in live.items() if value is not first.get(key, _ABSENT) and self._counts(key)
            )
            yield from first.keys() - live.keys()
        for key, contents in self._contents.items():
            if key not in self.changed and not contents.is_as_it_was(written):
                yield key


def _is_round(value: Any) -> bool:
    return type(value) in (int, bool, str) or (type(value) is float and float(f"{value:.6g}") == value)


class Untouched:
    """The tables that training leaves alone, as it does those of most layers. One look covers them all."""

    def __init__(self, tables: dict[str, Table]) -> None:
        plain = {name: found for name, table in tables.items() if (found := table.plain_attributes())}
        self.others = {name: table for name, table in tables.items() if name not in plain}
        self._is_known, self._lives = bool(tables), [live for live, _ in plain.values()]
        self._lengths = [*map(len, self._lives)]
        self._holders = [live for live, first in plain.values() for _ in first]
        self._keys = [key for _, first in plain.values() for key in first]
        self._values = [value for _, first in plain.values() for value in first.values()]

    def are_so(self) -> bool:
        is_same = all(map(operator.is_, map(dict.get, self._holders, self._keys), self._values))
        return self._is_known and is_same and [*map(len, self._lives)] == self._lengths
