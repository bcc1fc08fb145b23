"""Writes the table of settings in `docs/configuration.md`, from `ft_supervisor/config/settings.py`."""

import re
from pathlib import Path

from ft_supervisor.config.settings import KEYS, default_of, meanings

PAGE = Path(__file__).parent.parent / "docs" / "configuration.md"


def renewed(page: str) -> str:
    rows = [f"| `{key}` | {default_of(key)} | {meanings()[key]} |\n" for key in KEYS]
    table = "".join(["| Key | Default | Meaning |\n", "|---|---|---|\n", *rows])
    before, after = re.split(r"^\| Key \|.*\n(?:\|.*\n)*", page, flags=re.MULTILINE)
    return before + table + after


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text()))
