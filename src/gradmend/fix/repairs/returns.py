"""bad-custom-gradient: gives each returned gradient its place among the inputs, its upstream factor and its sign."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import Document, Edit, find
from gradmend.fix.syntax.flow import feeding, names
from gradmend.fix.syntax.nodes import items, last_name

_MOST_PLACEMENTS = 4


def returned(document: Document, function: cst.FunctionDef) -> list[cst.BaseExpression]:
    """What the function's own `return` statements return."""
    return [node.value for node in find(function, cst.Return) if node.value and document.scope(node) is function]


def is_none(node: cst.BaseExpression) -> bool:
    return isinstance(node, cst.Name) and last_name(node) == "None"


def placements(given: int, inputs: int) -> list[tuple[int, ...]]:
    """Which inputs the given gradients may belong to, keeping their order."""
    return list(combinations(range(inputs), given))[:_MOST_PLACEMENTS]


def fill(edit: Edit, value: cst.BaseExpression, places: Sequence[int], others: Sequence[str]) -> None:
    """Rewrites a returned value: its gradients go to `places`, and `others` has a template for every other input."""
    slots = [f"{{{places.index(place)}}}" if place in places else other for place, other in enumerate(others)]
    edit.replace(value, ", ".join(slots), *(item for item in items(value) if not is_none(item)))


def padded(site: Site, rule: cst.FunctionDef, inputs: Sequence[str]) -> Iterator[Patch]:
    """None for the inputs that have no gradient. A wrong guess starves a source or fails finite differences."""
    values = returned(site.document, rule)
    counts = {sum(not is_none(item) for item in items(value)) for value in values}
    if len(counts) != 1 or all(len(items(value)) == len(inputs) for value in values):
        return
    for places in placements(counts.pop(), len(inputs)):
        edit = site.edit()
        for value in values:
            fill(edit, value, places, ["None"] * len(inputs))
        owners = " and ".join(inputs[place] for place in places)
        patch = Patch(edit, f"return one gradient for each input: the one that is written belongs to {owners}")
        yield from or_inexact(patch, is_certain=is_leading(places))


def corrected(site: Site, rule: cst.FunctionDef, upstream: Sequence[str], skipped: int = 0) -> Iterator[Patch]:
    """The two commonest slips in a rule's formula. The first `skipped` items of its result are no gradients."""
    document = site.document
    given = [item for value in returned(document, rule) for item in items(value)[skipped:] if not is_none(item)]
    lines = document.statements(rule)
    for name in upstream[:1] if len(upstream) == 1 else ():
        edit = site.edit()
        for item in given:
            if not any(name in names(document, node) for node in (item, *feeding(document, lines, item))):
                edit.replace(item, "{0} * {1}" if _is_factor(item) else "{0} * {1:p}", name, item)
        if edit:
            yield Patch(edit, f"multiply by {name}, as the chain rule demands")
    for flipped in [[item] for item in given] + [given] * (len(given) > 1):
        edit = site.edit()
        for item in flipped:
            first = item
            while (
                isinstance(first, cst.BinaryOperation)
                and _is_factor(first)
                and not isinstance(first.operator, cst.Power)
            ):
                first = first.left
            if isinstance(first, cst.UnaryOperation) and isinstance(first.operator, cst.Minus):
                edit.replace(first, "{0}", first.expression)
            else:
                edit.replace(item, "-{0}" if _is_factor(item) else "-{0:p}", item)
        yield Patch(edit, "turn the sign of the gradient")
    if len(given) == 2:
        edit = site.edit().replace(given[0], "{0}", document.code(given[1]))
        yield Patch(edit.replace(given[1], "{0}", document.code(given[0])), "return the gradients in the inputs' order")


def is_complete(document: Document, rule: cst.FunctionDef, inputs: Sequence[str]) -> bool:
    """Whether only the formula can be wrong, in a script that is not about checking that formula."""
    is_checked = document.calls(document.module, "gradcheck", "check_grads", "compute_gradient")
    return not is_checked and all(len(items(value)) == len(inputs) for value in returned(document, rule))


def without_rule(edit: Edit) -> Patch:
    return Patch(edit, "drop the hand-written rule, since the framework can differentiate the formula", is_guess=True)


def _is_factor(node: cst.BaseExpression) -> bool:
    """Whether it binds at least as tightly as a product."""
    if isinstance(node, cst.BinaryOperation):
        return isinstance(node.operator, (cst.Multiply, cst.Divide, cst.Power))
    return not isinstance(node, (cst.IfExp, cst.Comparison, cst.BooleanOperation))


def is_leading(places: Sequence[int]) -> bool:
    return list(places) == list(range(len(places)))


def or_inexact(patch: Patch, is_certain: bool = True) -> Iterator[Patch]:
    """The patch, and then the same without a claim to be exact, since many rules are stand-ins on purpose.

    A guess gets no such second turn: only finite differences could have confirmed it.
    """
    yield patch
    if is_certain:
        yield Patch(patch.edit, f"{patch.why}; the rule is kept, though it is not the true derivative", exact=False)
