"""The loss reaches into a graph that an earlier backward pass freed."""

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradmend.diagnose import source
from gradmend.diagnose.causes._cause import Cause
from gradmend.diagnose.flow import Cut, Fact, Node, Position, Stack, ancestors, level_with

CAUSE = Cause(
    name="stale-graph",
    summary="the loss reaches into a graph that an earlier backward pass freed",
    what="this value",
    label="kept past its backward pass",
    help="detach() a value that is carried into the next step, or compute it again in each step",
    explanation="""\
A backward pass frees the graph that it went through. A value that lives on still points into that graph: a recurrent
state, a running total of losses, or features that were computed once before the loop. Detach what is carried over,
and compute again what should train. For two losses of one forward pass, add them and differentiate once.
`retain_graph=True` is rarely the answer: the graph then grows at every step. A TensorFlow tape is freed likewise.""",
    errors=(
        "RuntimeError: Trying to backward through the graph a second time",
        "RuntimeError: A non-persistent GradientTape can only be used to compute one set of gradients (or jacobians)",
    ),
    broken="""\
import torch

cell = torch.nn.RNNCell(1, 4)
state = torch.zeros(1, 4)
for value in torch.ones(3, 1, 1):
    state = cell(value, state)
    state.sum().backward()
""",
    mended="""\
import torch

cell = torch.nn.RNNCell(1, 4)
state = torch.zeros(1, 4)
for value in torch.ones(3, 1, 1):
    state = cell(value, state.detach())
    state.sum().backward()
""",
    headline="{what} belongs to a graph that an earlier backward pass has freed",
    leads_to=("flat-region",),
)


class Pass(NamedTuple):
    """One backward pass."""

    stack: Stack
    losses: Sequence[Node]
    updated: frozenset[Node] | None = None
    """The variables of the optimizer that stepped next, if one did."""


def locate(failed: Pass, earlier: Sequence[Pass], running: Node | None, times: dict[Node, int]) -> Cut:
    """`running` is the op whose saved values were gone, and `earlier` holds the passes that freed their graphs."""
    freeing = next((each for each in earlier if running in _graph(each.losses)), None)
    if freeing is None or running is None:
        return Cut(CAUSE.name, "backward", failed.stack, "part of this loss", "", certain=False)
    facts: dict[str, Fact] = {"first": freeing.stack[0], "backward": failed.stack[0]} if freeing.stack else {}
    freed = _graph(freeing.losses)
    if any(loss in freed for loss in failed.losses):
        advice = "call backward() once, or compute the loss again before the second call"
        label = "this loss has been differentiated already"
        return Cut(CAUSE.name, "backward", failed.stack, "this loss", label, advice, facts=facts | {"kind": "repeated"})
    fresh = sorted(ancestors(failed.losses, uncut=True) - freed, key=times.__getitem__)
    pairs = [(edge.origin, node) for node in fresh for edge in node.inputs if edge.cut is None and edge.origin in freed]
    old, user = next((pair for pair in pairs if pair[0].inputs and running in _graph([pair[0]])), pairs[0])
    facts |= {name: node.place.stack[0] for name, node in (("made", old), ("used", user)) if node.place.stack}
    behind = ancestors([old], uncut=True)
    if freeing.updated and freeing.updated.isdisjoint(behind) and freeing.stack != failed.stack:
        readers = (node for node in freed if any(edge.origin is old for edge in node.inputs))
        first = min(readers, key=times.__getitem__, default=old)
        advice = "detach() it here: this loss is not meant to train what made the value"
        label = "this loss frees the graph that a later one needs"
        stack = level_with(first.place.stack, freeing.stack)
        return Cut(CAUSE.name, first.op, stack, "an input here", label, advice, facts=facts | {"kind": "undetached"})
    if any(node.place.stack == old.place.stack for node in fresh) or _is_in_loop(old.place.stack, failed.stack):
        if freeing.stack == failed.stack:
            advice = "detach() it before the next step; keep a running total with loss.item()"
            stack = _carrier(old.place.stack, user.place.stack, failed.stack)
            label = "carried into the next step with its graph"
            return Cut(CAUSE.name, old.op, stack, label=label, help=advice, facts=facts | {"kind": "carried"})
        kind, label = "shared", "two backward passes go through this"
        advice = "add the losses and call backward() once, or compute this again for the second"
    else:
        kind, label = "hoisted", "computed once, and used at every step"
        advice = "compute it inside the loop; if nothing behind it should train, detach() it"
    stack = old.place.stack if _stores(old.place.stack) else level_with(old.place.stack, failed.stack)
    return Cut(CAUSE.name, old.op, stack, label=label, help=advice, facts=facts | {"kind": kind})


def _graph(losses: Sequence[Node]) -> set[Node]:
    """What a backward pass goes through. An op with several results is freed whole, whichever of them was used."""
    return {result for node in ancestors(losses, uncut=True) for result in node.siblings or [node]}


def _is_in_loop(stack: Stack, backward: Stack) -> bool:
    """Whether it ran inside the innermost loop around the backward pass, or there is none."""
    loops = (
        node for at in backward for node in reversed(source.enclosing(at)) if isinstance(node, (ast.For, ast.While))
    )
    loop = next(loops, None)
    return loop is None or any(loop in source.enclosing(position) for position in stack)


def _statement(position: Position) -> ast.stmt | None:
    return next((node for node in reversed(source.enclosing(position)) if isinstance(node, ast.stmt)), None)


def _targets(statement: ast.AST | None) -> set[str]:
    nodes = (node for part in source.header(statement or ast.Pass()) for node in ast.walk(part))
    return {ast.unparse(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)}


def _reads(statement: ast.AST | None) -> set[str]:
    nodes = (node for part in source.header(statement or ast.Pass()) for node in ast.walk(part))
    names = {ast.unparse(node) for node in nodes if isinstance(node, (ast.Name, ast.Attribute)) and not _is_store(node)}
    return names | (_targets(statement) if isinstance(statement, ast.AugAssign) else set())


def _is_store(node: ast.Name | ast.Attribute) -> bool:
    return isinstance(node.ctx, ast.Store)


def _stores(stack: Stack) -> bool:
    return bool(stack) and any("." in target for target in _targets(_statement(stack[0])))


def _copies(position: Position) -> Iterator[ast.stmt]:
    """The statement at `position`, and the later ones of its function that only give its result another name."""
    chain, statement = source.enclosing(position), _statement(position)
    if statement is None:
        return
    yield statement
    scope = next((node for node in reversed(chain) if isinstance(node, ast.FunctionDef)), chain[0])
    for node in ast.walk(scope):
        is_copy = isinstance(node, ast.Assign) and isinstance(node.value, (ast.Name, ast.Tuple))
        if (
            is_copy
            and isinstance(node, ast.stmt)
            and node.lineno > statement.lineno
            and _reads(node) & _targets(statement)
        ):
            yield node


def _carrier(made: Stack, used: Stack, backward: Stack) -> Stack:
    """The statement that keeps a value for the next step: in an attribute, or else in a variable of the loop."""
    outer = level_with(made, backward)
    for depth, position in enumerate(made[: len(made) - len(outer)]):
        for statement in _copies(position):
            if any("." in target for target in _targets(statement)):
                return (source.span(statement, position), *made[depth + 1 :])
    readers = level_with(used, backward)
    if not outer or not readers:
        return outer
    user = _statement(readers[0])
    if _reads(user) & _targets(user):
        return readers
    kept = next((each for each in _copies(outer[0]) if _targets(each) & _reads(user)), None)
    return outer if kept is None else (source.span(kept, outer[0]), *outer[1:])
