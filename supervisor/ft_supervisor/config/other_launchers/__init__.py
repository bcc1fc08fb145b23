"""Takes `accelerate launch ...` or `deepspeed ...` in the place of the script, and returns what that would start.

The tool's own code reads its command line and files, in a fork of the launcher. It is stopped where it would start the
ranks, and their number, arguments and variables become those of an ordinary job.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection

from ft_supervisor.config import command_line
from ft_supervisor.config.other_launchers import accelerate, deepspeed
from ft_supervisor.config.other_launchers.launch import Launch
from ft_supervisor.errors import BadInput

_TOOLS: dict[str, Callable[[list[str]], Launch]] = {"accelerate": accelerate.read, "deepspeed": deepspeed.read}


def expand(arguments: list[str], environment: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return the launcher's arguments and variables, or raise BadInput. Its own flags win over the tool's."""
    line = command_line.parse(arguments, environment)
    tool, flags = line.script, line.torchrun
    if tool not in _TOOLS or flags["module"] or flags["no_python"] or flags["run_path"] or os.path.isfile(tool):
        return arguments, dict(environment)
    own = [each for each in arguments[: -len(line.script_args) - 1] if each != "--"]
    launch = _read_in_fork(tool, line.script_args, environment)
    return [*launch.flags, *own, "--", *launch.command], launch.variables


def _read_in_fork(tool: str, arguments: list[str], environment: Mapping[str, str]) -> Launch:
    """The tools import torch and may start CUDA, which the launcher must not."""
    answers, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_answer, args=(theirs, tool, arguments, environment))
    child.start()
    theirs.close()
    try:
        answer: Launch | str = answers.recv()
    except EOFError:  # it has printed its help, or what is wrong with its arguments
        answer = f"{tool} has ended without starting a job"
    answers.close()
    child.join()
    if isinstance(answer, str):
        raise BadInput(answer)
    return answer


def _answer(connection: Connection, tool: str, arguments: list[str], environment: Mapping[str, str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # any other stop waits for the launcher
    os.environ.clear()
    os.environ.update(environment)
    try:
        connection.send(_TOOLS[tool](arguments))
    except BadInput as error:
        connection.send(str(error))
    except Exception as error:
        connection.send(f"{tool} fails with {type(error).__name__}: {error}")
