"""A function's syntax tree, and what its text says about names and control."""

import ast
from collections.abc import Iterator
from typing import Any, TypeVar

from gradmend.compiler.frontend.source import Definition
from gradmend.compiler.frontend.tracing import patterns

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
T = TypeVar("T")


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


def shared_updates(node: Definition) -> frozenset[ast.AugAssign]:
    """Each `name += ...` and its like whose object another name, a list or an array may hold too."""
    found: set[ast.AugAssign] = set()

    def follow(block: list[Any], shared: set[str]) -> set[str]:
        for each in block:
            if isinstance(each, ast.AugAssign) and getattr(each.target, "id", None) in shared:
                found.add(each)
            elif isinstance(each, ast.Assign):
                names, held = set(bound_names(each.targets)), _held_by(each.value)
                is_fresh = held is None and len(each.targets) == 1
                # Writing to an array's element copies the value.
                is_kept = not all(isinstance(target, ast.Subscript) for target in each.targets)
                shared = shared - names if is_fresh else shared | names | ((held or set()) if is_kept else set())
            elif isinstance(each, ast.Expr) and getattr(getattr(each.value, "func", None), "attr", "") == "append":
                shared = shared | (_held_by(ast.Tuple(getattr(each.value, "args", []))) or set())
            elif isinstance(each, (ast.For, ast.While)):
                items = set(bound_names([each.target])) if isinstance(each, ast.For) else set()
                for _ in range(2):
                    shared = shared | follow(each.body, shared | items)
                shared = follow(each.orelse, shared)
            elif isinstance(each, ast.If):
                shared = follow(each.body, shared) | follow(each.orelse, shared)
            elif not isinstance(each, (*_SCOPES, ast.expr)):
                shared = shared | follow(list(ast.iter_child_nodes(each)), shared)
        return shared

    follow(body_of(node), set(parameters_of(node)))
    return frozenset(found)


def _held_by(value: ast.expr) -> set[str] | None:
    """The variables whose own object `value` may be or contain. None if it is sure to be a new one."""
    if isinstance(value, (ast.Name, ast.Subscript, ast.Attribute)):
        return {value.id} if isinstance(value, ast.Name) else set()
    is_choice = isinstance(value, ast.Call) and getattr(value.func, "id", "") in ("min", "max")
    if not is_choice and not isinstance(value, (ast.Tuple, ast.List, ast.IfExp, ast.BoolOp)):
        return None
    parts = [
        _held_by(part) for part in getattr(value, "args", ast.iter_child_nodes(value)) if isinstance(part, ast.expr)
    ]
    return None if all(part is None for part in parts) else set().union(*filter(None, parts))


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
