"""Rewrites a `match` statement as the `if` statements that it stands for."""

import ast
from typing import Any

from gradmend.compiler.errors import Unsupported

SUBJECT = ".subject"


def _test(pattern: ast.pattern, subject: ast.expr, bindings: list[tuple[str, ast.expr]]) -> ast.expr:
    """The condition. The names that the pattern binds are added to `bindings`."""
    if isinstance(pattern, ast.MatchValue):
        return ast.Compare(subject, [ast.Eq()], [pattern.value])
    if isinstance(pattern, ast.MatchSingleton):
        return ast.Compare(subject, [ast.Is()], [ast.Constant(pattern.value)])
    if isinstance(pattern, ast.MatchAs):
        bindings += [(pattern.name, subject)] if pattern.name else []
        return ast.Constant(True) if pattern.pattern is None else _test(pattern.pattern, subject, bindings)
    if isinstance(pattern, ast.MatchOr):
        own: list[tuple[str, ast.expr]] = []
        options = [_test(each, subject, own) for each in pattern.patterns]
        if not own:
            return ast.BoolOp(ast.Or(), options)
    elif isinstance(pattern, ast.MatchSequence) and isinstance(subject, ast.Tuple):
        if len(pattern.patterns) == len(subject.elts) > 0:
            parts = zip(pattern.patterns, subject.elts, strict=True)
            return ast.BoolOp(ast.And(), [_test(each, part, bindings) for each, part in parts])
    elif isinstance(pattern, ast.MatchClass) and not pattern.patterns and not pattern.kwd_patterns:
        return ast.Call(_constant(isinstance), [subject, pattern.cls], [])
    raise Unsupported("this `case` pattern is not compiled")


def _constant(value: Any) -> ast.Constant:
    return ast.Constant(value)


def _held(node: ast.Match) -> tuple[ast.expr, ast.expr]:
    """Where the subject is kept, as a target and as a value. The parts of a tuple are kept apart."""
    name = f"{SUBJECT} {node.lineno}"
    if not isinstance(node.subject, ast.Tuple) or any(isinstance(each, ast.Starred) for each in node.subject.elts):
        return ast.Name(name, ast.Store()), ast.Name(name, ast.Load())
    names = [f"{name} {place}" for place in range(len(node.subject.elts))]
    target, value = (ast.Tuple([ast.Name(each, use) for each in names], use) for use in (ast.Store(), ast.Load()))
    return target, value


def hidden_names(node: ast.Match) -> list[str]:
    return [each.id for each in ast.walk(_held(node)[0]) if isinstance(each, ast.Name)]


def as_ifs(node: ast.Match) -> list[ast.stmt]:
    target, subject = _held(node)
    rest: list[ast.stmt] = []
    for case in reversed(node.cases):
        bindings: list[tuple[str, ast.expr]] = []
        terms = [_test(case.pattern, subject, bindings)]
        for name, value in bindings:
            # A tuple of one item is true, whatever the item.
            terms.append(ast.Tuple([ast.NamedExpr(ast.Name(name, ast.Store()), value)], ast.Load()))
        test = ast.BoolOp(ast.And(), [*terms, *filter(None, [case.guard])])
        rest = [ast.copy_location(ast.If(test, case.body, rest), case.pattern)]
    kept = ast.copy_location(ast.Assign([target], node.subject), node)
    return [ast.fix_missing_locations(statement) for statement in (kept, *rest)]
