"""stop-gradient: removes a stop, or moves it to where it was meant."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import Document, callee

STOPS = ("stop_gradient", "detach")


def _terms(node: cst.BaseExpression, sign: int = 1) -> list[tuple[int, cst.BaseExpression]]:
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, (cst.Add, cst.Subtract)):
        return _terms(node.left, sign) + _terms(node.right, sign if isinstance(node.operator, cst.Add) else -sign)
    return [(sign, node)]


def _soft_and_hard(document: Document, value: cst.BaseExpression) -> tuple[str, cst.BaseExpression] | None:
    """The parts of `soft + hard - soft`, in any order."""
    terms = _terms(value)
    taken = [document.code(term) for sign, term in terms if sign < 0]
    kept = [term for sign, term in terms if sign > 0 and document.code(term) not in taken]
    return (taken[0], kept[0]) if len(terms) == 3 and len(taken) == len(kept) == 1 else None


def rebracket(site: Site) -> Iterator[Patch]:
    """A straight-through estimator with its bracket in the wrong place."""
    document = site.document
    for call in site.calls(*STOPS):
        for value in document.operands(call)[:1]:
            if parts := _soft_and_hard(document, value):
                edit = site.edit().replace(call, "{0} + {xp.stop_gradient}({1} - {0})", *parts)
                yield Patch(edit, "move the bracket of the straight-through estimator", exact=False)


def _layer_of_only(document: Document, stop: cst.Call, value: cst.BaseExpression) -> cst.Call | None:
    """`Lambda(lambda x: stop(x))(features)`, which has no purpose without its stop."""
    function = document.parent(stop)
    if not isinstance(function, cst.Lambda) or document.code(function.params) != document.code(value):
        return None
    layer = document.consumer(function)
    applied = document.parent(layer) if layer and callee(layer) == "Lambda" else None
    return applied if isinstance(applied, cst.Call) and applied.func is layer and len(applied.args) == 1 else None


def remove_stop(site: Site) -> Iterator[Patch]:
    """A stop that leaves some weights to train and others not may be a way of freezing those, so that is a guess."""
    for call in site.calls(*STOPS):
        for value in site.document.operands(call)[:1]:
            whole = _layer_of_only(site.document, call, value)
            edit = site.edit().replace(whole or call, "{0}", whole.args[0].value if whole else value)
            if site.starves_everything():
                yield Patch(edit, "remove the stop, which leaves nothing to train")
            elif not site.starves_anything():
                yield Patch(edit, "remove the stop, so that this part of the loss trains too")
            else:
                yield Patch(edit, "remove the stop, unless it is there to freeze what lies before it", is_guess=True)
