"""What a rank does under `launch`: it loads the call, makes it, and leaves the outcome for the caller."""

import contextlib
import functools
import io
import linecache
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Literal, NamedTuple

import cloudpickle

from ft_worker.protocol import env_vars

FILES = "FT_LAUNCH_FILES"  # the paths of the call's file, and of one for each local rank's outcome
_IS_IN_A_RANK = "FT_LAUNCH_IS_IN_A_RANK"  # Lightning and `mp.spawn` run the script again, in processes of their own

Kind = Literal["returned", "raised", "unpicklable"]


class Call(NamedTuple):
    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: Mapping[str, object]


class Outcome(NamedTuple):
    attempt: int
    kind: Kind
    value: bytes  # a pickle for `unpack`


def main(namespace: dict[str, object]) -> None:
    """`namespace` is the script's. It gets what the caller's `__main__` has defined, so that `pickle` finds that."""
    call_path, *outcome_paths = os.environ[FILES].split(os.pathsep)
    with open(call_path, "rb") as file:
        load = pickle.Unpickler(file).load
        sys.path += [each for each in load() if each not in sys.path]
        call, (definitions, sources) = load(), load()
    for name, lines in sources.items():  # a notebook's cells are in no file
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    # A decorator's wrapper comes before the function that has the same name.
    namespace |= {each.__name__: each for each in reversed(definitions) if _is_in_main(each)}
    if namespace["__name__"] != "__main__":
        return
    is_rank, os.environ[_IS_IN_A_RANK] = _IS_IN_A_RANK not in os.environ, "1"
    path = outcome_paths[int(os.environ[env_vars.LOCAL_RANK])] if is_rank else os.devnull
    leave = functools.partial(_leave_outcome, path, definitions)
    try:
        result = call.function(*call.args, **call.kwargs)
    except Exception as error:
        with contextlib.suppress(Exception):  # the launcher tells the caller its text in any case
            leave("raised", error)
        raise
    try:
        leave("returned", result)
    except Exception as error:  # which is no fault, since a restart would not help
        leave("unpicklable", str(error))


def with_cache(function: Callable[..., object], maxsize: int | None, typed: bool) -> object:
    return functools.lru_cache(maxsize, typed)(function)


def read_outcome(file: IO[bytes], attempt: int) -> Outcome | None:
    """Return None if the rank has left none in that attempt."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        outcome: Outcome = pickle.load(file)
        return outcome if outcome.attempt == attempt else None
    return None


def unpack(value: bytes, definitions: Sequence[object]) -> object:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> object:
            return definitions[index]

    return Unpickler(io.BytesIO(value)).load()


def _is_in_main(definition: type) -> bool:
    return definition.__module__ == "__main__" and definition.__qualname__.isidentifier()


def _leave_outcome(path: str, definitions: Sequence[object], kind: Kind, value: object) -> None:
    indexes = {id(each): index for index, each in enumerate(definitions)}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            """The caller's own classes go back by number. By value, they would replace its methods with copies."""
            return indexes.get(id(value))

    Pickler(packed := io.BytesIO()).dump(value)
    with open(path, "wb") as file:
        pickle.dump(Outcome(int(os.environ[env_vars.ATTEMPT]), kind, packed.getvalue()), file)
