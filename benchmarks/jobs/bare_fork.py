"""The baseline for a restart: a process that has imported torch, and forks the ranks again when one of them ends.

It watches nothing else, and leaves the ranks' seeds, threads and shutdown as the fork made them.

    bare_fork.py RANKS SCRIPT ARGUMENTS...
"""

import contextlib
import os
import runpy
import signal
import sys

import torch
import torch.distributed as dist

torch.optim.AdamW([torch.zeros(1)])  # for the imports that the first optimizer makes
size, sys.argv = sys.argv[1], sys.argv[2:]
os.environ |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1"}
os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # a rank that finds no store yet would sleep before it tries again


def fork(rank: int) -> int:
    if not (pid := os.fork()):
        os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
    return pid


while True:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    os.environ["MASTER_PORT"] = str(store.port)
    pids = [fork(rank) for rank in range(int(size))]
    pids.remove(os.wait()[0])
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    for pid in pids:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
