"""A step under `Run` and `ft_launcher`, beside the same step with no protection under torchrun, on two ranks."""

import argparse
import statistics
from pathlib import Path

from launchers import running

JOB = Path(__file__).absolute().with_name("steps_job.py")
STEPS = {"small": 300, "gpt": 150, "100M": 24}


def measure(launcher: str, model: str, api: str) -> list[float]:
    with running(launcher, 2, JOB, model, api, STEPS[model]) as job:
        return list(map(float, job.wait_for(job.lines, pause=0.5)[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", nargs="+", choices=STEPS, default=list(STEPS))
    arguments = parser.parse_args()
    for model in arguments.models:
        pairs = [
            (measure("torchrun", model, "plain"), measure("ft_launcher", model, "run")) for _ in range(arguments.rounds)
        ]
        ratios = sorted(ours[0] / theirs[0] for theirs, ours in pairs)
        step, share = (statistics.median(each) for each in zip(*((t[0], o[1] / o[0]) for t, o in pairs), strict=True))
        print(
            f"{model:<6} a step takes {step * 1e3:.1f} ms. Under Run: {statistics.median(ratios):.3f} x "
            f"({ratios[0]:.3f} to {ratios[-1]:.3f}), with {share:.2%} of the time inside Run",
            flush=True,
        )


if __name__ == "__main__":
    main()
