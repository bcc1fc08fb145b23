"""Takes a job's arguments and environment values out of the text that leaves its launcher.

They get there by way of exceptions, as in `401 for https://host?token=...`. A value is found by its spelling, so one
that is too short to be told from ordinary text stays, and so do the paths, host names and addresses that a stack needs.
"""

import json
import os
import re
import socket
import sys
import urllib.parse
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.events.schema import Record
from ft_supervisor.network import is_ip_address

HIDDEN = "***"
SECRET_NAME = re.compile(r"(token|secret|passw(or)?d|passphrase|credentials?|auth(orization)?|(\b|_|api)key)$", re.I)
# The fields that may quote a script or a command: in events, and in what nodes send each other.
_FREE_TEXT = {"text", "stack", "reason", "refusal", "refusals", "summary", "failed_save", "problem", "origin"}
_RESUME_LINE = re.compile(r", run: .*", re.DOTALL)
_NAMED = re.compile(r"""([\w.-]+)["']?\s*[=:]\s*["']?(?:Bearer |Basic )?([^\s"'&,;}]+)""")
_IN_A_URL = re.compile(r"://[^/:@\s]*:([^@\s]+)@")
_WORD = re.compile(r"[\w+~-]{8,}")
_MAX_COMMANDS = 64
_SHORTEST_WEBHOOK = 12  # a path such as /hook is no secret
_SHORTEST_CUT, _MIN_PIECE = 200, 6  # characters of a text that may have been cut, and of a value at the cut
_MAX_SEARCHED = 4096  # characters of a value, for the secrets inside it


class Redactor:
    def __init__(
        self, arguments: Iterable[str] = (), environment: Mapping[str, str] | None = None, public: Iterable[str] = ()
    ) -> None:
        """A value that is part of something `public` stays, unless its name says that it is a secret."""
        self._public = "\n".join([socket.gethostname(), sys.prefix, __file__, *public])
        self._values: list[tuple[str, bool]] = []  # the longest first, each with whether its name says so
        self._of_environment = self._spellings((environment or {}).items(), self._public)
        self._commands = deque[set[tuple[str, bool]]](maxlen=_MAX_COMMANDS)
        self.add(arguments)

    @classmethod
    def for_job(cls, spec: JobSpec, environment: Mapping[str, str]) -> "Redactor":
        arguments = [*spec.program.args, spec.settings.event_command, spec.settings.health_command]
        webhook = spec.settings.notify
        for part in (webhook, urllib.parse.urlsplit(webhook).path):  # an HTTP client's error may quote only the path
            arguments += ["--secret", part] * (len(part) >= _SHORTEST_WEBHOOK)
        return cls(arguments, environment, [spec.run_id, spec.role, os.path.abspath(spec.program.target)])

    def add(self, arguments: Iterable[str], public: Iterable[str] = ()) -> None:
        """Hide the arguments of another command too. Of very many commands, the earliest are forgotten."""
        self._commands.append(self._spellings(_named(arguments), "\n".join([self._public, *public])))
        self._values = []

    def _spellings(self, named: Iterable[tuple[str, str]], public: str) -> set[tuple[str, bool]]:
        return {
            (spelling, is_secret)
            for name, whole in named
            for value, is_secret in _parts(name, whole)
            if is_secret or not (value in public or is_ip_address(value))
            for spelling in (value, repr(value)[1:-1], json.dumps(value)[1:-1], _quoted(value))
        }

    def text(self, text: str) -> str:
        if not self._values:
            self._values = sorted(self._of_environment.union(*self._commands), key=lambda each: -len(each[0]))
        for value, is_secret in self._values:
            if value in text and (is_secret or not os.path.lexists(value)):
                text = text.replace(value, HIDDEN)
        for value, is_secret in self._values if len(text) >= _SHORTEST_CUT else ():
            if len(value) > _MIN_PIECE and (is_secret or _is_mixed(value)):
                text = _hide_pieces(text, value)
        return text

    def record(self, record: Record) -> Record:
        """Return a copy of an event that is fit to share. Its summary no longer has the command that resumes."""
        if isinstance(summary := record.get("summary"), str):
            record = record | {"summary": _RESUME_LINE.sub(", run the command that the launcher has printed.", summary)}
        return {key: self.fields(value, key in _FREE_TEXT) for key, value in record.items()}

    def fields(self, value: object, is_free_text: bool = False) -> object:
        """Return a copy of a JSON value, with the fields that hold free text redacted."""
        if isinstance(value, dict):
            is_thread = "frames" in value  # the script chooses a thread's name
            return {
                key: item if key == "frames" else self.fields(item, key in _FREE_TEXT or is_thread)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.fields(item, is_free_text) for item in value]
        return self.text(value) if is_free_text and isinstance(value, str) else value


def _named(arguments: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each value in a command line, after the name of its flag."""
    flag = ""
    for argument in arguments:
        if found := re.fullmatch(r"([-+]*[A-Za-z_][\w.-]*)=(.*)", argument, re.DOTALL):
            yield found[1], found[2]
        elif not argument.startswith("--") or SECRET_NAME.search(flag):
            yield flag, argument
        if re.fullmatch(r"-[A-Za-z]\w.*", argument) and _is_mixed(argument):  # as argparse takes -kVALUE
            yield "", argument[2:]
        flag = argument if argument.startswith("-") and not found else ""


def _parts(name: str, value: str) -> Iterator[tuple[str, bool]]:
    """Yield what to look for, and whether it is known to be a secret."""
    value, start = value.strip(), value[:_MAX_SEARCHED]
    is_path = value.startswith(("/", "./", "../", "~/"))
    if SECRET_NAME.search(name) and len(value) >= 4:
        yield value, True
    elif not is_path and (len(value) >= 8 or (len(value) >= 6 and _is_mixed(value))):
        yield value, False
    inner = [each for key, each in _NAMED.findall(start) if SECRET_NAME.search(key)] + _IN_A_URL.findall(start)
    yield from ((each, True) for each in inner if len(each) >= 4)
    if not is_path:
        yield from ((each, False) for each in _WORD.findall(start) if _is_mixed(each))


def _hide_pieces(text: str, value: str) -> str:
    """A long message is cut at one end before it gets here, perhaps in the middle of a value."""
    if (at := text.find(value[-_MIN_PIECE:], 0, len(value))) >= 0 and value.endswith(text[: at + _MIN_PIECE]):
        text = HIDDEN + text[at + _MIN_PIECE :]
    body = text.removesuffix(".")
    if (at := body.rfind(value[:_MIN_PIECE], -len(value))) >= 0 and value.startswith(body[at:]):
        text = body[:at] + HIDDEN + text[len(body) :]
    return text


def _is_mixed(word: str) -> bool:
    return any(map(str.isdigit, word)) and any(map(str.isalpha, word))


def _quoted(value: str) -> str:
    return urllib.parse.quote(value, safe="", errors="replace")
