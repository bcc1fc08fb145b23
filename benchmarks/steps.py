"""A step under `ft_launcher`, with `Run` or only watched, beside the same step with no protection under torchrun.

A machine's speed drifts by more than the difference. So both jobs are alive at once, and take turns at a few steps.
"""

import argparse
import contextlib
import os
import statistics
import time
from pathlib import Path

from launchers import Running, running

JOB = Path(__file__).absolute().with_name("steps_job.py")
BLOCKS = {"small": (10, 100), "gpt": (4, 150), "100M": (1, 40)}  # the steps in a turn, and the turns
WARM_UP = 4


def take_turn(job: Running, gates: list[int]) -> float:
    before = len(job.wait_for(job.lines))
    for gate in gates:
        os.write(gate, b".")
    return float(job.wait_for(lambda: job.lines()[before:], pause=0.05)[0][0])


def measure(ranks: int, ours: str, model: str, steps: int, turns: int) -> list[list[float]]:
    with contextlib.ExitStack() as stack:
        sides = []
        for launcher, api in (("torchrun", "plain"), ("ft_launcher", ours)):
            job = stack.enter_context(running(launcher, ranks, JOB, model, api, steps))
            job.wait_for(lambda: len(list(job.folder.glob("turn?"))) == ranks)  # noqa: B023
            gates = [stack.enter_context(open(job.folder / f"turn{rank}", "wb")).fileno() for rank in range(ranks)]
            sides.append((job, gates))
        time.sleep(2)  # for the standbys to be forked
        return [[take_turn(*side) for side in sides] for _ in range(WARM_UP + turns)][WARM_UP:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--api", choices=["run", "plain"], default="run", help="of the job under ft_launcher")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--block", type=int, nargs=2, metavar=("STEPS", "TURNS"), help="for a GPU's shorter steps")
    arguments = parser.parse_args()
    for model in arguments.models:
        pairs = measure(arguments.ranks, arguments.api, model, *(arguments.block or BLOCKS[model]))
        theirs, ours = map(statistics.mean, zip(*pairs, strict=True))
        error = statistics.stdev(mine - other for other, mine in pairs) / len(pairs) ** 0.5 / theirs
        median = statistics.median(mine / other for other, mine in pairs)
        print(
            f"{model:<6} {theirs * 1e3:.1f} ms a step. Ours: {ours / theirs:.4f} x +- {error:.4f}, median {median:.4f}"
        )


if __name__ == "__main__":
    main()
