"""The soak's job under its launchers, which are started again when they end, as a scheduler would."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from launchers import LAUNCHERS, NO_DNS, send

JOB = Path(__file__).absolute().with_name("soak_job.py")
_FTCTL = [sys.executable, "-c", "from ft_supervisor.ctl.main import main; main()"]
_PATIENCE = 180


class Cluster:
    def __init__(self, folder: Path, nodes: int, ranks: int, *flags: str, pause: float = 0.0) -> None:
        """`ranks` is for each node. Several nodes have their store apart."""
        folder.mkdir()
        self.folder, self.size, self.history = folder, nodes * ranks, list[dict]()
        self.launchers: list[psutil.Popen | None] = [None] * nodes
        self.exit_codes: list[int] = []
        self._environment = os.environ | {"TMPDIR": str(folder), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        self._environment |= NO_DNS | {"SOAK_PAUSE": str(pause)}
        self._store, self._read = None, 0
        meeting = ["--standalone"]
        if nodes > 1:
            with socket.create_server(("127.0.0.1", 0)) as free:
                endpoint = f"127.0.0.1:{free.getsockname()[1]}"
            self._store = self._start([*_FTCTL, "store", endpoint], "store")
            meeting = [
                f"--nnodes={nodes}",
                "--rdzv-backend=c10d",
                f"--rdzv-endpoint={endpoint}",
                "--rdzv-conf=is_host=0",
            ]
        common = [f"--nproc-per-node={ranks}", "--rdzv-id=soak", "--log-dir=logs", "--max-restarts=1000000"]
        self._command = [*LAUNCHERS["ft_launcher"], *meeting, *common, *flags, str(JOB)]
        (folder / "history.jsonl").touch()

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self._tend() or not condition():
            if time.monotonic() > deadline:
                raise SystemExit(f"the job has stood still for {_PATIENCE} s. See {self.folder}")
            time.sleep(0.005)

    def finish(self, last_epoch: int) -> None:
        (self.folder / "next").write_text(str(last_epoch))
        (self.folder / "next").rename(self.folder / "last-epoch")
        while not all(each and each.poll() == 0 for each in self.launchers):
            count = len(self.history)
            self.wait_for(lambda: len(self.history) > count or all(e and e.poll() == 0 for e in self.launchers))  # noqa: B023
        self._tend()

    def family(self, node: int) -> list[psutil.Process]:
        """Return the process that was started first, and then all under it."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if (first := self.launchers[node]) and first.poll() is None:
                return [first, *first.children(recursive=True)]
        return []

    def close(self) -> None:
        send([each for node in range(len(self.launchers)) for each in self.family(node)], signal.SIGKILL)
        for each in filter(None, [*self.launchers, self._store]):
            send([each], signal.SIGKILL)
            each.wait()

    def _tend(self) -> None:
        for node, each in enumerate(self.launchers):
            if each is None or each.poll():
                self.exit_codes += [each.returncode] if each else []
                if each and each.returncode not in (75, -signal.SIGKILL, 128 + signal.SIGKILL):
                    raise SystemExit(f"a launcher has ended with {each.returncode}. See {self.folder}")
                self.launchers[node] = self._start(self._command, f"node-{node}")
        with open(self.folder / "history.jsonl", "rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        self.history += map(json.loads, lines)

    def _start(self, command: list[str], name: str) -> psutil.Popen:
        with open(self.folder / f"{name}.txt", "a") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            return psutil.Popen(command, cwd=self.folder, env=self._environment, start_new_session=True, **streams)
