"""What supervision costs a healthy job: a heartbeat, a step of `Run`, being watched, and the launcher itself."""

import json
import time
from pathlib import Path

import psutil
from launchers import running

JOB = Path(__file__).absolute().with_name("overhead_job.py")
IDLE_TIME = 30
FEW, MANY = 2, 16


def microseconds(launcher: str, ranks: int, what: str) -> float:
    with running(launcher, ranks, JOB, what) as job:
        return float(job.wait_for(job.lines)[0][0]) * 1e6


def beside(ranks: int, what: str) -> tuple[float, float, float, float]:
    """Return the percent of a core that all but the ranks use, the MB of launcher and standby, and rank 0's report."""
    with running("ft_launcher", ranks, "--log-dir", ".", "--ft-rank-heartbeat-timeout", "1h", JOB, what) as job:
        job.wait_for(lambda: len(job.lines()) == ranks)
        time.sleep(5)  # for the template to take in what the ranks have imported
        events = map(json.loads, (job.folder / "events.jsonl").read_text().splitlines())
        pids = {event["kind"]: event["pids"] for event in events if "pids" in event}
        guard = psutil.Process(job.process.pid)
        ours = [each for each in (guard, *guard.children(recursive=True)) if each.pid not in pids["attempt_started"]]
        before = sum(map(cpu_seconds, ours))
        time.sleep(IDLE_TIME)
        percent = (sum(map(cpu_seconds, ours)) - before) / IDLE_TIME * 100
        launcher = sum(each.memory_info().rss for each in (guard, *guard.children()))
        standby = psutil.Process(pids["standbys_ready"][0]).memory_full_info().uss
        return percent, launcher / 1e6, standby / 1e6, float(job.lines()[0][0])


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def main() -> None:
    ours, theirs = (microseconds(launcher, 1, "beat") for launcher in ("ft_launcher", "NVIDIA's"))
    print(f"heartbeat: {ours:.2f} us; NVIDIA's: {theirs:.1f} us, {theirs / ours:.0f} x ours")
    print(f"an empty step of Run, on 2 ranks: {microseconds('ft_launcher', 2, 'step'):.1f} us")
    percent, _, _, share = beside(2, "watched")
    print(f"the demo GPT, unchanged: the hook takes {share:.3%} of a step, and the launcher {percent:.2f}% of a core")
    results = {ranks: beside(ranks, "idle") for ranks in (FEW, MANY)}
    for ranks, (percent, launcher, standby, _) in results.items():
        print(
            f"idle with {ranks} ranks: {percent:.2f}% of a core; launcher {launcher:.1f} MB; a standby {standby:.0f} MB"
        )
    print(f"launcher's growth: {(results[MANY][1] - results[FEW][1]) / (MANY - FEW):.3f} MB a rank")


if __name__ == "__main__":
    main()
