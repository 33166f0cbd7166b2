"""A function's syntax tree, and what its text says about names and control."""

import ast
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, TypeVar

from gradmend.compiler.errors import Site, Unsupported
from gradmend.compiler.frontend.source import is_compiled_from, nested_code
from gradmend.compiler.frontend.tracing import patterns

Definition = ast.FunctionDef | ast.Lambda
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
T = TypeVar("T")


@lru_cache(maxsize=64)
def _parsed(source: str, filename: str) -> tuple[list[CodeType], list[Definition]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, filename)
            code = compile(source, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return [], []
    return list(nested_code(code)), [node for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.Lambda))]


def _is_source_of(node: Definition, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        return (
            node.name == code.co_name
            and min([node.lineno, *(each.lineno for each in node.decorator_list)]) == code.co_firstlineno
        )
    if code.co_name != "<lambda>" or node.lineno != code.co_firstlineno:
        return False
    # Lambdas on one line differ in where their instructions come from.
    body = node.body
    spans = [(a, c, b, d) for a, b, c, d in code.co_positions() if None not in (a, b, c, d) and (c, d) != (0, 0)]
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    return all(start <= span[:2] and span[2:] <= end for span in spans) and any(span[2:] == end for span in spans)


@lru_cache(maxsize=1024)
def _definition(code: CodeType, filename: str, place: int) -> Definition | None:
    for _ in range(2):
        codes, nodes = _parsed("".join(linecache.getlines(filename)), filename)
        if any(is_compiled_from(code, each) for each in codes):
            found = [node for node in nodes if _is_source_of(node, code)]
            return found[0] if len(found) == 1 else None
        linecache.checkcache(filename)
    return None


def definition_of(code: CodeType) -> Definition:
    """The text that `code` was compiled from, never one that has been edited since."""
    # Code objects compare equal whatever their file, and lambdas whatever their column.
    node = _definition(code, code.co_filename, hash(code.co_linetable))
    if node is None:
        raise Unsupported(f"there is no source text for `{code.co_name}`", Site(code.co_filename, code.co_firstlineno))
    return node


def kept_on(node: ast.AST, name: str, compute: Any) -> Any:
    """`compute(node)`, worked out once."""
    notes = node.__dict__.setdefault("_gradmend", {})
    if name not in notes:
        notes[name] = compute(node)
    return notes[name]


def in_scope(nodes: list[Any], enter_loops: bool = True) -> Iterator[ast.AST]:
    """Every node under `nodes` that runs in the same frame."""
    for node in nodes:
        yield node
        if isinstance(node, COMPREHENSIONS):
            yield from (each.target for each in ast.walk(node) if isinstance(each, ast.NamedExpr))
        elif isinstance(node, (ast.For, ast.While)) and not enter_loops:
            yield from in_scope(node.orelse, enter_loops)
        elif not isinstance(node, _SCOPES):
            yield from in_scope(list(ast.iter_child_nodes(node)), enter_loops)


def bound_names(nodes: list[Any]) -> list[str]:
    """Each name as many times as it is bound."""
    names = []
    for node in in_scope(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.ExceptHandler, ast.MatchAs)) and node.name:
            names.append(node.name)
        elif isinstance(node, ast.Match):
            names += patterns.hidden_names(node)
        elif isinstance(node, ast.alias):
            names.append((node.asname or node.name).partition(".")[0])
    return names


def body_of(node: Definition) -> list[ast.stmt]:
    """The statements, which end in a `return`."""
    if isinstance(node, ast.Lambda):
        return [ast.copy_location(ast.Return(node.body), node.body)]
    return [*node.body, ast.copy_location(ast.Return(None), node.body[-1])]


def parameters_of(node: Definition) -> list[str]:
    args = node.args
    return [each.arg for each in (*args.posonlyargs, *args.args, *args.kwonlyargs, args.vararg, args.kwarg) if each]


def own_names(node: Definition) -> frozenset[str]:
    body = body_of(node)
    shared = {name for each in in_scope(body) if isinstance(each, (ast.Global, ast.Nonlocal)) for name in each.names}
    return frozenset({*parameters_of(node), *bound_names(body)} - shared)


def shared_names(node: Definition) -> frozenset[str]:
    """The variables whose object another name may hold too."""
    copies = [
        each
        for each in in_scope(body_of(node))
        if isinstance(each, ast.Assign) and (len(each.targets) > 1 or isinstance(each.value, ast.Name))
    ]
    names = (name.id for each in copies for name in (*each.targets, each.value) if isinstance(name, ast.Name))
    return frozenset({*parameters_of(node), *names})


def is_generator(node: Definition) -> bool:
    return any(isinstance(each, (ast.Yield, ast.YieldFrom)) for each in in_scope(body_of(node)))


def loop_names(node: ast.For | ast.While) -> dict[str, bool]:
    """The names that a loop binds, and for each whether only `+=` and its like do."""
    parts = [node.target if isinstance(node, ast.For) else node.test, *node.body]
    names = bound_names(parts)
    updates = [
        each.target.id
        for each in in_scope(parts)
        if isinstance(each, ast.AugAssign) and isinstance(each.target, ast.Name)
    ]
    return {name: names.count(name) == updates.count(name) for name in names}


def can_stop(node: ast.For | ast.While) -> bool:
    breaks = any(isinstance(each, ast.Break) for each in in_scope(node.body, enter_loops=False))
    return breaks or any(isinstance(each, ast.Return) for each in in_scope(node.body))


def always_leaves(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return always_leaves(last.body) and always_leaves(last.orelse)
    return isinstance(last, (ast.Return, ast.Continue, ast.Break, ast.Raise))


def as_generator(node: Any) -> ast.FunctionDef:
    """A comprehension as a generator function of its first iterable."""
    item = ast.Tuple([node.key, node.value], ast.Load()) if isinstance(node, ast.DictComp) else node.elt
    body: list[ast.stmt] = [ast.Expr(ast.Yield(item))]
    for clause in reversed(node.generators):
        for condition in reversed(clause.ifs):
            body = [ast.If(condition, body, [])]
        source = ast.Name(".0", ast.Load()) if clause is node.generators[0] else clause.iter
        body = [ast.For(clause.target, source, body, [], None)]
    walrus = [each.target.id for each in ast.walk(node) if isinstance(each, ast.NamedExpr)]
    template = ast.parse("def comprehension(first): pass").body[0]
    assert isinstance(template, ast.FunctionDef)
    template.args.args[0].arg = ".0"
    template.body = [ast.Nonlocal(walrus), *body]
    return ast.fix_missing_locations(ast.copy_location(template, node))
