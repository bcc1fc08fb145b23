"""The command that a stopped launcher prints can be pasted, and resumes the same run."""

import os
import subprocess

import pytest

from ft_supervisor.config import command_line
from ft_supervisor.text import printable, shell_join


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_the_resume_line_gives_a_shell_the_same_words(shell):
    words = ["run\u30001", "", "it's $HOME!", "a\tb\x1b[2J", "\u200d\\n%s", os.fsdecode(b"\xff1"), "é"]
    words += ["two\nlines\n"] * (shell == "bash")
    line = shell_join(["printf", "%s\\0", *words])
    assert printable(line) == line and "\n" not in line
    assert subprocess.check_output([shell, "-c", line]).split(b"\0")[:-1] == list(map(os.fsencode, words))


def test_the_resume_line_replaces_the_launchers_run_id_and_not_the_scripts():
    given = ["--ft_run_id=a", "--nproc", "2", "--ft-run-id", "b", "x.py", "--ft-run-id", "c"]
    assert command_line.with_setting(given, "run_id", "d") == ["--ft-run-id", "d", "--nproc", "2", *given[-3:]]
