"""`ftctl`'s command line. Each command is a function that takes its arguments by name, and returns an exit code."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ft_supervisor.control.actions import Failed
from ft_supervisor.ctl import checkpoints, doctor, drill, export, live, report, rollback, selftest, store
from ft_supervisor.errors import BadInput
from ft_supervisor.terminal import one_line
from ft_worker.errors import CheckpointError
from ft_worker.protocol import exit_codes
from ft_worker.protocol.messages import FAULT_KINDS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(exit_codes.BAD_INPUT, f"{self.prog}: {message}. See {self.prog} --help\n")


def main() -> NoReturn:
    arguments = vars(_parse())
    act = arguments.pop("act")
    try:
        sys.exit(act(**{name: value for name, value in arguments.items() if name not in ("command", "action")}))
    except (Failed, BadInput, CheckpointError, OSError) as error:
        print(f"ftctl: {one_line(error)}", file=sys.stderr)
        sys.exit(1 if isinstance(error, Failed) else exit_codes.BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(exit_codes.INTERRUPTED)


def _parse() -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args()
    # Before Python 3.12, argparse takes the run for left out in `inject kill --rank 1 RUN`.
    if rest and not rest[0].startswith("-") and getattr(arguments, "run", "") is None:
        arguments.run = rest.pop(0)
    if arguments.command == "selftest":
        arguments.launcher_flags = [each for each in rest if each != "--"]
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def _parser() -> argparse.ArgumentParser:
    top = _Parser(prog="ftctl", description="Looks at jobs, checkpoints and this machine, and steers or breaks a job.")
    commands = top.add_subparsers(dest="command", required=True)

    def add(name: str, act: Callable[..., int], meaning: str, epilog: str | None = None) -> argparse.ArgumentParser:
        formatter = argparse.RawDescriptionHelpFormatter if epilog else argparse.HelpFormatter
        parser = commands.add_parser(name, help=meaning, description=meaning, epilog=epilog, formatter_class=formatter)
        parser.set_defaults(act=act)
        return parser

    run_help = "a run id or a log folder. Default: the newest under ft_logs/"
    parser = add("status", live.show_status, "show each rank's step, section and heartbeat, and the job's progress")
    parser.add_argument("run", nargs="?", help=run_help)
    parser.add_argument("--watch", action="store_true", help="show it anew each second, until the job ends")
    _add_json(parser, "print a JSON object; with --watch, one on each line")

    draining = add("drain", live.drain, "have a spare take over a node's ranks, or the job shrink, and wait for that")
    draining.add_argument("node", help="its name in `ftctl status`, its host or address, or its node rank")
    restarting = add("restart", live.restart, "start the ranks again from the newest state, and wait for that")
    meaning = "do not wait for the ranks to save, and restart even a job that would lose its training"
    restarting.add_argument("--force", action="store_true", help=meaning)
    for parser in (
        draining,
        restarting,
        add("save", live.save, "have the job write a checkpoint at its next step, and wait for that"),
        add("stop", live.stop, "have the job save and stop on all nodes, and wait for that"),
    ):
        parser.add_argument("run", nargs="?", help=run_help)
        parser.add_argument("--no-wait", action="store_true", help="return once the job has the request")

    parser = add("rollback", rollback.roll_back, "have a running or a stopped job go back to an earlier step")
    parser.add_argument("run", nargs="?", help=f"{run_help}. For a stopped job, also its folder of checkpoints")
    parser.add_argument(
        "--to", dest="to_step", type=int, required=True, metavar="STEP", help="the last step that stands"
    )
    parser.add_argument("--skip", type=int, default=0, metavar="N", help="pass over N batches after that step")
    parser.add_argument("--force", action="store_true", help="with no state up to that step, train from the start")
    parser.add_argument("--no-wait", action="store_true", help="return once a running job has the request")

    kinds = "kinds:\n" + "".join(f"  {kind:20}{meaning}\n" for kind, meaning in FAULT_KINDS.items())
    parser = add("inject", live.inject, "break a rank or a node", kinds)
    parser.add_argument("kind", help="one of those below")
    parser.add_argument("run", nargs="?", help=run_help)
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--rank", help="Default: 0")
    target.add_argument("--node", metavar="NAME", help="all ranks of this node")
    parser.add_argument("--step", help="in this step. Default: now")
    parser.add_argument("--during-save", dest="during", action="store_const", const="save", help="in the next save")
    parser.add_argument("--seconds", metavar="DURATION", help="how long a hang or a slowdown lasts. Default: for good")
    parser.add_argument("--code", help="of exit. Default: 1")
    parser.add_argument("--percent", help="of slowdown. Default: 50")

    meaning = "run a job clean and under faults, and check that both end on the same bits"
    parser = add("drill", drill.drill, meaning, drill.EXIT_CODES_HELP)
    parser.usage = "ftctl drill [--faults N] [--seed S] [--folder PATH] [--chdir] -- <ft_launcher's arguments>"
    parser.add_argument("--faults", dest="fault_count", default="3", metavar="N", help="Default: 3")
    parser.add_argument("--seed", default="0", metavar="S", help="chooses the faults. Default: 0")
    parser.add_argument("--folder", type=Path, default="ft_drills", metavar="PATH", help="Default: ft_drills")
    parser.add_argument("--chdir", action="store_true", help="make each run's new folder its working directory")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="in which {dir} stands for each run's new folder")

    meaning = "train a built-in job through five kinds of fault on these GPUs, and check each recovery"
    parser = add("selftest", selftest.selftest, meaning, selftest.EPILOG)
    meaning = "for checkpoints and logs. Several nodes must share it. Default: the working directory"
    parser.add_argument("--folder", type=Path, metavar="PATH", help=meaning)
    parser.add_argument("--only", choices=selftest.LAYOUTS, help="Default: both")
    parser.add_argument("--timeout", default="120s", metavar="DURATION", help="for each attempt. Default: 120s")

    parser = add("store", store.serve, "run the store at which nodes meet, so that a job can lose any of them")
    meaning = "the nodes' --rdzv-endpoint. A name listens on every interface, and an address only on itself"
    parser.add_argument("endpoint", metavar="HOST[:PORT]", help=meaning)

    parser = commands.add_parser("checkpoints", help="list or verify checkpoints")
    actions = parser.add_subparsers(dest="action", required=True)
    for name, meaning in {
        "list": "show each checkpoint's step, ranks, size and age, from its manifest",
        "verify": "read every file against its checksum, and exit with 1 if a checkpoint is damaged or there is none",
    }.items():
        parser = actions.add_parser(name, help=meaning, description=meaning)
        parser.set_defaults(act=checkpoints.show, verify=name == "verify")
        parser.add_argument("path", type=Path, help="a checkpoint, a folder of them, or a run's id or log folder")
        _add_json(parser, "print a JSON list")

    meaning = "write a checkpoint as one file, for torch.load or safetensors, or as a folder for from_pretrained"
    parser = add("export", export.export, meaning)
    parser.add_argument("path", type=Path, help="a checkpoint. Or a folder or a run, for its newest valid one")
    parser.add_argument("target", type=Path, help="a .pt or .safetensors file, or a new folder for a Trainer's model")
    parser.add_argument("--only", metavar="NAME", help="one entry of Run's state, such as model")
    parser.add_argument("--best", choices=["min", "max"], help="take the checkpoint with this metric instead")
    parser.add_argument("--rank", type=int, metavar="N", help="take this rank's part, such as a stage of a pipeline")

    parser = add("report", report.show, "show a run's faults, what each cost, and where the wall time went")
    parser.add_argument("run", nargs="?", help="a log folder, or a run id under ft_logs/. Default: the newest")
    _add_json(parser, "print a JSON object")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page with a timeline and step times")

    parser = add("doctor", doctor.examine, "check that this machine can run a job, and exit with 1 if it cannot")
    meaning = "put our ft_launcher back, where another package has overwritten it"
    parser.add_argument("--fix", action="store_true", help=meaning)
    return top


def _add_json(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help=meaning)
