"""Reads the `fault_tolerance` section of a YAML file, at whatever depth it is.

The file is composed into nodes but never constructed. So tags elsewhere in a training config do no harm, and a value
is read from its text exactly as a flag is: YAML's own guesses would make 90 of `1:30` and 8 of `010`.
"""

import functools
import json
import os
from collections.abc import Iterator

import yaml

from ft_supervisor.config import faults, spike_rule, values
from ft_supervisor.config.flags import NVIDIA_IGNORED_KEYS
from ft_supervisor.config.settings import KEYS, key_for
from ft_supervisor.errors import BadInput

SECTION = "fault_tolerance"
# A training config may have these for its own ends, so they are no sign of a misplaced section.
_COMMON_KEYS = {"adapters", "inject", "log_level", "num_warmup_iterations", "preload", "run_id", "warm_start"}
_LIST_KEYS = ("adapters", "fatal_exit_codes", "preload", "storage_healthcheck_path")
_NULL = "tag:yaml.org,2002:null"
_MAX_BYTES = 1_000_000
_NODE_SIZE = 10  # what a node counts for, besides its characters
_MAX_SIZE = 10_000_000  # more than a file can hold without aliases
_MAX_DEPTH = 100
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_settings(path: str, *, is_optional: bool = False) -> dict[str, object]:
    """Return the section's values by key. A key that has no effect here maps to None.

    With `is_optional`, a file that shows no sign of the section gives no values, instead of an error.
    """
    text = _read_text(path)
    try:
        _check_expansion(text)
        if (section := _find_section(list(yaml.compose_all(text, _Loader)))) is None and not is_optional:
            raise ValueError(f"it has no {SECTION} section")
        return {} if section is None else _settings_in(section)
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, error.problem
        if mark and "cannot start any token" in str(problem):
            found = text[mark.index : mark.index + 1]
            problem = "YAML is indented with spaces, not tabs" if found == "\t" else f"nothing can begin with {found!r}"
            problem += ". Remove Markdown's fences" * text.startswith("```", mark.index)
        raise BadInput(f"{path}{f', line {mark.line + 1}' if mark else ''}: {problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise BadInput(f"{path}: {' '.join(str(error).split())}") from None


def _read_text(path: str) -> str:
    # A launcher may read its configuration again, and a pipe gives it only once.
    data = _read_bytes(path) if os.path.isfile(path) else _read_once(path)
    if len(data) > _MAX_BYTES:
        raise BadInput(f"{path} is over 1 MB, which is too large for a configuration")
    # YAML has JSON's encodings. A byte from any other does no harm in a comment, and `_text` refuses it in a value.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.replace("\xa0", " ")  # indentation that was pasted from a web page


def _read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read the configuration {path}: {error.strerror}") from None


_read_once = functools.cache(_read_bytes)


def _check_expansion(text: str) -> None:
    """Measure what the aliases stand for, without expanding them."""
    total, sizes = 0, dict[str | None, int]()
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = _NODE_SIZE + len(event.value)
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            total += _NODE_SIZE
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.AliasEvent):
            is_circular = any(event.anchor == anchor for anchor, _ in open_collections)
            total += _MAX_SIZE + 1 if is_circular else sizes.get(event.anchor, 0)
        if total > _MAX_SIZE:
            raise ValueError("its aliases expand without bound")
        if len(open_collections) > _MAX_DEPTH:
            raise ValueError(f"it is nested more than {_MAX_DEPTH} levels deep")


def _find_section(documents: list[yaml.Node]) -> yaml.Node | None:
    pending, seen, names = documents[::-1], set(), set()
    not_mappings = []
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, yaml.MappingNode):
            named = [(key_for(key.value), value) for key, value in node.value if isinstance(key, yaml.ScalarNode)]
            names |= {name for name, _ in named}
            sections: list[yaml.Node] = [value for name, value in named if name == SECTION]
            if len(sections) > 1:
                raise _at(sections[1], f"{SECTION} is given twice")
            if sections and isinstance(sections[0], yaml.MappingNode):
                return sections[0]
            not_mappings += sections  # such as a trainer's own `fault_tolerance: true`
            pending += [value for _, value in reversed(node.value)]
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value[::-1]
    if not_mappings:
        return not_mappings[0]
    if names & set(KEYS) - _COMMON_KEYS:
        misspelt = values.nearest(SECTION, names)
        hint = f"is {misspelt!r} meant to be it?" if misspelt not in KEYS else "put the settings under that key"
        raise ValueError(f"it has no {SECTION} section; {hint}")
    return None


def _settings_in(section: yaml.Node) -> dict[str, object]:
    if isinstance(section, yaml.ScalarNode) and values.is_nothing(section.value):
        return {}
    if not isinstance(section, yaml.MappingNode):
        raise _at(section, f"{SECTION} must hold keys and values")
    settings: dict[str, object] = {}
    for name, node in _entries(section):
        key = key_for(name.value)
        if key == "run_id" and node.tag == _NULL:
            settings.pop(key, None)
        elif key in KEYS:
            try:
                settings[key] = _value(key, node)
            except ValueError as error:
                if node.tag != _NULL:
                    raise _at(node, f"{key}: {error}") from None
                settings.pop(key, None)  # it cannot be "none", so it is left to its default
        elif key in NVIDIA_IGNORED_KEYS:
            settings[key] = None
        else:
            raise _at(name, f"unknown key {name.value!r}; did you mean {values.nearest(key, KEYS)}?")
    return settings


def _entries(mapping: yaml.Node, depth: int = 0) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    """Yield a mapping's keys and values, after those that `<<` merges in, so that its own win."""
    if not isinstance(mapping, yaml.MappingNode) or depth > _MAX_DEPTH:
        raise _at(mapping, "this cannot be merged with <<")
    own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for name, node in mapping.value:
        if not isinstance(name, yaml.ScalarNode):
            raise _at(name, "a key must be a name")
        if name.value == "<<":
            for source in node.value[::-1] if isinstance(node, yaml.SequenceNode) else [node]:
                yield from _entries(source, depth + 1)
        elif own.setdefault(key_for(name.value), (name, node))[0] is not name:
            raise _at(name, f"{name.value} is given twice")
    yield from own.values()


def _value(key: str, node: yaml.Node) -> object:
    if key == "rank_section_timeouts" and isinstance(node, yaml.MappingNode):
        return {name.value.strip(): values.timeout(_text(limit)) for name, limit in _entries(node)}
    if key == "on_spike" and isinstance(node, yaml.MappingNode):
        return spike_rule.from_fields({key_for(name.value): _text(each) for name, each in _entries(node)}.items())
    if key in _LIST_KEYS and isinstance(node, yaml.SequenceNode):
        return KEYS[key].read(",".join(map(_text, node.value)))
    if key == "inject" and not isinstance(node, yaml.ScalarNode):
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return tuple(each for item in items for each in _faults(item))
    return KEYS[key].read(_text(node))


def _faults(node: yaml.Node) -> tuple[faults.ScheduledFault, ...]:
    try:
        if not isinstance(node, yaml.MappingNode):
            return faults.schedule(_text(node))
        given = {key_for(name.value): value for name, value in _entries(node)}
        # An empty step is more likely a slip than a wish for a fault at the start.
        fields = {key: _text(value) for key, value in given.items() if value.tag != _NULL or key == "step"}
        if "kind" not in fields:
            raise ValueError("a fault needs a kind, as in {kind: kill, rank: 1, step: 20}")
        return (faults.entry(fields.pop("kind"), fields),)
    except ValueError as error:
        raise _at(node, f"inject: {error}") from None


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError(f"it takes one value, not a {'list' if isinstance(node, yaml.SequenceNode) else 'mapping'}")
    if "\N{REPLACEMENT CHARACTER}" in node.value:
        raise ValueError(f"{node.value!r} is not UTF-8. Save the file in that encoding")
    return str(node.value)


def _at(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
