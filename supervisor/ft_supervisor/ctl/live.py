"""The commands for a running job: `status`, `save`, `stop` and `inject`. Each returns its exit code."""

import argparse
import json
import sys
import time
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ft_supervisor.config import faults
from ft_supervisor.control import actions
from ft_supervisor.control.client import ControlClient, status
from ft_supervisor.ctl.log_folder import find_run
from ft_supervisor.errors import BadInput
from ft_supervisor.terminal import console_for, duration, one_line
from ft_worker.protocol.ipc import Message
from ft_worker.protocol.messages import FAULT_KINDS

_PATIENCE = 10.0  # for a rank to reach its next step


def add_commands(commands: Any) -> None:
    def add(name: str, act: object, meaning: str, **options: Any) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = commands.add_parser(name, help=meaning, description=meaning, **options)
        parser.set_defaults(act=act)
        if name == "inject":
            parser.add_argument("kind", help="one of those below")
        parser.add_argument("run", nargs="?", help="a run id or a log folder. Default: the newest under ft_logs/")
        return parser

    parser = add("status", _status, "show each rank's step, section and heartbeat, and the job's progress")
    parser.add_argument("--watch", action="store_true", help="show it anew each second, until the job ends")
    parser.add_argument("--json", action="store_true", help="print a JSON object; with --watch, one on each line")
    for parser in (
        add("save", _save, "have the job write a checkpoint at its next step, and wait for that"),
        add("stop", _stop, "have the job save and stop on all nodes, and wait for that"),
    ):
        parser.add_argument("--no-wait", action="store_true", help="return once the job has the request")
    kinds = "kinds:\n" + "".join(f"  {kind:20}{meaning}\n" for kind, meaning in FAULT_KINDS.items())
    parser = add(
        "inject", _inject, "break a rank or a node", epilog=kinds, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--rank", help="Default: 0")
    target.add_argument("--node", metavar="NAME", help="all ranks of this node")
    parser.add_argument("--step", help="in this step. Default: now")
    parser.add_argument("--during-save", dest="during", action="store_const", const="save", help="in the next save")
    parser.add_argument("--seconds", metavar="DURATION", help="how long a hang or a slowdown lasts. Default: for good")
    parser.add_argument("--code", help="of exit. Default: 1")
    parser.add_argument("--percent", help="of slowdown. Default: 50")


def _status(arguments: argparse.Namespace) -> int:
    show(ControlClient(find_run(arguments.run)), as_json=arguments.json, watch=arguments.watch)
    return 0


def _save(arguments: argparse.Namespace) -> int:
    try:
        saved = actions.save(ControlClient(find_run(arguments.run)), wait=not arguments.no_wait)
    except actions.Failed as error:
        return _failed(error)
    print(one_line(f"saved step {saved['step']} to {saved['path']}") if saved else "the job saves at its next step.")
    return 0


def _stop(arguments: argparse.Namespace) -> int:
    ended = actions.stop(ControlClient(find_run(arguments.run)), wait=not arguments.no_wait)
    print(one_line(ended["summary"]) if ended else "the job is stopping.")
    return 0


def _inject(arguments: argparse.Namespace) -> int:
    names = ("rank", "node", "step", "during", "seconds", "code", "percent")
    fields = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    try:
        kind = faults.kind_named(arguments.kind)
    except ValueError as error:
        raise BadInput(str(error)) from None
    try:
        outcome = actions.inject(ControlClient(find_run(arguments.run)), kind, fields, _PATIENCE)
    except actions.Failed as error:
        return _failed(error)
    who = f"node {arguments.node}" if arguments.node else f"rank {arguments.rank or 0}"
    if outcome:
        where = "" if arguments.node else f" ({outcome['node']}, pid {outcome['pid']})"
        print(
            one_line(f"injected {kind} into {who}{where}" + f" in step {outcome['step']}" * bool(outcome["step"]) + ".")
        )
    elif arguments.during or kind in ("failed-write", "damaged-checkpoint"):
        print(
            one_line(
                f"{kind} waits for a save of {who}" + f" from step {arguments.step} on" * bool(arguments.step) + "."
            )
        )
    else:
        print(one_line(f"{kind} waits for {who} to begin {f'step {arguments.step}' if arguments.step else 'a step'}."))
    return 0


def _failed(error: actions.Failed) -> int:
    print(one_line(f"ftctl: {error}"), file=sys.stderr)
    return 1


# `ftctl status`.


_PERIOD = 1.0
_COLOURS = {"running": "green", "done": "green", "ended": "default", "frozen": "red", "failed": "red", "gone": "red"}
_AROUND_THE_RANKS = 8  # lines


def show(remote: ControlClient, *, as_json: bool, watch: bool) -> None:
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


def _watch(remote: ControlClient, console: Console) -> None:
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
