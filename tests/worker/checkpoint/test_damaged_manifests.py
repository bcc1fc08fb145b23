"""Whatever a manifest holds, it is read as it was written or refused as damaged."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ft_worker.checkpoint.manifest import MANIFEST, FileRecord, Manifest
from ft_worker.errors import DamagedCheckpoint
from support.fuzzing import damaged, json_values


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@given(st.data())
def test_a_damaged_manifest_is_refused_or_says_what_it_did(folder, data):
    manifest = Manifest(120, 2, 1.5, {"rank-00000.pt": FileRecord(10, "ab")}, metric=0.25)
    manifest.write(folder)
    (folder / MANIFEST).write_bytes(
        data.draw(damaged((folder / MANIFEST).read_bytes()) | json_values.map(json.dumps).map(str.encode))
    )
    with contextlib.suppress(DamagedCheckpoint):
        assert Manifest.read(folder) == manifest
