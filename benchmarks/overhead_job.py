"""Times heartbeats, or `Run`'s loop, or does nothing with a client attached."""

import os
import statistics
import sys
import time
import timeit

import torch.distributed as dist

import ft_worker as ft


def report(seconds: float) -> None:
    with open("report", "a") as file:
        file.write(f"{seconds}\n")


if sys.argv[1] == "step":
    dist.init_process_group("gloo")
    with ft.Run("checkpoints", {}) as run:
        began = time.perf_counter()
        count = sum(1 for _ in run.steps(100_000))
        report((time.perf_counter() - began) / count)
else:
    if "FT_SUPERVISOR_SOCKET" in os.environ:
        client = ft.RankMonitorClient()
    else:
        from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

        dist.init_process_group("gloo")
        client = RankMonitorClient()
    client.init_workload_monitoring()
    client.send_heartbeat()
    report(
        statistics.median(timeit.repeat(client.send_heartbeat, number=2000, repeat=15)) / 2000
        if sys.argv[1] == "beat"
        else 0
    )
time.sleep(3600)
