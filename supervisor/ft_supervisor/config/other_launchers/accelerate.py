"""Runs `accelerate launch` up to the point where it would hand over to torchrun, to DeepSpeed or to one process."""

import os
import sys
from argparse import Namespace
from importlib import import_module
from typing import NoReturn

from ft_supervisor.config.flags import TORCHRUN_FLAGS
from ft_supervisor.config.other_launchers import deepspeed
from ft_supervisor.config.other_launchers.launch import Launch, Started, first_process_of, launch_of
from ft_supervisor.errors import BadInput
from ft_worker.protocol.client import print_line

_ELSEWHERE = ("tpu_launcher", "tpu_pod_launcher", "sagemaker_launcher")


def read(arguments: list[str]) -> Launch:
    if arguments[:1] != ["launch"]:
        raise BadInput("of Accelerate's commands, only `accelerate launch` starts a job")
    tool, torchrun = import_module("accelerate.commands.launch"), import_module("torch.distributed.run")
    sys.argv[:] = ["accelerate", *arguments]  # its help looks there
    parser = tool.launch_command_parser()
    parser.set_defaults(max_restarts=None, monitor_interval=None)  # unless they are given, ours apply
    given = parser.parse_args(arguments[1:])
    flags: dict[str, object] = {"nnodes": 1, "max_restarts": given.max_restarts}

    def run(options: Namespace) -> NoReturn:
        plain = vars(torchrun.get_args_parser().parse_args(["script"]))
        names = [each.name for each in TORCHRUN_FLAGS if each.name in plain]
        flags.update({name: value for name in names if (value := getattr(options, name)) != plain[name]})
        raise Started([], os.environ)

    def run_one(options: Namespace) -> NoReturn:
        if options.mpirun_hostfile is not None:
            raise BadInput("ft_launcher starts the ranks, so remove mpirun_hostfile, and give it --nproc-per-node")
        if (options.num_processes or 1) > 1:
            print_line(
                f"with these settings Accelerate starts one process, though num_processes is {options.num_processes}. "
                "An --nproc-per-node before `accelerate` overrides that."
            )
        raise Started([], tool.prepare_simple_launcher_cmd_env(options)[1])

    def refuse(*_: object) -> NoReturn:
        raise BadInput("ft_launcher cannot supervise Accelerate's jobs on TPUs or on SageMaker")

    vars(torchrun).update(run=run)
    vars(tool).update(dict.fromkeys(_ELSEWHERE, refuse), simple_launcher=run_one)
    started = first_process_of(given.training_script, lambda: tool.launch_command(given))
    if started.command:  # on several machines, it may leave the rest to DeepSpeed's launcher
        os.environ.update(started.variables)
        launch = deepspeed.read(started.command[1:])
        return launch._replace(flags=[*launch_of(flags, [], {}).flags, *launch.flags])
    flags |= {"module": given.module, "no_python": given.no_python}
    return launch_of(flags, [given.training_script, *given.training_script_args], started.variables)
