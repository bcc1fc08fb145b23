"""The self-test's table."""

from rich.table import Table
from rich.text import Text

from ft_supervisor import text
from ft_supervisor.selftest.results import Results, Row

_MARKS = {True: Text("yes", "green"), False: Text("NO", "bold red"), None: Text("-")}


def table_of(results: dict[str, Results], has_gpus: bool) -> Table:
    names = "job", "fault", "recovered", "right culprit", "same bits", "resumed from"
    table = Table(*names, box=None, pad_edge=False, header_style="bold")
    for name in ("seconds", "GPU memory left", "/dev/shm left"):
        table.add_column(name, justify="right")
    for layout, row in ((layout, row) for layout, each in results.items() for row in each.rows):
        marks = (_MARKS[each] for each in (row.is_recovered, row.is_culprit_right, row.has_same_bits))
        seconds = "-" if row.seconds is None else f"{row.seconds:.1f}"
        table.add_row(layout, row.name, *marks, row.resumed_from or "-", seconds, *_leftovers(row, has_gpus))
    return table


def _leftovers(row: Row, has_gpus: bool) -> tuple[str, str]:
    if not row.left:
        return "-", "-"
    on_gpus = "unknown" if row.gpu_megabytes is None else f"{row.gpu_megabytes} MB"
    size = f"{sum(size for _, size in row.files) / 2**20:.1f} MB in {text.count(len(row.files), 'file')}"
    return on_gpus if has_gpus else "-", size if row.files else "0 MB"
