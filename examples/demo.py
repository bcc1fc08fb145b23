"""Trains `char_gpt.py` in peace, then through a kill, a freeze and a SIGTERM, and compares and reports."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import ft_worker as ft

Faults = dict[int, tuple[str, Callable[[subprocess.Popen[str]], None]]]


def train(folder: Path, faults: Faults, losses: list[float]) -> int:
    """Run the job, bring about each fault at its step, and return the exit code."""
    command = [sys.executable, "-m", "ft_supervisor", "--nproc-per-node", "2", "--ft-rank-heartbeat-timeout", "3"]
    command += [
        "--log-dir",
        str(folder),
        str(Path(__file__).with_name("char_gpt.py")),
        "--checkpoints",
        str(folder / "ckpt"),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launcher:
        for line in launcher.stdout or ():
            print(f"    {line}", end="", flush=True)
            if match := re.match(r"step (\d+): loss (\S+)", line):
                losses.append(float(match[2]))
                if fault := faults.pop(int(match[1]), None):
                    print(f">>> {fault[0]}", flush=True)
                    fault[1](launcher)
    return launcher.returncode


def signal_rank(folder: Path, rank: int, number: int) -> None:
    lines = (folder / "events.jsonl").read_text().splitlines()
    attempts = [json.loads(line) for line in lines if '"attempt_started"' in line]
    os.kill(attempts[-1]["pids"][rank], number)


def report(folder: Path) -> bool:
    page = Path("ft_logs", "demo.html")
    page.parent.mkdir(exist_ok=True)
    ftctl = [sys.executable, "-c", "from ft_supervisor.ctl.main import main; main()", "report", str(folder)]
    print(f">>> ftctl report. With --html, it has written {page}", flush=True)
    return not (subprocess.call([*ftctl, "--html", page]) or subprocess.call(ftctl))


def main(root: Path) -> bool:
    clean, broken, losses = root / "clean", root / "broken", list[float]()
    print(">>> A clean run, to compare with", flush=True)
    codes = [train(clean, {}, [])]
    print(">>> The same job, with faults", flush=True)
    faults: Faults = {
        50: ("SIGKILL to rank 1", lambda _: signal_rank(broken, 1, signal.SIGKILL)),
        100: ("SIGSTOP to rank 0: it freezes", lambda _: signal_rank(broken, 0, signal.SIGSTOP)),
        150: ("SIGTERM to the launcher, as a scheduler sends it", subprocess.Popen.terminate),
    }
    codes.append(train(broken, faults, losses))
    print(">>> The same command again", flush=True)
    codes.append(train(broken, faults, losses))
    if codes != [0, 75, 0] or faults:
        print(f">>> The exit codes were {codes} instead of [0, 75, 0], and {len(faults)} faults never came.")
        return False

    expected, found = (ft.load_checkpoint(each / "ckpt")["model"] for each in (clean, broken))
    is_same = all(torch.equal(expected[name], found[name]) for name in expected)
    has_learned = losses[-1] < losses[0]
    print(f">>> The loss {'fell' if has_learned else 'DID NOT FALL'}: {losses[0]:.3f} to {losses[-1]:.3f}.")
    print(f">>> The final weights {'equal' if is_same else 'DIFFER FROM'} the clean run's, bit for bit.")
    return report(broken) and is_same and has_learned


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="ft-demo-") as temporary:
        sys.exit(0 if main(Path(temporary)) else 1)
