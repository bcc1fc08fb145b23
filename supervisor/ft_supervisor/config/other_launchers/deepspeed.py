"""Runs `deepspeed` up to the point where it would start this node's first rank."""

import os
import sys
from importlib import import_module

from ft_supervisor.config.other_launchers.launch import Launch, first_process_of, launch_of
from ft_supervisor.errors import BadInput

_REFUSED = {
    "autotuning": "Tune first with `deepspeed` alone",
    "bind_cores_to_rank": "Give ft_launcher --numa-binding instead",
    "save_pid": "`ftctl stop` finds the job without it",
}


def read(arguments: list[str]) -> Launch:
    """DeepSpeed's `runner` chooses the nodes and devices, and starts its `launch` on each node, which starts ranks."""
    runner, node = import_module("deepspeed.launcher.runner"), import_module("deepspeed.launcher.launch")
    sys.argv[:] = ["deepspeed", *arguments]
    given = runner.parse_args(arguments)
    for name, advice in _REFUSED.items():
        if getattr(given, name, None):
            raise BadInput(f"DeepSpeed's --{name} cannot be used under ft_launcher. {advice}")
    hosts = {}
    if os.path.isfile(given.hostfile):
        hosts = runner.parse_inclusion_exclusion(runner.fetch_hostfile(given.hostfile), given.include, given.exclude)
    if (given.force_multi or (len(hosts) > 1 and given.num_nodes != 1)) and not getattr(given, "no_ssh", False):
        raise BadInput(
            "DeepSpeed would log in to the hosts and start ranks there with no supervision. Run this command on each "
            "host, and give `deepspeed` --no_ssh --node_rank N --master_addr HOST. In Accelerate's file, set "
            "deepspeed_multinode_launcher to standard"
        )
    command = first_process_of(given.user_script, lambda: runner.main(arguments)).command
    sys.argv[:] = command[command.index(node.__name__) :]
    options = node.parse_args()
    logs, options.enable_each_rank_log = options.enable_each_rank_log, "None"
    vars(node).update(parse_args=lambda: options)
    variables = first_process_of(given.user_script, node.main).variables
    flags = {
        "nnodes": variables["CROSS_SIZE"],
        "node_rank": options.node_rank,
        "nproc_per_node": variables["LOCAL_SIZE"],
        "master_addr": options.master_addr,
        "master_port": options.master_port,
        "module": options.module,
        "no_python": options.no_python,
        **({} if logs == "None" else {"log_dir": logs, "redirects": 3}),
    }
    # Unlike torchrun, DeepSpeed leaves each rank all cores, which its optimizers on the CPU count on.
    variables.setdefault("OMP_NUM_THREADS", str(import_module("torch").get_num_threads()))
    local_rank = [] if options.no_local_rank else ["--local_rank=${local_rank}"]
    return launch_of(flags, [options.training_script, *local_rank, *options.training_script_args], variables)
