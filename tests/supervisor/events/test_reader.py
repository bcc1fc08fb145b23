"""Reading event logs that are long, damaged or from another release."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ft_supervisor.events import console, schema
from ft_supervisor.events.reader import read_records, stream_records, upgrade
from support.fuzzing import json_values
from support.harness import DATA

HEADER = {"time": 1.0, "run": "r", "node": "n", "attempt": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@given(st.lists(st.binary(max_size=20) | json_values.map(json.dumps).map(str.encode), max_size=5))
def test_no_line_of_an_event_log_hides_another(folder, lines):
    sound = [json.dumps({"time": at, "kind": "x", "node": "n", "attempt": 0}).encode() for at in range(len(lines))]
    (folder / "events.jsonl").write_bytes(b"\n".join(each for pair in zip(sound, lines, strict=True) for each in pair))
    assert [each["time"] for each in read_records(folder)] == list(range(len(lines)))


def test_many_files_and_long_lines_are_merged_by_time(tmp_path):
    for node in range(3):
        events = ({"time": 3 * at + node, "kind": "x", "node": "n" * 5000, "attempt": 0} for at in range(20))
        (tmp_path / f"events-{node}.jsonl").write_text("\0" * 20_000 + "\n" + "\n".join(map(json.dumps, events)))
    assert [each["time"] for each in stream_records(tmp_path)] == list(range(60))


def test_an_earlier_releases_events_keep_their_fields_and_gain_the_newer_ones():
    records = read_records(DATA / "events-1")
    events = {each["kind"]: upgrade(each) for each in records}
    for record in records:
        written = json.loads(json.dumps(schema.to_record(upgrade(record))))
        assert {key: written[key] for key in record} == record
    assert (events["job_started"].job, events["fault"].culprit_node) == (records[0]["run"], "vm")
    assert (events["attempt_started"].first_rank, events["job_ended"].closes_job) == (0, False)


def test_a_bad_value_costs_its_own_field_and_never_reads_as_success():
    ranks = [{"rank": 0, "threads": [{"frames": [["a.py", 1, "f"], "?"]}]}, {"rank": "?"}]
    fault = upgrade(HEADER | {"kind": "fault", "cause": "new", "step": "?", "ranks": ranks, "from_the_future": 1})
    assert (fault.diagnosis, fault.step, fault.is_certain) == ("new", None, True)
    assert [each.threads[0].frames for each in fault.ranks] == [[("a.py", 1, "f")]]
    assert console.describe_fault(fault) == "a fault on n: new."
    assert upgrade(HEADER | {"kind": "job_ended", "exit_code": "?"}).exit_code is None


@pytest.mark.parametrize("fields", [{"kind": "from_the_future"}, {"kind": "steps", "step": float("nan")}])
def test_an_event_that_cannot_be_used_keeps_its_time_and_node(fields):
    assert upgrade(HEADER | fields) == schema.Event(**HEADER)


@given(st.sampled_from(sorted(schema.KINDS)), st.data())
def test_an_event_with_any_values_can_be_described(kind, data):
    names = sorted({*schema.KINDS[kind].__struct_fields__} - {"time", "node", "attempt"})
    event = upgrade(HEADER | {"kind": kind} | data.draw(st.dictionaries(st.sampled_from(names), json_values)))
    assert type(event) in (schema.KINDS[kind], schema.Event)
    assert isinstance(console.describe(event)[1], str)
