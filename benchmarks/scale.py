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
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from launchers import NO_DNS

from ft_supervisor.config.rendezvous import RendezvousSettings
from ft_supervisor.policy.analysis import FaultAnalysis, NodeReport
from ft_supervisor.policy.job_state import JobState
from ft_supervisor.policy.updates import PROTOCOL, CreateJob, JobTerms, NodeDesc
from ft_supervisor.rendezvous import codec
from support.simulated_launchers import (
    PATIENCE,
    RANKS,
    RULES,
    LauncherGroup,
    StoreCounts,
    View,
    c10d_store,
    etcd_store,
    launcher_groups,
    report_of,
)

PROJECTED_RANKS = 10_000
UNITS = ("calls", "keys", "bytes")
RESTART, IDLE = "a killed rank", "a second of training"
LINEAR = 1.25  # the largest exponent that passes for linear


def measure(
    nodes: int, store: RendezvousSettings, crowds: Sequence[LauncherGroup], idle: float
) -> dict[str, StoreCounts]:
    """Take one job through all the events."""
    tallies, rendezvous = {}, replace(store, min_nodes=nodes - 2, max_nodes=nodes)

    def take_counts() -> StoreCounts:
        return sum((each.take_counts() for each in crowds), StoreCounts())

    def event(
        name: str, attempt: int, restarts: int, size: int, cause: Callable[[LauncherGroup], None]
    ) -> tuple[str, ...]:
        take_counts()
        began = time.monotonic()
        with ThreadPoolExecutor(len(crowds)) as pool:
            list(pool.map(cause, crowds))
        fates: set[View | str | None] = {None}
        while None in fates and time.monotonic() < began + PATIENCE:
            fates = set().union(*(crowd.wait_for(attempt, 0.5) for crowd in crowds))
            if endings := sorted(each for each in fates if isinstance(each, str)):
                raise SystemExit("\n".join([f"{nodes} nodes, {name}: {len(endings)} have ended.", *endings[:10]]))
        tally, share, wanted = take_counts(), store.node_timeout / (time.monotonic() - began), (attempt, restarts, size)
        tallies[name] = StoreCounts({key: count * (share if key[0] == "beats" else 1) for key, count in tally.items()})
        if (found := [each and (*each[:2], len(each.members)) for each in fates]) != [wanted]:
            raise SystemExit(f"{nodes} nodes, {name}: attempt, restarts and seats are {found}, and not {wanted}")
        print(f"{nodes} nodes, {name}: {time.monotonic() - began:.2f} s with all on this machine", flush=True)
        return fates.pop().members

    names = [f"node-{number:04}" for number in range(nodes)]
    members = event("the start", 0, 0, nodes, lambda c: c.add(names[crowds.index(c) :: len(crowds)], rendezvous))
    began = time.monotonic()
    time.sleep(idle)
    tally, passed = take_counts(), time.monotonic() - began
    tallies[IDLE] = StoreCounts({key: count / passed for key, count in tally.items() if key[0] == "beats"})
    if event(RESTART, 1, 1, nodes, lambda crowd: crowd.kill_ranks(members[-1:], 0)) != members:
        raise SystemExit(f"{nodes} nodes: a restart has moved the seats")
    event("a killed rank on every node", 2, 2, nodes, lambda crowd: crowd.kill_ranks(members, 1))
    event("a lost node", 3, 2, nodes - 1, lambda crowd: crowd.unplug(members[nodes // 2]))
    event("a lost chair", 4, 2, nodes - 2, lambda crowd: crowd.unplug(members[0]))
    return tallies


def time_to_judge(nodes: int) -> float:
    """Return the CPU time that the chair takes to read all nodes' reports of a killed rank, and to blame it."""
    job_state, now = (
        JobState(CreateJob(JobTerms(PROTOCOL, "", nodes, nodes), NodeDesc("0", "0", RANKS)), 1),
        time.monotonic(),
    )
    answers = [codec.encode(report_of(str(seat), seat, seat == nodes - 1), now) for seat in range(nodes)]
    began = time.thread_time()
    reports = {str(seat): codec.decode(each, NodeReport, now) for seat, each in enumerate(answers)}
    assert FaultAnalysis(job_state, reports, None, RULES, now).outcome().fault.culprit.rank == nodes * RANKS - 1
    return time.thread_time() - began


def show(results: Mapping[int, Mapping[str, StoreCounts]], rates: Mapping[str, float]) -> bool:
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
    parser.add_argument(
        "--node-timeout", type=float, default=RendezvousSettings.node_timeout, help="ten beats, in seconds"
    )
    arguments = parser.parse_args()
    if len(sizes := sorted(set(arguments.nodes))) < 2 or sizes[0] < 16:
        parser.error("--nodes needs two sizes or more, each of at least 16: in smaller jobs growth does not show")
    os.environ.update(NO_DNS, TORCH_CPP_LOG_LEVEL="ERROR")
    start_store, results, timeout = etcd_store if arguments.etcd else c10d_store, {}, arguments.node_timeout
    for nodes in sizes:
        with start_store() as store, launcher_groups(min(arguments.processes, nodes)) as crowds:
            results[nodes] = measure(nodes, replace(store, node_timeout=timeout), crowds, idle=timeout)
    with start_store() as store, launcher_groups(2) as crowds, ThreadPoolExecutor(2) as pool:
        rates = {unit: sum(pool.map(lambda c, unit=unit: c.rate(store, unit, 2.0), crowds)) for unit in UNITS}
    return show(results, rates)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
