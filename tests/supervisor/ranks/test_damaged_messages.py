"""Whatever arrives on the ranks' socket, it is read as a message of its kind or refused."""

import contextlib
import json
import socket
from types import UnionType
from typing import Literal, get_args, get_origin

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from ft_supervisor.ranks.message_server import MessageParser
from ft_worker.protocol import ipc
from ft_worker.protocol.messages import RankMessage, Rollback
from support.fuzzing import damaged, json_values

TYPES = {kind: each for each in get_args(RankMessage) for kind in get_args(each.__annotations__["kind"])}


def field_types(kind):
    return {name: types_of(each) for name, each in TYPES[kind].__annotations__.items() if name != "kind"}


def types_of(hint):
    """A `TypedDict` is a plain dict at run time."""
    if (kind := get_origin(hint) or hint) is UnionType:
        return get_args(hint)
    return (str if kind is Literal else dict if issubclass(kind, dict) else kind,)


def plain_message(kind):
    choices = {name: each for name, each in TYPES[kind].__annotations__.items() if get_origin(each) is Literal}
    types = field_types(kind).items()
    message = {name: Rollback("manual", 1, 0) if each is Rollback else each() for name, (each, *_) in types}
    return message | {name: get_args(each)[0] for name, each in choices.items()} | {"kind": kind}


MESSAGES = {kind: plain_message(kind) for kind in TYPES}


@given(st.sampled_from(sorted(TYPES)), st.data())
def test_a_message_has_its_kinds_fields_or_is_refused(kind, data):
    message = dict(MESSAGES[kind])
    message |= data.draw(st.dictionaries(st.sampled_from(sorted(message)), json_values, max_size=2))
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs, contextlib.suppress(ValueError, EOFError, msgspec.ValidationError):
        theirs.send(data.draw(st.just(whole := json.dumps(message).encode()) | damaged(whole)))
        parsed = MessageParser(RankMessage).parse(ipc.receive(ours)[0])
        found = {name: type(value) for name, value in parsed.items() if name != "kind"}
        expected = field_types(parsed["kind"])
        assert found.keys() == expected.keys() and all(found[name] in expected[name] for name in found)
