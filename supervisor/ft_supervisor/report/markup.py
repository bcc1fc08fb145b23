"""Builds HTML and SVG so that text stays text: only `Markup`, such as what `tag` returns, passes unescaped."""

from collections.abc import Iterable

from markupsafe import Markup, escape

from ft_supervisor.text import printable


def tag(name: str, *content: str | Iterable[str], **attributes: object) -> Markup:
    """An attribute's trailing underscore is dropped, and its others become dashes."""
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{_escape(each)}"' for key, each in attributes.items())
    parts = (part for each in content for part in ([each] if isinstance(each, str) else each))
    return Markup(f"<{name}{pairs}>{''.join(map(_escape, parts))}</{name}>")


def _escape(value: object) -> Markup:
    if isinstance(value, Markup):
        return value
    return escape(f"{value:.2f}" if isinstance(value, float) else printable(str(value)))
