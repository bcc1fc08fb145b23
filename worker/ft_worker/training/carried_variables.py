"""Finds the variables that a loop of `Run`'s carries from one iteration to the next, and that a resume would reset.

It reads the script's source, since a frame's variables cannot be looked at without keeping their values alive. A
variable is *carried* if the loop's body reads it before assigning to it. Most of those only feed a log, so one is
named only if it leads to a condition, to a call whose result is used, or to a learning rate.
"""

import ast
import builtins
import functools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import TypeGuard

from ft_worker.protocol import user_code
from ft_worker.protocol.client import notice

_LOOPS = {"epochs", "steps", "batches"}
_NOT_RESET = {"step", "batch", "time", "monotonic", "perf_counter", "now"}  # such as `run.step` and `time.time()`
_ENDS_ACCUMULATION = re.compile(r"zero_grad\(|(opt\w*|scaler)\.step\(")
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

_checked: set[tuple[str, int]] = set()


def check() -> None:
    """Call it from inside the loop's generator. It looks once for each place in the script."""
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if (file := frame.f_code.co_filename, line) not in _checked and user_code.is_user_file(file):
            _checked.add((file, line))
            if names := carried_at("".join(linecache.getlines(file)), line):
                notice(
                    f"a resume is not exact if the training depends on {', '.join(f'`{each}`' for each in names)}, "
                    f"which the loop at {os.path.basename(file)}:{line} carries from one iteration to the next. "
                    "Run does not save variables: keep such a value in a dict, and add that to Run's state."
                )


def carried_at(source: str, line: int) -> list[str]:
    """Return the names for the loop that begins in this line, and for those of `Run`'s loops that are around it."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # it has been edited since
        return []
    loops = [each for each in ast.walk(tree) if isinstance(each, ast.For) and _is_runs_loop_around(each, line)]
    if not loops:
        return []
    carried = {name for each in loops for name in _carried_by(each)}
    return sorted(carried & _influential(loops[0]) - _set_anew(tree, loops[0]))


@functools.cache
def keeps_batches(file: str, line: int) -> bool:
    """Whether a generator function that takes a batch in this line may have some of it left after a `yield`."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return False
    statements = (each for each in ast.walk(tree) if isinstance(each, ast.stmt))
    around = [each for each in statements if each.lineno <= line <= (each.end_lineno or 0)]  # from the outside in
    turns = [each for each in around if isinstance(each, ast.For | ast.While | ast.FunctionDef) and _yields(each)]
    if not turns or not isinstance(fetch := around[-1], ast.For | ast.Assign):
        return False
    inside = [each for part in turns[-1].body for each in ast.walk(part)]
    if any(isinstance(each, ast.For | ast.While | ast.YieldFrom) and _yields(each) for each in inside):
        return True  # it yields more than once for this batch
    batches = _names(fetch.target) if isinstance(fetch, ast.For) else _names(*fetch.targets)
    for node in inside * 2:
        match node:
            case ast.Assign(targets, value) if batches & _names(value):
                batches |= _names(*(each for each in targets if isinstance(each, ast.Name | ast.Tuple)))
            case ast.Call(ast.Attribute(ast.Name(name), "append" | "appendleft" | "extend" | "put"), arguments):
                batches |= {name} if batches & _names(*arguments) else set()
    uses = _in_order(
        [fetch.target, *fetch.body] if fetch is turns[-1] and isinstance(fetch, ast.For) else turns[-1].body
    )
    return any(name in batches and not is_store for name, is_store in dict(reversed(list(uses))).items())


def _yields(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(node))


def _is_runs_loop_around(loop: ast.For, line: int) -> bool:
    if loop.lineno <= line < loop.body[0].lineno:
        return True
    return loop.lineno <= line <= (loop.end_lineno or 0) and not _LOOPS.isdisjoint(_called_methods(loop.iter))


def _carried_by(loop: ast.For) -> set[str]:
    uses = list(_in_order([loop.target, *loop.body]))
    is_first_a_store = dict(reversed(uses))
    return {name for name, is_store in uses if is_store and not is_first_a_store[name]}


def _in_order(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, bool]]:
    """Yield each use of a variable as Python comes to it, and whether it is an assignment."""
    for node in nodes:
        match node:
            case ast.Name(name, context):
                yield name, not isinstance(context, ast.Load)
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name(owner)))) if name == owner:
                yield from _in_order([node.value])  # such as `model = model.train()`
            case ast.Assign(targets, value):
                yield from _in_order([value, *targets])
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
                yield from _in_order([value, target])
            case ast.AugAssign(target, _, value):
                yield from ((name, False) for name in _names(target))
                yield from _in_order([value, target])
            case _ if isinstance(node, _COMPREHENSIONS):
                yield from ((name, False) for name in _names(node) - _names(*(each.target for each in node.generators)))
            case _ if not isinstance(node, ast.FunctionDef | ast.Lambda | ast.ClassDef):
                yield from _in_order(ast.iter_child_nodes(node))


def _influential(loop: ast.For) -> set[str]:
    found, assignments = set[str](), list[tuple[set[str], set[str]]]()
    for node in ast.walk(loop):
        match node:
            case ast.If(_, body) if any(_ENDS_ACCUMULATION.search(ast.unparse(each)) for each in body):
                pass  # its count of batches is the same at each boundary
            case ast.If(test) | ast.While(test):
                found |= _names(test)
            case ast.Assign([ast.Subscript(_, ast.Constant("lr"))], value):
                found |= _names(value)
            case ast.Call(ast.Attribute(loss, "backward" | "step"), arguments):
                found |= _names(loss, *arguments)
            case ast.Assign(targets, value):
                assignments.append((_names(*targets), _names(value)))
                for call in (each for each in ast.walk(value) if isinstance(each, ast.Call)):
                    found |= set() if _is_builtin(call) else _names(*call.args, *call.keywords)
    for _ in assignments:
        found = found.union(*(sources for targets, sources in assignments if targets & found))
    return found


def _set_anew(tree: ast.Module, loop: ast.For) -> set[str]:
    """Return the variables that the script takes from `Run`, from a clock, or from a dict that the loop writes to."""
    written = set[str]()
    for node in ast.walk(loop):
        match node:
            case ast.Subscript(owner, _, ast.Store()) | ast.Call(ast.Attribute(owner, "update")):
                written.add(ast.unparse(owner))
    found, copies = set[str](), list[tuple[set[str], str]]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            targets = _names(*(each for each in node.targets if isinstance(each, ast.Name | ast.Tuple)))
            match node.value.args[0] if _is_builtin(node.value) and node.value.args else node.value:
                case ast.Name(name):
                    copies.append((targets, name))
                case ast.Attribute(_, name) | ast.Call(ast.Attribute(_, name), []) if name in _NOT_RESET:
                    found |= targets
                case value if node.lineno < loop.lineno and not written.isdisjoint(map(ast.unparse, _read_from(value))):
                    found |= targets
    return found.union(*(targets for targets, name in copies if name in found))


def _read_from(value: ast.expr) -> Iterator[ast.expr]:
    for node in ast.walk(value):
        match node:
            case ast.Subscript(owner) | ast.Call(ast.Attribute(owner, "get")):
                yield owner


def _names(*nodes: ast.AST) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _called_methods(node: ast.AST) -> set[str]:
    calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return {each.attr for each in calls if isinstance(each, ast.Attribute)}


def _is_builtin(node: ast.expr) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and hasattr(builtins, node.func.id)
