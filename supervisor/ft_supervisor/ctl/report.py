"""`ftctl report`. It only reads the event logs, so it is safe beside a live job."""

import argparse
import contextlib
import json
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from ft_supervisor.ctl.log_folder import find_run
from ft_supervisor.errors import BadInput
from ft_supervisor.events.reader import stream_events
from ft_supervisor.report import page, plain_text
from ft_supervisor.report.builder import build_report
from ft_supervisor.report.history import MALFORMED, Launch
from ft_supervisor.report.spool import Spool
from ft_supervisor.terminal import console_for

_SILENCE = 120.0  # a job that makes steps logs them twice a minute


def add_command(commands: Any) -> None:
    meaning = "show a run's faults, what each cost, and where the wall time went"
    parser = commands.add_parser("report", help=meaning, description=meaning)
    parser.add_argument("run", nargs="?", help="a log folder, or a run id under ft_logs/. Default: the newest")
    parser.add_argument("--json", action="store_true", help="print a JSON object")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page with a timeline and step times")
    parser.set_defaults(act=_report)


def _report(arguments: argparse.Namespace) -> int:
    folder, html = find_run(arguments.run), arguments.html
    if (accounts := build_report(stream_events(folder))) is None:
        raise BadInput(f"the event log in {folder} holds no event yet")
    is_running = _is_running(accounts.last_launch)
    if html:
        html.write_text(page.render(accounts, is_running), encoding="utf-8")
    if arguments.json:
        sys.stdout.writelines(_as_json({"is_running": is_running, **vars(accounts.report)}))
    elif not html:
        plain_text.show(accounts.report, accounts.totals, is_running, console_for())
    return 0


def _as_json(fields: dict[str, Any]) -> Iterator[str]:
    """A line for each entry, of which there may be more than memory holds."""
    for index, (key, value) in enumerate(fields.items()):
        yield f"{',' if index else '{'}\n {json.dumps(key)}: "
        if value and (isinstance(value, Spool) or key == "warnings"):
            yield from (f"{',' if place else '['}\n  {json.dumps(vars(each))}" for place, each in enumerate(value))
            yield "\n ]"
        else:
            yield json.dumps(value, default=list)
    yield "\n}\n"


def _is_running(launch: Launch) -> bool:
    """A launcher on this machine can be looked for. Of others, only their latest event tells."""
    if launch.end is not None:
        return False
    here = [each for each in launch.starts if each["node"] == socket.gethostname()]
    for start in here:
        with contextlib.suppress(psutil.Error, *MALFORMED):
            process = psutil.Process(start["pid"])
            if process.create_time() <= start["time"] + 2 and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return len(here) < len(launch.starts) and time.time() - launch.last_time < _SILENCE
