"""Writes the table of settings in `docs/configuration.md`, from `ft_supervisor/config/settings.py`."""

import re
from pathlib import Path

from ft_supervisor.config.settings import KEYS

PAGE = Path(__file__).parent.parent / "docs" / "configuration.md"


def renewed(page: str) -> str:
    rows = [f"| `{key}` | {about['default']} | {about['meaning']} |\n" for key, about in KEYS.items()]
    table = "".join(["| Key | Default | Meaning |\n", "|---|---|---|\n", *rows])
    before, after = re.split(r"^\| Key \|.*\n(?:\|.*\n)*", page, flags=re.MULTILINE)
    return before + table + after


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text()))
