"""Before the launchers exit, writes a checkpoint of any state that is in memory only."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path

from ft_supervisor.events import schema
from ft_supervisor.events.log import EventLog
from ft_supervisor.policy.updates import JobEnd
from ft_supervisor.processes.loop import Loop, in_background
from ft_supervisor.rendezvous import store
from ft_supervisor.rendezvous.handler import RendezvousHandler
from ft_supervisor.snapshot_store.cache import SnapshotCache
from ft_supervisor.snapshot_store.service import SnapshotService
from ft_worker.checkpoint import disk
from ft_worker.protocol.messages import SaveAdvice
from ft_worker.snapshot.header import Inventory

_Saved = list[tuple[int, Path]]
_TIME_TO_FOLLOW = 2.0  # after another node has left. It may just have finished its part of the save first


def save_on_exit(
    service: SnapshotService,
    rdzv: RendezvousHandler,
    end: JobEnd,
    loop: Loop,
    log: EventLog,
    is_out_of_time: Callable[[], bool],
    on_progress: Callable[[int], None],
    advice: SaveAdvice,
) -> Iterator[int]:
    """Yield the steps that were saved. A thread writes, so that signals are handled and a hung disk can be left."""
    deadline = math.inf

    def must_give_up() -> bool:
        nonlocal deadline
        if rdzv.is_closed or not rdzv.job_state.nodes.keys() >= set(end.nodes):
            deadline = min(deadline, time.monotonic() + _TIME_TO_FOLLOW)
        return is_out_of_time() or time.monotonic() > deadline

    folders: list[tuple[str, SnapshotCache | None, str]]
    if rdzv.is_single_node:
        folders = [(str(each.path), each, "") for each in service.unsaved()]
    else:
        folders = [("memory", service.named(name), name) for name in end.unsaved]
    for where, cache, name in folders:
        began, save = time.monotonic(), functools.partial(_save, cache, name, rdzv, end, on_progress, advice)
        outcome = Future[_Saved]() if must_give_up() else in_background("exit-save", save, catches=(Exception,))
        while not outcome.done() and not must_give_up():
            loop.until(lambda: False, 0.01)
        if not outcome.done():
            problem = "there was no time" if is_out_of_time() else "a node was lost, which was needed"
            log.emit(schema.SaveFailed(None, f"{problem} to save the newest state in {where}."))
            return
        if error := outcome.exception():
            log.emit(schema.SaveFailed(None, f"the newest state is lost: {error}."))
            continue
        for step, path in outcome.result():
            seconds = time.monotonic() - began
            log.emit(schema.Saved(step, str(path), seconds, is_from_launcher=True, is_echo=not rdzv.has_decided))
            yield step


def _save(
    cache: SnapshotCache | None,
    name: str,
    rdzv: RendezvousHandler,
    end: JobEnd,
    on_progress: Callable[[int], None],
    advice: SaveAdvice,
) -> _Saved:
    from ft_worker.checkpoint import from_memory  # only now, since these import torch
    from ft_worker.distributed import Peers

    def confirm_lock() -> None:
        assert cache is not None
        while not rdzv.has_lease:
            time.sleep(0.01)
        disk.retry(cache.path, cache.lock.renew)

    def open_buffer(_node: int, sequence: int, rank: int) -> int:
        assert cache is not None
        return cache.open(sequence, rank)

    nodes = Peers.alone()
    if not rdzv.is_single_node:
        number = end.nodes.index(rdzv.this_node.id)
        nodes = Peers(store.connect_tcp_store(end.address, end.port), number, len(end.nodes), name)
    root, inventory = (cache.path, cache.inventory()) if cache else (None, Inventory([], []))
    settled = 0 if rdzv.is_single_node else rdzv.job_state.attempt
    launcher = from_memory.Launcher(root, inventory, open_buffer, confirm_lock, on_progress, advice, settled)
    return from_memory.save(nodes, launcher)
