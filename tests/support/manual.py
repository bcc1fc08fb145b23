"""The manual's code blocks, and a folder in which to type its commands."""

import json
import re
import shlex
from typing import NamedTuple

from support.harness import FTCTL, LAUNCHER, ROOT, TOY, read_lines

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    language: str
    text: str

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        return [command for line in lines if (command := " ".join(re.sub(r"(^|\s)#.*", "", line).split()))]


BLOCKS = [Block(page.name, *found) for page in PAGES for found in _FENCE.findall(page.read_text())]
COMMANDS = {command for each in BLOCKS if each.language == "sh" for command in each.commands}
INLINE = {
    " ".join(span.split()) for page in PAGES for span in re.findall(r"`([^`]+)`", _FENCE.sub("", page.read_text()))
}


def block(page, language):
    (text,) = [each.text for each in BLOCKS if (each.page, each.language) == (page, language)]
    return text


def adapted(command, changes=None):
    """Return a command of the manual, with two ranks in place of eight and these other changes."""
    assert command in COMMANDS, "the manual no longer has this command"
    for old, new in (changes or {}).items():
        assert old in command
        command = command.replace(old, str(new))
    return command.replace("--nproc-per-node 8", "--nproc-per-node 2")


def start(job, command, changes=None):
    command = adapted(command, changes)
    first, *rest = shlex.split(command)
    program = {"ft_launcher": LAUNCHER, "ftctl": FTCTL}.get(first)
    return job.execute(*program, *rest) if program else job.execute("sh", "-ec", command)


def run(job, command, changes=None):
    return start(job, command, changes).finish()


def write_toy(job, at=None, **settings):
    """Make `jobs/toy.py` the folder's `train.py`, which ignores its arguments."""
    settings = json.dumps({"at": at or {}, "epochs": 1, "batches": 3, **settings})
    job.write("train.py", TOY.read_text().replace("sys.argv[1]", repr(settings)))


def write_program(job, name, text):
    (job.folder / job.write(name, text)).chmod(0o755)


def events(job, kind):
    """The manual's commands leave the log in its default folder."""
    rows = [row for path in job.folder.glob("ft_logs/*/events*.jsonl") for row in read_lines(path)]
    return [row for row in rows if row["kind"] == kind]
