"""What the event log writes, and the manual's page about it."""

import json
import runpy

from ft_supervisor.events import schema
from ft_supervisor.events.log import EventLog
from support.harness import ROOT


def test_the_manuals_tables_are_those_of_the_schema():
    tool = runpy.run_path(str(ROOT / "tools" / "events_table.py"))
    page = tool["PAGE"].read_text()
    assert tool["renewed"](page) == page, "run tools/events_table.py"


def test_optional_fields_are_left_out_and_others_are_null(tmp_path):
    log = EventLog(str(tmp_path), "r")
    log.emit(schema.StopRequested(signal="SIGTERM", rank=None, grace=30.0, command=None))
    log.emit(schema.Saved(step=1, path="\udcff", seconds=float("inf"), is_from_launcher=True, is_echo=True))
    log.emit(schema.Warning("a", stacks=None))
    log.warn("b")
    lines = [list(json.loads(line).items()) for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    assert {tuple(dict(each[:5])) for each in lines} == {("v", "time", "run", "node", "attempt")}
    saved = {"step": 1, "path": "\udcff", "seconds": float("inf"), "is_from_launcher": True, "is_echo": True}
    assert [dict(each[5:]) for each in lines] == [
        {"kind": "stop_requested", "signal": "SIGTERM", "rank": None, "grace": 30.0, "command": None},
        {"kind": "saved", **saved},
        {"kind": "warning", "text": "a", "stacks": None},
        {"kind": "warning", "text": "b"},
    ]
