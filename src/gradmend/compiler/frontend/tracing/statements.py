"""Runs statements."""

from __future__ import annotations

import ast
import importlib
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend import origins
from gradmend.compiler.frontend.dialect import is_mutable_scalar
from gradmend.compiler.frontend.surface import Surface, in_dialect
from gradmend.compiler.frontend.tracing import (
    definitions,
    exits,
    loops,
    objects,
    operators,
    patterns,
    reports,
    subscripts,
    table_prelude,
)
from gradmend.compiler.frontend.tracing.branches import Truth, Variable, branch
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.calls import call
from gradmend.compiler.frontend.tracing.definitions import always_leaves, kept_on
from gradmend.compiler.frontend.tracing.expressions import (
    arrive,
    assign,
    assign_name,
    closure,
    evaluate,
    mangled,
    test,
)
from gradmend.compiler.frontend.tracing.frames import Frame
from gradmend.compiler.frontend.tracing.iteration import run_over
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.open_loop import Body
from gradmend.compiler.frontend.tracing.truth import negated
from gradmend.compiler.frontend.tracing.values import NOTHING, UNBOUND, is_scalar, peeked, settled

_QUIET_CONTEXTS = {"errstate", "catch_warnings", "name_scope", "named_scope", "nullcontext", "printoptions"}


def run_block(block: list[ast.stmt], frame: Frame) -> None:
    for place, statement in enumerate(block):
        arrive(statement, frame)
        if exits.has_left(frame):
            with builder().within():
                exits.unless_left(frame, lambda rest=block[place:]: run_block(rest, frame))  # type: ignore[misc]
            return
        if isinstance(statement, ast.If):
            if _if(statement, block[place + 1 :], frame):
                return
            continue
        rule = _RULES.get(type(statement))
        if rule is None:
            raise Unsupported(f"{type(statement).__name__} statements are not compiled")
        rule(statement, frame)


def _if(node: ast.If, rest: list[ast.stmt], frame: Frame) -> bool:
    """Whether `rest` has been run too."""
    condition = test(node.test, frame)
    arrive(node, frame)
    arms = [node.body, node.orelse]
    if isinstance(condition, bool):
        run_block(arms[not condition], frame)
        return False
    for failing, holds in ((0, lambda: negated(condition)), (1, lambda: condition)):
        if len(arms[failing]) == 1 and isinstance(raised := arms[failing][0], ast.Raise):
            _require(holds(), _raised_type(raised, frame), raised)
            run_block(arms[1 - failing], frame)
            return False
    # After `if ...: continue`, the rest is the other arm, where the condition still says something about indices.
    leaves = [always_leaves(arm) for arm in arms]
    if takes_rest := sum(leaves) == 1:
        arms[leaves.index(False)] = arms[leaves.index(False)] + rest
    branch(condition, lambda: run_block(arms[0], frame), lambda: run_block(arms[1], frame))
    return takes_rest


def _require(holds: Truth, error: type[Exception], node: ast.stmt) -> None:
    """Where the host can, it runs the function again as Python, which raises the user's own error."""
    b = builder()
    where = f"{b.site}: " if b.site else ""
    b.require(b.lift(holds), error, where + ast.unparse(node), assumed=True)


def _raised_type(node: ast.Raise, frame: Frame) -> type[Exception]:
    named = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
    kind = evaluate(named, frame) if isinstance(named, ast.Name) else None
    return (
        kind if isinstance(kind, type) and kind.__module__ == "builtins" and issubclass(kind, Exception) else ValueError
    )


def _raise(node: ast.Raise, frame: Frame) -> None:
    if len(builder().regions) == 1:
        raise Unsupported("the function raises an error")
    _require(False, _raised_type(node, frame), node)
    frame.set(exits.RESULT, NOTHING)
    frame.set(exits.RETURN, True)


def _return(node: ast.Return, frame: Frame) -> None:
    frame.set(exits.RESULT, None if node.value is None else evaluate(node.value, frame))
    frame.set(exits.RETURN, True)


def _expression(node: ast.Expr, frame: Frame) -> None:
    made = node.value
    if isinstance(made, ast.Call) and _is_dotted_name(made.func):
        function = evaluate(made.func, frame)
        if callable(function) and origins.is_reporter(function):
            reports.report(function, made, lambda each: evaluate(each, frame))
            return
    evaluate(made, frame)


def _is_dotted_name(node: ast.expr) -> bool:
    """Of a function that may report. Reading it twice changes nothing."""
    if isinstance(node, ast.Attribute):
        return node.attr in reports.METHODS and isinstance(node.value, (ast.Name, ast.Attribute))
    return isinstance(node, ast.Name)


def _assign(node: ast.Assign, frame: Frame) -> None:
    value = evaluate(node.value, frame)
    for target in node.targets:
        assign(target, value, frame)


def _annotated(node: ast.AnnAssign, frame: Frame) -> None:
    if node.value is not None:
        assign(node.target, evaluate(node.value, frame), frame)


def _update(node: ast.AugAssign, frame: Frame) -> None:
    target = node.target

    def updated(old: Any) -> Any:
        change = evaluate(node.value, frame)
        arrive(node, frame)
        return operators.in_place(operators.BINARY[type(node.op)], old, change)

    if isinstance(target, ast.Name):
        old = evaluate(ast.Name(target.id, ast.Load()), frame)
        may_change = is_mutable_scalar(old) or (builder().has_arrays_of_no_axes and is_scalar(old))
        if may_change and node in frame.shared_updates:
            raise Unsupported("an array with no axes may be changed in place under two names")
        if (new := updated(old)) is not old:
            assign_name(target.id, new, frame)
    elif isinstance(target, ast.Subscript):
        container, key = evaluate(target.value, frame), evaluate(target.slice, frame)
        arrive(target, frame)
        old = subscripts.get_item(container, key)
        old = settled(in_dialect(None, old)) if isinstance(container, Surface) else old
        held = objects.get_attribute(container, "held") if isinstance(container, table_prelude.Dict) else container
        new = updated(held.item_aliases.for_update(old) if isinstance(held, Listed) else old)
        # Only Python's own containers are sure to have handed out the item itself, and not a copy.
        if new is not old or not isinstance(container, (list, tuple, dict)):
            subscripts.set_item(container, key, new)
    else:
        owner, name = evaluate(target.value, frame), mangled(target.attr, frame)
        old = objects.get_attribute(owner, name)
        if (new := updated(old)) is not old or objects.assigns_by_method(owner, name):
            objects.set_attribute(owner, name, new)


def _body(node: ast.For | ast.While, frame: Frame) -> Body:
    def assigned() -> list[Variable]:
        owned = (
            (frame.owner_of(name), name, only) for name, only in kept_on(node, "names", definitions.loop_names).items()
        )
        return [(owner, name) for owner, name, only in owned if owner and not (only and _updates_in_place(owner, name))]

    def step(item: Any) -> None:
        if isinstance(node, ast.For):
            assign(node.target, item, frame)
        run_block(node.body, frame)
        exits.clear(frame, exits.CONTINUE)

    return Body(frame, step, assigned, frame.may_be_left or kept_on(node, "can stop", definitions.can_stop))


def _updates_in_place(frame: Frame, name: str) -> bool:
    value = peeked(frame.entry(name))
    is_array = isinstance(value, (Surface, np.ndarray)) and bool(value.shape)
    return isinstance(value, Listed) or (is_array and not getattr(value, "immutable", False))


def _after_loop(node: ast.For | ast.While, frame: Frame) -> None:
    arrive(node, frame)
    broke = frame.entry(exits.BREAK)
    if node.orelse and broke is not False:
        with builder().within():
            exits.unless_left(frame, lambda: run_block(node.orelse, frame))
        if any(isinstance(each, ast.Break) for each in definitions.in_scope(node.orelse, enter_loops=False)):
            raise Unsupported("a loop's `else` breaks out of the loop around it")
    exits.clear(frame, exits.BREAK)
    if node.orelse and broke is False:
        run_block(node.orelse, frame)


def _for(node: ast.For, frame: Frame) -> None:
    source = evaluate(node.iter, frame)
    arrive(node, frame)
    run_over(source, _body(node, frame))
    _after_loop(node, frame)


def _while(node: ast.While, frame: Frame) -> None:
    def condition() -> Truth:
        with builder().within():
            return test(node.test, frame)

    body = _body(node, frame)
    body.test = condition
    loops.run_while(body)
    _after_loop(node, frame)


def _try(node: ast.Try, frame: Frame) -> None:
    """The handlers are never traced: whatever would have reached one makes the op run as Python."""
    b = builder()
    b.assuming += bool(node.handlers)
    b.catching += bool(node.handlers)
    run_block(node.body, frame)
    b.assuming -= bool(node.handlers)
    b.catching -= bool(node.handlers)
    run_block(node.orelse, frame)
    if node.finalbody and exits.has_left(frame):
        raise Unsupported("control leaves through a `finally`")
    run_block(node.finalbody, frame)


def _with(node: ast.With, frame: Frame) -> None:
    is_detaching = False
    for item in node.items:
        made = item.context_expr
        if not isinstance(made, ast.Call) or item.optional_vars or "raise" in ast.unparse(made):
            raise Unsupported("this `with` statement is not compiled")
        manager = evaluate(made.func, frame)
        if origins.is_no_grad(manager):
            is_detaching = True
        elif (
            objects.is_followed(manager) or getattr(manager, "__name__", "").removesuffix("_v2") not in _QUIET_CONTEXTS
        ):
            raise Unsupported("this `with` statement is not compiled")
    with builder().detaching() if is_detaching else nullcontext():
        run_block(node.body, frame)


def _define(node: ast.FunctionDef, frame: Frame) -> None:
    decorators = [evaluate(each, frame) for each in node.decorator_list]
    function: Any = closure(node, frame)
    for decorator in reversed(decorators):
        function = call(decorator, (function,), {})
    assign_name(node.name, function, frame)


def _import(node: ast.Import, frame: Frame) -> None:
    for alias in node.names:
        module, top = importlib.import_module(alias.name), alias.name.partition(".")[0]
        assign_name(alias.asname or top, module if alias.asname else importlib.import_module(top), frame)


def _import_from(node: ast.ImportFrom, frame: Frame) -> None:
    module = __import__(
        node.module or "", frame.function.__globals__, None, [each.name for each in node.names], node.level
    )
    for alias in node.names:
        assign_name(alias.asname or alias.name, objects.get_attribute(module, alias.name), frame)


def _delete(node: ast.Delete, frame: Frame) -> None:
    for target in node.targets:
        if isinstance(target, ast.Name):
            assign_name(target.id, UNBOUND, frame)
        elif isinstance(target, ast.Subscript):
            subscripts.delete_item(evaluate(target.value, frame), evaluate(target.slice, frame))
        else:
            raise Unsupported("this `del` statement is not compiled")


def _global(node: ast.Global, frame: Frame) -> None:
    if any(frame.owner_of(name) for name in node.names):
        raise Unsupported("a `global` name hides a local one")


_RULES: dict[type, Callable[[Any, Frame], Any]] = {
    ast.Expr: _expression,
    ast.Assign: _assign,
    ast.AnnAssign: _annotated,
    ast.AugAssign: _update,
    ast.For: _for,
    ast.While: _while,
    ast.Return: _return,
    ast.Break: lambda node, frame: frame.set(exits.BREAK, True),
    ast.Continue: lambda node, frame: frame.set(exits.CONTINUE, True),
    ast.Raise: _raise,
    ast.Assert: lambda node, frame: _require(test(node.test, frame), AssertionError, node),
    ast.Match: lambda node, frame: run_block(kept_on(node, "ifs", patterns.as_ifs), frame),
    ast.Try: _try,
    ast.With: _with,
    ast.FunctionDef: _define,
    ast.Import: _import,
    ast.ImportFrom: _import_from,
    ast.Delete: _delete,
    ast.Global: _global,
    ast.Nonlocal: lambda node, frame: None,
    ast.Pass: lambda node, frame: None,
}
