"""Reads what `ftctl selftest` has printed."""

import re


def table_in(output):
    """Return each row's cells by their headings, under its job and fault."""
    (table,) = [part for part in output.split("\n\n") if part.startswith("job ")]
    headings, *lines = [re.split(r"  +", line.strip()) for line in table.splitlines()]
    return {(job, fault): dict(zip(headings[2:], cells, strict=True)) for job, fault, *cells in lines}
