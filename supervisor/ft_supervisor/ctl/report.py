"""`ftctl report`. It only reads the event logs, so it is safe beside a live job."""

import contextlib
import gc
import json
import socket
import time
from dataclasses import asdict
from pathlib import Path

import psutil

from ft_supervisor.config.values import BadInput
from ft_supervisor.events.reader import read_events
from ft_supervisor.report import page, text
from ft_supervisor.report.accounts import accounts_of
from ft_supervisor.report.history import MALFORMED, Launch

_SILENCE = 120.0  # a job that makes steps logs them twice a minute


def show(folder: Path, *, as_json: bool, html: Path | None) -> None:
    gc.disable()  # events hold no cycles, and with a million of them the search for some is much of the time
    if (accounts := accounts_of(read_events(folder))) is None:
        raise BadInput(f"the event log in {folder} holds no event yet")
    is_running = _is_running(accounts.launches[-1])
    if html:
        html.write_text(page.render(accounts, is_running), encoding="utf-8")
    if as_json:
        print(json.dumps({"is_running": is_running, **asdict(accounts.report)}, indent=1))
    elif not html:
        text.show(accounts.report, is_running)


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
