"""The guide to converting a loop shows the examples' diff, and the converted loop trains as the plain one does."""

import difflib
import re

import pytest
import torch

from support.harness import ROOT
from support.manual import block

BEFORE, AFTER = (ROOT / "examples" / "converting" / name for name in ("before.py", "after.py"))
ARGUMENTS = ("--iterations", 40, "--eval-interval", 3)


def diff():
    """Leave out changes of indentation, and the lines' numbers."""
    before, after = (each.read_text().splitlines() for each in (BEFORE, AFTER))
    matcher = difflib.SequenceMatcher(None, *([line.strip() for line in each] for each in (before, after)), False)
    for group in matcher.get_grouped_opcodes(1):
        yield "@@"
        for kind, old_start, old_end, start, end in group:
            yield from (f"-{line}" for line in before[old_start:old_end] if kind != "equal")
            yield from (f"{' ' if kind == 'equal' else '+'}{line}".rstrip() for line in after[start:end])


def test_the_guides_diff_and_the_manuals_count_of_lines_are_those_of_the_files():
    assert block("converting.md", "diff").splitlines() == list(diff())
    count = sum(line.startswith("+") and line != "+" for line in diff())
    for page in ("README.md", "docs/converting.md", "docs/levels.md"):
        assert f"{count} new or changed lines" in " ".join((ROOT / page).read_text().split()), page


@pytest.mark.parametrize("flags", [[], pytest.param(["--compile"], marks=pytest.mark.long)], ids=["eager", "compiled"])
def test_the_converted_loop_ends_on_the_plain_ones_bits_through_a_kill_and_a_stop(make_job, flags):
    plain, job = make_job("plain").run_unsupervised(BEFORE, *ARGUMENTS, *flags), make_job("converted")
    job.start("--ft-inject=kill:rank=1:step=9,sigterm:rank=0:step=25", AFTER, *ARGUMENTS, *flags).finish(75)
    assert len(job.events("fault")) == len(job.events("resumed")) == 1
    assert "exact" not in job.stderr
    printed = job.stdout + job.start(AFTER, *ARGUMENTS, *flags).finish().stdout
    assert set(printed.splitlines()) == set(plain.stdout.splitlines())
    for name in ("best.pt", "last.pt"):
        torch.testing.assert_close(*(torch.load(each.folder / "out" / name) for each in (job, plain)), rtol=0, atol=0)
    assert job.events("saved")[-1]["step"] < 40  # the scaler has skipped steps


@pytest.mark.long
def test_a_conversion_that_leaves_the_batch_and_the_best_loss_in_variables_is_told_so_as_the_guide_says(job):
    script = re.sub(r'kept\["(\w+)"\]', r"\1", AFTER.read_text())
    job.write("model.py", AFTER.with_name("model.py").read_text())
    job.write("train.py", script.replace("kept = {", 'best_loss, batch = math.inf, get_batch("train"); kept = {'))
    job.start("train.py", *ARGUMENTS).finish()
    assert job.stderr.count(" ".join(block("converting.md", "").split())) == 1, job.stderr
