"""discrete-op: keeps the value of a rounding, a comparison or a count, and borrows a slope for it."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.floats import Floats, cast_type, is_integer_cast
from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import Edit, argument, callee
from gradmend.fix.syntax.nodes import items

_S = "{gradmend}.surrogates"
_ROUNDINGS = {
    "round": f"{_S}.round({{0}})",
    "rint": f"{_S}.round({{0}})",
    "floor": f"{_S}.floor({{0}})",
    "ceil": f"-{_S}.floor(-{{0:p}})",
    "sign": f"{_S}.sign({{0}})",
}
_EQUAL = '''
def soft_equal(a, b):
    """1 where `a == b` and else 0, with a gradient that draws the two together."""
    gap = {xp.cast}(a, dtype={xp.float32}) - {xp.cast}(b, dtype={xp.float32})
    return {gradmend}.surrogates.straight_through({xp.cast}({xp.eq}(gap, 0), dtype=gap.dtype), {xp.exp}(-gap * gap))
'''
_TRUNCATE = '''
def soft_truncate(x):
    """The whole part of `x`, as a float, with a slope of 1."""
    return {gradmend}.surrogates.straight_through({xp.sign}(x) * {xp.floor}({xp.abs}(x)), x)
'''
# `threshold` is a strict comparison, so the others are its opposites.
_ORDERS = {
    "greater": f"{_S}.threshold({{0}}, {{1}})",
    "less": f"{_S}.threshold({{1}}, {{0}})",
    "greater_equal": f"1 - {_S}.threshold({{1}}, {{0}})",
    "less_equal": f"1 - {_S}.threshold({{0}}, {{1}})",
}
_COMPARISONS = {
    **{name: name for name in (*_ORDERS, "equal", "not_equal")},
    **{"gt": "greater", "lt": "less", "ge": "greater_equal", "le": "less_equal", "eq": "equal", "ne": "not_equal"},
}
_OPERATORS = {
    cst.GreaterThan: "greater",
    cst.LessThan: "less",
    cst.GreaterThanEqual: "greater_equal",
    cst.LessThanEqual: "less_equal",
    cst.Equal: "equal",
    cst.NotEqual: "not_equal",
}
_MOST_TRIED = 3


def surrogates(site: Site) -> Iterator[Patch]:
    patches = (_patch(site, node) for node in site.nodes((cst.Call, cst.Comparison, cst.BinaryOperation)))
    yield from list(filter(None, patches))[:_MOST_TRIED]


def masked_sum(site: Site) -> Iterator[Patch]:
    """`values[x < level].sum()` is the sum of the values times a mask, which can have a gradient."""
    document = site.document
    for test in site.nodes(cst.Comparison):
        edit = site.edit()
        for use in (use for use in document.uses(test) if isinstance(document.parent(use), cst.Index)):
            picked = next(document.ancestors(use, cst.Subscript))
            if callee(document.consumer(picked)) in ("sum", "reduce_sum"):
                edit.replace(picked, "{0:p} * {1:p}", picked.value, use)
        if edit and _comparison(edit, test):
            yield Patch(edit, "multiply by the mask, and give that a surrogate gradient", exact=False)


def _patch(site: Site, node: cst.BaseExpression) -> Patch | None:
    edit = site.edit()
    if what := _rounding(edit, node):
        # An integer cast of a rounded value would only cut the gradient again.
        casts = filter(None, map(site.document.consumer, site.document.uses(node)))
        if any(is_integer_cast(site.document, call) for call in casts):
            Floats(site, edit, [node])
    elif what := _comparison(edit, node) or _truncation(edit, node) or _count(edit, node):
        Floats(site, edit, [node])
    return Patch(edit, f"keep the value of {what}, and give it a surrogate gradient", exact=False) if what else None


def _rounding(edit: Edit, node: cst.BaseExpression) -> str:
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.FloorDivide):
        edit.replace(node, f"{_S}.floor({{0:p}} / {{1:p}})", node.left, node.right)
        return "the floor division"
    operands, name = edit.document.operands(node) if isinstance(node, cst.Call) else [], callee(node)
    if name in ("floordiv", "floor_divide") and len(operands) == 2:
        edit.replace(node, f"{_S}.floor({{0:p}} / {{1:p}})", *operands)
    elif name in _ROUNDINGS and len(operands) == 1 and edit.document.package(node) != "gradmend":  # type: ignore[arg-type]
        edit.replace(node, _ROUNDINGS[name], operands[0])
    else:
        return ""
    return name


def _comparison(edit: Edit, node: cst.BaseExpression) -> str:
    if isinstance(node, cst.Comparison) and len(node.comparisons) == 1:
        name, sides = _OPERATORS.get(type(node.comparisons[0].operator)), [node.left, node.comparisons[0].comparator]
    elif isinstance(node, cst.Call):
        name, sides = _COMPARISONS.get(callee(node)), edit.document.operands(node)
    else:
        return ""
    if name is None or len(sides) != 2:
        return ""
    template = _ORDERS.get(name) or "1 - " * (name == "not_equal") + edit.helper(node, _EQUAL) + "({0}, {1})"
    edit.replace(node, template, *sides)
    return "the comparison"


def _truncation(edit: Edit, node: cst.BaseExpression) -> str:
    document = edit.document
    if not isinstance(node, cst.Call) or not (is_integer_cast(document, node) or callee(node) == "trunc"):
        return ""
    edit.replace(node, "{0}({1})", edit.helper(node, _TRUNCATE), document.operands(node)[0])
    return "the integer cast" if cast_type(document, node) else "trunc"


def _count(edit: Edit, node: cst.BaseExpression) -> str:
    name = callee(node)
    if not isinstance(node, cst.Call) or not (operands := edit.document.operands(node)):
        return ""
    if name == "count_nonzero":
        template = f"{{xp.sum}}({_S}.threshold({{xp.abs}}({{0}})), axis={{1}})"
        edit.replace(node, template, operands[0], argument(node, 1, "axis", "dim") or "None")
    elif name == "histogram_fixed_width" and (limits := argument(node, 1, "value_range")):
        bounds = items(limits) if len(items(limits)) == 2 else [f"{edit.document.code(limits)}[{i}]" for i in (0, 1)]
        # That op counts values outside the range in its outer bins.
        template = f"{_S}.histogram({_S}.clip({{0}}, {{2}}, {{3}}), {{1}}, ({{2}}, {{3}}))"
        edit.replace(node, template, operands[0], argument(node, 2, "nbins") or 100, *bounds)
    elif name == "histc" and (low := argument(node, None, "min")) and (high := argument(node, None, "max")):
        bins = argument(node, None, "bins") or 100
        edit.replace(node, f"{_S}.histogram({{0}}, {{1}}, ({{2}}, {{3}}))", operands[0], bins, low, high)
    else:
        return ""
    return name
