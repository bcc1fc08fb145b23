"""Reads a script and the user's modules that it imports, without running them.

It finds what they import, and what they change that an import could depend on. The *leading* part of a script is what
comes before its first statement that could do anything but import, define names, or set a variable or `sys.path` to a
value that the source shows. Exactly what has run before a leading import is therefore known. Any other import may come
after any change, unless the import is sure to have run by the time of that change.
"""

import ast
import importlib.util
import os
import pathlib
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

from ft_supervisor.warm.libraries import find_spec, is_library, text_of, top_of, with_parents

# What a change can be of, besides one environment variable.
ANYTHING, SEED = "<anything>", "<seed>"
_LOGGING, _MAIN = "<logging>", "<main>"

_MOST_BYTES = 1_000_000  # of source, after which a module is read in full only if it may change something
_MAY_CHANGE = re.compile(rb"environ(\[.*\] *\+?=[^=]| *\|=| as |\n|\.(update|setdefault|pop))|putenv|sys\.path|dotenv")
_IMPORT_LINE = re.compile(rb"\n((?:from [\w.]+ )?import (?:\([^)]*\)|[\w., *]+))")
_LAZY_PACKAGES = ("transformers", "trl", "ft_worker")  # reading an attribute of theirs is an import
_CHANGED_BY_CALL = dict.fromkeys(("seed", "set_seed", "seed_everything"), SEED)
_CHANGED_BY_CALL |= dict.fromkeys(("setup_root", "autosetup", "addsitedir"), ANYTHING)
_HARMLESS_CALLS = {"getLogger", "filterwarnings", "simplefilter", "getenv", "TypeVar", "namedtuple", "field"}
_HARMLESS_CALLS |= {"dataclass", "property", "staticmethod", "classmethod", "abstractmethod", "no_grad"}
_IMPORT_CALLS, _LOGGING_CALLS = ("import_module", "__import__"), ("basicConfig", "dictConfig", "fileConfig")
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.Lambda, ast.ExceptHandler, ast.match_case, ast.For, ast.While)
# An expression is worked out if it has only this syntax, with which it can do no more than spell a path.
_PATH_SYNTAX = (ast.Constant, ast.Name, ast.Load, ast.Call, ast.BinOp, ast.Add, ast.Div, ast.Subscript, ast.List)
_PATH_NAMES = {"Path", "path", "join", "dirname", "abspath", "realpath", "normpath", "expanduser", "getcwd", "pardir"}
_PATH_NAMES |= {"resolve", "absolute", "parent", "parents", "as_posix", "home", "cwd", "sep", "fspath"}
_PATH_OBJECTS = {"os": os, "os.path": os.path, "pathlib": pathlib, "pathlib.Path": pathlib.Path}
_PATH_OBJECTS |= {f"os.path.{name}": getattr(os.path, name) for name in _PATH_NAMES if hasattr(os.path, name)}

_Sure = frozenset[str]  # the imports that a module or function has certainly made by some point in it


@dataclass
class Import:
    """The script's first import of a library's module, or of a name in one."""

    name: str
    is_leading: bool = False
    variables: dict[str, str] = field(default_factory=dict)  # that the leading part has set by then
    defaults: dict[str, str] = field(default_factory=dict)  # the same, with `setdefault`
    is_logging_configured: bool = False
    # The plan fills these in.
    needs_trial: bool = False
    unknown: dict[str, str] = field(default_factory=dict)  # variables that may have changed by then, and where
    seeded_at: str = ""  # where a random generator may have been seeded by then
    why_not: str = ""  # if it is left out with no trial


@dataclass
class _Code:
    """A module of the user's, or all functions and classes of one name."""

    unread: list[tuple[list[ast.stmt], "_File"]] = field(default_factory=list)
    uses: set[tuple[str, _Sure]] = field(default_factory=set)  # the names of other code that it may run
    changes: list[tuple[str, str, _Sure]] = field(default_factory=list)  # of what, and where
    sure_at_end: _Sure = frozenset()


@dataclass
class _File:
    path: str
    package: str
    is_main: bool
    assignments: Counter[str] = field(default_factory=Counter)
    aliases: dict[str, str] = field(default_factory=dict)  # such as `np` for `numpy`
    values: dict[str, object] = field(default_factory=dict)  # of the names that are assigned only once

    def full_name(self, node: ast.AST) -> str:
        match node:
            case ast.Name(name):
                return self.aliases.get(name, name)
            case ast.Attribute(owner, name):
                return f"{self.full_name(owner)}.{name}"
        return ""

    def last_name(self, node: ast.AST) -> str:
        return self.full_name(node).rpartition(".")[2]

    def is_environ(self, node: ast.AST) -> bool:
        return self.last_name(node) == "environ"

    def place_of(self, node: ast.expr | ast.stmt) -> str:
        return f"{os.path.basename(self.path)}:{node.lineno}"

    def value_of(self, node: ast.expr) -> object:
        """Return the value of a constant or of a path, such as `Path(__file__).parent`. None means unknown."""
        for each in ast.walk(node):
            is_path_name = isinstance(each, ast.Attribute) and each.attr in _PATH_NAMES
            if not is_path_name and not isinstance(each, (*_PATH_SYNTAX, ast.JoinedStr, ast.FormattedValue)):
                return None
        try:
            return eval(compile(ast.Expression(node), "", "eval"), {"__builtins__": {"str": str}}, self.values)
        except Exception:  # usually a name whose value is unknown
            return None


class ScriptReader:
    def __init__(self, search_path: Iterable[str], own_package: str, configured: list[str]) -> None:
        """`own_package` is the user's code, wherever it is installed. A computed import may be any of `configured`."""
        self.imports: dict[str, Import] = {}  # in the order in which the script reaches them
        self.first_folders: list[str] = []  # that the script puts at the front of `sys.path`
        self.files: dict[pathlib.Path, int] = {}  # that have been read, and their sizes
        self._search_path, self._own_package, self._configured = list(search_path), own_package, configured
        self._path_objects = _PATH_OBJECTS | {"sys": SimpleNamespace(path=self._search_path[:1])}
        self._variables: dict[str, str] = {}
        self._defaults: dict[str, str] = {}
        self._is_leading, self._is_conditional = True, False
        self._unknown_folder_at = ""  # the place where the script adds a folder to `sys.path` that cannot be read
        self._code = defaultdict[str, _Code](_Code)
        self._current, self._sure = self._code[_MAIN], _Sure()
        self._specs: dict[str, ModuleSpec | None] = {}

    def read_script(self, path: str, package: str = "") -> None:
        self._read_file(os.path.abspath(path), package, is_main=True)
        self._is_leading, at_start = False, self._sure & {_LOGGING}
        # Only a function whose name is used is read, and reading it may show further uses.
        while unread := [code for code in self._reached_without("") if code.unread]:
            for self._current in unread:
                while self._current.unread:
                    self._sure = at_start
                    self._read(*self._current.unread.pop(0))

    def changes_before(self, name: str) -> dict[str, str]:
        """Return what the script may change, beyond its leading part, before it has imported `name`, and where."""
        changes = [each for code in self._reached_without(name) for each in code.changes]
        return {of: place for of, place, sure in reversed(changes) if name not in sure}

    def read_module(self, name: str) -> None:
        """Read what `python -m name` runs."""
        if (spec := self.find(name)) and spec.submodule_search_locations is not None:
            spec = self.find(f"{name}.__main__")
        if spec and spec.origin:
            if spec.parent:
                self.add_import(spec.parent)
            self.read_script(spec.origin, spec.parent or "")

    def add_import(self, name: str) -> None:
        """Take note of `import name` at the point that has been reached."""
        spec = self.find(top := top_of(name))
        if spec is None and top not in sys.stdlib_module_names:
            self._is_leading = False
            if self._unknown_folder_at:  # it may be the user's code, in that folder
                self._change(ANYTHING, self._unknown_folder_at)
        elif spec is None or (top != self._own_package and is_library(spec)):
            for each in with_parents(name):
                self._add_library(each)
            self._sure = self._sure.union(with_parents(name))
        else:
            for each in with_parents(name):
                self._add_user_module(each)

    def find(self, name: str) -> ModuleSpec | None:
        """Find a module as the script would, without importing the packages that it is in."""
        if name not in self._specs:
            path = [*self.first_folders, *self._search_path]
            if parent := name.rpartition(".")[0]:
                path = list(package.submodule_search_locations or ()) if (package := self.find(parent)) else []
            self._specs[name] = find_spec(name, path)
        return self._specs[name]

    def _reached_without(self, imported: str) -> list[_Code]:
        """Return the code that may run before that import has."""
        reached, names = [self._code[_MAIN]], {_MAIN}
        for code in reached:
            found = {name for name, sure in code.uses if name in self._code and imported not in sure} - names
            reached += [self._code[name] for name in sorted(found)]
            names |= found
        return reached

    def _add_user_module(self, name: str) -> None:
        if not (spec := self.find(name)) or not spec.origin:
            return
        self._use(key := f"import {name}")
        if key not in self._code:
            outer = self._current, self._sure
            self._current, self._sure = self._code[key], self._sure & {_LOGGING}
            self._read_file(spec.origin, spec.parent or "", is_main=False)
            self._current.sure_at_end = self._sure
            self._current, self._sure = outer
        self._sure |= self._code[key].sure_at_end

    def _add_library(self, name: str) -> None:
        if name not in self.imports:
            self._is_leading &= not self._is_conditional
            self.imports[name] = Import(name, self._is_leading, self._variables, self._defaults, _LOGGING in self._sure)

    def _use(self, name: str) -> None:
        self._current.uses.add((name, self._sure))

    def _read_file(self, path: str, package: str, is_main: bool) -> None:
        try:
            source = pathlib.Path(path).read_bytes()
            if sum(self.files.values()) > _MOST_BYTES and not _MAY_CHANGE.search(source):
                self._is_leading, source = False, b"\n".join(_IMPORT_LINE.findall(b"\n" + source))
            tree = ast.parse(source)
        except (OSError, SyntaxError, ValueError):  # it is compiled code, or else the rank will report the error
            self._is_leading = False
            return
        self.files[pathlib.Path(path)] = len(source)
        self._read(tree.body, _File(path, package, is_main, values={"__file__": path}))

    def _read(self, nodes: Iterable[ast.AST], file: _File, in_class: str = "") -> None:
        for node in nodes:
            match node:
                case ast.Name(name, ast.Store()) | ast.arg(name):
                    file.values.pop(name, None)
                    file.assignments[name] += 1
                case ast.Name():
                    self._use(file.last_name(node))
                case ast.Import() | ast.ImportFrom():
                    self._read_import(node, file)
                case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), body, otherwise):
                    self._read(body if file.is_main else otherwise, file)
                case ast.If(test, _, otherwise) if file.last_name(test) == "TYPE_CHECKING":
                    self._read(otherwise, file)
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    self._code[in_class or node.name].unread.append((node.body, file))
                    self._read_decorators(node, file)
                    self._read([node.args], file)
                case ast.ClassDef():
                    self._read_decorators(node, file)
                    self._read([*node.bases, *node.keywords, *node.body], file, in_class or node.name)
                case ast.Try():
                    for block in (node.body, node.handlers, node.orelse, node.finalbody):
                        self._read_branch(block, file, self._is_conditional)
                case ast.For(target, ast.Tuple(items) | ast.List(items), [ast.Assign() as only], []):
                    for item in items:
                        self._read([target, item], file)
                        file.values.update({ast.unparse(target): item.value} if isinstance(item, ast.Constant) else {})
                        self._read([only], file)
                case _ if isinstance(node, _BRANCHES):
                    self._is_leading &= not isinstance(node, ast.For | ast.While)
                    for _, part in ast.iter_fields(node):
                        parts = part if isinstance(part, list) else [part]
                        self._read_branch([each for each in parts if isinstance(each, ast.AST)], file, True)
                case _ if not self._read_change(node, file):
                    self._read(ast.iter_child_nodes(node), file)
                    self._read_operation(node, file)

    def _read_branch(self, nodes: Iterable[ast.AST], file: _File, is_conditional: bool) -> None:
        """Read code of which it is not sure, afterwards, that it has run."""
        before, self._is_conditional = (self._sure, self._is_conditional), is_conditional
        self._read(nodes, file)
        self._sure, self._is_conditional = before

    def _read_decorators(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, file: _File) -> None:
        self._read(node.decorator_list, file)
        for each in node.decorator_list:
            if file.last_name(each.func if isinstance(each, ast.Call) else each) not in _HARMLESS_CALLS:
                self._is_leading = False
                self._use(node.name)

    def _read_import(self, node: ast.Import | ast.ImportFrom, file: _File) -> None:
        prefix = ""
        if isinstance(node, ast.ImportFrom):
            try:
                prefix = importlib.util.resolve_name("." * node.level + (node.module or ""), file.package) + "."
            except ImportError:  # the rank will report it
                return
        for alias in node.names:
            name = (prefix + alias.name).removesuffix(".*")
            self.add_import(name)
            bound = alias.asname or top_of(alias.name)
            file.aliases[bound] = name if prefix or alias.asname else top_of(name)
            if file.aliases[bound] in self._path_objects:
                file.values[bound] = self._path_objects[file.aliases[bound]]

    def _read_operation(self, node: ast.AST, file: _File) -> None:
        called = file.last_name(node.func) if isinstance(node, ast.Call) else ""
        match node:
            case ast.Attribute(_, _, ast.Load()):
                package, _, name = file.full_name(node).rpartition(".")
                self._use(name)
                if package in _LAZY_PACKAGES and package in self.imports:
                    self._add_library(f"{package}.{name}")
            case ast.Assign([ast.Name(name)], value) if file.assignments[name] == 1:
                file.aliases.update({name: "os.environ"} if file.is_environ(value) else {})
                if not isinstance(known := file.value_of(value), list | None):  # a list may yet be changed
                    file.values[name] = known
            case ast.Call(_, [ast.Constant(str(name))]) if called in _IMPORT_CALLS:
                self.add_import(name)
            case ast.Call() if called in (*_IMPORT_CALLS, "instantiate", "LightningCLI"):
                self._is_leading = False
                self._read_branch([ast.Import([*map(ast.alias, self._configured)])], _File("", "", False), True)
            case ast.Call() if called in _LOGGING_CALLS:
                self._is_leading, self._sure = False, self._sure | {_LOGGING}
            case ast.Call() if called in _CHANGED_BY_CALL:
                self._change(_CHANGED_BY_CALL[called], file.place_of(node))
            case ast.Call() if called == "load_dotenv":
                self._is_leading = False
                for name in _dotenv_names(node, file):
                    self._change(name, file.place_of(node))
            case ast.Call() if self._is_leading:
                self._is_leading = called in _HARMLESS_CALLS or file.value_of(node) is not None
            case ast.Attribute(ctx=context) | ast.Subscript(ctx=context):
                self._is_leading &= isinstance(context, ast.Load)
            case ast.AugAssign() | ast.Raise() | ast.With():
                self._is_leading = False

    def _read_change(self, node: ast.AST, file: _File) -> bool:
        """Read the node and return True if it acts on `os.environ` or `sys.path`."""
        called = file.full_name(node.func) if isinstance(node, ast.Call) else ""
        match node:
            case ast.Assign([ast.Subscript(owner, key)], value) if file.is_environ(owner):
                self._set_variable(key, value, file)
            case ast.Subscript(owner, key, ast.Store() | ast.Del()) if file.is_environ(owner):
                self._set_variable(key, None, file)
            case ast.Call(_, [key, *_]) if called.endswith(("putenv", "unsetenv", "environ.pop")):
                self._set_variable(key, None, file)
            case ast.Call(_, [key, value]) if called.endswith("environ.setdefault"):
                self._set_variable(key, value, file, is_default=True)
            case ast.Call(_, [ast.Dict(keys, values) as given], []) if called.endswith("environ.update"):
                for name, value in zip(keys, values, strict=True):
                    self._set_variable(name or given, value, file)
            case ast.Call(_, [], keywords) if called.endswith("environ.update"):
                for each in keywords:
                    self._set_variable(ast.copy_location(ast.Constant(each.arg), each), each.value, file)
            case ast.Call(ast.Attribute(to, "update" | "clear" | "popitem")) | ast.AugAssign(to) if file.is_environ(to):
                self._change(ANYTHING, file.place_of(node))
            case ast.Call(ast.Attribute(owner), arguments) if file.is_environ(owner):
                self._read(arguments, file)
            case ast.Call(_, [*_, last]) if called in ("sys.path.insert", "sys.path.append", "sys.path.extend"):
                self._add_folders(last, called.endswith("insert"), file)
            case ast.Assign([ast.Subscript(to) | to]) | ast.AugAssign(to) if file.full_name(to) == "sys.path":
                self._add_folders(node.value, isinstance(node, ast.Assign), file)
            case _:
                return False
        return True

    def _set_variable(self, key: ast.expr, value: ast.expr | None, file: _File, is_default: bool = False) -> None:
        self._read(filter(None, (key, value)), file)
        name, text = file.value_of(key), value and file.value_of(value)
        if not (isinstance(name, str) and isinstance(text, str) and self._is_leading and not self._is_conditional):
            self._change(name if isinstance(name, str) else ANYTHING, file.place_of(key))
        elif is_default:
            self._defaults = {name: text} | self._defaults
        else:
            self._variables = self._variables | {name: text}

    def _add_folders(self, node: ast.expr, is_first: bool, file: _File) -> None:
        value, self._specs = file.value_of(node), {}
        if isinstance(value, str | list):
            folders = [os.path.abspath(str(each)) for each in ([value] if isinstance(value, str) else value)]
            self.first_folders[:0] = folders if is_first else []
            self._search_path += folders
        elif is_first:
            self._change(ANYTHING, file.place_of(node))
        else:
            self._is_leading, self._unknown_folder_at = False, file.place_of(node)

    def _change(self, of: str, place: str) -> None:
        self._is_leading = False
        self._current.changes.append((of, place, self._sure))


def _dotenv_names(call: ast.Call, file: _File) -> list[str]:
    """Return the variables that a call of `load_dotenv` may set."""
    given = [*call.args, *(each.value for each in call.keywords if each.arg not in ("override", "verbose"))]
    if not given or ast.unparse(given[0]).endswith(("find_dotenv()", "find_dotenv(usecwd=True)")):
        paths = [folder / ".env" for each in (file.path, ".env") for folder in pathlib.Path(each).absolute().parents]
    elif isinstance(path := file.value_of(given[0]), str | pathlib.Path) and os.path.isfile(path):
        paths = [pathlib.Path(path)]
    else:
        return [ANYTHING]
    return re.findall(r"(?m)^\s*(?:export\s+)?'?(\w+)'?\s*=", text_of(paths))
