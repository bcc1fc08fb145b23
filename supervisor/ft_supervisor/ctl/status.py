"""`ftctl status`."""

import json
import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ft_supervisor.control.remote import Remote
from ft_supervisor.control.status import status
from ft_supervisor.ctl.terminal import console_for, duration, one_line
from ft_worker.protocol.messages import Message

_PERIOD = 1.0
_COLOURS = {"running": "green", "done": "green", "ended": "default", "frozen": "red", "failed": "red", "gone": "red"}
_AROUND_THE_RANKS = 8  # lines


def show(remote: Remote, *, as_json: bool, watch: bool) -> None:
    """With `watch`, return when the job has ended."""
    console = console_for()
    if watch and console.is_terminal and not as_json:
        _watch(remote, console)
        return
    while True:
        now = status(remote)
        if as_json:
            print(json.dumps(now, indent=None if watch else 1), flush=True)
        else:
            console.print(_page(now))
        if not watch or now["summary"]:
            return
        time.sleep(_PERIOD)


def _watch(remote: Remote, console: Console) -> None:
    with Live(console=console, auto_refresh=False) as live:
        while True:
            now = status(remote)
            live.update(_page(now, max(console.height - _AROUND_THE_RANKS, 1)), refresh=True)
            if now["summary"]:
                return
            time.sleep(_PERIOD)


def _page(now: Message, most_ranks: int | None = None) -> RenderableType:
    state = Text(now["state"], _COLOURS.get(now["state"], "yellow"))
    about = "" if now["attempt"] is None else f", attempt {now['attempt']}"
    about += f", restart {now['restarts']} of {now['max_restarts']}" if now["restarts"] else ""
    about += "" if now["exit_code"] is None else f", exit code {now['exit_code']}"
    lines: list[RenderableType] = [Text.assemble((f"run {one_line(now['run'])}", "bold"), ": ", state, one_line(about))]
    if now["summary"]:
        lines.append(Text(one_line(now["summary"])))
    if now["step"] is not None:
        lines.append(_progress(now))
    if now["checkpoint"] or now["uses_run"]:
        lines.append(Text(one_line(f"newest checkpoint: {_checkpoint(now['checkpoint'])}")))
    if now["ranks"]:
        lines += ["", _table(now["ranks"], most_ranks)]
    if now["idle_nodes"]:
        lines.append(Text(one_line(f"nodes with no ranks: {', '.join(now['idle_nodes'])}")))
    return Group(*lines)


def _progress(now: Message) -> RenderableType:
    step, total = now["step"], now["total_steps"]
    if not total:
        counted = " (optimizer steps in all attempts)" * (not now["uses_run"] and bool(now["attempt"]))
        return Text(f"step {step}{counted}")
    left = "" if now["seconds_left"] is None else f", {duration(now['seconds_left'])} left"
    text = Text(f"step {step} of {total} ({min(100 * step // total, 100)}%{left})")
    if not console_for().is_terminal:
        return text
    line = Table.grid(padding=(0, 1))
    line.add_row(text, ProgressBar(total, step, width=30))
    return line


def _checkpoint(checkpoint: Message | None) -> str:
    if checkpoint is None:
        return "none yet"
    age = "" if checkpoint["time"] is None else f", {duration(max(time.time() - checkpoint['time'], 0))} ago"
    return f"step {checkpoint['step']}{age}, {checkpoint['path']}"


def _table(ranks: list[Message], most: int | None) -> Table:
    """Where not all ranks fit, those in trouble come first."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in ("rank", "node", "state", "step", "step time", "section", "heartbeat", "limit"):
        table.add_column(name, justify="left" if name in ("node", "state", "section") else "right", overflow="fold")
    shown = sorted(ranks, key=lambda each: (each["state"] == "running", each["step"] or 0))[:most]
    for rank in sorted(shown, key=lambda each: each["rank"]):
        is_alive, section = rank["state"] not in ("done", "failed"), ""
        if rank["section"] is not None and is_alive:
            limit = f" of {duration(rank['section_limit'])}" if rank["section_limit"] else ""
            section = f"{one_line(rank['section'])} ({duration(rank['section_age'])}{limit})"
        age, limit = rank["heartbeat_age"] if is_alive else None, rank["heartbeat_limit"]
        table.add_row(
            str(rank["rank"]),
            one_line(rank["node"]),
            Text(rank["state"], _COLOURS.get(rank["state"], "yellow")),
            "-" if rank["step"] is None else str(rank["step"]),
            duration(rank["step_time"]) if rank["step_time"] else "-",
            section or "-",
            "-" if age is None else Text(f"{duration(age)} ago", "yellow" if limit and age > limit / 2 else ""),
            duration(limit) if limit else "none",
        )
    table.caption = f"and {len(ranks) - len(shown)} more" if len(shown) < len(ranks) else None
    return table
