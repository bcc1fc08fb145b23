"""The time from a fault in the last rank to the first step of the restarted job, for three launchers in turn."""

import argparse
import os
import signal
import statistics
import time
from pathlib import Path

from launchers import LAUNCHERS, running

JOB = Path(__file__).absolute().with_name("recovery_job.py")
FAULT_STEP = 60


def recovery_time(ranks: int, launcher: str, fault: int, *arguments: object) -> float:
    with running(launcher, ranks, *arguments) as job:
        victim = job.wait_for(
            lambda: [pid for _, pid, rank, step in job.lines() if int(rank) == ranks - 1 and int(step) >= FAULT_STEP]
        )
        old, struck = {pid for _, pid, _, _ in job.lines()}, time.monotonic()
        os.kill(int(victim[0]), fault)
        return min(job.wait_for(lambda: [float(at) for at, pid, _, _ in job.lines() if pid not in old])) - struck


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=2)
    arguments = parser.parse_args()
    cases = {f"{name}, SIGKILL": (name, signal.SIGKILL, JOB) for name in LAUNCHERS} | {
        "ft_launcher, SIGKILL, cold": ("ft_launcher", signal.SIGKILL, "--ft-warm-start=off", JOB),
        "ft_launcher, SIGKILL, Run": ("ft_launcher", signal.SIGKILL, JOB, "run"),
        "ft_launcher, SIGSTOP, Run, 2 s timeout": (
            "ft_launcher",
            signal.SIGSTOP,
            "--ft-rank-heartbeat-timeout=2",
            JOB,
            "run",
        ),
    }
    rounds = [
        {name: recovery_time(arguments.ranks, *case) for name, case in cases.items()} for _ in range(arguments.rounds)
    ]
    ours = statistics.median(each["ft_launcher, SIGKILL"] for each in rounds)
    for name in cases:
        times = sorted(each[name] for each in rounds)
        median = statistics.median(times)
        print(
            f"{name:<40} median {median:6.3f} s ({times[0]:.3f} to {times[-1]:.3f}), {median / ours:5.1f} x the first"
        )


if __name__ == "__main__":
    main()
