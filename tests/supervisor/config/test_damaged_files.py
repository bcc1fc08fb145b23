"""Whatever a YAML file holds, it is read as sound settings or refused as bad input."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.config.settings import KEYS
from ft_supervisor.errors import BadInput
from support.fuzzing import damaged, json_values


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


def as_yaml(settings):
    return yaml.safe_dump({"fault_tolerance": settings}).encode()


@given(
    st.dictionaries(st.sampled_from(sorted(KEYS)), json_values, max_size=3).map(as_yaml)
    | damaged(as_yaml({"idle_timeout": "5m"}))
)
def test_a_configuration_is_read_or_refused(folder, text):
    (path := folder / "config.yaml").write_bytes(text)
    try:
        spec = job_spec(["--ft-cfg-path", str(path), __file__], {})
    except BadInput as refusal:
        assert str(refusal)
    else:
        assert spec.settings.idle_timeout is None or spec.settings.idle_timeout > 0
