"""Answers what `ft_worker.startup` asks in an attempt's processes: which source to run, names, and agreed values."""

import signal
from collections import Counter

from ft_supervisor.node.agreed_values import AgreedValues
from ft_supervisor.node.kept_source import KeptSource, SourceChanged
from ft_supervisor.processes import tree
from ft_supervisor.processes.loop import Loop
from ft_supervisor.ranks.message_server import Request
from ft_supervisor.ranks.rank import Rank
from ft_worker.protocol import ipc, messages

_EXIT_TIME = 5.0  # for a rank that has been refused a file


class StartupRequests:
    def __init__(self, source: KeptSource, agreed: AgreedValues, loop: Loop) -> None:
        self.refused: dict[Rank, str] = {}  # with the reason
        self._source, self._agreed, self._loop = source, agreed, loop
        self._programs = Counter[str]()  # how often each rank has started each
        self._proposals = Counter[tuple[int, str]]()  # by rank and name

    def handle_message(self, message: messages.StartupMessage, request: Request, started: Rank) -> None:
        """`started` is the rank that the sender is, or comes from."""
        if message["kind"] == "check_source":
            self._check_source(message, request, started)
        elif message["kind"] == "name_process":
            request.send_reply({"name": self._name(started, request.sender_pid, message["program"])})
        elif message["kind"] == "propose":  # a shell script that repeats a command gets a new value each time
            self._proposals[key := (started.number, message["name"])] += 1
            self._agreed.propose(f"{message['name']} {self._proposals[key]}", message["value"], request)
        elif message["kind"] == "list_source":
            _reply_with_file(request, None, self._source.table())
        else:
            self._source.note_rank_without_startup()

    def _check_source(self, found: messages.CheckSource, request: Request, started: Rank) -> None:
        try:
            _reply_with_file(request, {"refusal": None}, self._source.text_to_run(found))
        except SourceChanged as error:
            request.send_reply({"refusal": str(error)})
            self.refused[started] = str(error)
            # It may be a child or a thread that asks, and the rank must not go on without it.
            self._loop.after(_EXIT_TIME, lambda: tree.send(started.pid, signal.SIGKILL) if started.is_alive else None)

    def _name(self, started: Rank, pid: int, program: str) -> str | None:
        """`ft_worker.startup.seeding` says what a name is."""
        if pid == started.pid:
            return str(started.number)
        if any(each.is_in_run for each in (started, *started.children) if each.is_alive):
            return None
        self._programs[name := f"{started.number}/{program}"] += 1
        return f"{name} {self._programs[name]}"


def _reply_with_file(request: Request, reply: messages.Reply | None, content: bytes | None) -> None:
    if content is None:
        request.send_reply(reply)
        return
    with open(ipc.file_of(content), "rb", buffering=0) as file:
        request.send_reply(reply, [file.fileno()])
