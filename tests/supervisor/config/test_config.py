"""Durations, flags and YAML."""

import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ft_supervisor.config import command_line, yaml_file
from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.config.settings import KEYS
from ft_supervisor.errors import BadInput
from ft_worker.protocol.durations import parse_duration
from support.harness import ROOT

CLEAN = "fault_tolerance:\n  rank_heartbeat_timeout: 90\n  rank_section_timeouts:\n    step: 10\n    save: null\n"
MEANING = {"rank_heartbeat_timeout": 90.0, "rank_section_timeouts": {"step": 10.0, "save": None}}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "ft.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return yaml_file.read_settings(str(tmp_path / "ft.yaml"))

    return read


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30", 30), ("30s", 30), ("10m", 600), ("1h30m", 5400), ("0.5", 0.5), ("250ms", 0.25), (" 2 H", 7200)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "m", "-1", "-5m", "0", "1h30", "inf", "10 parsecs", "1:30"])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match=repr(text)):
        parse_duration(text)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("_", "-"),
        CLEAN + "  log_level:\n  safety_factor: null\n  run_id: ~\n",
        CLEAN.replace("90", '"90"').replace("10", "'10'"),
        CLEAN.replace("90", "1m30s  # caf\xe9").encode("latin-1"),
        ("# \u201cna\xefve\u201d \u2013 5 \u20ac\n" + CLEAN).replace("\n", "\r\n").encode("cp1252"),
        ("# \u8d85\u65f6\n" + CLEAN).encode("gbk"),
        CLEAN.encode("utf-16-le"),
        "---\nmodel: !torch.nn.Linear {bias: no}\ntrainer:\n  plugins:\n  - " + CLEAN.replace("\n", "\n    "),
        "base: &base {rank_heartbeat_timeout: 90}\n"
        "fault_tolerance: {<<: *base, rank_section_timeouts: 'step:10,save:none'}",
    ],
)
def test_yaml_as_people_save_it_means_the_same(read, content):
    assert read(content) == MEANING


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 20))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + "#" * 1_000_000, "over 1 MB"),
        (BOMB + CLEAN, "expand without bound"),
        ("a: &a [*a]\n" + CLEAN, "expand without bound"),
        ("a: " + "[" * 100_000, "nest"),
        (CLEAN.replace("90", "[90]"), "line 2: rank_heartbeat_timeout: it takes one value"),
        (CLEAN.replace("90", "true"), "'true' is not a duration"),
        (CLEAN.replace("90", "-90"), "negative"),
        (CLEAN + "  rank-heartbeat-timeout: 3\n", "given twice"),
        (CLEAN.replace("tolerance", "tolerence"), "is 'fault_tolerence' meant to be it?"),
        (CLEAN.replace("  ", "\t"), "line 2: YAML is indented with spaces"),
        (f"```yaml\n{CLEAN}```", "line 1: nothing can begin with '`'"),
        ((CLEAN + "  run_id: caf\xe9").encode("latin-1"), "line 6: run_id: 'caf\ufffd' is not UTF-8"),
        (CLEAN + "  preload: [os, a-b]", "line 6: preload: 'a-b' is not the name of a module"),
        ("", "no fault_tolerance section"),
        ("fault_tolerance: {", "ft.yaml"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_yaml_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(BadInput) as refusal:
        read(content)
    assert cause in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_modules_to_preload_are_a_list_or_between_commas(read):
    for value in ("[os.path, json]", "os.path, json"):
        assert read(f"fault_tolerance:\n  preload: {value}") == {"preload": ("os.path", "json")}


@pytest.mark.parametrize("flag", ["--ft-safety-factor", "--ft_safety_factor", "--ft-param-safety_factor"])
def test_the_spellings_of_a_setting(flag):
    assert job_spec([flag, "3", __file__], {}).settings.safety_factor == 3


def test_what_follows_the_script_is_the_scripts():
    line = command_line.parse(
        ["--nproc", "2", "x.py", "--max-restarts", "1", "--ft-nonsense"], {"PET_NPROC_PER_NODE": "8"}
    )
    assert (line.torchrun["nproc_per_node"], line.torchrun["max_restarts"]) == ("2", 10)
    assert line.script_args == ["--max-restarts", "1", "--ft-nonsense"]


def test_the_run_id_is_the_first_that_is_given():
    arguments, slurm = ["--ft-run-id", "ours", "--rdzv-id", "rdzv", __file__], {"SLURM_JOB_ID": "9"}
    assert [job_spec(arguments[skip:], slurm).run_id for skip in (0, 2, 4)] == ["ours", "rdzv", "9"]
    assert job_spec([__file__], {}).run_id != job_spec([__file__], {}).run_id


@pytest.mark.slow
@given(st.sampled_from([*(f"ft_{key}" for key in KEYS), *command_line._BY_NAME]), st.text(max_size=12))
def test_any_value_is_read_or_refused_in_one_line(name, value):
    try:
        line = command_line.parse([f"--{name}={value}", "x.py"], {})
    except BadInput as refusal:
        assert name in str(refusal)
    else:
        assert line.script == "x.py"


def test_the_manual_names_every_setting():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in manual] == []
