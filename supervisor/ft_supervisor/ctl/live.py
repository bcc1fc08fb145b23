"""The commands for a running job: `status`, `save`, `stop` and `inject`. Each returns its exit code."""

import argparse
import sys
from typing import Any

from ft_supervisor.config import faults
from ft_supervisor.config.values import BadInput
from ft_supervisor.control import actions
from ft_supervisor.control.remote import Remote
from ft_supervisor.ctl import status
from ft_supervisor.ctl.runs import find_run
from ft_supervisor.ctl.terminal import one_line
from ft_worker.protocol.injections import KINDS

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
    kinds = "kinds:\n" + "".join(f"  {kind:20}{meaning}\n" for kind, meaning in KINDS.items())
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
    status.show(Remote(find_run(arguments.run)), as_json=arguments.json, watch=arguments.watch)
    return 0


def _save(arguments: argparse.Namespace) -> int:
    try:
        saved = actions.save(Remote(find_run(arguments.run)), wait=not arguments.no_wait)
    except actions.Failed as error:
        return _failed(error)
    print(one_line(f"saved step {saved['step']} to {saved['path']}") if saved else "the job saves at its next step.")
    return 0


def _stop(arguments: argparse.Namespace) -> int:
    ended = actions.stop(Remote(find_run(arguments.run)), wait=not arguments.no_wait)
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
        outcome = actions.inject(Remote(find_run(arguments.run)), kind, fields, _PATIENCE)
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
