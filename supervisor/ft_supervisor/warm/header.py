"""Reads, without running it, which libraries a script imports at its top and which variables it sets on the way.

The header of a file ends where its work may begin: at a loop, a `with`, or other code after a function or class. The
headers of the user's own modules are followed. What this misses is learned from the running ranks, and what it gets
wrong they report.
"""

import ast
import contextlib
import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder

from ft_supervisor.warm.libraries import Libraries, lineage
from ft_supervisor.warm.plan import READ_ON_USE, Import

_ENVIRON = ("os.environ", "environ")
_WRITING_METHODS = ("update", "setdefault", "pop", "popitem", "clear")
_WRITING_FUNCTIONS = ("putenv", "unsetenv", "load_dotenv")


class Header:
    def __init__(self, libraries: Libraries, environment: Mapping[str, str]) -> None:
        self.imports: list[Import] = []
        self._libraries, self._environment = libraries, environment
        self._changes: dict[str, str | None] = {}
        self._seen: dict[str, ModuleSpec | None] = {}
        self._unforeseen: set[ast.AST] = set()  # writes to the environment

    @property
    def is_environment_settled(self) -> bool:
        """Say whether, as far as can be seen, the variables at the header's last import are those of the whole run."""
        return not self._unforeseen and all(last.changes == self._changes for last in self.imports[-1:])

    def read_file(self, path: str, package: str = "") -> None:
        # The rank will meet the same error, and report it as Python does.
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError), open(path, "rb") as file:
            source = file.read()
            tree = ast.parse(source)
            if b"env" in source:
                self._unforeseen.update(filter(_writes_environment, ast.walk(tree)))
            self._read(tree.body, package)

    def read_module(self, name: str) -> None:
        """Read one of the user's modules, after the packages that it is in."""
        places: list[str] | None = None
        for each in lineage(name):
            if each not in self._seen:
                spec = self._seen[each] = _find(each, places)
                if spec and spec.origin and spec.origin.endswith(".py"):
                    self.read_file(spec.origin, spec.parent or "")
            spec = self._seen[each]
            if spec is None or spec.submodule_search_locations is None:
                return
            places = list(spec.submodule_search_locations)

    def _read(self, statements: list[ast.stmt], package: str) -> None:
        has_definitions = False
        for statement in statements:
            match statement:
                case ast.Import(aliases):
                    for alias in aliases:
                        self._note(alias.name, [])
                case ast.ImportFrom(module, aliases, level):
                    with contextlib.suppress(ImportError):
                        name = importlib.util.resolve_name("." * level + (module or ""), package)
                        self._note(name, [alias.name for alias in aliases if alias.name != "*"])
                case ast.Try(body):
                    self._read(body, package)
                case ast.Assign([ast.Subscript(owner, ast.Constant(str(key))) as write], ast.Constant(str(value))):
                    if ast.unparse(owner) in _ENVIRON:
                        self._changes[key] = value
                        self._unforeseen.discard(write)
                case ast.Expr(
                    ast.Call(ast.Attribute(owner, "setdefault"), [ast.Constant(str(key)), ast.Constant(str(value))])
                ):
                    if ast.unparse(owner) in _ENVIRON:
                        self._unforeseen.discard(statement.value)
                        if key not in self._environment:
                            self._changes.setdefault(key, value)
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    has_definitions = True
                case _ if has_definitions or isinstance(statement, ast.For | ast.While | ast.With):
                    return

    def _note(self, module: str, names: list[str]) -> None:
        if self._libraries.holds(module):
            self.imports.append(Import(module, dict(self._changes), names, is_in_header=True))
            return
        for each in (module, *(f"{module}.{name}" for name in names)):
            self.read_module(each)


def _writes_environment(node: ast.AST) -> bool:
    match node:
        case ast.Subscript(_, ast.Constant(str(key))) | ast.Call(_, [ast.Constant(str(key)), *_]) if key.startswith(
            READ_ON_USE
        ):
            return False
        case ast.Subscript(owner, _, ast.Store() | ast.Del()) | ast.AugAssign(owner):
            return _last_name(owner) in ("environ", "environb")
        case ast.Call(ast.Attribute(owner, method)) if method in _WRITING_METHODS:
            return _last_name(owner) in ("environ", "environb")
        case ast.Call(function):
            return _last_name(function) in _WRITING_FUNCTIONS
    return False


def _last_name(node: ast.expr) -> str | None:
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
    return None


def _find(name: str, places: list[str] | None) -> ModuleSpec | None:
    try:
        if places is not None:
            return PathFinder.find_spec(name, places)
        return None if name in sys.modules else importlib.util.find_spec(name)
    except (ImportError, ValueError, KeyError):  # KeyError: a namespace package inside one that is not imported
        return None
