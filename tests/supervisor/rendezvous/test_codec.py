"""What goes into the store, and what of it must stay the same from release to release."""

import dataclasses
import json
import math
import typing

import pytest

from ft_supervisor.policy.analysis import NodeReport, NodeTimers
from ft_supervisor.policy.attribution import Evidence
from ft_supervisor.policy.hangs import Deadline
from ft_supervisor.policy.samples import StackSample, ThreadStack
from ft_supervisor.policy.updates import (
    LogEntry,
    Update,
)
from ft_supervisor.rendezvous import codec
from ft_supervisor.rendezvous.membership import terms_in
from ft_worker.protocol.slot import MonotonicTime


def test_a_report_arrives_whole_with_its_times_on_the_readers_clock():
    def at(now):
        stack_sample = StackSample((ThreadStack("main", (("caf\udce9.py", 3, "train"),)),))
        timers = NodeTimers([], [Deadline(0, "idle", now - 2, math.inf)], 0.0)
        return NodeReport(
            [Evidence(0, 1, stack_sample=stack_sample, ended_at=now - 1)], "running", now, now + 1, timers=timers
        )

    assert codec.decode(codec.encode(at(50.0), 50.0), NodeReport, 9000.0) == at(9000.0)


@pytest.mark.parametrize(
    "data",
    [
        *(b"", b"null", b"[]", b"7", b"\xff\xfe\xfd", b'{"by":"a"', b"\x80\x04K\x01.", b'{"at":"noon"}', b'{"at":[1]}'),
        b'{"by":"a","order":{"type":"Order"}}',
        b'{"by":"a","order":{"type":"Call","why":"whim"}}',
        b'{"by":"a","order":{"type":"Found","terms":{"protocol":"one"}}}',
        pytest.param(b"[" * 100_000, id="deep"),
        pytest.param(b'{"at":%d}' % 10**400, id="huge"),
    ],
)
def test_a_malformed_value_is_a_value_error(data):
    for kind, moment in (LogEntry, None), (NodeReport, 5.0):
        with pytest.raises(ValueError):
            codec.decode(data, kind, moment)
    assert terms_in(data, "order") is None


def floats_in(kind):
    """Yield each dataclass field that holds a float which is not marked as a time."""
    if dataclasses.is_dataclass(kind):
        for name, hint in typing.get_type_hints(kind, include_extras=True).items():
            yield from [name] if hint in (float, float | None) else floats_in(hint)
    elif kind != MonotonicTime:
        for each in typing.get_args(kind):
            yield from floats_in(each)


def test_every_float_in_a_report_is_a_time_that_is_converted_or_else_a_duration():
    durations = {"seconds", "timeout", "group_timeout", "limit", "initial_limit", "heartbeat_limit", "outside_limit"}
    assert set(floats_in(NodeReport)) == durations


NODE = {"id": "a", "name": "a", "ranks": 1, "role": "default", "address": "", "memory_port": 7, "node_rank": None}
# As protocol 2 wrote them.
STORED = [
    {"type": "Found", "terms": {"protocol": 2, "release": "0.1.0", "least": 1, "most": 2}, "card": NODE, "tickets": 0},
    {"type": "Admit", "cards": [NODE], "tickets": 1, "refusals": []},
    {"type": "Lose", "silent": ["a"], "gone": [], "finished": []},
    {"type": "Leave", "node": "a", "signal": 15},
    {"type": "Stop", "node": "a", "signal": 10},
    {"type": "GiveWay", "node": "a", "reason": "it is slow"},
    {"type": "CountFault", "node": "a"},
    {"type": "Drain", "node": "a", "reason": "ftctl drain", "is_unhealthy": False},  # from protocol 4 on
    {"type": "Restart", "attempt": 0, "is_forced": False},  # from protocol 6 on
    {"type": "Call", "why": "overdue"},
    {"type": "Tell", "kind": "settle", "fields": {"seed": 1}},
    {"type": "CarryOn", "quiet_for": 1.0, "change": "wrap_up", "is_stalled": True},
    {"type": "LookAgain", "why": "failure", "is_thorough": True, "pause": 1.0, "only": "a"},
    {
        "type": "Verdict",
        "why": "fault",
        "fault": {"cause": "exit", "culprit": {"rank": 0, "pid": 1}},
        "is_shunned": True,
    },
    {"type": "Seating", "seats": ["a"], "port": 1, "benched": ["b"]},
    {"type": "End", "exit_code": 0, "summary": "finished."},
]


def includes(whole, part):
    if isinstance(part, dict):
        return all(key in whole and includes(whole[key], each) for key, each in part.items())
    return len(whole) == len(part) and all(map(includes, whole, part)) if isinstance(part, list) else whole == part


def test_the_log_keeps_the_tags_and_field_names_that_other_releases_read():
    entries = [{"by": "a", "order": each} for each in STORED]
    decoded = [codec.decode(json.dumps(each).encode(), LogEntry) for each in entries]
    assert includes([json.loads(codec.encode(each)) for each in decoded], entries)
    assert {type(each.update) for each in decoded} == set(typing.get_args(Update))
