"""The manual's links lead somewhere, and its messages and flags are the product's."""

import re
import runpy

import pytest

from ft_supervisor.config import command_line
from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.config.settings import KEYS, Settings, default_of, meanings
from ft_worker.protocol.env_vars import ADAPTERS
from support.harness import ROOT
from support.manual import PAGES


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_each_page():
    contents = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES if f"({page.relative_to(ROOT)})" not in contents] == ["README.md"]


def test_each_flag_of_ours_that_is_named_exists():
    text = "".join(page.read_text() for page in PAGES if page.name != "from-nvidia.md")
    assert {each.replace("-", "_") for each in re.findall(r"--ft-([a-z-]+)", text)} <= set(command_line._ALL_FT_FLAGS)


def test_each_message_that_is_explained_is_one_that_the_product_prints():
    source = "".join(path.read_text() for root in ("supervisor", "worker") for path in (ROOT / root).rglob("*.py"))
    cells = re.findall(r"^\| (`[^|]*)", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    quoted = re.findall(r"`([^`]*)`", "".join(cells))
    assert quoted
    assert [each for each in quoted if each not in source] == []


def test_the_table_of_settings_is_the_one_that_the_code_gives():
    generator = runpy.run_path(str(ROOT / "tools" / "settings_table.py"))
    page = generator["PAGE"].read_text()
    assert page == generator["renewed"](page), "docs/configuration.md is stale. Run: python tools/settings_table.py"


def test_each_default_that_is_shown_is_the_one_that_applies():
    spec, defaults = job_spec(["--nnodes=2", __file__], {}), vars(Settings())
    defaults |= {"workload_check_interval": spec.check_interval, "node_timeout": spec.rendezvous.node_timeout}
    in_words = {"adapters", "rank_termination_signal", "seed", "run_id", "health_port_host", "time_limit_margin"}
    for key, syntax in KEYS.items():
        if key not in in_words and default_of(key) != "sysfs":
            assert syntax.read(default_of(key)) == defaults[key], key
    assert [name for name in ADAPTERS if f"`{name}`" not in meanings()["adapters"]] == []


def test_the_help_has_the_tables_words_without_their_markup():
    text = " ".join(command_line.help_text().split())
    assert "--ft-node-timeout DURATION Silence after which a node is lost. Default: 5s" in text
    assert not re.search(r"`|\.md", text.partition("fault tolerance:")[2])


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_each_file_and_name_that_the_guides_to_the_code_point_to_exists(page):
    files = [path for root in ("supervisor", "worker", "tests") for path in (ROOT / root).rglob("*.py")]
    words = {word for path in files for word in re.findall(r"\w+", path.read_text())}
    for span in re.findall(r"`([\w./]+)`", (ROOT / page).read_text()):
        if span.endswith((".py", "/")):
            assert any(f"/{span}" in str(path) for path in files) or (ROOT / span).exists(), span
        elif not (ROOT / span).exists():
            assert set(re.findall(r"\w+", span)) <= words, span
