"""Evaluates expressions."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from gradmend.compiler.errors import Site, Unsupported
from gradmend.compiler.frontend.tracing import (
    chains,
    comparisons,
    definitions,
    exits,
    objects,
    operators,
    subscripts,
    tables,
)
from gradmend.compiler.frontend.tracing.branches import Truth, choose
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.calls import call
from gradmend.compiler.frontend.tracing.choices import Callee
from gradmend.compiler.frontend.tracing.definitions import kept_on
from gradmend.compiler.frontend.tracing.frames import Frame
from gradmend.compiler.frontend.tracing.functions import Closure, assign_outside, outside
from gradmend.compiler.frontend.tracing.iteration import items_of, run_over, unpacked
from gradmend.compiler.frontend.tracing.list_methods import unzipped
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.objects import real
from gradmend.compiler.frontend.tracing.open_loop import Body
from gradmend.compiler.frontend.tracing.reports import CONVERSIONS
from gradmend.compiler.frontend.tracing.truth import both, negated, numpy_bool, or_else, truth_of
from gradmend.compiler.frontend.tracing.values import Maybe, OneOf, present, settled


def arrive(node: Any, frame: Frame) -> None:
    """Say where tracing is. Lines of gradmend's own are put down to the user's line that called them."""
    b = builder()
    b.node = node
    if frame.is_users and (b.site is None or b.site.line != node.lineno or b.site.file != frame.file):
        b.site = Site(frame.file, node.lineno)


def evaluate(node: ast.expr, frame: Frame) -> Any:
    rule = _RULES.get(type(node))
    if rule is None:
        raise Unsupported(f"{type(node).__name__} expressions are not compiled")
    return rule(node, frame)


def test(node: ast.expr, frame: Frame) -> Truth:
    """`node` as a condition."""
    if isinstance(node, ast.BoolOp):
        return _chain(node, node.values, frame)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return negated(test(node.operand, frame))
    value = evaluate(node, frame)
    arrive(node, frame)
    return truth_of(value)


def _chain(node: ast.BoolOp, terms: list[ast.expr], frame: Frame) -> Truth:
    first = test(terms[0], frame)
    if len(terms) == 1:
        return first
    arrive(terms[1], frame)
    return (both if isinstance(node.op, ast.And) else or_else)(first, lambda: _chain(node, terms[1:], frame))


def _boolean(node: ast.BoolOp, frame: Frame, start: int = 0) -> Any:
    first = evaluate(node.values[start], frame)
    if start + 1 == len(node.values):
        return first
    arrive(node.values[start + 1], frame)
    if isinstance(node.op, ast.And):
        return choose(truth_of(first), lambda: _boolean(node, frame, start + 1), lambda: first)
    found = first.value if isinstance(first, Maybe) else first
    return choose(truth_of(first), lambda: found, lambda: _boolean(node, frame, start + 1))


def _conditional(node: ast.IfExp, frame: Frame) -> Any:
    condition = test(node.test, frame)
    arrive(node, frame)
    return choose(condition, lambda: evaluate(node.body, frame), lambda: evaluate(node.orelse, frame))


def _compare(node: ast.Compare, frame: Frame) -> Any:
    results: list[Any] = []

    def link(left: Any, place: int) -> Any:
        right = evaluate(node.comparators[place], frame)
        arrive(node.comparators[place], frame)
        results.append(result := comparisons.compare(type(node.ops[place]), left, right))
        if place + 1 == len(node.ops):
            return truth_of(result) if place else result
        return both(truth_of(result), lambda: link(right, place + 1))

    outcome = link(evaluate(node.left, frame), 0)
    is_numpys = len(results) > 1 and not getattr(results[-1], "weak", type(results[-1]) is bool)
    return numpy_bool(outcome) if is_numpys else outcome


def mangled(name: str, frame: Frame) -> str:
    is_private = name.startswith("__") and not name.endswith("__") and frame.class_name
    return f"_{(frame.class_name or '').lstrip('_')}{name}" if is_private else name


def _name(node: ast.Name, frame: Frame) -> Any:
    owner = frame.owner_of(node.id)
    if owner is not None:
        return owner.read(node.id)
    return settled(outside(frame, mangled(node.id, frame)))


def _attribute(node: ast.Attribute, frame: Frame) -> Any:
    target = evaluate(node.value, frame)
    arrive(node, frame)
    if isinstance(target, chains.Chain) and node.attr in ("append", "extend"):
        return getattr(target, node.attr)
    return objects.get_attribute(target, mangled(node.attr, frame))


def _subscript(node: ast.Subscript, frame: Frame) -> Any:
    container, key = evaluate(node.value, frame), evaluate(node.slice, frame)
    arrive(node, frame)
    return subscripts.get_item(container, key)


def _slice(node: ast.Slice, frame: Frame) -> slice:
    return slice(*(part and present(evaluate(part, frame)) for part in (node.lower, node.upper, node.step)))


def _binary(node: ast.BinOp, frame: Frame) -> Any:
    left, right = evaluate(node.left, frame), evaluate(node.right, frame)
    arrive(node, frame)
    return operators.binary(operators.BINARY[type(node.op)], left, right)


def _unary(node: ast.UnaryOp, frame: Frame) -> Any:
    if isinstance(node.op, ast.Not):
        return test(node, frame)
    operand = evaluate(node.operand, frame)
    arrive(node, frame)
    return operators.unary(operators.UNARY[type(node.op)], operand)


def spread(nodes: list[ast.expr], frame: Frame) -> tuple[Any, ...]:
    items: list[Any] = []
    for node in nodes:
        items += items_of(evaluate(node.value, frame)) if isinstance(node, ast.Starred) else [evaluate(node, frame)]
    return tuple(items)


def _list(node: ast.List, frame: Frame) -> Any:
    items = spread(node.elts, frame)
    arrive(node, frame)
    return chains.list_of(items)


def _dict(node: ast.Dict, frame: Frame) -> Any:
    pairs: list[Any] = []
    for key, value in zip(node.keys, node.values, strict=True):
        if key is not None:
            pairs.append((evaluate(key, frame), evaluate(value, frame)))
        elif isinstance(others := evaluate(value, frame), dict):
            pairs += objects.up_to_date(others).items()
        else:
            raise Unsupported("`**` is applied to something other than a plain dict")
    arrive(node, frame)
    return tables.of_pairs(tuple(pairs))


def _set(node: ast.Set, frame: Frame) -> Any:
    items = spread(node.elts, frame)
    arrive(node, frame)
    return tables.set_(items)


def _call(node: ast.Call, frame: Frame) -> Any:
    function = evaluate(node.func, frame)
    function = function if isinstance(function, (Callee, OneOf)) else present(function)
    if function is zip and len(node.args) == 1 and isinstance(node.args[0], ast.Starred):
        rows = evaluate(node.args[0].value, frame)
        arrive(node, frame)
        return unzipped(rows) or call(zip, items_of(rows), {})
    args, kwargs = spread(node.args, frame), dict[str, Any]()
    for keyword in node.keywords:
        value = evaluate(keyword.value, frame)
        if isinstance(value, tables.Table) and keyword.arg is None:
            raise Unsupported("`**` is applied to a dict with traced keys")
        kwargs.update(objects.up_to_date(value) if keyword.arg is None else {keyword.arg: value})
    arrive(node, frame)
    if function is super and not args:
        return super(outside(frame, "__class__"), frame.receiver)
    return call(function, args, kwargs)


def closure(node: ast.FunctionDef | ast.Lambda, frame: Frame) -> Closure:
    spec = node.args
    named = zip(spec.kwonlyargs, spec.kw_defaults, strict=True)
    keyword_defaults = {each.arg: evaluate(default, frame) for each, default in named if default is not None}
    return Closure(node, spread(spec.defaults, frame), keyword_defaults, parent=frame)


def _comprehension(node: Any, frame: Frame) -> Any:
    first = evaluate(node.generators[0].iter, frame)
    arrive(node, frame)
    stream = closure(kept_on(node, "generator", definitions.as_generator), frame)(first)
    collect = {ast.ListComp: list, ast.SetComp: set, ast.DictComp: dict}.get(type(node))
    return stream if collect is None else call(collect, (stream,), {})


def _yield(node: ast.Yield, frame: Frame) -> None:
    item = None if node.value is None else evaluate(node.value, frame)
    arrive(node, frame)
    _hand_over(frame, item)


def _hand_over(frame: Frame, item: Any) -> None:
    if frame.entry(exits.RETURN) is not False:
        raise Unsupported("a generator that may be left early yields twice in one statement")
    if (stops := frame.on_yield(item)) is not False:
        frame.set(exits.RETURN, stops)


def _yield_from(node: ast.YieldFrom, frame: Frame) -> None:
    source = evaluate(node.value, frame)
    arrive(node, frame)
    run_over(source, Body(frame, lambda item: _hand_over(frame, item), list, frame.may_be_left))


def _named(node: ast.NamedExpr, frame: Frame) -> Any:
    value = evaluate(node.value, frame)
    assign(node.target, value, frame)
    return value


def _formatted(node: ast.FormattedValue, frame: Frame) -> str:
    shown = real(evaluate(node.value, frame))
    builder().guards.is_repeatable &= isinstance(shown, (int, float, str))
    value = CONVERSIONS[node.conversion](shown)
    return format(value, evaluate(node.format_spec, frame) if node.format_spec else "")


def assign_name(name: str, value: Any, frame: Frame) -> None:
    owner = frame.owner_of(name)
    if owner is None:
        assign_outside(frame, name, value)
    else:
        owner.assign(name, value)


def assign(target: ast.expr, value: Any, frame: Frame) -> None:
    if isinstance(target, ast.Name):
        assign_name(target.id, value, frame)
    elif isinstance(target, ast.Subscript):
        container, key = evaluate(target.value, frame), evaluate(target.slice, frame)
        arrive(target, frame)
        subscripts.set_item(container, key, value)
    elif isinstance(target, ast.Attribute):
        objects.set_attribute(evaluate(target.value, frame), mangled(target.attr, frame), value)
    else:
        assert isinstance(target, (ast.Tuple, ast.List))
        arrive(target, frame)
        for each, item in zip(target.elts, _matched(target.elts, value), strict=True):
            assign(each.value if isinstance(each, ast.Starred) else each, item, frame)


def _matched(targets: list[ast.expr], value: Any) -> tuple[Any, ...]:
    star = next((place for place, each in enumerate(targets) if isinstance(each, ast.Starred)), None)
    if star is None:
        return unpacked(value, len(targets))
    items = items_of(value)
    stop = len(items) - (len(targets) - star - 1)
    if stop < star:
        raise ValueError("not enough values to unpack")
    return (*items[:star], Listed(items[star:stop]), *items[stop:])


_RULES: dict[type, Callable[[Any, Frame], Any]] = {
    ast.Constant: lambda node, frame: node.value,
    ast.Name: _name,
    ast.Attribute: _attribute,
    ast.Subscript: _subscript,
    ast.Slice: _slice,
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.BoolOp: _boolean,
    ast.Compare: _compare,
    ast.IfExp: _conditional,
    ast.Call: _call,
    ast.Tuple: lambda node, frame: spread(node.elts, frame),
    ast.List: _list,
    ast.Set: _set,
    ast.Dict: _dict,
    ast.Lambda: closure,
    ast.NamedExpr: _named,
    ast.Yield: _yield,
    ast.YieldFrom: _yield_from,
    ast.JoinedStr: lambda node, frame: "".join(spread(node.values, frame)),
    ast.FormattedValue: _formatted,
    **dict.fromkeys(definitions.COMPREHENSIONS, _comprehension),
}
