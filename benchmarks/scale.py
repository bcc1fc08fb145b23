"""What a job of many nodes asks of its store, counted on simulated launchers that speak the real protocol.

Each launcher is a thread with the product's own team, loop and judges. Only its 8 ranks are made up: their reports
carry a stack each, and their paces are published as in training. The store is a real c10d store apart from the nodes,
or with --etcd a real etcd. A wrapper around each connection counts calls, the keys in them, and the bytes of keys and
values. So it leaves out framing, and that one call may be several requests: a wait in etcd is a read and a watch.

*Meetings* are the log and the answers. *Beats* are everything else, and go on all the time: for a loss they are scaled
to the node timeout, so that a busy machine does not add to them.
Growth is the exponent between the two largest jobs: 1 is linear, and 2 quadratic.
The start and a change of seats tell every node of every node, a square in bytes that larger terms can hide.
The store's rates are lower bounds, since its clients share the machine with it.

It exits with 1 if the launchers end an event otherwise than they should, or if a restart grows faster than linearly.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.managers import BaseManager
from typing import Any, NamedTuple

from launchers import NO_DNS

from ft_supervisor.config.rendezvous import Rendezvous
from ft_supervisor.policy.blame import Evidence
from ft_supervisor.policy.ledger import Ledger
from ft_supervisor.policy.muster import Patience, Ready, muster
from ft_supervisor.policy.orders import PROTOCOL, Card, End, Found, LookAgain, Terms, Verdict
from ft_supervisor.policy.restarts import Budget
from ft_supervisor.policy.review import Report, Review, Rules
from ft_supervisor.policy.sight import Collective, Sight, Thread
from ft_supervisor.policy.stragglers import Pace
from ft_supervisor.processes.loop import Loop
from ft_supervisor.team import addresses, c10d, wire
from ft_supervisor.team.contact import Contact
from ft_supervisor.team.many import Many
from ft_supervisor.team.store import Store
from ft_supervisor.team.team import Dropped, Parted

RANKS, PROJECTED_RANKS = 8, 10_000
UNITS = ("calls", "keys", "bytes")
RESTART, IDLE = "a killed rank", "a second of training"
LINEAR = 1.25  # the largest exponent that passes for linear
PATIENCE = 120.0
RULES = Rules(Budget(999))
STACK = tuple((f"/opt/venv/lib/python3.11/site-packages/torch/nn/layer{n}.py", 100 * n, "forward") for n in range(10))
SIGHT = Sight((Thread("MainThread", STACK),), (Collective("nccl:", "0", 4000, ""),), 3999, has_torch=True)

Tally = Counter[tuple[str, str]]  # by "meetings" or "beats", and by unit


class Counted:
    """A store that counts what passes through it. While `is_plugged` is clear, every call hangs."""

    def __init__(self, store: Store, prefix: str, notes: list[tuple[str, int, int]], is_plugged: threading.Event):
        self._store, self._prefix, self._notes, self._is_plugged = store, prefix, notes, is_plugged

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(key: Any, *value: bytes) -> Any:
            self._is_plugged.wait()
            keys = key if method == "wait" else [key]
            is_meeting = method != "has" and keys[0].removeprefix(self._prefix).startswith(("order/", "answer/"))
            part, sent = "meetings" if is_meeting else "beats", sum(map(len, [*keys, *value]))
            if method != "wait":  # a write counts before others can see it, and a wait for the event that ends it
                self._notes.append((part, 1, sent))
            result = getattr(self._store, method)(key, *value)
            if method == "wait":
                self._notes.append((part, len(keys), sent + sum(map(len, result))))
            elif method == "put_if_absent":
                self._notes.append((part, 0, len(result)))
            return result

        return call

    def another(self) -> "Counted":
        return Counted(self._store.another(), self._prefix, self._notes, self._is_plugged)


class View(NamedTuple):
    attempt: int
    restarts: int
    seats: tuple[str, ...]


def report_of(node: str, seat: int, is_broken: bool) -> Report:
    now = time.monotonic()
    ranks = [Evidence(seat * RANKS + n, 40_000 + n, None, step=500, sight=SIGHT, node=node) for n in range(RANKS)]
    if is_broken:
        ranks[-1] = replace(ranks[-1], status=-9, sight=None, ended_at=now)
    return Report(ranks, "failed" if is_broken else "running", now, now, progressed=True, progress_at=now)


class Launcher:
    """Goes through the meetings as the product's job and monitor do."""

    def __init__(self, name: str, rendezvous: Rendezvous, changed: threading.Condition) -> None:
        self.view: View | None = None  # of the last attempt that it had a seat in
        self.ending: str | None = None
        self.notes: list[tuple[str, int, int]] = []
        self.is_plugged = threading.Event()
        self.is_plugged.set()
        self._name, self._rendezvous, self._changed, self._is_broken = name, rendezvous, changed, False
        threading.Thread(target=self._run, name="ft-simulated", daemon=True).start()

    def kill_a_rank(self, attempt: int) -> None:
        def kill() -> None:
            self._is_broken = self._team.ledger.is_running and self._team.ledger.attempt == attempt

        self._loop.call_soon(kill)

    def _run(self) -> None:
        contact, self._loop = Contact(self._rendezvous), Loop()
        try:
            contact.make("scale", time.sleep)
            contact.store = Counted(contact.store, contact.prefix, self.notes, self.is_plugged)
            self._team = Many(self._name, RANKS, "default", contact, self._loop)
            try:
                end = self._take_part()
            finally:
                self._team.close()
            self._show(ending=f"exit {end.exit_code}: {end.summary}")
        except Parted as error:
            self._show(ending=f"exit {error.exit_code}: {error}")
        except Dropped:
            self._show(ending="the others took it for lost")
        except Exception as error:
            self._show(ending=repr(error))
            raise

    def _show(self, **news: object) -> None:
        with self._changed:
            vars(self).update(news)
            self._changed.notify_all()

    def _take_part(self) -> End:
        team, patience = self._team, Patience(math.inf, math.inf)
        team.join()
        self._publish()
        while True:
            team.wait_for_muster()
            outcome = team.meet(Ready(29500), lambda answers: muster(team.ledger, answers, patience, 0.0, 0.0))
            if isinstance(outcome, End):
                return outcome
            ledger, self._is_broken = team.ledger, False
            if ledger.is_running and (seat := ledger.seat_of(team.card.id)) is not None:
                self._show(view=View(ledger.attempt, len(ledger.history), tuple(each.name for each in ledger.seats)))
                self._watch(seat)

    def _watch(self, seat: int) -> None:
        team, outcome = self._team, None

        def judge(reports: Mapping[str, Report]) -> Any:
            before = outcome if isinstance(outcome, LookAgain) else None
            return Review(team.ledger, reports, before, RULES, team.opened_at).outcome()

        while not isinstance(outcome, Verdict):
            self._loop.until(lambda: team.is_called or self._is_broken)
            if self._is_broken:
                team.call("failure")
                self._loop.until(lambda: team.is_called)
            outcome = team.meet(report_of(team.card.id, seat, self._is_broken), judge)

    def _publish(self) -> None:
        team = self._team
        self._loop.after(0.25, self._publish)
        if team.ledger.is_running:
            rows = [[rank, *(random.random() for _ in Pace._fields)] for rank in range(RANKS)]
            team.publish("paces", {"attempt": team.ledger.attempt, "ranks": rows})
            if team.is_chair:
                team.read_all("paces", lambda _: None)


class Crowd:
    """The launchers of one process."""

    def __init__(self) -> None:
        self._launchers: dict[str, Launcher] = {}
        self._changed = threading.Condition()

    def add(self, names: Sequence[str], rendezvous: Rendezvous) -> None:
        self._launchers |= {name: Launcher(name, rendezvous, self._changed) for name in names}

    def kill_ranks(self, names: Sequence[str], attempt: int) -> None:
        for name in self._launchers.keys() & names:
            self._launchers[name].kill_a_rank(attempt)

    def unplug(self, name: str) -> None:
        if launcher := self._launchers.pop(name, None):
            launcher.is_plugged.clear()

    def wait_for(self, attempt: int, patience: float = PATIENCE) -> set[View | str | None]:
        """Return what the launchers make of this attempt: a view, why one has ended, or None if it is not there yet."""

        def fate(name: str, each: Launcher) -> View | str | None:
            is_seated = each.view is not None and each.view.attempt >= attempt
            return f"{name}: {each.ending}" if each.ending else each.view if is_seated else None

        with self._changed:
            self._changed.wait_for(lambda: all(fate(*each) for each in self._launchers.items()), patience)
            return {fate(*each) for each in self._launchers.items()}

    def take_tally(self) -> Tally:
        """Return the counts since the last call."""
        tally = Tally()
        for launcher in self._launchers.values():
            notes = launcher.notes[:]
            del launcher.notes[: len(notes)]
            for part, keys, size in notes:
                tally.update({(part, "calls"): int(keys > 0), (part, "keys"): keys, (part, "bytes"): size})
        return tally

    def rate(self, rendezvous: Rendezvous, unit: str, seconds: float) -> float:
        """Return how much of the unit the store serves this process in a second, in calls that suit that unit."""
        (contact := Contact(rendezvous)).make("scale", time.sleep)
        keys = [f"rate/{unit}/{n}" for n in range(256 if unit == "keys" else 1)]
        value = b"x" * (2**18 if unit == "bytes" else 40)
        for key in keys:
            contact.store.put(key, value)

        def work(store: Store) -> float:
            began, calls = time.monotonic(), 0
            while (passed := time.monotonic() - began) < seconds:
                store.put(keys[0], value) if unit == "calls" and calls % 2 else store.wait(keys)
                calls += 1
            return calls / passed * (len(value) if unit == "bytes" else len(keys))

        with ThreadPoolExecutor(4) as pool:
            return sum(pool.map(work, [contact.store.another() for _ in range(4)]))


class Processes(BaseManager):
    pass


Processes.register("Crowd", Crowd)


@contextlib.contextmanager
def c10d_store() -> Iterator[Rendezvous]:
    server = c10d.serve(addresses.listen("127.0.0.1", 0))
    try:
        yield Rendezvous(1, 1, (("127.0.0.1", server.port),), is_host=False)
    finally:
        del server


@contextlib.contextmanager
def etcd_store() -> Iterator[Rendezvous]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, peer = one.getsockname()[1], f"http://127.0.0.1:{other.getsockname()[1]}"
    url = f"http://127.0.0.1:{port}"
    command = ["etcd", f"--listen-client-urls={url}", f"--advertise-client-urls={url}", f"--listen-peer-urls={peer}"]
    command += [f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"]
    with tempfile.TemporaryDirectory() as data, subprocess.Popen(command, cwd=data, stderr=subprocess.DEVNULL) as etcd:
        try:
            yield Rendezvous(1, 1, (("127.0.0.1", port),), backend="etcd", is_host=False)
        finally:
            etcd.kill()


@contextlib.contextmanager
def crowds_in(processes: int, prepare: Callable[[], None] | None = None) -> Iterator[list[Crowd]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed", Many.__module__])
    with contextlib.ExitStack() as stack:
        managers = [Processes(ctx=context) for _ in range(processes)]
        for manager in managers:
            manager.start(prepare)
            stack.callback(manager.shutdown)
        yield [manager.Crowd() for manager in managers]


def measure(nodes: int, store: Rendezvous, crowds: Sequence[Crowd], idle: float) -> dict[str, Tally]:
    """Take one job through all the events."""
    tallies, rendezvous = {}, replace(store, least=nodes - 2, most=nodes)

    def take_tally() -> Tally:
        return sum((each.take_tally() for each in crowds), Tally())

    def event(name: str, attempt: int, restarts: int, size: int, cause: Callable[[Crowd], None]) -> tuple[str, ...]:
        take_tally()
        began = time.monotonic()
        with ThreadPoolExecutor(len(crowds)) as pool:
            list(pool.map(cause, crowds))
        fates: set[View | str | None] = {None}
        while None in fates and time.monotonic() < began + PATIENCE:
            fates = set().union(*(crowd.wait_for(attempt, 0.5) for crowd in crowds))
            if endings := sorted(each for each in fates if isinstance(each, str)):
                raise SystemExit("\n".join([f"{nodes} nodes, {name}: {len(endings)} have ended.", *endings[:10]]))
        tally, share, wanted = take_tally(), store.node_timeout / (time.monotonic() - began), (attempt, restarts, size)
        tallies[name] = Tally({key: count * (share if key[0] == "beats" else 1) for key, count in tally.items()})
        if (found := [each and (*each[:2], len(each.seats)) for each in fates]) != [wanted]:
            raise SystemExit(f"{nodes} nodes, {name}: attempt, restarts and seats are {found}, and not {wanted}")
        print(f"{nodes} nodes, {name}: {time.monotonic() - began:.2f} s with all on this machine", flush=True)
        return fates.pop().seats

    names = [f"node-{number:04}" for number in range(nodes)]
    seats = event("the start", 0, 0, nodes, lambda c: c.add(names[crowds.index(c) :: len(crowds)], rendezvous))
    began = time.monotonic()
    time.sleep(idle)
    tally, passed = take_tally(), time.monotonic() - began
    tallies[IDLE] = Tally({key: count / passed for key, count in tally.items() if key[0] == "beats"})
    if event(RESTART, 1, 1, nodes, lambda crowd: crowd.kill_ranks(seats[-1:], 0)) != seats:
        raise SystemExit(f"{nodes} nodes: a restart has moved the seats")
    event("a killed rank on every node", 2, 2, nodes, lambda crowd: crowd.kill_ranks(seats, 1))
    event("a lost node", 3, 2, nodes - 1, lambda crowd: crowd.unplug(seats[nodes // 2]))
    event("a lost chair", 4, 2, nodes - 2, lambda crowd: crowd.unplug(seats[0]))
    return tallies


def time_to_judge(nodes: int) -> float:
    """Return the CPU time that the chair takes to read all nodes' reports of a killed rank, and to blame it."""
    ledger, now = Ledger(Found(Terms(PROTOCOL, "", nodes, nodes), Card("0", "0", RANKS)), 1), time.monotonic()
    answers = [wire.encode(report_of(str(seat), seat, seat == nodes - 1), now) for seat in range(nodes)]
    began = time.thread_time()
    reports = {str(seat): wire.decode(each, Report, now) for seat, each in enumerate(answers)}
    assert Review(ledger, reports, None, RULES, now).outcome().fault.culprit.rank == nodes * RANKS - 1
    return time.thread_time() - began


def show(results: Mapping[int, Mapping[str, Tally]], rates: Mapping[str, float]) -> bool:
    """Return whether a restart grows linearly."""
    (*_, small, large), target, is_linear = results, PROJECTED_RANKS // RANKS, True
    print(f"\n{'nodes':<50}{''.join(f'{each:>13}' for each in results)}  growth  PROJECTED for {target}")
    costs = Counter[str]()
    for name, tally in results[large].items():
        for part, unit in [(part, unit) for part in ("meetings", "beats") for unit in UNITS if tally[part, unit]]:
            if part == "beats" and not (name == IDLE or "lost" in name):
                continue  # how many there are depends on the machine alone
            counts = {nodes: each[name][part, unit] for nodes, each in results.items()}
            growth = math.log(counts[large] / counts[small]) / math.log(large / small)
            projected = counts[large] * (target / large) ** (1 if growth <= LINEAR else max(growth, 2))
            costs[name] += projected / rates[unit]
            is_linear &= growth <= LINEAR or name != RESTART
            row = f"{f'{name}, {part}':<44}{unit:<6}{''.join(f'{each:13,.0f}' for each in counts.values())}"
            print(f"{row}{growth:8.2f}{projected:20,.0f}{'  faster than linear' * (growth > LINEAR)}")
    print(f"\nmeasured: the store serves {', '.join(f'{rates[unit]:,.0f} {unit}/s' for unit in UNITS)}")
    print(f"measured: the chair takes {time_to_judge(target):.2f} s of CPU to judge {PROJECTED_RANKS:,} ranks' reports")
    print(f"\nA PROJECTION, not a measurement, of the store's time for {PROJECTED_RANKS:,} ranks on {target:,} nodes.")
    print(f"It scales the counts of {large} nodes, by the square where they outgrow the nodes, and adds no network.")
    for name, seconds in costs.items():
        print(f"  {name:<30}{seconds:8.2f} s")
    return is_linear


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--etcd", action="store_true", help="one member, from the `etcd` on the PATH")
    parser.add_argument("--processes", type=int, default=8, help="over which the launchers are spread")
    parser.add_argument("--node-timeout", type=float, default=Rendezvous.node_timeout, help="ten beats, in seconds")
    arguments = parser.parse_args()
    if len(sizes := sorted(set(arguments.nodes))) < 2 or sizes[0] < 16:
        parser.error("--nodes needs two sizes or more, each of at least 16: in smaller jobs growth does not show")
    os.environ.update(NO_DNS, TORCH_CPP_LOG_LEVEL="ERROR")
    start_store, results, timeout = etcd_store if arguments.etcd else c10d_store, {}, arguments.node_timeout
    for nodes in sizes:
        with start_store() as store, crowds_in(min(arguments.processes, nodes)) as crowds:
            results[nodes] = measure(nodes, replace(store, node_timeout=timeout), crowds, idle=timeout)
    with start_store() as store, crowds_in(2) as crowds, ThreadPoolExecutor(2) as pool:
        rates = {unit: sum(pool.map(lambda c, unit=unit: c.rate(store, unit, 2.0), crowds)) for unit in UNITS}
    return show(results, rates)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
