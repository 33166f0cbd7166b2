"""Reads the user's source: lines, syntax trees and `# gradmend: ignore` comments."""

import ast
import io
import linecache
import re
import tokenize
import warnings
from collections.abc import Iterator
from functools import lru_cache

from gradmend.diagnose.flow import Position

_IGNORE = re.compile(r"#\s*gradmend:\s*ignore\b")
_CONTEXT = 3
_NEAR = 8  # lines


def tree(file: str) -> ast.Module | None:
    return _parse("".join(linecache.getlines(file)))


@lru_cache(maxsize=64)
def _parse(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text) if text else None
    except (SyntaxError, ValueError, RecursionError):
        return None


def enclosing(position: Position) -> list[ast.AST]:
    """The syntax nodes around a position, from the module inwards. Without columns it ends at a statement."""
    node: ast.AST | None = tree(position.file)
    chain = []
    while node is not None:
        chain.append(node)
        node = next((child for child in _located_children(node) if _holds(child, position)), None)
    return chain


def _located_children(node: ast.AST) -> Iterator[ast.stmt | ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.stmt, ast.expr)):
            yield child
        else:
            yield from _located_children(child)


def _holds(node: ast.stmt | ast.expr, position: Position) -> bool:
    if position.column is None or position.end_column is None:
        return isinstance(node, ast.stmt) and node.lineno <= position.line <= (node.end_lineno or node.lineno)
    end = (position.end_line or position.line, position.end_column)
    return (node.lineno, node.col_offset) <= (position.line, position.column) and end <= (
        node.end_lineno or node.lineno,
        node.end_col_offset or 0,
    )


def header(node: ast.AST) -> list[ast.expr]:
    """The expressions of a statement, without those of the statements inside it."""
    return [child for child in _located_children(node) if isinstance(child, ast.expr)]


def span(node: ast.stmt | ast.expr, position: Position) -> Position:
    return position._replace(
        line=node.lineno, column=node.col_offset, end_line=node.end_lineno, end_column=node.end_col_offset
    )


def excerpt(position: Position) -> list[tuple[int, str]]:
    lines = linecache.getlines(position.file)
    numbers = range(max(position.line - _CONTEXT, 1), min(position.line + _CONTEXT, len(lines)) + 1)
    return [(number, lines[number - 1].rstrip("\r\n")) for number in numbers]


def is_ignored(position: Position) -> bool:
    """Whether the comment stands on a line of this expression, or at either end of its statement."""
    marked = _ignored_lines("".join(linecache.getlines(position.file)))
    if not marked:
        return False
    lines = set(range(position.line, (position.end_line or position.line) + 1))
    statement = next((node for node in reversed(enclosing(position)) if isinstance(node, ast.stmt)), None)
    if statement is not None and not hasattr(statement, "body"):
        lines |= {statement.lineno, statement.end_lineno or statement.lineno}
    return not marked.isdisjoint(lines)


@lru_cache(maxsize=64)
def _ignored_lines(text: str) -> frozenset[int]:
    if not _IGNORE.search(text):
        return frozenset()
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(text).readline))
    except (tokenize.TokenError, SyntaxError):
        return frozenset()
    return frozenset(t.start[0] for t in tokens if t.type == tokenize.COMMENT and _IGNORE.search(t.string))


def assigned_name(position: Position) -> str | None:
    """The name that the statement at `position` gives to the value made there."""
    match enclosing(position)[-3:]:
        case [*_, ast.Assign([ast.Name() | ast.Attribute() as target]), _] | [*_, ast.Assign([ast.Name() as target])]:
            return ast.unparse(target)
        case [ast.Assign([ast.Tuple(targets)]), ast.Tuple(items), ast.expr() as item] if len(targets) == len(items):
            return ast.unparse(targets[items.index(item)])
    return None


@lru_cache(maxsize=1024)
def argument(position: Position, number: int, index: int, count: int) -> str | None:
    """The text of item `index` of `count` in argument `number` of the call at `position`."""
    call = next(iter(enclosing(position)[-1:]), None)
    if not isinstance(call, ast.Call) or len(call.args) <= number:
        return None
    node = call.args[number]
    if isinstance(node, (ast.List, ast.Tuple)) and len(node.elts) == count:
        return ast.unparse(node.elts[index])
    return ast.unparse(node) if count == 1 else f"{ast.unparse(node)}[{index}]"


def definition(position: Position) -> Position:
    """The `def` line of the function whose code starts at `position`, which may be a decorator's line."""
    functions = (node for node in ast.walk(tree(position.file) or ast.Pass()) if isinstance(node, ast.FunctionDef))
    lines = (node.lineno for node in functions if any(mark.lineno == position.line for mark in node.decorator_list))
    return Position(position.file, next(lines, position.line), position.function)


def last_statement(start: Position) -> Position:
    """The last statement of the function whose code starts at `start`."""
    line = definition(start).line
    functions = (node for node in ast.walk(tree(start.file) or ast.Pass()) if isinstance(node, ast.FunctionDef))
    return next((span(node.body[-1], start) for node in functions if node.lineno == line), start)


@lru_cache(maxsize=1024)
def callee(position: Position) -> str:
    """The function that is called at `position`, as a reader would name it: `np.append`, `get_weights()`."""
    match enclosing(position)[-1:]:
        case [ast.Call(ast.Attribute(ast.Name(module), name), [_, *_])]:
            return f"{module}.{name}"
        case [ast.Call(ast.Attribute(_, name) | ast.Name(name))]:
            return f"{name}()"
    return ""


def function_at(definition: Position) -> ast.FunctionDef | None:
    """The function whose `def` is on that line."""
    functions = (node for node in ast.walk(tree(definition.file) or ast.Pass()) if isinstance(node, ast.FunctionDef))
    return next((node for node in functions if node.lineno == definition.line), None)


def between(start: Position, end: Position) -> list[ast.AST]:
    """The syntax from the statement at `start` to the one at `end`; if they are far apart, that of the first."""
    statements = [next((n for n in reversed(enclosing(at)) if isinstance(n, ast.stmt)), None) for at in (start, end)]
    first, last = statements
    if first is None:
        return []
    is_near = last is not None and end.file == start.file and 0 <= last.lineno - first.lineno <= _NEAR
    lines = range(first.lineno, ((last if is_near and last else first).end_lineno or 0) + 1)
    return [node for node in ast.walk(tree(start.file) or first) if getattr(node, "lineno", 0) in lines]
