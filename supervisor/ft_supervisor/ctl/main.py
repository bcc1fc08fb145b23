"""`ftctl`'s command line."""

import argparse
import sys
from pathlib import Path
from typing import NoReturn

from ft_supervisor.config.values import BadInput
from ft_supervisor.ctl import checkpoints, doctor, drill, export, live, report, runs, store
from ft_supervisor.ctl.terminal import one_line
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.protocol import exit_codes


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(exit_codes.BAD_INPUT, f"{self.prog}: {message}. See {self.prog} --help\n")


def main() -> NoReturn:
    arguments = _parse()
    try:
        if "act" in arguments:
            sys.exit(arguments.act(arguments))
        if arguments.command == "doctor":
            is_well = doctor.examine(fix=arguments.fix)
        elif arguments.command == "report":
            report.show(runs.find_run(arguments.run), as_json=arguments.json, html=arguments.html)
            is_well = True
        elif arguments.command == "export":
            export.export(arguments.path, arguments.file, arguments.only, arguments.best)
            is_well = True
        elif arguments.action == "verify":
            is_well = checkpoints.verify(arguments.path, as_json=arguments.json)
        else:
            is_well = checkpoints.show(arguments.path, as_json=arguments.json)
    except (BadInput, CheckpointError, OSError) as error:
        print(f"ftctl: {one_line(error)}", file=sys.stderr)
        sys.exit(exit_codes.BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(exit_codes.INTERRUPTED)
    sys.exit(0 if is_well else 1)


def _parse() -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args()
    # Before Python 3.12, argparse takes the run for left out in `inject kill --rank 1 RUN`.
    if rest and not rest[0].startswith("-") and getattr(arguments, "run", "") is None:
        arguments.run = rest.pop(0)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ftctl", description="Looks at jobs, checkpoints and this machine, and steers or breaks a job."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    live.add_commands(commands)
    drill.add_command(commands)
    store.add_command(commands)
    actions = commands.add_parser("checkpoints", help="list or verify checkpoints").add_subparsers(
        dest="action", required=True
    )
    for name, meaning in {
        "list": "show each checkpoint's step, ranks, size and age, from its manifest",
        "verify": "read every file against its checksum, and exit with 1 if a checkpoint is damaged or there is none",
    }.items():
        action = actions.add_parser(name, help=meaning, description=meaning)
        action.add_argument("path", type=Path, help="a checkpoint, or a folder of them")
        action.add_argument("--json", action="store_true", help="print a JSON list")
    meaning = "write a checkpoint as one file, for torch.load or, with its tensors only, for safetensors"
    exporting = commands.add_parser("export", help=meaning, description=meaning)
    exporting.add_argument("path", type=Path, help="a checkpoint, or a folder, of which the newest valid one is taken")
    exporting.add_argument("file", type=Path, help="ends in .pt or .safetensors")
    exporting.add_argument("--only", metavar="NAME", help="one entry of Run's state, such as model")
    exporting.add_argument("--best", choices=["min", "max"], help="take the checkpoint with this metric instead")
    meaning = "show a run's faults, what each cost, and where the wall time went"
    reporting = commands.add_parser("report", help=meaning, description=meaning)
    reporting.add_argument("run", nargs="?", help="a log folder, or a run id under ft_logs/. Default: the newest")
    reporting.add_argument("--json", action="store_true", help="print a JSON object")
    reporting.add_argument("--html", type=Path, metavar="FILE", help="write a page with a timeline and step times")
    meaning = "check that this machine can run a job, and exit with 1 if it cannot"
    commands.add_parser("doctor", help=meaning, description=meaning).add_argument(
        "--fix", action="store_true", help="put our ft_launcher back, where another package has overwritten it"
    )
    return parser
