"""Finds hand-written bisections in a syntax tree, and has each midpoint pass through the library's `bracketing`.

Such a loop moves its ends by comparisons alone, so the derivative of its arithmetic is zero, and not the root's.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

# The name of the functions that are added.
RESIDUAL = "<residual>"
# From the name of a function of `bracketing` to an expression that gives that function.
Reference = Callable[[str], ast.expr]
Tree = TypeVar("Tree", bound=ast.AST)

_PLACES = (ast.Name, ast.Attribute, ast.Subscript)
_SIGNS = {"sign", "signbit", "bool", "float"}
_EXITS = (ast.Return, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom)


@dataclass
class _Move:
    """A conditional assignment of the variable `point` to `end`."""

    end: ast.expr
    point: str
    test: ast.expr
    # The place in the loop's body of the statement that it is in.
    place: int


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def _read(*nodes: ast.AST) -> set[str]:
    updated = {ast.unparse(node.target) for node in _walk(nodes) if isinstance(node, ast.AugAssign)}
    loads = (node for node in _walk(nodes) if isinstance(node, _PLACES) and isinstance(node.ctx, ast.Load))
    return updated | set(map(ast.unparse, loads))


def _assigned(*nodes: ast.AST) -> set[str]:
    return {node.id for node in _walk(nodes) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _changed(statement: ast.stmt) -> set[str]:
    """The variables that it binds, and those whose objects it may change."""
    names = _assigned(statement)
    for node in ast.walk(statement):
        is_store = isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store)
        if is_store or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
            base = node.value  # type: ignore[attr-defined]
            while isinstance(base, (ast.Attribute, ast.Subscript, ast.Call)):
                base = base.func if isinstance(base, ast.Call) else base.value
            names |= {base.id} if isinstance(base, ast.Name) else set()
    return names


def _called_name(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def _choices(target: ast.expr, value: ast.expr, test: ast.expr | None) -> Iterator[tuple[ast.expr, str, ast.expr]]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for pair in zip(target.elts, value.elts, strict=False):
            yield from _choices(*pair, test)
    elif isinstance(value, ast.IfExp):
        for arm in (value.body, value.orelse):
            yield from _choices(target, arm, value.test)
    elif isinstance(value, ast.Call) and _called_name(value) == "where" and len(value.args) == 3:
        for arm in value.args[1:]:
            yield from _choices(target, arm, value.args[0])
    elif isinstance(target, ast.Subscript) and isinstance(value, ast.Subscript):
        if ast.dump(target.slice) == ast.dump(value.slice):
            yield from _choices(target.value, value.value, target.slice)
    elif isinstance(value, ast.Name) and test and isinstance(target, _PLACES) and ast.unparse(target) != value.id:
        yield target, value.id, test


def _moves(statement: ast.stmt, place: int, test: ast.expr | None = None) -> Iterator[_Move]:
    if isinstance(statement, ast.Assign):
        for target in statement.targets:
            yield from (_Move(*each, place) for each in _choices(target, statement.value, test))
    elif isinstance(statement, ast.If):
        is_equality = isinstance(statement.test, ast.Compare) and isinstance(statement.test.ops[0], ast.Eq)
        for inner in (*statement.body, *statement.orelse):
            yield from _moves(inner, place, test if is_equality and test else statement.test)


def _sources(body: list[ast.stmt], name: str, depth: int = 2) -> set[str]:
    """What the loop computes `name` from by arithmetic, directly or through one other variable."""
    found: set[str] = set()
    for node in _walk(body):
        if isinstance(node, ast.Assign) and name in _assigned(*node.targets) and not isinstance(node.value, ast.Name):
            if isinstance(node.value, ast.Tuple) and isinstance(node.targets[0], ast.Tuple):
                pairs = zip(node.targets[0].elts, node.value.elts, strict=False)
                found |= _read(*(part for target, part in pairs if name in _assigned(target) and _is_formula(part)))
            elif _is_formula(node.value):
                found |= _read(node.value)
    return found.union(*(_sources(body, each, depth - 1) for each in found - {name} if depth > 1))


def _is_formula(node: ast.expr) -> bool:
    return not isinstance(node, _PLACES) and not any(isinstance(each, ast.FloorDiv) for each in ast.walk(node))


def _halved(body: list[ast.stmt]) -> set[str]:
    found = set()
    for node in body:
        if isinstance(node, (ast.Assign, ast.AugAssign)):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            forms = ("{0} /= 2", "{0} *= 0.5", "{0} = {0} / 2", "{0} = {0} * 0.5", "{0} = 0.5 * {0}")
            found |= {name} if ast.unparse(node).replace("2.0", "2") in [form.format(name) for form in forms] else set()
    return found


@dataclass
class _Residual:
    """Finds the function whose sign a test asks for."""

    # The statements between the midpoint and the test.
    before: list[ast.stmt]
    point: str
    # All that the loop assigns.
    carried: set[str]
    moving: set[str] = field(init=False)

    def __post_init__(self) -> None:
        self.moving = {self.point}
        for statement in self.before:
            self.moving |= _changed(statement) if _read(statement) & self.moving else set()

    def _moves(self, node: ast.expr) -> bool:
        return bool(_read(node) & self.moving)

    def _spelt_out(self, node: ast.expr) -> ast.expr:
        """The expression that a variable was given, if nothing in that has changed since."""
        if isinstance(node, ast.Name):
            for place, statement in reversed(list(enumerate(self.before))):
                if node.id in _changed(statement):
                    is_plain = isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)
                    is_fresh = not any(_changed(later) & _read(statement) for later in self.before[place:])
                    return self._spelt_out(statement.value) if is_plain and is_fresh else node  # type: ignore[attr-defined]
        return node

    def of_test(self, test: ast.expr) -> ast.expr | None:
        test = self._spelt_out(test)
        if isinstance(test, ast.UnaryOp):
            return self.of_test(test.operand)
        if _called_name(test) in _SIGNS:
            return self.of_test(inner := test.args[0]) or self._factor(inner)  # type: ignore[attr-defined]
        if not isinstance(test, ast.Compare) or len(test.ops) != 1:
            return None
        moving, other = sorted((test.left, test.comparators[0]), key=self._moves, reverse=True)
        if isinstance(test.ops[0], (ast.Eq, ast.NotEq, ast.Is, ast.IsNot)):
            return None if self._moves(other) else self.of_test(moving)
        if isinstance(other, ast.Constant) and other.value == 0:
            return self._factor(moving)
        return ast.BinOp(moving, ast.Sub(), other)

    def _factor(self, node: ast.expr) -> ast.expr:
        """Without the factors that only carry the sign at an end."""
        spelt = self._spelt_out(node)
        if _called_name(spelt) in _SIGNS:
            return self._factor(spelt.args[0])  # type: ignore[attr-defined]
        if isinstance(spelt, ast.BinOp) and isinstance(spelt.op, ast.Mult):
            factors = [each for each in (spelt.left, spelt.right) if self._moves(each)]
            return self._factor(factors[0]) if len(factors) == 1 else node
        return node

    def body_for(self, test: ast.expr) -> list[ast.stmt] | None:
        result = self.of_test(test)
        if result is None or not self._moves(result):
            return None
        needed, kept = _read(result), list[ast.stmt]()
        for statement in reversed(self.before):
            if _changed(statement) & needed:
                kept.insert(0, statement)
                needed |= _read(statement)
        fresh = {self.point}
        for statement in kept:
            # A compound statement may bind a variable before it reads it.
            inner = set() if isinstance(statement, (ast.Assign, ast.AugAssign)) else _bound_within(statement)
            if (_read(statement) | (_changed(statement) - _assigned(statement))) & self.carried - fresh - inner:
                return None
            fresh |= _assigned(statement)
        if _read(result) & self.carried - fresh or any(isinstance(node, _EXITS) for node in _walk(kept)):
            return None
        return copy.deepcopy([*kept, ast.Return(result)])


def _bound_within(statement: ast.stmt) -> set[str]:
    """The variables that it assigns, but never from their own earlier value."""
    updates = (node for node in ast.walk(statement) if isinstance(node, (ast.Assign, ast.AugAssign)))
    return _assigned(statement) - {name for node in updates for name in _assigned(node) & _read(node)}


def _statements(text: str, at: ast.AST, reference: Reference, **parts: ast.expr) -> list[ast.stmt]:
    """`text`, with the names in `parts` replaced, and those of `bracketing` written as `call_name`."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            if node.id not in parts:
                return reference(node.id.removeprefix("call_"))
            part = copy.deepcopy(parts[node.id])
            if isinstance(part, _PLACES):
                part.ctx = node.ctx
            return part

    tree = ast.parse(text)
    for node in ast.walk(tree):
        ast.copy_location(node, at)
    return [ast.fix_missing_locations(Filler().visit(statement)) for statement in tree.body]


def _refused(ends: Iterable[ast.expr], at: ast.AST, reference: Reference) -> list[ast.stmt]:
    return [line for end in ends for line in _statements("end = call_unidentified(end)", at, reference, end=end)]


def _mended(loop: ast.For | ast.While, reference: Reference) -> list[ast.stmt]:
    body = loop.body
    moves = [move for place, statement in enumerate(body) for move in _moves(statement, place)]
    moves = [move for move in moves if ast.unparse(move.end) in _sources(body, move.point)]
    ends = {ast.unparse(move.end): move.end for move in moves}
    points = {move.point for move in moves}
    is_bracket = len(ends) == 2 and all(ends.keys() <= _sources(body, point) for point in points)
    others = _sources(body, min(points), 1) - ends.keys() if len(ends) == len(points) == 1 else set()
    steps = list(others) if len(others) == 1 and others <= _halved(body) else []
    if not (is_bracket or steps):
        return [loop]
    point, last = min(points), moves[0].place
    first = max((place + 1 for place in range(last) if point in _assigned(body[place])), default=0)
    carried = set().union(ends, *map(_changed, body), _assigned(loop.target) if isinstance(loop, ast.For) else ())
    residual = _Residual(body[first:last], point, carried).body_for(moves[0].test) if len(points) == 1 else None
    if residual is None:
        body += _refused(ends.values(), loop, reference)
        return [loop]
    definition = ast.parse(f"def residual({point}): pass").body[0]
    assert isinstance(definition, ast.FunctionDef)
    for node in ast.walk(definition):
        ast.copy_location(node, body[first])
    definition.name, definition.body = RESIDUAL, residual
    low, *high = ends.values()
    parts = {"start": ast.Name(f"<bracket {loop.lineno}>"), "point": ast.Name(point), "residual": ast.Name(RESIDUAL)}
    given = {**parts, "low": low, "other": high[0] if high else ast.Name(steps[0])}
    text = f"point = call_midpoint(residual, point, start, low, other, {not high})"
    body[first:first] = [ast.fix_missing_locations(definition), *_statements(text, body[first], reference, **given)]
    return [*_statements("start = call_opening(low, other)", loop, reference, **given), loop]


class _Mender(ast.NodeTransformer):
    def __init__(self, reference: Reference) -> None:
        self.reference = reference

    def visit_For(self, node: ast.For | ast.While) -> list[ast.stmt]:
        self.generic_visit(node)
        return _mended(node, self.reference)

    visit_While = visit_For

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """A bisection by recursion passes the midpoint on in the place of one end, or of the other."""
        # A nested function is met again when it is called from outside.
        if vars(node).setdefault("mender", self) is not self:
            return node
        self.generic_visit(node)
        names = [each.arg for each in node.args.args]
        calls = [each for each in ast.walk(node) if isinstance(each, ast.Call) and _called_name(each) == node.name]
        passed = {
            (name, arg.id)
            for call in calls
            for name, arg in zip(names[isinstance(call.func, ast.Attribute) :], call.args, strict=False)
            if isinstance(arg, ast.Name) and arg.id not in names and name in _sources(node.body, arg.id, 1)
        }
        # One that takes both halves, as a quadrature does, combines their results.
        returned = [each.value for each in ast.walk(node) if isinstance(each, ast.Return)]
        returned += [arm for each in returned if isinstance(each, ast.IfExp) for arm in (each.body, each.orelse)]
        if len(passed) == 2 and len({point for _, point in passed}) == 1 and all(call in returned for call in calls):
            start = int(ast.get_docstring(node) is not None)
            node.body[start:start] = _refused([ast.Name(name) for name, _ in sorted(passed)], node, self.reference)
        return node


def with_bisections_mended(tree: Tree, reference: Reference) -> Tree:
    """Changes `tree` in place."""
    _Mender(reference).visit(tree)
    return tree
