"""How soon a rank that is 20% slower is named, and whether one is ever named in a healthy run."""

import argparse
from pathlib import Path

from launchers import running

from ft_supervisor.events.reader import read_events

JOB = Path(__file__).absolute().with_name("stragglers_job.py")
MODELS = {"small": 200, "gpt": 100}  # and the steps of a healthy run
SLOW_FROM, PATIENCE = 41, 80


def named_in(ranks: int, model: str, steps: int, slow_from: int) -> list[tuple[int, int]]:
    """Run the job, and return each rank that was named, with the step."""
    with running("ft_launcher", ranks, "--log-dir", "logs", JOB, model, steps, slow_from) as job:
        job.wait_for(lambda: job.process.poll() == 0 or job.process.wait() == 0)
        events = read_events(job.folder / "logs")
        return [(each["rank"], each["step"]) for each in events if each["kind"] == "straggler"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--slow", type=int, default=4, help="runs with a slow rank")
    parser.add_argument("--healthy", type=int, default=10, help="runs with none")
    arguments = parser.parse_args()
    for index in range(arguments.slow):
        model = list(MODELS)[index % len(MODELS)]
        named = named_in(arguments.ranks, model, SLOW_FROM + PATIENCE, SLOW_FROM)
        found = ", ".join(f"rank {rank} after {step - SLOW_FROM + 1} steps" for rank, step in named)
        print(f"{model:<6} rank {arguments.ranks - 1} is slow. Named: {found or 'none'}", flush=True)
    models = [list(MODELS)[index % len(MODELS)] for index in range(arguments.healthy)]
    wrong = [model for model in models if named_in(arguments.ranks, model, MODELS[model], MODELS[model] + 1)]
    print(f"A rank was named in {len(wrong)} of {len(models)} healthy runs. {' '.join(wrong)}")


if __name__ == "__main__":
    main()
