import pytest

from ft_supervisor.config import spike_rule, yaml_file
from ft_supervisor.errors import BadInput
from ft_worker.protocol.spike_rule import SpikeRule


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("back=20,skip=50", SpikeRule(20, 50, 3.0, 10)),
        (" Skip = 1_000, back: 5, threshold=2.5, max=0,", SpikeRule(5, 1000, 2.5, 0)),
        ("off", None),
    ],
)
def test_the_flag(text, rule):
    assert spike_rule.from_text(text) == rule


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("on", "'on' is not field=value, as in back=20,skip=50"),
        ("back=5", "it needs skip"),
        ("back=5,skip=0", "skip: '0' is below 1"),
        ("back=5,skip=1,000", "'000' is not field=value"),
        ("back=5,skip=8,treshold=2", "did you mean threshold"),
        ("back=5,skip=8,threshold=nan", "threshold: 'nan' is not a number"),
        ("back=5,back=6,skip=8", "back is given twice"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(text, problem):
    with pytest.raises(ValueError, match=problem):
        spike_rule.from_text(text)


def test_the_yaml_key_takes_the_text_or_a_mapping(tmp_path):
    def read(value):
        (tmp_path / "ft.yaml").write_text(f"fault_tolerance:\n  on_spike: {value}\n")
        return yaml_file.read_settings(str(tmp_path / "ft.yaml"))["on_spike"]

    assert read("back=5,skip=8") == read("\n    back: 5\n    skip: 8") == SpikeRule(5, 8)
    with pytest.raises(BadInput, match="line 2: on_spike: back: '-5' is below 1"):
        read("{back: -5, skip: 8}")
