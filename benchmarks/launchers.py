"""The launchers that the benchmarks compare, and a way to run one in a folder of its own."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")

# Each client of a c10d store asks DNS for the name of ::ffff:127.0.0.1, and waits 5 s for an answer that is dropped.
NO_DNS = {"RES_OPTIONS": "attempts:0"}
NVIDIAS_MAIN = "from nvidia_resiliency_ext.fault_tolerance.launcher import main; main()"
LAUNCHERS = {
    "ft_launcher": [sys.executable, "-m", "ft_supervisor"],
    # With its default, a shared store, torchrun often fails to recover at all.
    "torchrun": ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", sys.executable, "-m", "torch.distributed.run"],
}
if importlib.util.find_spec("nvidia_resiliency_ext"):
    LAUNCHERS["NVIDIA's"] = [sys.executable, "-c", NVIDIAS_MAIN, "--ft-rank-heartbeat-timeout", "600"]


class Running:
    def __init__(self, process: subprocess.Popen[bytes], folder: Path) -> None:
        self.process, self.folder = process, folder

    def lines(self) -> list[list[str]]:
        """Return the words of each line that the ranks have written to the file `report`."""
        text = (self.folder / "report").read_text()
        return [line.split() for line in text[: text.rfind("\n") + 1].splitlines()]

    def wait_for(self, condition: Callable[[], T], pause: float = 0.02) -> T:
        deadline = time.monotonic() + 300
        while not (result := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"the job did not get there:\n{(self.folder / 'output').read_text()[-3000:]}")
            time.sleep(pause)
        return result


def send(processes: Sequence[psutil.Process], number: int) -> None:
    for each in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.send_signal(number)


def kill(processes: Sequence[psutil.Process]) -> None:
    send(processes, signal.SIGSTOP)  # so that none lives to see another die
    send(processes, signal.SIGKILL)


@contextlib.contextmanager
def running(launcher: str, ranks: int, *arguments: object) -> Iterator[Running]:
    command = [*LAUNCHERS[launcher], "--standalone", "--local-addr", "127.0.0.1", "--max-restarts", "999"]
    command += ["--nproc-per-node", str(ranks), *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "output"), "w") as output:
        Path(folder, "report").touch()
        environment = os.environ | NO_DNS | {"TMPDIR": folder, "GLOO_SOCKET_IFNAME": "lo"}
        environment["PYTHONPATH"] = str(Path(__file__).absolute().parent)
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        try:
            yield Running(process, Path(folder))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
                send(family, signal.SIGKILL)
            process.wait()
