"""What a fault costs a job of several nodes. The nodes are real launchers on this machine, with one CPU rank each.

Times run from just before the fault to the first step that a restarted rank reports, on the machine's one clock.

`restart` kills the last rank with SIGKILL, several times in each job. ft_launcher, with an unchanged script and with
`Run`, takes turns with torchrun at its best settings. The `Run` job must end on the bits of one that had no fault.

`loss` runs `--nnodes 1:2` with default settings, and strikes the node that does not host the store: it kills or freezes
all its processes, or drops its packets. The last needs root, for two network namespaces. Once the job has gone on, the
node is started again, thawed or reconnected, and must rejoin. Every epoch must have trained on each sample once.

It exits with 1 if one of these checks fails. It judges no time.
"""

import argparse
import contextlib
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
from launchers import LAUNCHERS, NO_DNS, Running, kill, send

RESTART_JOB, LOSS_JOB = (Path(__file__).absolute().with_name(f"{name}_job.py") for name in ("restart", "nodes"))
STEPS_BETWEEN = 60
# Besides what `LAUNCHERS` sets. With a fixed number of nodes torchrun has no last call, and its other waits no flag.
TORCHRUN = ["env", "TORCH_ELASTIC_WORKER_IDENTICAL=1", *LAUNCHERS["torchrun"], "--monitor-interval=0.01"]
OURS = LAUNCHERS["ft_launcher"]
DROP_ALL = """table inet cut {
    chain arriving { type filter hook input priority 0; iifname != "lo" drop; }
    chain leaving { type filter hook postrouting priority 0; oifname != "lo" drop; }
}"""


class Step(NamedTuple):
    at: float
    pid: int
    rank: int
    number: int
    world_size: int = 0
    epoch: int = 0
    wrong_samples: int = 0


class Place(NamedTuple):
    """Where on the network a node is."""

    address: str = "127.0.0.1"
    interface: str = "lo"
    enter: Sequence[str] = ()  # runs a command there


class Job:
    """Its first node hosts the store."""

    def __init__(self, folder: Path, launcher: Sequence[str], places: Sequence[Place], *arguments: object) -> None:
        self.folder, self.nodes = folder, dict[int, subprocess.Popen[bytes]]()
        self._launcher, self._places, self._arguments = launcher, places, arguments
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._endpoint = f"{places[0].address}:{free.getsockname()[1]}"

    def start(self, node: int) -> None:
        place = self._places[node]
        command = [*place.enter, *self._launcher, "--rdzv-backend=c10d", f"--rdzv-endpoint={self._endpoint}"]
        command += ["--rdzv-id=benchmark", f"--rdzv-conf=is_host={int(node == 0)}", f"--local-addr={place.address}"]
        environment = os.environ | NO_DNS | {"TMPDIR": str(self.folder), "GLOO_SOCKET_IFNAME": place.interface}
        environment |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        with open(self.folder / "output", "a") as output:
            self.nodes[node] = subprocess.Popen(
                [*command, *map(str, self._arguments)], cwd=self.folder, env=environment, stdout=output, stderr=output
            )

    def processes(self, node: int) -> list[psutil.Process]:
        if self.nodes[node].poll() is not None:
            return []
        return [launcher := psutil.Process(self.nodes[node].pid), *launcher.children(recursive=True)]

    def steps(self) -> list[Step]:
        return [Step(float(at), *map(int, rest)) for at, *rest in Running(self.nodes[0], self.folder).lines()]

    def first_step(self, is_wanted) -> Step:
        watch = Running(self.nodes[0], self.folder)
        return min(watch.wait_for(lambda: list(filter(is_wanted, self.steps())), pause=0.1))

    def digests(self) -> dict[str, str]:
        """Wait for the job's end."""
        if any(each.wait(300) for each in self.nodes.values()):
            raise SystemExit(f"the job failed:\n{(self.folder / 'output').read_text()[-3000:]}")
        return {path.name: path.read_text() for path in self.folder.glob("digest-*")}


@contextlib.contextmanager
def job_of(launcher: Sequence[str], places: Sequence[Place], *arguments: object) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "report").touch()
        job = Job(Path(folder), launcher, places, *arguments)
        try:
            for node in range(len(places)):
                job.start(node)
            yield job
        finally:
            for node, process in job.nodes.items():
                kill(job.processes(node))
                process.wait()


@contextlib.contextmanager
def two_namespaces() -> Iterator[list[Place]]:
    """Two networks, joined by a cable and to nothing else."""

    def ip(words: str) -> None:
        subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True)

    names = [f"ft-benchmark-{os.getpid()}-{number}" for number in (1, 2)]
    places = [Place(f"192.0.2.{n}", "cable", ("ip", "netns", "exec", name)) for n, name in enumerate(names, 1)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for name, place in zip(names, places, strict=True):
            ip(f"-n {name} address add {place.address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield places


def nft(place: Place, rules: str) -> None:
    subprocess.run([*place.enter, "nft", "-f", "-"], input=rules, check=True, capture_output=True, text=True)


def why_no_partition() -> str | None:
    if os.geteuid():
        return "network namespaces need root"
    if missing := [each for each in ("ip", "nft") if not shutil.which(each)]:
        return f"{missing[0]} is not installed"
    try:
        with two_namespaces() as places:
            nft(places[1], DROP_ALL)
    except subprocess.CalledProcessError as error:
        return f"`{' '.join(error.cmd)}` fails: {error.stderr.strip()}"
    return None


def kill_a_rank(job: Job, rank: int, step: int) -> float:
    """Return the time until the job trains again."""
    victim = job.first_step(lambda each: each.rank == rank and each.number >= step)
    old, struck = {each.pid for each in job.steps()}, time.monotonic()
    os.kill(victim.pid, signal.SIGKILL)
    return job.first_step(lambda each: each.pid not in old).at - struck


def spread(times: Sequence[float]) -> str:
    return f"median {statistics.median(times):6.3f} s ({min(times):.3f} to {max(times):.3f}, {len(times)} faults)"


def restart(nodes: int, rounds: int, kills: int) -> bool:
    """Return whether each `Run` job ended on the clean one's bits."""
    places, flags = [Place()] * nodes, (f"--nnodes={nodes}", "--max-restarts=999", RESTART_JOB)
    with_run = ("run", STEPS_BETWEEN * (kills + 2))
    cases = {"ft_launcher": (OURS, ()), "ft_launcher, Run": (OURS, with_run), "torchrun": (TORCHRUN, ())}
    with job_of(OURS, places, *flags, *with_run) as job:
        clean = job.digests()
    times, is_exact = {name: list[float]() for name in cases}, len(clean) == nodes
    for name, (launcher, arguments) in [*cases.items()] * rounds:
        with job_of(launcher, places, *flags, *arguments) as job:
            for _ in range(kills):
                reached = max((each.number for each in job.steps()), default=0)
                times[name].append(kill_a_rank(job, nodes - 1, reached + STEPS_BETWEEN))
            if arguments:
                is_exact &= job.digests() == clean
    for name, each in times.items():
        ratio = statistics.median(times["torchrun"]) / statistics.median(each)
        print(f"{nodes} nodes, {name:<17}{spread(each)}", f"torchrun takes {ratio:.1f} x" * (name != "torchrun"))
    print(f"{nodes} nodes, Run against a clean run: {'bit-identical' if is_exact else 'DIFFERENT'}", flush=True)
    return is_exact


def lose_a_node(fault: str, places: Sequence[Place]) -> tuple[float, float, int]:
    """Return the time until the job goes on, that until the node is back in it, and the samples missed or repeated."""
    with job_of(OURS, places, "--nnodes=1:2", LOSS_JOB) as job:
        before = job.first_step(lambda each: each.world_size == 2)
        job.first_step(lambda each: each.number >= before.number + STEPS_BETWEEN // 2)
        victims = job.processes(1)
        strike, heal = {
            "killed": (lambda: kill(victims), lambda: (job.nodes[1].wait(), job.start(1))),
            "frozen": (lambda: send(victims, signal.SIGSTOP), lambda: send(victims[::-1], signal.SIGCONT)),
            "partitioned": (lambda: nft(places[1], DROP_ALL), lambda: nft(places[1], "delete table inet cut")),
        }[fault]
        struck = time.monotonic()
        strike()
        alone = job.first_step(lambda each: each.at > struck and each.world_size == 1)
        old, healed = {each.pid for each in job.steps()}, time.monotonic()
        heal()
        back = job.first_step(lambda each: each.pid not in old and each.world_size == 2)
        after = job.first_step(lambda each: each.at > back.at and each.epoch > back.epoch)
        return alone.at - struck, back.at - healed, after.wrong_samples


def loss(fault: str, rounds: int) -> bool:
    """Return whether every epoch kept its samples."""
    if fault == "partitioned" and (reason := why_no_partition()):
        print(f"{fault:<12}skipped: {reason}")
        return True
    with two_namespaces() if fault == "partitioned" else contextlib.nullcontext([Place()] * 2) as places:
        costs, returns, wrong = zip(*(lose_a_node(fault, places) for _ in range(rounds)), strict=True)
    samples = f"{sum(wrong)} SAMPLES MISSED OR REPEATED" if any(wrong) else "each sample once"
    print(f"{fault:<12}{spread(costs)}; {samples}; rejoined in {statistics.median(returns):.1f} s", flush=True)
    return not any(wrong)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts, faults = parser.add_subparsers(dest="part", required=True), ["killed", "frozen", "partitioned"]
    part = parts.add_parser("restart")
    part.add_argument("--nodes", type=int, nargs="+", default=[2, 4])
    part.add_argument("--rounds", type=int, default=2, help="jobs for each launcher")
    part.add_argument("--kills", type=int, default=3, help="in each job")
    part = parts.add_parser("loss")
    part.add_argument("--faults", choices=faults, nargs="+", default=faults)
    part.add_argument("--rounds", type=int, default=3, help="jobs for each fault")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that jobs and namespaces are removed
    if arguments.part == "restart":
        checks = [restart(nodes, arguments.rounds, arguments.kills) for nodes in arguments.nodes]
    else:
        checks = [loss(fault, arguments.rounds) for fault in arguments.faults]
    return all(checks)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
