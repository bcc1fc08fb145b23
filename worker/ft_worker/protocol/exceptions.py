"""Whether an exception may only say that something outside the job is away for a while, such as a file server."""

import re
from collections.abc import Iterator

# As a DataLoader, `mp.spawn` and process pools quote an exception of another process.
_QUOTED = re.compile(r"(?:^|\bCaught )(?:[\w.]+\.)?([A-Z]\w+)(?:: | in |$)", re.MULTILINE)
_TIMEOUT = re.compile(r"Time[dD]?[oO]ut")  # many libraries' own are no OSError
_TIMED_OUT = re.compile(
    r"\btimed out\b|\b(wait|operation) timeout\b", re.IGNORECASE
)  # torch raises plain RuntimeErrors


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
