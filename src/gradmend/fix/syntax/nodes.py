"""Small questions about single LibCST nodes."""

from collections.abc import Iterator
from typing import TypeVar

import libcst as cst

Node = TypeVar("Node", bound=cst.CSTNode)


def find(root: cst.CSTNode, kind: type[Node] | tuple[type[Node], ...]) -> Iterator[Node]:
    """The nodes of `kind` at or below `root`, in source order, outer ones first."""
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, kind):
            yield node
        pending.extend(reversed(node.children))


def last_name(node: cst.CSTNode) -> str:
    """`c` for `c` and for `a.b.c`."""
    if isinstance(node, cst.Attribute):
        return node.attr.value
    return node.value if isinstance(node, cst.Name) else ""


def callee(node: cst.CSTNode | None) -> str:
    """The last name of what `node` calls; empty if it is no call."""
    return last_name(node.func) if isinstance(node, cst.Call) else ""


def receiver(call: cst.Call) -> cst.BaseExpression | None:
    """`a.b` for `a.b.c()`."""
    return call.func.value if isinstance(call.func, cst.Attribute) else None


def positional(call: cst.Call) -> list[cst.BaseExpression]:
    return [arg.value for arg in call.args if arg.keyword is None and not arg.star]


def argument(call: cst.Call, position: int | None, *keywords: str) -> cst.BaseExpression | None:
    """The argument given at `position` or under one of `keywords`."""
    for arg in call.args:
        if arg.keyword is not None and arg.keyword.value in keywords:
            return arg.value
    given = positional(call)
    return given[position] if position is not None and position < len(given) else None


def items(node: cst.BaseExpression) -> list[cst.BaseExpression]:
    """The elements of a list or tuple display; anything else is its own one element."""
    return [element.value for element in node.elements] if isinstance(node, (cst.List, cst.Tuple)) else [node]


def only(statement: cst.CSTNode) -> cst.CSTNode:
    """The one small statement on a line, or else the statement itself."""
    if isinstance(statement, cst.SimpleStatementLine) and len(statement.body) == 1:
        return statement.body[0]
    return statement


def is_literal(node: cst.CSTNode) -> bool:
    """Whether `node` is made of numbers alone."""
    return next(find(node, cst.Name), None) is None


def number(node: cst.CSTNode | None) -> float | None:
    """The value of a plain number, with its sign."""
    if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Minus):
        return None if (value := number(node.expression)) is None else -value
    return node.evaluated_value if isinstance(node, (cst.Integer, cst.Float)) else None


def with_argument(call: cst.Call, name: str, value: cst.BaseExpression) -> cst.Call:
    """`call` with one more keyword argument."""
    tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
    return call.with_changes(args=[*call.args, cst.Arg(value, cst.Name(name), tight)])


def without_argument(call: cst.Call, name: str) -> cst.Call:
    kept = [arg for arg in call.args if arg.keyword is None or arg.keyword.value != name]
    if kept:
        kept[-1] = kept[-1].with_changes(comma=call.args[-1].comma)
    return call.with_changes(args=kept)


def parameters(function: cst.FunctionDef | cst.Lambda) -> list[str]:
    """The positional parameters, without `self`."""
    names = [param.name.value for param in (*function.params.posonly_params, *function.params.params)]
    return names[1:] if names[:1] in (["self"], ["cls"]) else names
