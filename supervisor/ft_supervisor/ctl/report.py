"""`ftctl report`. It only reads the event logs, so it is safe beside a live job."""

import json
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import is_dataclass
from pathlib import Path

from ft_supervisor.control.client import is_launcher_alive
from ft_supervisor.ctl.log_folder import find_run
from ft_supervisor.errors import BadInput
from ft_supervisor.events.reader import stream_records
from ft_supervisor.report import page, plain_text
from ft_supervisor.report.builder import build_report
from ft_supervisor.report.history import Launch
from ft_supervisor.report.spool import Spool
from ft_supervisor.terminal import console_for

_MAX_SILENCE = 120.0  # a job that makes steps logs them twice a minute


def show(run: str | None, as_json: bool, html: Path | None) -> int:
    folder = find_run(run)
    if (data := build_report(stream_records(folder))) is None:
        raise BadInput(f"the event log in {folder} holds no event yet")
    is_running = _is_running(data.last_launch)
    if html:
        html.write_text(page.render(data, is_running), encoding="utf-8")
    if as_json:
        sys.stdout.writelines(_as_json({"is_running": is_running, **vars(data.report)}))
    elif not html:
        plain_text.show(data.report, data.totals, is_running, console_for())
    return 0


def _as_json(fields: dict[str, object]) -> Iterator[str]:
    """Yield a line for each entry, since there may be more of them than memory holds."""
    for index, (key, value) in enumerate(fields.items()):
        yield f"{',' if index else '{'}\n {json.dumps(key)}: "
        if value and (isinstance(value, Spool) or (isinstance(value, list) and is_dataclass(value[0]))):
            yield from (
                f"{',' if place else '['}\n  {json.dumps(each, default=vars)}" for place, each in enumerate(value)
            )
            yield "\n ]"
        else:
            yield json.dumps(value, default=list)
    yield "\n}\n"


def _is_running(launch: Launch) -> bool:
    """A launcher on this machine can be looked for. Of others, only the time of their latest event tells."""
    if launch.end is not None:
        return False
    here = [each for each in launch.starts if each.node == socket.gethostname()]
    is_active_elsewhere = len(here) < len(launch.starts) and time.time() - launch.last_time < _MAX_SILENCE
    return is_active_elsewhere or any(map(is_launcher_alive, here))
