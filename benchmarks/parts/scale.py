"""What a job of many nodes asks of its store, counted on simulated launchers that speak the real protocol.

The store is a real c10d store apart from the nodes, or a real etcd. A wrapper around each connection counts calls, the
keys in them, and the bytes of keys and values. So it leaves out framing, and that one call may be several requests: a
wait in etcd is a read and a watch. The store's rates are lower bounds, since its clients share the machine with it.

There are two kinds of traffic. *Rounds* are the job's log and the nodes' answers, which an event causes. *Keep-alives*
are everything else, and go on all the time. For a lost node they are scaled to the node timeout, so that a busy machine
does not add to them, and for the other events they are left out.
"""

import contextlib
import functools
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from benchmarks.recorder import Options, Recorder
from benchmarks.results import Results
from benchmarks.tables import Table, markdown, number
from benchmarks.trial import Trial
from ft_supervisor.config.rendezvous import RendezvousSettings
from support.nodes import Etcd
from support.runner import WaitFailed
from support.simulated_launchers import RANKS, LauncherGroup, analysis_cpu_seconds, c10d_store, launcher_groups, on_etcd

Store = Callable[[], contextlib.AbstractContextManager[tuple[RendezvousSettings, Etcd | None]]]

_NODES = (16, 64, 256)  # in smaller jobs the growth does not show
_PROJECTED_NODES = 10_000 // RANKS
_PROCESSES = 8  # over which the launchers are spread
_TIMEOUT = 120.0
_ROUNDS, _KEEP_ALIVES = "rounds", "keep-alives"
_UNITS = ("calls", "keys", "bytes")
_RESTART, _TRAINING = "A killed rank", "A second of training"
_MOST_LINEAR_GROWTH = 1.25
_REVISIONS, _MOST_REVISIONS = "revisions a second for each node", 0.03


@contextlib.contextmanager
def _c10d_store() -> Iterator[tuple[RendezvousSettings, None]]:
    with c10d_store() as store:
        yield store, None


@contextlib.contextmanager
def _etcd_store() -> Iterator[tuple[RendezvousSettings, Etcd]]:
    with Trial() as trial:
        etcd = Etcd(lambda _name: trial.new_runner(), members=1, syncs=True)
        yield on_etcd(etcd.endpoints[0]), etcd


def scale(start_store: Store, node_timeout: float, options: Options, recorder: Recorder) -> None:
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    try:
        for nodes in options.size(_NODES, smoke=(16, 24)):
            with start_store() as (store, etcd), launcher_groups(options.size(_PROCESSES, smoke=2)) as groups:
                rendezvous = replace(store, min_nodes=nodes - 2, max_nodes=nodes, node_timeout=node_timeout)
                _measure(rendezvous, etcd, groups, recorder)
        with start_store() as (store, _), launcher_groups(2) as groups, ThreadPoolExecutor(2) as pool:
            for unit in _UNITS:
                rates = pool.map(lambda group, unit=unit: group.rate(store, unit, 2.0), groups)
                recorder.add("rates", {unit: sum(rates)})
    finally:
        del os.environ["TORCH_CPP_LOG_LEVEL"]
    recorder.add("analysis", {"seconds": analysis_cpu_seconds(_PROJECTED_NODES)})
    restart = recorder.samples[_RESTART]
    for unit in _UNITS:
        growth = _growth(restart["nodes"], restart[f"round {unit}"])
        recorder.check(growth <= _MOST_LINEAR_GROWTH, f"the {unit} of a restart grow with the power {growth:.2f}")


def _measure(
    rendezvous: RendezvousSettings, etcd: Etcd | None, groups: Sequence[LauncherGroup], recorder: Recorder
) -> None:
    """Take one job through all the events. Each adds one sample of each measure, `nodes` among them."""
    nodes = rendezvous.max_nodes

    def take_counts() -> Counter:
        return sum((each.take_counts() for each in groups), Counter())

    def record(name: str, counts: Counter, round_share: float, keep_alive_share: float, **more: float) -> None:
        measures = {f"round {unit}": counts[_ROUNDS, unit] * round_share for unit in _UNITS}
        measures |= {f"keep-alive {unit}": counts[_KEEP_ALIVES, unit] * keep_alive_share for unit in _UNITS}
        recorder.add(name, {"nodes": nodes} | measures | more)

    def event(name: str, wanted: tuple[int, int, int], cause: Callable[[LauncherGroup], None]) -> tuple[str, ...]:
        """`wanted` is the attempt, the restarts and the number of nodes that must follow. Return those nodes."""
        take_counts()
        began = time.monotonic()
        with ThreadPoolExecutor(len(groups)) as pool:
            list(pool.map(cause, groups))
        views = {None}
        while None in views and time.monotonic() < began + _TIMEOUT:
            views = set().union(*(group.wait_for(wanted[0], 0.5) for group in groups))
            if exits := sorted(each for each in views if isinstance(each, str)):
                raise WaitFailed("\n".join([f"{name}, with {nodes} nodes: {len(exits)} have ended.", *exits[:10]]))
        counts, seconds = take_counts(), time.monotonic() - began
        if (found := [each and (*each[:2], len(each[2])) for each in views]) != [wanted]:
            raise WaitFailed(f"{name}, with {nodes} nodes: attempt, restarts and nodes are {found}, and not {wanted}")
        record(name, counts, 1, rendezvous.node_timeout / seconds if "lost" in name else 0, seconds=seconds)
        return views.pop()[2]

    names = [f"node-{index:04}" for index in range(nodes)]
    shares = {id(group): names[index :: len(groups)] for index, group in enumerate(groups)}
    order = event("The first start", (0, 0, nodes), lambda group: group.add(shares[id(group)], rendezvous))
    began, revision = time.monotonic(), etcd and etcd.revision
    time.sleep(rendezvous.node_timeout)
    seconds, more = time.monotonic() - began, {}
    if etcd:
        more[_REVISIONS] = rate = (etcd.revision - revision) / seconds / nodes
        recorder.check(rate <= _MOST_REVISIONS, f"with {nodes} nodes, each writes {rate:.3f} revisions a second")
    record(_TRAINING, take_counts(), 0, 1 / seconds, **more)
    after = event(_RESTART, (1, 1, nodes), lambda group: group.kill_ranks(order[-1:], 0))
    recorder.check(after == order, f"with {nodes} nodes, a restart has changed their order")
    event("A killed rank on every node", (2, 2, nodes), lambda group: group.kill_ranks(order, 1))
    event("A lost node", (3, 2, nodes - 1), lambda group: group.unplug(order[nodes // 2]))
    event("A lost leader", (4, 2, nodes - 2), lambda group: group.unplug(order[0]))


def _growth(nodes: Sequence[float], counts: Sequence[float]) -> float:
    """Return the exponent between the two largest jobs: 1 is linear, and 2 quadratic."""
    return math.log(counts[-1] / counts[-2]) / math.log(nodes[-1] / nodes[-2])


def _projected(nodes: Sequence[float], counts: Sequence[float]) -> float:
    """A count that outgrows the nodes is taken to grow by their square at least, since larger terms can hide that."""
    growth = _growth(nodes, counts) if counts[-1] and counts[-2] else 1
    return counts[-1] * (_PROJECTED_NODES / nodes[-1]) ** (1 if growth <= _MOST_LINEAR_GROWTH else max(growth, 2))


def _table(part: str, results: Results) -> str:
    events = {name: samples for name, samples in results.rows(part).items() if "nodes" in samples}
    rates, nodes = {unit: results.median(part, "rates", unit) for unit in _UNITS}, events[_RESTART]["nodes"]

    def row(name: str) -> list[str]:
        samples, cells = events[name], []
        counts = {unit: (samples[f"round {unit}"], samples[f"keep-alive {unit}"]) for unit in _UNITS}
        for index in range(len(nodes)):
            calls, size = (sum(each[index] for each in counts[unit]) for unit in ("calls", "bytes"))
            seconds = f", {samples['seconds'][index]:.2f} s" if "seconds" in samples else ""
            cells.append(f"{calls:,.0f} calls, {number(size / 1e6)} MB{seconds}")
        large = {unit: sum(_projected(nodes, each) for each in counts[unit]) for unit in _UNITS}
        busy = sum(large[unit] / rates[unit] for unit in _UNITS)
        return [
            name,
            *cells,
            f"{large['calls']:,.0f} calls, {number(large['bytes'] / 1e6)} MB, {busy:.2f} s in the store",
        ]

    rows = list(map(row, events))
    if revisions := events[_TRAINING].get(_REVISIONS):
        rows.append([f"In training, {_REVISIONS}", *(f"{each:.3f}" for each in revisions), ""])
    head = ["", *(f"{each:g} nodes" for each in nodes), f"**Projection** for {_PROJECTED_NODES:,} nodes"]
    return (
        f"{markdown(head, rows)}\n\n"
        f"In one second the store served {rates['calls']:,.0f} calls, or {rates['keys']:,.0f} keys, or "
        f"{rates['bytes'] / 1e6:,.0f} MB.\nThe leader took {results.median(part, 'analysis', 'seconds'):.2f} s of CPU "
        f"time to analyse the reports of {_PROJECTED_NODES * RANKS:,} ranks."
    )


# etcd serves fewer calls. A longer node timeout slows the keep-alives in proportion.
PARTS = {
    "scale": functools.partial(scale, _c10d_store, RendezvousSettings.node_timeout),
    "scale-etcd": functools.partial(scale, _etcd_store, 20.0),
}
TABLES = {
    "scale": Table(["scale"], functools.partial(_table, "scale")),
    "etcd": Table(["scale-etcd"], functools.partial(_table, "scale-etcd")),
}
