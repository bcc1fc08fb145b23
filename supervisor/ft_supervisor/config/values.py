"""Turns the text of a flag, a variable or a YAML value into a value. Each reader raises ValueError with the cause."""

import difflib
import math
import os
import re
import signal
import urllib.parse
from collections.abc import Callable, Iterable

from ft_worker.protocol.durations import parse_duration as duration

_NOTHING = ("", "none", "null", "~")
_TRUE, _FALSE = ("on", "true", "yes", "1"), ("off", "false", "no", "0")


def nearest(word: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(word[:200], list(known), n=1, cutoff=0)[0]


def is_nothing(value: str) -> bool:
    return value.strip().lower() in _NOTHING


def text_or_nothing(value: str) -> str:
    return "" if is_nothing(value) else value


def nic_path(value: str) -> str:
    """NVIDIA's own documentation calls the placeholder {dev_name}."""
    template = text_or_nothing(value).replace("{dev_name}", "{nic}")
    if re.search(r"[{}]", template.replace("{nic}", "")):
        raise ValueError(f"{value!r} has a placeholder other than {{nic}}")
    return template


def timeout(value: str) -> float | None:
    """A duration, or none for no limit."""
    return None if is_nothing(value) or value.strip().lower() in ("off", "inf", ".inf") else duration(value)


def duration_or_zero(value: str) -> float:
    return duration(value, allow_zero=True)


def number(least: float) -> Callable[[str], float]:
    def read(value: str) -> float:
        try:
            result = float(value)
        except ValueError:
            result = math.nan
        if not math.isfinite(result):
            raise ValueError(f"{value!r} is not a number")
        if result < least:
            raise ValueError(f"{value!r} is below {least:g}")
        return result

    return read


def integer(least: int, most: int = 2**31) -> Callable[[str], int]:
    def read(value: str) -> int:
        result = number(least)(value)
        if not result.is_integer():
            raise ValueError(f"{value!r} is not a whole number")
        if result > most:
            raise ValueError(f"{value!r} is above {most}")
        return int(result)

    return read


def count_or_never(value: str) -> int:
    """NVIDIA's launcher takes any negative number for never, as well as 0."""
    return 0 if re.fullmatch(r"-\d+", value.strip()) else integer(0)(value)


def integers(least: int, most: int = 2**31) -> Callable[[str], frozenset[int]]:
    return lambda value: frozenset(() if is_nothing(value) else map(integer(least, most), value.split(",")))


def switch(value: str) -> bool:
    return one_of(*_TRUE, *_FALSE)(value.strip().lower()) in _TRUE


def auto_switch(value: str) -> str:
    word = one_of("auto", *_TRUE, *_FALSE)(value.strip().lower())
    return word if word == "auto" else "on" if word in _TRUE else "off"


def percentage(value: str) -> float:
    if (result := number(0)(value.strip().removesuffix("%"))) > 100:
        raise ValueError(f"{value!r} is above 100")
    return result


def some_of(*choices: str) -> Callable[[str], frozenset[str]]:
    def read(value: str) -> frozenset[str]:
        names = [] if is_nothing(value) else [each.strip().lower() for each in value.split(",")]
        return frozenset(map(one_of(*choices), filter(None, names)))

    return read


def module_names(value: str) -> tuple[str, ...]:
    names = () if is_nothing(value) else tuple(filter(None, map(str.strip, value.split(","))))
    for name in names:
        if not all(map(str.isidentifier, name.split("."))):
            raise ValueError(f"{name!r} is not the name of a module")
    return names


def one_of(*choices: str) -> Callable[[str], str]:
    def read(value: str) -> str:
        if value not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}; did you mean {nearest(value, choices)}?")
        return value

    return read


def signal_name(value: str) -> signal.Signals:
    name = value.strip().upper()
    if name.isdecimal() and int(name) in set(signal.Signals):
        return signal.Signals(int(name))
    name = name if name.startswith("SIG") else f"SIG{name}"
    if name not in signal.Signals.__members__:
        raise ValueError(f"{value!r} is not a signal; did you mean {nearest(name, signal.Signals.__members__)}?")
    return signal.Signals[name]


def stop_signals(value: str) -> tuple[signal.Signals, ...]:
    signals = tuple(signal_name(name) for name in value.split(",") if name.strip())
    for each in signals:
        if each.name in ("SIGKILL", "SIGSTOP", "SIGCHLD", "SIGCONT", "SIGTSTP"):
            raise ValueError(f"{each.name} cannot be used to stop the job")
    return signals


def log_level(value: str) -> int:
    levels = {"DEBUG": 10, "DBG": 10, "INFO": 20, "WARNING": 30, "WARN": 30, "ERROR": 40, "CRITICAL": 50}
    name = value.strip().upper()
    return int(name) if name.isdecimal() else levels[one_of(*levels)(name)]


def section_timeouts(value: str) -> dict[str, float | None]:
    """`name:duration,name:duration`."""
    limits = {}
    for pair in () if is_nothing(value) else filter(str.strip, value.split(",")):
        name, colon, limit = pair.rpartition(":")
        if not (colon and name.strip()):
            raise ValueError(f"{pair!r} is not name:duration")
        limits[name.strip()] = timeout(limit)
    return limits


def streams(value: str) -> int | dict[int, int]:
    """torchrun's notation: 1 is stdout, 2 is stderr, 3 is both; `0:1,1:2` chooses for each local rank."""
    if re.fullmatch(r"[0-3]", value):
        return int(value)
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", value):
        raise ValueError(f"{value!r} is neither 0 to 3 nor a list of rank:streams such as 0:1,1:3")
    return {int(rank): int(chosen) for rank, chosen in (pair.split(":") for pair in value.split(","))}


def filters(value: str) -> list[str]:
    """Texts between commas, where two commas stand for one."""
    return [item.replace("\0", ",") for item in value.replace(",,", "\0").split(",") if item]


def pairs(value: str) -> dict[str, str]:
    found = {}
    for pair in filter(str.strip, value.split(",")):
        key, _, item = map(str.strip, pair.partition("="))
        if re.search(r"passw(or)?d(?![-_]?file)", key, re.IGNORECASE):
            raise ValueError("a password here would show in `ps` and in logs. Put it in a file, and give password_file")
        if not (key and item):
            raise ValueError(f"{pair!r} is not key=value")
        found[key] = item
    return found


def node_range(value: str) -> tuple[int, int]:
    low, colon, high = value.partition(":")
    least, most = integer(1)(low), integer(1)(high if colon else low)
    if least > most:
        raise ValueError(f"{value!r} has its minimum above its maximum")
    return least, most


def readable_file(value: str) -> str:
    if not (os.path.isfile(value) and os.access(value, os.R_OK)):
        raise ValueError(f"{value!r} is not a file that can be read")
    return value


def endpoints(value: str) -> list[tuple[str, int | None]]:
    if "@" in value:  # which is not repeated, since it may hold a password
        raise ValueError("it takes no login. For etcd, give --rdzv-conf user=NAME,password_file=FILE")
    return [_endpoint(each) for each in value.split(",")] if value.strip() else []


def _endpoint(value: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d+))?", value.strip())
    if not match:
        raise ValueError(f"{value!r} is not host or host:port")
    return match[1], integer(0, 65535)(match[2]) if match[2] else None


def webhook(value: str) -> str:
    """The URL is a secret, so no error repeats any of it."""
    url = text_or_nothing(value).strip()
    try:
        parts = urllib.parse.urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if url and not (is_valid and re.fullmatch(r"[!-~]+", url)):
        raise ValueError("it is not a URL such as https://host/path, in ASCII and without spaces")
    if "@" in parts.netloc:
        raise ValueError("it takes no login before the host")
    return url


def listener(value: str) -> tuple[str, int] | None:
    """A port on loopback, or an address and a port."""
    if is_nothing(value):
        return None
    host, port = _endpoint(value if ":" in value else f"127.0.0.1:{integer(0, 65535)(value)}")
    if port is None:
        raise ValueError(f"{value!r} has no port")
    return host.strip("[]"), port


def straggler_action(value: str) -> str:
    word = value.strip().lower()
    return "off" if word in _FALSE else one_of("warn", "replace", "off")(word)
