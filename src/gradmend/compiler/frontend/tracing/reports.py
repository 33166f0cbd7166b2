"""Prints, warnings and log messages. Their text is made when the op runs."""

from __future__ import annotations

import ast
import operator
import warnings
from collections.abc import Callable
from typing import Any

from gradmend.compiler.errors import Site
from gradmend.compiler.frontend import origins
from gradmend.compiler.frontend.library.values import called
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.operands import parted
from gradmend.compiler.ir.ops.calls import Arrays, Pullback, Routine, no_gradient
from gradmend.compiler.journal import journal

# From the values of the expressions that a message is made of, to the message.
Text = Callable[[list[Any]], Any]
METHODS = {*origins.LOG_LEVELS, "warn"}
CONVERSIONS: dict[int, Callable[[Any], Any]] = {-1: lambda x: x, ord("s"): str, ord("r"): repr, ord("a"): ascii}


class Report(Routine):
    is_ordered = True

    def __init__(self, function: Any, arguments: Callable[[Arrays], Any], site: Site | None) -> None:
        super().__init__(origins.name_of(function))
        self.function, self.arguments, self.site = function, arguments, site
        self._warned: dict[Any, Any] = {}

    def __call__(self, operands: Arrays) -> tuple[Arrays, Pullback]:
        args, kwargs = self.arguments(operands)
        if self.function is warnings.warn and self.site is not None:
            self._warn(self.site, *args, **kwargs)
        elif self.function is not print or journal().is_new_report():
            self.function(*args, **kwargs)
        return [], no_gradient

    def _warn(self, site: Site, message: Any, category: Any = None, stacklevel: int = 1) -> None:
        warnings.warn_explicit(message, category or UserWarning, *site, registry=self._warned)


def _is_text(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return _is_text(node.left) or (isinstance(node.op, ast.Add) and _is_text(node.right))
    if isinstance(node, ast.Call):
        is_format = isinstance(node.func, ast.Attribute) and node.func.attr == "format" and _is_text(node.func.value)
        return is_format or (isinstance(node.func, ast.Name) and node.func.id in ("str", "repr"))
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def _text(node: ast.expr, evaluate: Callable[[ast.expr], Any], values: list[Any]) -> Text:
    """Evaluates now what the text is made of, and leaves the formatting for later."""

    def of(nodes: list[Any]) -> Text:
        parts = [_text(each, evaluate, values) for each in nodes]
        return lambda given: [part(given) for part in parts]

    if isinstance(node, ast.JoinedStr):
        pieces = of(node.values)
        return lambda given: "".join(pieces(given))
    if isinstance(node, ast.FormattedValue):
        shown, convert = of([node.value, node.format_spec or ast.Constant("")]), CONVERSIONS[node.conversion]
        return lambda given: format(convert(shown(given)[0]), shown(given)[1])
    if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Mod)) and _is_text(node):
        sides, apply = of([node.left, node.right]), operator.add if isinstance(node.op, ast.Add) else operator.mod
        return lambda given: apply(*sides(given))
    if isinstance(node, ast.Call) and _is_text(node) and not node.keywords:
        method = isinstance(node.func, ast.Attribute)
        parts = of([node.func.value if isinstance(node.func, ast.Attribute) else node.func, *node.args])
        return lambda given: (str.format if method else operator.call)(*parts(given))
    values.append(evaluate(node))
    return operator.itemgetter(len(values) - 1)


def report(function: Any, node: ast.Call, evaluate: Callable[[ast.expr], Any]) -> None:
    b, values = builder(), list[Any]()
    starred = [isinstance(each, ast.Starred) for each in node.args]
    args = [_text(each.value if isinstance(each, ast.Starred) else each, evaluate, values) for each in node.args]
    named = [(each.arg, _text(each.value, evaluate, values)) for each in node.keywords]
    operands, filled = parted(values)

    def arguments(arrays: Arrays) -> tuple[list[Any], dict[str, Any]]:
        given = filled(arrays)
        spread = [x for arg, star in zip(args, starred, strict=True) for x in (arg(given) if star else [arg(given)])]
        pairs = (pair for name, text in named for pair in ([(name, text(given))] if name else text(given).items()))
        return spread, dict(pairs)

    routine = Report(function, arguments, b.site)
    if b.can_report:
        called(routine, operands)
    elif len(b.regions) == 1 and not operands:
        # As in any staged function, it is shown once.
        b.effects.defer(lambda: routine([]))
