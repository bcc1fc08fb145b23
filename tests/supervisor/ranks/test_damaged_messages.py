"""Whatever arrives on the ranks' socket, it is read as a message of its kind or refused."""

import contextlib
import json
import socket
from typing import Literal, get_args, get_origin

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from ft_supervisor.ranks.message_server import MessageParser
from ft_worker.protocol import ipc
from ft_worker.protocol.messages import RankMessage
from support.fuzzing import damaged, json_values

TYPES = {kind: each for each in get_args(RankMessage) for kind in get_args(each.__annotations__["kind"])}


def field_types(kind):
    """A `TypedDict` is a plain dict at run time."""
    fields = {name: get_origin(each) or each for name, each in TYPES[kind].__annotations__.items() if name != "kind"}
    return {name: str if each is Literal else dict if issubclass(each, dict) else each for name, each in fields.items()}


def plain_message(kind):
    choices = {name: each for name, each in TYPES[kind].__annotations__.items() if get_origin(each) is Literal}
    message = {name: each() for name, each in field_types(kind).items()}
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
        assert found == field_types(parsed["kind"])
