"""Reads, without running it, which libraries a script imports at its top and which variables it sets on the way.

The header of a file ends where its work may begin: at a loop, a `with`, or other code after a function or class. The
headers of the user's own modules are followed. An import is *leading* if only inert statements come before it, so that
it is sure to be reached, and with known variables. Of the others, the template can only guess that.
"""

import ast
import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder

from ft_supervisor.warm.libraries import Libraries, lineage
from ft_supervisor.warm.plan import READ_ON_USE, Import

_ENVIRON = ("os.environ", "environ")
_WRITING_METHODS = ("update", "setdefault", "pop", "popitem", "clear")
_WRITING_FUNCTIONS = ("putenv", "unsetenv", "load_dotenv")
_MAIN_GUARD = "__name__ == '__main__'"
_NEVER_TRUE = ("TYPE_CHECKING", "typing.TYPE_CHECKING")


class Header:
    def __init__(self, libraries: Libraries, environment: Mapping[str, str]) -> None:
        self.imports: list[Import] = []
        self.leading = 0  # how many of them are
        self.modules: set[str] = set()  # that they name, with their packages
        self.last_import: tuple[int, str] | None = None  # in the script's own file: its line and its last module
        self._libraries, self._environment = libraries, environment
        self._changes: dict[str, str | None] = {}
        self._seen: dict[str, ModuleSpec | None] = {}
        self._unforeseen: set[ast.AST] = set()  # writes to the environment or the path
        self._is_inert = True  # all that has been read so far

    @property
    def is_environment_settled(self) -> bool:
        """Say whether, as far as can be seen, the variables at the header's last import are those of the whole run."""
        return not self._unforeseen and all(last.changes == self._changes for last in self.imports[-1:])

    def read_script(self, target: str, is_module: bool) -> None:
        if not is_module:
            self._read_file(target, "", is_main=True)
            return
        parent, _, _ = target.rpartition(".")
        package = self._read_module(parent) if parent else None
        spec = _find(target, list(package.submodule_search_locations or ()) if package else None)
        if spec and spec.submodule_search_locations is not None:
            self._read_module(target)
            spec = _find(f"{target}.__main__", list(spec.submodule_search_locations))
        if spec and spec.origin:
            self._read_file(spec.origin, spec.parent or "", is_main=True)

    def _read_file(self, path: str, package: str, is_main: bool = False) -> None:
        try:
            with open(path, "rb") as file:
                tree = ast.parse(source := file.read())
            if any(word in source for word in (b"env", b"sys.path")):
                self._unforeseen.update(filter(_changes_imports, ast.walk(tree)))
            self._read(tree.body, package, is_main)
        except (OSError, SyntaxError, ValueError, RecursionError):  # the rank reports it as Python does
            self._is_inert = False

    def _read_module(self, name: str) -> ModuleSpec | None:
        """Read one of the user's modules, after the packages that it is in. Return None if there is none."""
        spec = None
        for each in lineage(name):
            if spec and spec.submodule_search_locations is None:
                return None
            if each not in self._seen:
                found = self._seen[each] = _find(each, list(spec.submodule_search_locations or ()) if spec else None)
                if found and found.origin and found.origin.endswith(".py"):
                    self._read_file(found.origin, found.parent or "")
                elif found and found.origin:
                    self._is_inert = False
            if (spec := self._seen[each]) is None:
                return None
        return spec

    def _read(self, statements: list[ast.stmt], package: str, is_main: bool) -> None:
        has_definitions = False
        for statement in statements:
            match statement:
                case ast.Import(aliases):
                    for alias in aliases:
                        self._note(alias.name, [])
                    self.last_import = (statement.lineno, aliases[-1].name) if is_main else self.last_import
                case ast.ImportFrom(module, aliases, level):
                    self._note_from("." * level + (module or ""), package, aliases)
                    self.last_import = (statement.lineno, module or "") if is_main else self.last_import
                case ast.If(test, body, []) if ast.unparse(test) in (_MAIN_GUARD, *_NEVER_TRUE):
                    if is_main and ast.unparse(test) == _MAIN_GUARD:
                        self._read(body, package, is_main)
                        return
                case ast.Try(body):
                    self._is_inert = False
                    self._read(body, package, is_main=False)
                case _ if self._note_constant_variable(statement):
                    pass
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    has_definitions, self._is_inert = True, self._is_inert and _is_inert(statement)
                case _ if not _is_inert(statement):
                    self._is_inert = False
                    if has_definitions or isinstance(statement, ast.For | ast.While | ast.With):
                        return

    def _note_constant_variable(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign([ast.Subscript(owner, ast.Constant(str(key))) as write], ast.Constant(str(value))):
                if ast.unparse(owner) in _ENVIRON:
                    self._changes[key] = value
                    self._unforeseen.discard(write)
                    return True
            case ast.Expr(
                ast.Call(ast.Attribute(owner, "setdefault"), [ast.Constant(str(key)), ast.Constant(str(value))]) as call
            ):
                if ast.unparse(owner) in _ENVIRON:
                    self._unforeseen.discard(call)
                    if key not in self._environment:
                        self._changes.setdefault(key, value)
                    return True
        return False

    def _note_from(self, module: str, package: str, aliases: list[ast.alias]) -> None:
        try:
            module = importlib.util.resolve_name(module, package)
        except ImportError:
            self._is_inert = False
        else:
            self._note(module, [alias.name for alias in aliases if alias.name != "*"])

    def _note(self, module: str, names: list[str]) -> None:
        if self._libraries.holds(module):
            self.imports.append(Import(module, dict(self._changes), names, is_in_header=True))
            self.modules.update(lineage(module))
            self.leading += self._is_inert
        elif self._read_module(module) is None:
            self._is_inert = False
        else:
            for name in names:
                self._read_module(f"{module}.{name}")


def _is_inert(node: ast.AST) -> bool:
    """Say whether running it does no more than give names to values."""
    match node:
        case ast.Call() | ast.Import() | ast.ImportFrom() | ast.AugAssign() | ast.Raise() | ast.Assert():
            return False
        case ast.For() | ast.While() | ast.With():
            return False
        case ast.Attribute(ctx=context) | ast.Subscript(ctx=context) if not isinstance(context, ast.Load):
            return False
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return not node.decorator_list and _is_inert(node.args)
        case ast.ClassDef() if node.decorator_list:
            return False
    return all(map(_is_inert, ast.iter_child_nodes(node)))


def _changes_imports(node: ast.AST) -> bool:
    match node:
        case ast.Subscript(_, ast.Constant(str(key))) | ast.Call(_, [ast.Constant(str(key)), *_]) if key.startswith(
            READ_ON_USE
        ):
            return False
        case ast.Subscript(owner, _, ast.Store() | ast.Del()) | ast.AugAssign(owner):
            return _last_name(owner) in ("environ", "environb")
        case ast.Call(ast.Attribute(owner, method)) if method in _WRITING_METHODS:
            return _last_name(owner) in ("environ", "environb")
        case ast.Call(ast.Attribute(ast.Attribute(_, "path"), "insert")):
            return True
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
