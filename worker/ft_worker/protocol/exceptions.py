"""Describes a rank's exception for the launcher: where it was raised, its exit code, and whether it is an outage.

An outage means that something outside the job, such as a file server, may only be away for a while.
"""

import re
import time
import traceback
from collections.abc import Iterator

from ft_worker.protocol import exit_codes, user_code
from ft_worker.protocol.messages import ExceptionInfo

_MAX_TEXT = 2000
_STOPS = (exit_codes.STOPPED, exit_codes.INTERRUPTED)
_CLICKS_EXIT = re.compile(r"(click|typer)\b.*\.(Exit|Abort)")  # which its `main` turns into `sys.exit`
# A DataLoader, `mp.spawn` and process pools quote another process's exception in this way.
_QUOTED = re.compile(r"(?:^|\bCaught )(?:[\w.]+\.)?([A-Z]\w+)(?:: | in |$)", re.MULTILINE)
_TIMEOUT = re.compile(r"Time[dD]?[oO]ut")  # many libraries' timeout classes do not derive from OSError
# torch raises its timeouts as plain RuntimeErrors.
_TIMED_OUT = re.compile(r"\btimed out\b|\b(wait|operation) timeout\b", re.IGNORECASE)


def describe(error: BaseException, exit_code: int = 1) -> ExceptionInfo:
    """Describe an exception that is about to end this rank with `exit_code`, or the one that it stands for."""
    outage, error = is_outage(error), error if exit_code in _STOPS else behind_exit(error)
    frames = traceback.extract_tb(error.__traceback__)
    return {
        "type": type(error).__name__,
        "text": _text_of(error)[:_MAX_TEXT],
        "place": user_code.place_in([(each.filename, each.lineno or 0, each.name) for each in frames])[-_MAX_TEXT:],
        "stack": "".join(frames.format())[-2 * _MAX_TEXT :],
        "at": time.monotonic(),
        "exit_code": exit_code,
        "is_outage": outage,
    }


def behind_exit(error: BaseException) -> BaseException:
    """Return the exception that was being handled when a SystemExit was raised, or else `error` itself.

    Hydra, click, absl and many scripts print an exception and then call `sys.exit`.
    """
    if not isinstance(error, SystemExit):
        return error
    for each in (*_shown_by_click(error), *_chain(error)):
        kind = type(each)
        if not isinstance(each, SystemExit) and not _CLICKS_EXIT.fullmatch(f"{kind.__module__}.{kind.__name__}"):
            return each if isinstance(each, Exception) else error
    return error


def _shown_by_click(error: SystemExit) -> Iterator[Exception]:
    """click 8.5 exits after its `except` block, and by then has only the exception's method `show`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in (*frames, *(each.f_back for each in frames[:1])):
        if frame and frame.f_globals.get("__name__") == "click.core":
            shown = getattr(frame.f_locals.get("report"), "__self__", None)
            yield from [shown] if isinstance(shown, Exception) else []


def exit_code_of(error: BaseException) -> int:
    """Return the code that Python exits with when `error` goes uncaught."""
    if not isinstance(error, SystemExit):
        return 1
    return error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)


def is_outage(error: BaseException) -> bool:
    """Say whether it is an OSError or a timeout, or was raised because of one."""
    return any(
        isinstance(each, OSError)
        or any(_TIMEOUT.search(kind.__name__) for kind in type(each).__mro__)
        or (isinstance(each, RuntimeError) and bool(_TIMED_OUT.search(_text_of(each))))
        or quotes_outage(_text_of(each))
        for each in _chain(error)
    )


def quotes_outage(text: str) -> bool:
    """Say the same of a traceback, or of a text that quotes one."""
    names = set(_QUOTED.findall(text))
    return any(map(_TIMEOUT.search, names)) or bool(names and names & set(_family(OSError)))


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen, waiting = set(), [error]
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen.add(id(each))
            yield each
            members = getattr(each, "exceptions", ())
            links = [each.__cause__, None if each.__suppress_context__ else each.__context__]
            links += members if isinstance(members, tuple) else ()
            waiting += [link for link in links if isinstance(link, BaseException)]


def _family(kind: type[OSError]) -> Iterator[str]:
    yield kind.__name__
    for each in kind.__subclasses__():
        yield from _family(each)


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
