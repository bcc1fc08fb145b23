"""The manual's links lead somewhere, and its messages and flags are the product's."""

import re

import pytest

from ft_supervisor.config.settings import KEYS
from harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_each_flag_of_ours_that_is_named_exists():
    text = "".join(page.read_text() for page in PAGES if page.name != "from-nvidia.md")
    assert {each.replace("-", "_") for each in re.findall(r"--ft-([a-z-]+)", text)} <= {*KEYS, "cfg_path"}


def test_each_message_that_is_explained_is_one_that_the_product_prints():
    source = "".join(path.read_text() for root in ("supervisor", "worker") for path in (ROOT / root).rglob("*.py"))
    cells = re.findall(r"^\| (`[^|]*)", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    quoted = re.findall(r"`([^`]*)`", "".join(cells))
    assert quoted
    assert [each for each in quoted if each not in source] == []
