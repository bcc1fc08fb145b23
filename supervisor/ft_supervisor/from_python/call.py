"""A call of a function, as its ranks get it: a pickle, and a script that loads the pickle.

cloudpickle stores what `__main__` defines by value, so a rank never runs the caller's script. The launcher knows a job
by its command and its script, and reads the script to see what it can preload. So the script's name has a digest of
the call, and its text has the imports and the source that the pickle stands for.
"""

import ast
import contextlib
import dis
import functools
import hashlib
import inspect
import linecache
import marshal
import os
import re
import sys
import tokenize
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import IO, cast

import cloudpickle
import xxhash

from ft_supervisor.from_python.rank import Call, with_cache
from ft_worker.protocol.user_code import is_user_file

_SCRIPT = """\
# ft_supervisor.launch has written this file for the function {name}.
{imports}
from ft_supervisor.from_python import rank as _ft_rank

_ft_rank.main(globals())
if False:  # the launcher reads this, to see what the function imports and what it changes first
{source}
    _
"""
_BETWEEN_IMPORTS = re.compile("RESUME|MAKE_CELL|COPY_FREE_VARS|IMPORT_FROM|STORE_(FAST|DEREF)|POP_TOP|SWAP|ROT_TWO")
_CLASS_ID = re.compile("[0-9a-f]{32}")  # cloudpickle draws one for each class in each process


class PickledCall:
    def __init__(self, call: Call, file: IO[bytes]) -> None:
        """Write the call to the file. Raise TypeError if it cannot be pickled."""
        self.name = re.sub(r"\W", "", _name_of(call.function), flags=re.ASCII)[:50] or "function"
        pickler = _Pickler(file)
        try:
            pickler.dump(sys.path)
            pickler.dump(call)
            survey = _Survey(call)  # afterwards, since the first pickle of an object leaves a cache in its class
        except Exception as error:
            raise TypeError(
                f"{self.name} cannot be sent to its ranks: {error}. Its arguments, and the global variables that it "
                "uses, must be picklable. Make such an object inside the function"
            ) from error
        self.digest = survey.digest
        self.definitions = survey.definitions
        functions = [each for each in self.definitions if isinstance(each, FunctionType)]
        sources = {each.__code__.co_filename for each in functions}
        pickler.dump((self.definitions, {each: lines for each in sources if (lines := linecache.getlines(each))}))
        file.flush()
        self.script = _script(self.name, survey.modules, functions, [*_first_imports(call.function)])


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Adds what scripts commonly have, and cloudpickle gets wrong."""

    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):  # it would lose its file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if value is os.environ:  # a copy would have no RANK
            return getattr, (os, "environ")
        if isinstance(value, functools.cached_property):  # it has a lock before Python 3.12
            return type(value), (value.func,), {"attrname": value.attrname}
        if isinstance(value, functools._lru_cache_wrapper) and value.__module__ == "__main__":  # it would go by name
            return with_cache, (value.__wrapped__, *value.cache_parameters().values())
        return super().reducer_override(value)


class _Survey(_Pickler):
    """Finds what a call consists of, and a digest that another process would find for the same call too.

    The digest is that of a pickle which cannot be loaded. It has no addresses, paths of source or orders of sets.
    """

    def __init__(self, call: Call) -> None:
        self.modules: set[str] = set()  # that loading it imports
        self.definitions: list[FunctionType | type] = []  # that are stored by value
        self._texts: dict[str, str] = {}
        digest = hashlib.sha256()
        super().__init__(SimpleNamespace(write=digest.update))
        self.dump(call)
        self.digest = digest.hexdigest()[:16]

    def persistent_id(self, value: object) -> object:
        if type(value) is str:  # a pickle shows which of its equal strings are one object
            return self._texts.setdefault(value, value)
        if type(value) is set or type(value) is frozenset:
            return sorted(value, key=repr)
        if type(value) is list and all(isinstance(each, ModuleType) for each in value):
            return ()  # with a function, cloudpickle lists those submodules that happen to be imported
        if type(value) is dict and "__firstlineno__" in value:  # of a class, from Python 3.13 on
            return value | {"__firstlineno__": 0} if value["__firstlineno__"] else None
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            self.modules.add("torch")
            with contextlib.suppress(RuntimeError, TypeError):  # it is sparse, say, and so never the same again
                tensor = value.detach().cpu().contiguous()
                content = xxhash.xxh3_128_hexdigest(tensor.view(-1).view(torch.uint8).numpy())
                return f"{tensor.dtype} {tensor.shape} {content}"
        return None

    def reducer_override(self, value: object) -> object:
        reduced = super().reducer_override(value)
        if not isinstance(value, FunctionType | type):
            return reduced
        if reduced is NotImplemented:
            self.modules.add(value.__module__)
            return reduced
        self.definitions.append(value)
        make, arguments, *state = cast("tuple[tuple[object, ...], ...]", reduced)
        return make, tuple(each for each in arguments if not (type(each) is str and _CLASS_ID.fullmatch(each))), *state


def _name_of(function: Callable[..., object]) -> str:
    function = getattr(function, "func", function)  # of a `functools.partial`
    return str(getattr(function, "__name__", type(function).__name__))


def _script(name: str, modules: set[str], functions: list[FunctionType], first_imports: list[str]) -> str:
    def is_the_users(module: str) -> bool:
        return is_user_file(getattr(sys.modules.get(module), "__file__", None) or "")

    names = [each for each in modules - {"__main__", "builtins"} if re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)*", each)]
    # Some may be found only on the caller's `sys.path`, which the pickle brings.
    ordered = sorted(names, key=lambda each: (is_the_users(each), each))
    statements = [*(f"__import__({each!r})" for each in ordered), *first_imports]
    imports = "".join(f"try:\n    {each}\nexcept ImportError:\n    pass\n" for each in statements)
    bodies = [*filter(None, map(_body_of, functions))]
    if re.search(r"\b(ft_worker|transformers)\b", imports):
        bodies.append("from ft_worker import Run")
    source = "\n".join(f"    {line}" for each in bodies for line in each.split("\n"))
    return _SCRIPT.format(name=name, imports=imports, source=source)


def _first_imports(function: Callable[..., object]) -> Iterator[str]:
    """Yield the imports with which it begins, from its bytecode: a function that submitit has sent has no source."""
    constants: list[object] = []
    for each in dis.get_instructions(function.__code__) if isinstance(function, FunctionType) else ():
        if each.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(each.argval)
        elif each.opname == "IMPORT_NAME" and constants[-2] == 0:  # which is the level of a relative import
            module, names = each.argval, constants[-1]
            yield f"from {module} import {', '.join(names)}" if isinstance(names, tuple) else f"__import__({module!r})"
        elif not _BETWEEN_IMPORTS.fullmatch(each.opname):
            return


def _body_of(function: FunctionType) -> str | None:
    """Return its statements as those of a function `_`, or None if it has no source that can stand there."""
    with contextlib.suppress(OSError, SyntaxError, TypeError, ValueError, tokenize.TokenError):
        source = inspect.getsource(function.__code__)
        tree = ast.parse(f"if 1:\n{source}" if source[:1].isspace() else source)
        found = next((each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)), None)
        if found and found.name == function.__code__.co_name:
            wrapper = ast.parse("def _(): pass")
            statements = [each for each in found.body if not isinstance(each, ast.Nonlocal)]
            vars(wrapper.body[0])["body"] += statements
            compile(text := ast.unparse(wrapper), "", "exec")
            return text
    return None
