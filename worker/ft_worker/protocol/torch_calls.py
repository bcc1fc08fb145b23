"""Recognises, by a frame's file and function, the calls of torch in which a rank may wait for other ranks."""

_C10D = "/torch/distributed/distributed_c10d.py"
# By file: the functions that wait, and what to call each.
_CALLS = {
    "/torch/distributed/device_mesh.py": {"init_device_mesh": "DeviceMesh", "__init__": "DeviceMesh"},
    "/torch/nn/parallel/distributed.py": {"__init__": "DistributedDataParallel"},
    "/torch/distributed/utils.py": {
        "_verify_param_shape_across_processes": "sync_module_states",
        "_sync_params_and_buffers": "sync_module_states",
    },
    "/torch/cuda/graphs.py": {"replay": "CUDAGraph.replay"},
}

SETUP_CALLS = ("init_process_group", "new_group", "split_group", "DeviceMesh", "DistributedDataParallel")


def waiting_call(file: str, function: str) -> str | None:
    """Return the name of the call, or None if it waits for no other rank."""
    if "/torch/" not in file or function == "<module>":
        return None
    if file.endswith((_C10D, "/torch/distributed/rendezvous.py")):
        return function
    if file.endswith("/torch/distributed/_functional_collectives.py"):
        return None if function.startswith("_") else function
    return _CALLS.get(file[file.rindex("/torch/") :], {}).get(function)
