"""Before the launchers exit, puts state that is in memory only on disk."""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ft_supervisor.events.log import EventLog
from ft_supervisor.keeping.depot import Depot
from ft_supervisor.keeping.folders import Folders
from ft_supervisor.policy.orders import End
from ft_supervisor.processes.loop import Loop
from ft_supervisor.team import c10d
from ft_supervisor.team.team import Team

_Saved = list[tuple[int, Path]]
_TIME_TO_FOLLOW = 2.0  # a node that has left because it is done


def flush(
    folders: Folders, team: Team, end: End, loop: Loop, log: EventLog, is_out_of_time: Callable[[], bool]
) -> Iterator[int]:
    """Yield the steps that were saved. A thread writes, so that signals are heard and a hung disk can be left."""
    nodes, deadline = end.nodes, math.inf

    def is_hopeless() -> bool:
        nonlocal deadline
        if team.is_out or not team.ledger.nodes.keys() >= set(nodes):
            deadline = min(deadline, time.monotonic() + _TIME_TO_FOLLOW)
        return is_out_of_time() or time.monotonic() > deadline

    if team.is_alone:
        works = [(str(each.path), functools.partial(_alone, each)) for each in folders.unsaved()]
    else:
        works = [("memory", functools.partial(_together, folders.named(name), name, team, end)) for name in end.unsaved]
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
                seconds, echo = time.monotonic() - began, {} if team.has_decided else {"is_echo": True}
                log.emit("saved", step=each[0], path=str(each[1]), seconds=seconds, is_from_launcher=True, **echo)
                yield each[0]


def _note(work: Callable[[], _Saved], outcome: list[tuple[int, Path] | Exception]) -> None:
    try:
        outcome += work()
    except Exception as error:
        outcome.append(error)


def _alone(depot: Depot) -> _Saved:
    from ft_worker.memory.flush import flush  # only now, since it brings in DCP

    return flush(depot.path, depot.own_files(), depot.lock.renew)


def _together(depot: Depot | None, name: str, team: Team, end: End) -> _Saved:
    from ft_worker.memory.flush import flush_together
    from ft_worker.peers import Peers

    def gate() -> None:
        assert depot is not None
        while not team.is_sure:
            time.sleep(0.01)
        depot.lock.renew()

    def open_own(_node: int, stamp: int, rank: int) -> int:
        assert depot is not None
        return depot.open(stamp, rank)

    nodes = Peers(c10d.connect(end.address, end.port), end.nodes.index(team.card.id), len(end.nodes), name)
    holdings = depot.holdings() if depot else {"images": [], "wholes": []}
    return flush_together(nodes, depot.path if depot else None, holdings, open_own, gate)
