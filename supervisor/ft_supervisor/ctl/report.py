"""`ftctl report`. It only reads the event logs, so it is safe beside a live job."""

import argparse
import contextlib
import gc
import json
import socket
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from ft_supervisor.config.values import BadInput
from ft_supervisor.ctl.runs import find_run
from ft_supervisor.ctl.terminal import console_for
from ft_supervisor.events.reader import read_events
from ft_supervisor.report import page, text
from ft_supervisor.report.accounts import accounts_of
from ft_supervisor.report.history import MALFORMED, Launch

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
    gc.disable()  # events hold no cycles, and with a million of them the search for some is much of the time
    if (accounts := accounts_of(read_events(folder))) is None:
        raise BadInput(f"the event log in {folder} holds no event yet")
    is_running = _is_running(accounts.launches[-1])
    if html:
        html.write_text(page.render(accounts, is_running), encoding="utf-8")
    if arguments.json:
        print(json.dumps({"is_running": is_running, **asdict(accounts.report)}, indent=1))
    elif not html:
        text.show(accounts.report, is_running, console_for())
    return 0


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
