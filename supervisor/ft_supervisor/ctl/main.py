"""`ftctl`'s command line."""

import argparse
import sys
from typing import NoReturn

from ft_supervisor.ctl import checkpoints, doctor, drill, live, report, store
from ft_supervisor.errors import BadInput
from ft_supervisor.terminal import one_line
from ft_worker.errors import CheckpointError
from ft_worker.protocol import exit_codes


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(exit_codes.BAD_INPUT, f"{self.prog}: {message}. See {self.prog} --help\n")


def main() -> NoReturn:
    arguments = _parse()
    try:
        sys.exit(arguments.act(arguments))
    except (BadInput, CheckpointError, OSError) as error:
        print(f"ftctl: {one_line(error)}", file=sys.stderr)
        sys.exit(exit_codes.BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(exit_codes.INTERRUPTED)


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
    for module in (drill, store, checkpoints, report, doctor):
        module.add_command(commands)
    checkpoints.add_export_command(commands)
    return parser
