"""How long saving 1 GiB stalls training, beside a plain copy of it into memory that is ready."""

import argparse
import statistics
from pathlib import Path

from launchers import running

JOB = Path(__file__).absolute().with_name("saving_job.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    for ranks in parser.parse_args().ranks:
        with running("ft_launcher", ranks, JOB) as job:
            job.wait_for(lambda: job.lines()[-1:] and job.lines()[-1][0] == "end", pause=0.5)
            lines = job.lines()[:-1]
        times = {name: statistics.median(float(each) for way, each in lines if way == name) for name, _ in lines}
        for name, seconds in times.items():
            print(f"{ranks} ranks, {name:<15} {seconds:.3f} s, {seconds / times['copy']:5.2f} x the copy", flush=True)


if __name__ == "__main__":
    main()
