"""The commands for a running job: `ftctl status`, `save`, `stop`, `restart`, `drain` and `inject`."""

import json
import time
from collections.abc import Iterator

import msgspec
from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ft_supervisor.config import faults
from ft_supervisor.control import actions
from ft_supervisor.control.client import ControlClient, JobStatus, status
from ft_supervisor.control.protocol import Checkpoint, RankStatus
from ft_supervisor.ctl.log_folder import find_run
from ft_supervisor.errors import BadInput
from ft_supervisor.events.console import describe_drain
from ft_supervisor.terminal import console_for, duration, one_line
from ft_supervisor.text import count

_INJECT_TIMEOUT = 10.0  # for a rank to reach its next step
_WATCH_PERIOD = 1.0
_COLOURS = {"running": "green", "done": "green", "ended": "default"}
_COLOURS |= dict.fromkeys(("frozen", "stalled", "failed", "gone"), "red")
_LINES_AROUND_THE_RANKS = 8


def save(run: str | None, no_wait: bool) -> int:
    saved = actions.save(ControlClient(find_run(run)), wait=not no_wait)
    print(one_line(f"saved step {saved.step} to {saved.path}") if saved else "the job saves at its next step.")
    return 0


def stop(run: str | None, no_wait: bool) -> int:
    print(one_line(actions.stop(ControlClient(find_run(run)), wait=not no_wait) or "the job is stopping."))
    return 0


def restart(run: str | None, no_wait: bool, force: bool) -> int:
    now = actions.restart(ControlClient(find_run(run)), is_forced=force, wait=not no_wait)
    if now is None:
        print("the job is restarting.")
    elif now.summary is not None:
        print("restarted the job, and it has finished since.")
    elif now.resumed:
        print(f"restarted the job from step {now.resumed.step}. {count(now.resumed.steps_lost, 'step')} lost.")
    else:
        print("restarted the job. It goes on from whatever the script itself has saved.")
    return 0


def drain(node: str, run: str | None, no_wait: bool) -> int:
    end = actions.drain(ControlClient(find_run(run)), node, wait=not no_wait)
    print(one_line(describe_drain(end) if end else "the node is being drained."))
    return 0


def inject(kind: str, run: str | None, **options: str | None) -> int:
    fields = {name: value for name, value in options.items() if value is not None}
    try:
        kind = faults.kind_named(kind)
    except ValueError as error:
        raise BadInput(str(error)) from None
    node, step = fields.get("node"), fields.get("step")
    who = f"node {node}" if node else f"rank {fields.get('rank') or 0}"
    if outcome := actions.inject(ControlClient(find_run(run)), kind, fields, _INJECT_TIMEOUT):
        where = "" if node else f" ({outcome.node}, pid {outcome.pid})"
        line = f"injected {kind} into {who}{where}" + f" in step {outcome.step}" * bool(outcome.step)
    elif kind == "setup-hang":
        line = f"{kind} waits for {who} to join its process group after the next restart"
    elif "during" in fields or kind in ("failed-write", "damaged-checkpoint"):
        line = f"{kind} waits for a save of {who}" + f" from step {step} on" * bool(step)
    else:
        line = f"{kind} waits for {who} to begin {f'step {step}' if step else 'a step'}"
    print(one_line(f"{line}."))
    return 0


def show_status(run: str | None, watch: bool, as_json: bool) -> int:
    """With `watch`, return when the job has ended."""
    client, console = ControlClient(find_run(run)), console_for()
    if watch and console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            for now in _statuses(client, watch):
                live.update(_page(now, max(console.height - _LINES_AROUND_THE_RANKS, 1)), refresh=True)
        return 0
    for now in _statuses(client, watch):
        if as_json:
            print(json.dumps(msgspec.to_builtins(now), indent=None if watch else 1), flush=True)
        else:
            console.print(_page(now))
    return 0


def _statuses(client: ControlClient, watch: bool) -> Iterator[JobStatus]:
    yield (now := status(client))
    while watch and now.summary is None:
        time.sleep(_WATCH_PERIOD)
        yield (now := status(client))


def _page(now: JobStatus, max_ranks: int | None = None) -> RenderableType:
    state = Text(now.state, _COLOURS.get(now.state, "yellow"))
    about = "" if now.attempt is None else f", attempt {now.attempt}"
    about += f", restart {now.restarts} of {now.max_restarts}" if now.restarts else ""
    about += "" if now.exit_code is None else f", exit code {now.exit_code}"
    lines: list[RenderableType] = [Text.assemble((f"run {one_line(now.run)}", "bold"), ": ", state, about)]
    if now.summary:
        lines.append(Text(one_line(now.summary)))
    if now.step is not None:
        lines.append(_progress(now, now.step))
    if now.checkpoint or now.uses_run:
        lines.append(Text(one_line(f"newest checkpoint: {_checkpoint(now.checkpoint)}")))
    if now.ranks:
        lines += ["", _table(now.ranks, max_ranks)]
    groups = {"nodes with no ranks": now.idle_nodes, "being drained": now.draining_nodes, "drained": now.drained_nodes}
    lines += [Text(one_line(f"{title}: {', '.join(names)}")) for title, names in groups.items() if names]
    return Group(*lines)


def _progress(now: JobStatus, step: int) -> RenderableType:
    if not (total := now.total_steps):
        return Text(f"step {step}" + " (optimizer steps in all attempts)" * (not now.uses_run and bool(now.attempt)))
    left = "" if now.seconds_left is None else f", {duration(now.seconds_left)} left"
    text = Text(f"step {step} of {total} ({min(100 * step // total, 100)}%{left})")
    if not console_for().is_terminal:
        return text
    line = Table.grid(padding=(0, 1))
    line.add_row(text, ProgressBar(total, step, width=30))
    return line


def _checkpoint(checkpoint: Checkpoint | None) -> str:
    if checkpoint is None:
        return "none yet"
    age = "" if checkpoint.time is None else f", {duration(max(time.time() - checkpoint.time, 0))} ago"
    return f"step {checkpoint.step}{age}, {checkpoint.path}"


def _table(ranks: list[RankStatus], max_ranks: int | None) -> Table:
    """Where not all ranks fit, show those in trouble."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in ("rank", "node", "state", "step", "step time", "section", "heartbeat", "limit"):
        table.add_column(name, justify="left" if name in ("node", "state", "section") else "right", overflow="fold")
    shown = sorted(ranks, key=lambda each: (each.state in ("running", "waiting"), each.step or 0))[:max_ranks]
    for rank in sorted(shown, key=lambda each: each.rank):
        is_alive, section = rank.state not in ("done", "stopped", "failed"), "-"
        if rank.section is not None and is_alive:
            of_limit = f" of {duration(rank.section_limit)}" if rank.section_limit else ""
            section = f"{one_line(rank.section)} ({duration(rank.section_age or 0)}{of_limit})"
        age, limit = rank.heartbeat_age if is_alive else None, rank.heartbeat_limit
        table.add_row(
            str(rank.rank),
            one_line(rank.node),
            Text(rank.state, _COLOURS.get(rank.state, "yellow")),
            "-" if rank.step is None else str(rank.step),
            duration(rank.step_time) if rank.step_time else "-",
            section,
            "-" if age is None else Text(f"{duration(age)} ago", "yellow" if limit and age > limit / 2 else ""),
            duration(limit) if limit else "none",
        )
    table.caption = f"and {len(ranks) - len(shown)} more" if len(shown) < len(ranks) else None
    return table
