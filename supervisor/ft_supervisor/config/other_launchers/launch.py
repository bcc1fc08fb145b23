"""What another launcher would start, and the way to stop that launcher just before it does."""

import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

# The launcher sets these for each rank and attempt.
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_USUAL_PORT = 29500


class Launch(NamedTuple):
    flags: list[str]  # of `ft_launcher`
    command: list[str]  # the script and its arguments
    variables: dict[str, str]


class Started(BaseException):
    """Ends a tool that is about to start a process. The tools' handlers catch only an `Exception`."""

    def __init__(self, command: list[str], variables: Mapping[str, str]) -> None:
        self.command, self.variables = list(command), dict(variables)


def first_process_of(script: str, main: Callable[[], object]) -> Started:
    """Run `main` until it would start a process with `script` among its arguments. Only for a fork that ends soon."""

    def stop(event: str, details: tuple[object, ...]) -> None:
        match event, details:
            case "subprocess.Popen", (_, list(command), _, dict(variables)) if script in command:
                raise Started(command, variables)

    sys.addaudithook(stop)
    try:
        main()
    except Started as started:
        return started
    sys.exit()


def launch_of(flags: Mapping[str, object], command: list[str], variables: Mapping[str, str]) -> Launch:
    """`flags` are torchrun's, by their names. One that is None or False is left out."""
    if str(flags["nnodes"]) == "1" and str(flags.get("master_port")) == str(_USUAL_PORT):
        flags = {**flags, "master_port": None}  # a free one is better, since two jobs on a node would both take this
    words = [
        f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}"
        for name, value in flags.items()
        if value is not None and value is not False
    ]
    return Launch(words, command, {name: value for name, value in variables.items() if name not in _OF_A_RANK})
