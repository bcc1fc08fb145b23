"""Splits `ft_launcher`'s command line into torchrun's flags, `--ft-*` settings and the script."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ft_supervisor.config import values
from ft_supervisor.config.flags import NVIDIA_FLAGS, NVIDIA_SPELLINGS, NVIDIA_VARIABLES, TORCHRUN_FLAGS, Flag
from ft_supervisor.config.settings import KEYS, help_for, key_for
from ft_supervisor.errors import BadInput

_T = TypeVar("_T")
_CFG_PATH = Flag("cfg_path", str, None, "FILE", "A YAML file with a fault_tolerance section. Flags win over it")
_FT_FLAGS = {"cfg_path": _CFG_PATH} | {key: Flag(key, read, None, metavar, "") for key, (read, metavar) in KEYS.items()}
_ALL_FT_FLAGS = NVIDIA_FLAGS | _FT_FLAGS
_BY_NAME = {flag.name: flag for flag in TORCHRUN_FLAGS}


@dataclass
class CommandLine:
    torchrun: dict[str, Any] = field(default_factory=dict)  # every flag: given, from PET_*, or its default
    given: set[str] = field(default_factory=set)  # those of them that are not left to their defaults
    ft: dict[str, Any] = field(default_factory=dict)  # the --ft-* flags, and NVIDIA's others, that were given
    script: str = ""
    script_args: list[str] = field(default_factory=list)


def parse(arguments: list[str], environment: Mapping[str, str]) -> CommandLine:
    """Raise BadInput for a mistake, and SystemExit after printing the help."""
    line, rest = CommandLine(), list(arguments)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        if word in ("-h", "--help"):
            print(help_text())
            raise SystemExit(0)
        spelling, equals, value = word.partition("=")
        if not word.startswith("--") and len(spelling) > 2 and spelling[:2] in ("-r", "-t"):
            spelling, equals, value = word[:2], "=", word[2:]
        flag, target = _find(spelling, line)
        if flag.read is None:
            if equals:
                raise BadInput(f"{spelling} takes no value")
            target[flag.name] = True
            continue
        if not equals and (not rest or rest[0].startswith("--")):
            raise BadInput(f"{spelling} needs a value")
        target[flag.name] = read(flag.read, value if equals else rest.pop(0), spelling)
    if not rest:
        raise BadInput("no script was given. Usage: ft_launcher [flags] script [its arguments]")
    line.script, *line.script_args = rest
    line.given = {name for name in _BY_NAME if name in line.torchrun or environment.get(f"PET_{name.upper()}")}
    for flag in TORCHRUN_FLAGS:
        if flag.name not in line.torchrun:
            line.torchrun[flag.name] = _from_variable_or_default(flag, environment)
    for variable, key in NVIDIA_VARIABLES.items():
        if key not in line.ft and environment.get(variable):
            line.ft[key] = read(_ALL_FT_FLAGS[key].read or values.switch, environment[variable], variable)
    return line


def with_setting(arguments: list[str], key: str, value: str) -> list[str]:
    """Return the arguments of a sound command line with this `--ft-*` flag, in place of any that they had."""
    count = len(arguments) - len(parse(arguments, {}).script_args) - 1
    kept, flags = [], iter(arguments[:count])
    for word in flags:
        spelling, equals, _ = word.partition("=")
        if not (word.startswith("--") and key_for(spelling[2:]) in (f"ft_{key}", f"ft_param_{key}")):
            kept.append(word)
        elif not equals:
            next(flags)
    return [_as_flag(f"ft_{key}"), value, *kept, *arguments[count:]]


def read(reader: Callable[[str], _T], value: str, source: str) -> _T:
    try:
        return reader(value)
    except ValueError as error:
        raise BadInput(f"{source}: {error}") from None


def _from_variable_or_default(flag: Flag, environment: Mapping[str, str]) -> object:
    variable = f"PET_{flag.name.upper()}"
    value = environment.get(variable) or flag.default
    if flag.read is None:
        return read(values.switch, value or "0", variable)
    return None if value is None else read(flag.read, value, variable)


def _find(spelling: str, line: CommandLine) -> tuple[Flag, dict[str, object]]:
    name = key_for(spelling.lstrip("-"))
    if spelling.startswith(("--ft-", "--ft_")) or name in NVIDIA_SPELLINGS:
        key = NVIDIA_SPELLINGS.get(name) or name.removeprefix("ft_").removeprefix("param_")
        if key in _ALL_FT_FLAGS:
            return _ALL_FT_FLAGS[key], line.ft
        raise BadInput(f"unknown flag {spelling}; did you mean {_as_flag('ft_' + values.nearest(key, _FT_FLAGS))}?")
    if not spelling.startswith("--"):
        matches = [flag for flag in TORCHRUN_FLAGS if flag.short == spelling]
    elif name in _BY_NAME:
        matches = [_BY_NAME[name]]
    else:
        matches = [flag for flag in TORCHRUN_FLAGS if flag.name.startswith(name)]  # as torchrun takes `--nproc`
    if len(matches) == 1:
        return matches[0], line.torchrun
    if matches:
        raise BadInput(f"{spelling} could be {' or '.join(_as_flag(flag.name) for flag in matches)}")
    known = [*_BY_NAME, *(f"ft_{key}" for key in _FT_FLAGS)]
    raise BadInput(f"unknown flag {spelling}; did you mean {_as_flag(values.nearest(name, known))}?")


def _as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def help_text() -> str:
    parser = argparse.ArgumentParser(
        "ft_launcher",
        usage="ft_launcher [flags] script [its arguments]",
        description="Runs a torchrun job, and restarts it when a rank dies or hangs. "
        "A duration reads 30, 30s, 10m or 1h30m.",
    )
    groups = {"torchrun's flags, each also read from PET_<NAME>": ("", _BY_NAME), "fault tolerance": ("ft_", _FT_FLAGS)}
    for title, (prefix, flags) in groups.items():
        group = parser.add_argument_group(title)
        for flag in flags.values():
            names = [*filter(None, [flag.short]), _as_flag(prefix + flag.name)]
            if flag.read is None:
                group.add_argument(*names, action="store_true", help=flag.meaning)
            else:
                default = f". Default: {flag.default}" if flag.default else ""
                group.add_argument(*names, metavar=flag.metavar, help=(flag.meaning or help_for(flag.name)) + default)
    return parser.format_help()
