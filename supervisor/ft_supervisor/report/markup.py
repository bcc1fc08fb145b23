"""Builds HTML and SVG so that text stays text: only what `tag` has made passes unescaped."""

import html
from collections.abc import Iterable

from ft_supervisor.text import printable


class Markup(str):
    pass


def tag(name: str, *content: str | Iterable[str], **attributes: object) -> Markup:
    """An attribute's trailing underscore is dropped, and its others become dashes."""
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{_value(each)}"' for key, each in attributes.items())
    parts = (part for each in content for part in ([each] if isinstance(each, str) else each))
    inner = "".join(part if isinstance(part, Markup) else _escape(part) for part in parts)
    return Markup(f"<{name}{pairs}>{inner}</{name}>")


def _value(value: object) -> str:
    return f"{value:.2f}" if isinstance(value, float) else _escape(str(value))


def _escape(text: str) -> str:
    return html.escape(printable(text))
