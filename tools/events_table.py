"""Writes the tables in `docs/events.md`, from the classes and comments in `ft_supervisor/events/schema.py`."""

import inspect
import re
from pathlib import Path
from typing import get_args

from msgspec import Struct, structs

from ft_supervisor.events import schema

PAGE = Path(__file__).parent.parent / "docs" / "events.md"


def renewed(page: str) -> str:
    kinds = [f"| `{kind}` | {inspect.getdoc(each)} | {_fields(each)} |" for kind, each in schema.KINDS.items()]
    nested = {name: inner for each in schema.KINDS.values() for name, inner in _nested(each).items()}
    objects = [f"| `{name}` | {_fields(each)} |" for name, each in nested.items()]
    for heading, rows in {"| Kind | Meaning | Fields |": kinds, "| Object in | Fields |": objects}.items():
        before, after = re.split(rf"^{re.escape(heading)}\n(?:\|.*\n)*", page, flags=re.MULTILINE)
        page = before + "\n".join([heading, "|---" * (heading.count("|") - 1) + "|", *rows, after])
    return page


def _fields(struct: type[Struct]) -> str:
    source = "".join(inspect.getsource(each) for each in struct.__mro__ if each.__module__ == schema.__name__)
    comments = dict(re.findall(r"^    (\w+): .*?  # (.*)$", source, flags=re.MULTILINE))
    lines = []
    for field in structs.fields(struct):
        if field.name not in schema.Event.__struct_fields__:
            marks = "" if field.required else " (optional)"
            lines.append(f"`{field.name}`{marks}" + (f": {comments[field.name]}" if field.name in comments else ""))
    return "<br>".join(lines)


def _nested(struct: type[Struct]) -> dict[str, type[Struct]]:
    """Return the classes of the objects inside it, by the names of the fields that hold them."""
    found = {}
    for field in structs.fields(struct):
        for each in get_args(field.type):
            if isinstance(each, type) and issubclass(each, Struct):
                found |= {field.name: each} | _nested(each)
    return found


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text()))
