"""Kills and freezes random ranks at random instants, and checks that each run ends on the bits of a clean one.

It exits with 1 if a run differs, or if too few faults redid at most one step.
"""

import argparse
import json
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

from launchers import Running, running

JOB = Path(__file__).absolute().with_name("faults_job.py")
FAULTS_IN_A_RUN = 25
MOST_STEPS_BETWEEN = 30
MODELS = {
    "small": ("ddp", 64, 0.01),
    "slow": ("ddp", 64, 0.04),
    "large": ("ddp", 1400, 0.01),
    "fsdp2": ("fsdp2", 64, 0.01),
}


def events(job: Running, kind: str) -> list[dict]:
    lines = (job.folder / "events.jsonl").read_text().splitlines(keepends=True)
    return [json.loads(line) for line in lines if f'"kind": "{kind}"' in line and line.endswith("\n")]


def numbers(job: Running, attempt: int, word: str) -> list[int]:
    return [int(line[3]) for line in job.lines() if (line[0], line[2]) == (str(attempt), word)]


def strike(job: Running, attempt: int, dice: random.Random) -> None:
    """Let a random number of steps pass, and then a random part of the time that one takes."""
    steps, number = dice.randint(2, MOST_STEPS_BETWEEN), dice.choice([signal.SIGKILL, signal.SIGSTOP])

    def wait_for_steps(count: int) -> float:
        job.wait_for(lambda: len(set(numbers(job, attempt, "step"))) >= count or digests(job), pause=0.003)
        return time.monotonic()

    began = wait_for_steps(1)
    time.sleep(dice.random() * (wait_for_steps(steps) - began) / (steps - 1))
    os.kill(dice.choice(events(job, "attempt_started")[attempt]["pids"]), number)


def digests(job: Running) -> dict[str, str]:
    return {line[1]: line[3] for line in job.lines() if line[2] == "done"}


def run(
    model: str, ranks: int, epochs: int, faults: int, timeout: str, dice: random.Random
) -> tuple[dict[str, str], list[tuple[str, int]]]:
    """Return each rank's final digest, and for each fault the tier that it resumed from and the steps that it redid."""
    flags = "--log-dir", ".", "--ft-rank-heartbeat-timeout", timeout
    with running("ft_launcher", ranks, *flags, JOB, *MODELS[model], epochs) as job:
        costs = []
        for attempt in range(faults):
            strike(job, attempt, dice)
            (resumed, *_) = job.wait_for(lambda: numbers(job, attempt + 1, "resumed"))  # noqa: B023
            origins = [each["origin"].split()[0] for each in events(job, "resumed") if each["attempt"] == attempt + 1]
            costs.append(
                (origins[0] if origins else "the start", max([resumed, *numbers(job, attempt, "step")]) - resumed)
            )
        (job.folder / "enough").touch()
        if job.process.wait() or len(events(job, "fault")) != faults:
            raise SystemExit(f"the job failed by itself:\n{(job.folder / 'output').read_text()[-4000:]}")
        return digests(job), costs


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--model", choices=MODELS, default="small", help="the others are not copied at every step")
    parser.add_argument("--least", type=float, default=95, help="the percent of faults that must redo at most one step")
    parser.add_argument("--timeout", default="1s", help="the heartbeat timeout, which finds a freeze")
    arguments = parser.parse_args()
    dice, costs, is_exact = random.Random(arguments.seed), [], True
    for turn, ranks in enumerate(arguments.ranks):
        share = len(range(turn, arguments.faults, len(arguments.ranks)))
        counts = [len(range(each, share, -(-share // FAULTS_IN_A_RUN))) for each in range(-(-share // FAULTS_IN_A_RUN))]
        epochs = max(counts) + 2  # of 20 steps, which is a little more than passes between two faults
        clean, _ = run(arguments.model, ranks, epochs, 0, "1m", dice)
        for count in counts:
            found, some = run(arguments.model, ranks, epochs, count, arguments.timeout, dice)
            is_exact &= found == clean and len(clean) == ranks
            costs += some
            print(f"{ranks} ranks, {count} faults: {'bit-identical' if found == clean else 'DIFFERENT'}", flush=True)
    percent = 100 * sum(redone <= 1 for _, redone in costs) / len(costs)
    print(f"resumed from: {dict(Counter(tier for tier, _ in costs))}")
    print(f"faults by steps redone: {dict(sorted(Counter(redone for _, redone in costs).items()))}")
    print(f"{percent:.1f}% of {len(costs)} faults redid at most one step")
    return is_exact and percent >= arguments.least


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
