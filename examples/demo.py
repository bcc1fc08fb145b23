"""Trains `char_gpt.py` in peace, then through a kill, a NaN, a freeze and a SIGTERM, and compares and reports."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import ft_worker as ft

FAULTS = "--ft-run-id", "demo", "--ft-inject", "kill:rank=1:step=51,nan:rank=1:step=76,freeze:rank=0:step=101"
STOP_AT = 150


def train(folder: Path, losses: list[float], *flags: str, stop_at: int | None = None) -> int:
    """Run the job, and return the exit code."""
    command = [sys.executable, "-m", "ft_supervisor", "--nproc-per-node", "2", "--ft-rank-heartbeat-timeout", "3"]
    command += [*flags, "--log-dir", str(folder), str(Path(__file__).with_name("char_gpt.py"))]
    command += ["--checkpoints", str(folder / "ckpt")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launcher:
        for line in launcher.stdout or ():
            print(f"    {line}", end="", flush=True)
            if match := re.match(r"step (\d+): loss (\S+)", line):
                losses.append(float(match[2]))
                if int(match[1]) == stop_at:
                    print(">>> SIGTERM to the launcher, as a scheduler sends it", flush=True)
                    launcher.terminate()
    return launcher.returncode


def report(folder: Path) -> bool:
    page = Path("ft_logs", "demo.html")
    page.parent.mkdir(exist_ok=True)
    ftctl = [sys.executable, "-c", "from ft_supervisor.ctl.main import main; main()", "report", str(folder)]
    print(f">>> ftctl report. With --html, it has written {page}", flush=True)
    return not (subprocess.call([*ftctl, "--html", page]) or subprocess.call(ftctl))


def main(root: Path) -> bool:
    clean, broken, losses = root / "clean", root / "broken", list[float]()
    print(">>> A clean run, to compare with", flush=True)
    codes = [train(clean, [])]
    print(">>> The same job, with a SIGKILL to rank 1, a NaN in its gradients, and a SIGSTOP to rank 0", flush=True)
    codes.append(train(broken, losses, *FAULTS, stop_at=STOP_AT))
    print(">>> The same command again", flush=True)
    codes.append(train(broken, losses, *FAULTS))
    events = (broken / "events.jsonl").read_text()
    faults = events.count('"kind": "fault"') + events.count('"kind": "passing_fault"')
    if codes != [0, 75, 0] or faults < 3:
        print(f">>> The exit codes were {codes} instead of [0, 75, 0], and {faults} of 3 faults came.")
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
