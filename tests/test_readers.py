"""Whatever a file or a socket holds, its reader returns something sound or refuses it with its own error."""

import contextlib
import json
import socket
from dataclasses import asdict

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.config.settings import KEYS
from ft_supervisor.errors import BadInput
from ft_supervisor.events.reader import read_events
from ft_worker.checkpoint.manifest import MANIFEST, FileRecord, Manifest
from ft_worker.errors import DamagedCheckpoint
from ft_worker.protocol import ipc

plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
values = st.recursive(
    plain, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner), max_leaves=5
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@st.composite
def spoilt(draw, data):
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=3)) + data[start + draw(st.sampled_from([0, 1, 2, len(data)])) :]


def as_yaml(settings):
    return yaml.safe_dump({"fault_tolerance": settings}).encode()


@given(
    st.dictionaries(st.sampled_from(sorted(KEYS)), values, max_size=3).map(as_yaml)
    | spoilt(as_yaml({"idle_timeout": "5m"}))
)
def test_a_configuration_is_read_or_refused(folder, text):
    (path := folder / "config.yaml").write_bytes(text)
    try:
        spec = job_spec(["--ft-cfg-path", str(path), __file__], {})
    except BadInput as refusal:
        assert str(refusal)
    else:
        assert spec.settings.idle_timeout is None or spec.settings.idle_timeout > 0


@given(st.data())
def test_a_spoilt_manifest_is_damaged_or_says_what_it_did(folder, data):
    manifest = Manifest(120, 2, 1.5, {"rank-00000.pt": FileRecord(10, "ab")}, metric=0.25)
    manifest.write(folder)
    (folder / MANIFEST).write_bytes(
        data.draw(spoilt((folder / MANIFEST).read_bytes()) | values.map(json.dumps).map(str.encode))
    )
    with contextlib.suppress(DamagedCheckpoint):
        assert asdict(Manifest.read(folder)) == asdict(manifest)


@given(st.lists(st.binary(max_size=20) | values.map(json.dumps).map(str.encode), max_size=5))
def test_no_line_of_an_event_log_hides_another(folder, lines):
    sound = [json.dumps({"time": at, "kind": "x", "node": "n", "attempt": 0}).encode() for at in range(len(lines))]
    (folder / "events.jsonl").write_bytes(b"\n".join(each for pair in zip(sound, lines, strict=True) for each in pair))
    assert [each["time"] for each in read_events(folder)] == list(range(len(lines)))


@given(st.sampled_from(sorted(ipc.FROM_RANK)), st.data())
def test_a_message_has_its_kinds_fields_or_is_refused(kind, data):
    types = {"attempt": int, "rank": int, **ipc.FROM_RANK[kind]}
    message = {"kind": kind} | {name: each() for name, each in types.items()}
    message |= data.draw(st.dictionaries(st.sampled_from(sorted(message)), values, max_size=2))
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs, contextlib.suppress(ValueError, EOFError):
        theirs.send(data.draw(st.just(whole := json.dumps(message).encode()) | spoilt(whole)))
        received, _ = ipc.receive(ours)
        found = {name: type(value) for name, value in ipc.checked_fields(received).items()}
        assert found == ipc.FROM_RANK[received["kind"]]
