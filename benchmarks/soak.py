"""A seeded mix of every kind of fault, one after another and during recoveries, and a check of the job's history.

It exits with 1 on a violation, and then keeps its folder.
"""

import argparse
import contextlib
import functools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil
from launchers import send
from soak_checks import violations
from soak_cluster import Cluster

from ft_supervisor.control import actions
from ft_supervisor.control.client import ControlClient
from ft_supervisor.errors import BadInput
from ft_supervisor.events.reader import read_events

SAMPLES = 240
LIMITS = ("--ft-rank-heartbeat-timeout=2", "--ft-freeze-timeout=1", "--ft-node-timeout=2", "--shutdown-timeout=10")
INSIDE = {"exception": 6, "exit": 6, "sleep": 1, "busy-loop": 1, "hold-gil": 1, "skip-collective": 1}
SURVIVED = {"failed-write": 2, "damaged-checkpoint": 2, "slowdown": 1}  # with no restart


class Missed(Exception):
    """The fault could not be caused, and does not count."""


class Saboteur:
    """Each method is a fault. It returns False if the job is meant to go on with the same ranks."""

    def __init__(self, cluster: Cluster, dice: random.Random) -> None:
        self._cluster, self._dice = cluster, dice
        self.ranks: list[psutil.Process] = []

    def kinds(self, spares_launchers: bool) -> dict[str, tuple[int, Callable[[], bool | None]]]:
        """Return each kind with its weight. Those that cost seconds are rarer."""
        signalling = {"kill": (20, signal.SIGKILL), "segfault": (4, signal.SIGSEGV), "freeze": (3, signal.SIGSTOP)}
        kinds = {name: (weight, functools.partial(self._signal, how)) for name, (weight, how) in signalling.items()}
        kinds |= {name: (weight, functools.partial(self._inject, name)) for name, weight in (INSIDE | SURVIVED).items()}
        kinds |= {
            "kill during a save": (6, functools.partial(self._inject, "kill", during="save")),
            "kill during a recovery": (20, self._kill_twice),
            "kill all ranks": (6, lambda: send(self.ranks, signal.SIGKILL)),
            "kill a loader worker": (3, self._kill_worker),
            "kill a standby or the template, and a rank": (2, self._kill_helper),
        }
        if not spares_launchers:
            kinds |= {
                "SIGKILL to a launcher": (2, lambda: send([self._dice.choice(self._node()[:2])], signal.SIGKILL)),
                "SIGKILL to a launcher during a recovery": (1, self._kill_launcher_in_recovery),
                "SIGTERM to a launcher": (1, lambda: send(self._node()[:1], signal.SIGTERM)),
            }
        if not spares_launchers and len(self._cluster.launchers) > 1:
            kinds["freeze a node"] = 2, self._freeze_node
        return kinds

    def _node(self) -> list[psutil.Process]:
        return self._cluster.family(self._dice.randrange(len(self._cluster.launchers)))

    def _signal(self, number: int) -> None:
        send([self._dice.choice(self.ranks)], number)

    def _inject(self, kind: str, **fields: str) -> bool:
        fields["rank"] = str(self._dice.randrange(len(self.ranks)))
        fields |= {"seconds": "0.2"} if kind == "slowdown" else {}
        try:
            actions.inject(ControlClient(self._cluster.folder / "logs"), kind, fields, timeout=5)
        except BadInput as error:  # as when there is no checkpoint to damage yet
            raise Missed from error
        return kind not in SURVIVED

    def _kill_twice(self) -> None:
        """The second takes any process that is a rank by then, or is about to be."""
        self._signal(signal.SIGKILL)
        time.sleep(self._dice.uniform(0, 0.3))
        with contextlib.suppress(IndexError, psutil.NoSuchProcess):
            children = self._node()[1].children()
            send([self._dice.choice(sorted(children, key=lambda each: each.create_time())[2:])], signal.SIGKILL)

    def _kill_worker(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            send(self._dice.choice(self.ranks).children(), signal.SIGKILL)

    def _kill_helper(self) -> None:
        with contextlib.suppress(IndexError, psutil.NoSuchProcess):
            send(
                [self._dice.choice([each for each in self._node()[1].children() if each not in self.ranks])],
                signal.SIGKILL,
            )
        self._signal(signal.SIGKILL)

    def _kill_launcher_in_recovery(self) -> None:
        self._signal(signal.SIGKILL)
        time.sleep(self._dice.uniform(0, 0.2))
        send(self._node(), signal.SIGKILL)

    def _freeze_node(self) -> bool:
        """For long enough to be taken for lost, or nearly."""
        send(family := self._node(), signal.SIGSTOP)
        time.sleep(self._dice.uniform(1.5, 4))
        send(family, signal.SIGCONT)
        return False


def train_on(cluster: Cluster, steps: int, other_than: float | None) -> tuple[float, list[psutil.Process]]:
    """Return an attempt and its ranks, once each has made so many steps from now on."""
    read, counts, pids = len(cluster.history), Counter[tuple[float, int]](), {}

    def ready() -> float | None:
        nonlocal read
        for each in cluster.history[read:]:
            counts[each["attempt"], each["rank"]] += each["kind"] == "step"
            pids[each["attempt"], each["rank"]] = each["pid"]
        read, attempt = len(cluster.history), max((attempt for attempt, _ in counts), default=other_than)
        is_ready = attempt != other_than and all(counts[attempt, rank] >= steps for rank in range(cluster.size))
        return attempt if is_ready else None

    cluster.wait_for(ready)
    attempt = ready()
    with contextlib.suppress(psutil.NoSuchProcess):
        if attempt is not None:
            return attempt, [psutil.Process(pids[attempt, rank]) for rank in range(cluster.size)]
    return train_on(cluster, steps, attempt)


def holdings(cluster: Cluster) -> str:
    launcher = cluster.family(0)[1]
    shared = 0
    for path in Path(f"/proc/{launcher.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            shared += path.stat().st_blocks * 512 * os.readlink(path).startswith(("/dev/shm", "/memfd"))
    memory = f"{launcher.memory_info().rss / 2**20:.1f} MB and {shared >> 10} kB shared"
    return f"{memory}, {launcher.num_fds()} descriptors, {launcher.num_threads()} threads"


def commits(folder: Path) -> list[tuple[float, int]]:
    events, offset = read_events(folder / "logs"), time.time() - time.monotonic()
    damaged = {Path(each["path"]).parent.name for each in events if each.get("fault") == "damaged-checkpoint"}
    saves = [each for each in events if each["kind"] == "saved" and Path(each["path"]).name not in damaged]
    return [(each["time"] - offset, each["step"]) for each in saves]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--ranks", type=int, default=3, help="of the whole job")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--one-launcher", action="store_true", help="never end a launcher, and show what it holds")
    arguments = parser.parse_args()
    folder, dice, struck = Path(tempfile.mkdtemp(prefix="ft-soak-")), random.Random(arguments.seed), Counter[str]()
    each_has = max(arguments.ranks // arguments.nodes, 1)
    with contextlib.closing(Cluster(folder / "job", arguments.nodes, each_has, *LIMITS, pause=0.01)) as job:
        saboteur, doomed = Saboteur(job, dice), None
        kinds = saboteur.kinds(arguments.one_launcher)
        while True:
            attempt, saboteur.ranks = train_on(job, dice.randint(1, 8), doomed)
            if struck.total() % 50 == 0:
                print(f"{struck.total()} faults" + (f": {holdings(job)}" if arguments.one_launcher else ""), flush=True)
            if struck.total() == arguments.faults:
                break
            time.sleep(dice.uniform(0, 0.02))
            (name,), doomed = dice.choices(list(kinds), [weight for weight, _ in kinds.values()]), None
            with open(folder / "faults.txt", "a") as log, contextlib.suppress(Missed):
                print(time.time(), name, file=log, flush=True)
                doomed = None if kinds[name][1]() is False else attempt
                struck[name] += 1
        job.finish(last_epoch := max(each.get("epoch", 0) for each in job.history) + 2)
    with contextlib.closing(Cluster(folder / "clean", 1, job.size)) as clean:
        clean.finish(last_epoch)
    found = list(violations(job.history, clean.history, commits(job.folder), SAMPLES))
    print(*(f"{count:5} {name}" for name, count in struck.most_common()), sep="\n")
    attempts = len({each["attempt"] for each in job.history})
    print(f"{struck.total()} faults, {attempts} attempts, {len(job.exit_codes)} launchers replaced")
    print(*found[:20], f"{len(found)} violations. See {folder}" if found else "no violation", sep="\n")
    if not found:
        shutil.rmtree(folder)
    return not found


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
