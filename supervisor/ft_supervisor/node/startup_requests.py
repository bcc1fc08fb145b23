"""Answers what `ft_worker.startup` asks in an attempt's processes: which source to run, and how each is named."""

import functools
import signal
from collections import Counter

from ft_supervisor.node.kept_source import KeptSource, SourceChanged
from ft_supervisor.processes import tree
from ft_supervisor.processes.loop import Loop
from ft_supervisor.ranks.message_server import Request
from ft_supervisor.ranks.rank import Rank
from ft_worker.protocol import ipc

_LAST_WORDS = 5.0  # for a rank that has been refused a file


class StartupRequests:
    def __init__(self, source: KeptSource, loop: Loop) -> None:
        self.refused: dict[Rank, str] = {}  # with the reason
        self._source, self._loop = source, loop
        self._programs = Counter[str]()  # how often each rank has started each

    def hear(self, request: Request, started: Rank) -> None:
        """`started` is the rank that the sender is, or comes from."""
        match request.kind:
            case "list_source":
                _answer_with(request, self._source.table())
            case "check_source":
                self._check_source(request, started)
            case "source_unseen":
                self._source.note_rank_without_startup()
            case "name_process":
                request.reply(name=self._name(started, request.sender_pid, request.fields["program"]))

    def _check_source(self, request: Request, started: Rank) -> None:
        try:
            _answer_with(request, self._source.text_to_run(**request.fields), refusal=None)
        except SourceChanged as error:
            request.reply(refusal=str(error))
            self.refused[started] = str(error)
            # It may be a child or a thread that asks, and the rank must not go on without it.
            self._loop.after(_LAST_WORDS, functools.partial(_kill_if_alive, started))

    def _name(self, started: Rank, pid: int, program: str) -> str | None:
        """`ft_worker.startup.seeding` says what a name is."""
        if pid == started.pid:
            return str(started.number)
        if any(each.is_in_run for each in (started, *started.children) if each.is_alive):
            return None
        self._programs[name := f"{started.number}/{program}"] += 1
        return f"{name} {self._programs[name]}"


def _kill_if_alive(rank: Rank) -> None:
    if rank.is_alive:
        tree.send(rank.pid, signal.SIGKILL)


def _answer_with(request: Request, content: bytes | None, **fields: object) -> None:
    if content is None:
        request.reply([], **fields)
        return
    with open(ipc.file_of(content), "rb", buffering=0) as file:
        request.reply([file.fileno()], **fields)
