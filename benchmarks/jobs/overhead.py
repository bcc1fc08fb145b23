"""Reports one figure, as its argument says, and then waits to be ended.

`heartbeat` and `step` report the seconds of a heartbeat and of an empty step of `Run`. `watched` trains on, and reports
the share of a step that the launcher's hook takes. `idle` only attaches a client.
"""

import os
import statistics
import sys
import time
import timeit
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import ft_worker as ft


def report(seconds: float) -> None:
    with open("report", "a") as file:
        file.write(f"{seconds}\n")


if sys.argv[1] == "watched":
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    import char_gpt

    net, x = char_gpt.GPT(100), torch.randint(100, (char_gpt.BATCH, char_gpt.CONTEXT))
    optimizer, before, after = torch.optim.AdamW(net.parameters()), [], []
    # The launcher's hook runs between these two.
    optimizer.register_step_post_hook(lambda *_: before.append(time.perf_counter()))
    register_optimizer_step_post_hook(lambda *_: after.append(time.perf_counter()))
    for step in range(10**9):
        net(x).square().mean().backward()
        optimizer.step()
        if step == 100:
            report((sum(after) - sum(before)) / (after[-1] - before[0]))
elif sys.argv[1] == "step":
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
        if sys.argv[1] == "heartbeat"
        else 0
    )
time.sleep(3600)
