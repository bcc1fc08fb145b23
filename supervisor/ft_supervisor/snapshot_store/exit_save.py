"""Before the launchers exit, puts state that is in memory only on disk."""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ft_supervisor.events.log import EventLog
from ft_supervisor.policy.updates import JobEnd
from ft_supervisor.processes.loop import Loop
from ft_supervisor.rendezvous import store
from ft_supervisor.rendezvous.handler import RendezvousHandler
from ft_supervisor.snapshot_store.cache import SnapshotCache
from ft_supervisor.snapshot_store.service import SnapshotService

_Saved = list[tuple[int, Path]]
_TIME_TO_FOLLOW = 2.0  # a node that has left because it is done


def save_on_exit(
    folders: SnapshotService,
    rdzv: RendezvousHandler,
    end: JobEnd,
    loop: Loop,
    log: EventLog,
    is_out_of_time: Callable[[], bool],
) -> Iterator[int]:
    """Yield the steps that were saved. A thread writes, so that signals are heard and a hung disk can be left."""
    nodes, deadline = end.nodes, math.inf

    def is_hopeless() -> bool:
        nonlocal deadline
        if rdzv.is_closed or not rdzv.job_state.nodes.keys() >= set(nodes):
            deadline = min(deadline, time.monotonic() + _TIME_TO_FOLLOW)
        return is_out_of_time() or time.monotonic() > deadline

    if rdzv.is_single_node:
        works = [(str(each.path), functools.partial(_alone, each)) for each in folders.unsaved()]
    else:
        works = [("memory", functools.partial(_together, folders.named(name), name, rdzv, end)) for name in end.unsaved]
    for where, work in works:
        began, outcome = time.monotonic(), list[tuple[int, Path] | Exception]()
        thread = threading.Thread(target=_note, args=[work, outcome], daemon=True)
        if not is_hopeless():
            thread.start()
        while thread.is_alive() and not is_hopeless():
            loop.until(lambda: False, 0.01)
        if thread.is_alive() or thread.ident is None:
            problem = "there was no time" if is_out_of_time() else "a node was lost, which was needed"
            log.emit("warning", text=f"{problem} to save the newest state in {where}.")
            return
        for each in outcome:
            if isinstance(each, Exception):
                log.emit("warning", text=f"the newest state is lost: {each}.")
            else:
                seconds, echo = time.monotonic() - began, {} if rdzv.has_decided else {"is_echo": True}
                log.emit("saved", step=each[0], path=str(each[1]), seconds=seconds, is_from_launcher=True, **echo)
                yield each[0]


def _note(work: Callable[[], _Saved], outcome: list[tuple[int, Path] | Exception]) -> None:
    try:
        outcome += work()
    except Exception as error:
        outcome.append(error)


def _alone(cache: SnapshotCache) -> _Saved:
    from ft_worker.checkpoint.from_memory import flush  # only now, since it brings in DCP

    return flush(cache.path, cache.own_files(), cache.lock.renew)


def _together(cache: SnapshotCache | None, name: str, rdzv: RendezvousHandler, end: JobEnd) -> _Saved:
    from ft_worker.checkpoint.from_memory import flush_together
    from ft_worker.distributed import Peers

    def gate() -> None:
        assert cache is not None
        while not rdzv.has_lease:
            time.sleep(0.01)
        cache.lock.renew()

    def open_own(_node: int, stamp: int, rank: int) -> int:
        assert cache is not None
        return cache.open(stamp, rank)

    nodes = Peers(
        store.connect_tcp_store(end.address, end.port), end.nodes.index(rdzv.this_node.id), len(end.nodes), name
    )
    holdings = cache.holdings() if cache else {"images": [], "wholes": []}
    return flush_together(nodes, cache.path if cache else None, holdings, open_own, gate)
