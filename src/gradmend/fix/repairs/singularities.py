"""non-finite: forms that have the same value wherever the original has one, and a finite gradient everywhere."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import Document, Edit, argument, callee, find
from gradmend.fix.syntax.flow import Downstream, names, written
from gradmend.fix.syntax.nodes import number

_ARCS = {"acos": "arccos", "arccos": "arccos", "asin": "arcsin", "arcsin": "arcsin"}
_LOGS = ("log", "log2", "log10")
_NORMS = ("norm", "reduce_euclidean_norm", "vector_norm")
# A point at which each function is smooth.
_HARMLESS = {
    **dict.fromkeys((*_LOGS, "sqrt", "rsqrt", "pow", "power", "reciprocal", "lgamma"), "ones_like"),
    **dict.fromkeys((*_ARCS, "exp", "expm1", "log1p", "atanh", "arctanh"), "zeros_like"),
}
_SAFE_ARC = '''
def safe_NAME(x):
    """NAME, with a slope of 0 and not infinity at -1 and 1."""
    inside = {xp.abs}(x) < 1
    return {xp.NAME}({xp.where}(inside, x, {xp.stop_gradient}({xp.sign}(x))))
'''
_SAFE_POWER = '''
def safe_power(base, exponent):
    """A power, with a slope of 0 and not infinity where the base is 0."""
    positive = base > 0
    power = {xp.where}(positive, base, {xp.ones_like}(base)) ** exponent
    return {xp.where}(positive, power, {xp.zeros_like}(power))
'''
_SAFE_LOG = '''
def nonzero(x):
    """`x`, with a tiny constant in place of 0, whose logarithm is infinite."""
    return {xp.where}({xp.eq}(x, 0), 1e-30 * {xp.ones_like}(x), x)
'''
_SAFE_ANGLE = '''
def safe_arctan2(y, x):
    """The angle, with a slope of 0 and not NaN at the origin."""
    return {xp.arctan2}(y, {xp.where}({xp.eq}(x * x + y * y, 0), {xp.ones_like}(x), x))
'''


def _first(document: Document, call: cst.Call) -> cst.BaseExpression | None:
    return next(iter(document.operands(call)), None)


def fuse(site: Site) -> Iterator[Patch]:
    """A logarithm of something that underflows or overflows, as one stable op."""
    document = site.document
    for call in site.calls("log", "log1p"):
        inner = document.value(_first(document, call) or call)
        if callee(call) == "log" and isinstance(inner, cst.BinaryOperation) and isinstance(inner.operator, cst.Add):
            sides = [side for side in (inner.left, inner.right) if number(side) != 1]
            inner, stable = sides[0], {"exp": "softplus"} if len(sides) == 1 else {}
        else:
            stable = (
                {"softmax": "log_softmax", "sigmoid": "log_sigmoid"} if callee(call) == "log" else {"exp": "softplus"}
            )
        if isinstance(inner, cst.Call) and callee(inner) in stable and not document.is_method(inner):
            name, arguments = (
                stable[callee(inner)],
                document.code(inner.with_changes(func=cst.Name("f"), lpar=(), rpar=())),
            )
            edit = site.edit().replace(call, f"{{xp.{name}}}{{0}}", arguments[1:])
            yield Patch(edit, f"use {name}, which neither overflows nor underflows")


def _singular_inputs(site: Site) -> Iterator[tuple[cst.BaseExpression, cst.BaseExpression, str]]:
    """Each op on the line that is singular somewhere, the input that makes it so, and a harmless stand-in."""
    for node in site.nodes((cst.Call, cst.BinaryOperation)):
        if isinstance(node, cst.Call):
            if callee(node) in _HARMLESS and (value := _first(site.document, node)):
                yield node, value, _HARMLESS[callee(node)]
        elif not isinstance(node, cst.BinaryOperation):
            continue
        elif isinstance(node.operator, cst.Divide) and number(node.right) is None:
            yield node, node.right, "ones_like"
        elif isinstance(node.operator, cst.Power) and not _is_whole(node.right):
            yield node, node.left, "ones_like"


def _is_whole(exponent: cst.BaseExpression) -> bool:
    return (value := number(exponent)) is not None and value >= 1


def guard_unused_branch(site: Site) -> Iterator[Patch]:
    """`where` differentiates the branch that it does not take, so that branch needs a harmless input."""
    document, edit = site.document, site.edit()
    for node, value, harmless in _singular_inputs(site):
        flow = Downstream(document, node)
        for where in (call for call in flow.calls() if callee(call) == "where" and len(call.args) == 3):
            condition, taken, _ = (arg.value for arg in where.args)
            if flow.carries(condition):
                continue
            branches = ["{1}", f"{{xp.{harmless}}}({{1}})"][:: 1 if flow.carries(taken) else -1]
            test = _known_before(document, condition, node)
            edit.replace(value, f"{{xp.where}}({{0}}, {', '.join(branches)})", document.code(test), value)
            break
    if edit:
        yield Patch(edit, "give the branch that where() does not take a harmless input")


def _known_before(document: Document, condition: cst.BaseExpression, node: cst.CSTNode) -> cst.BaseExpression:
    """The condition, written out if its name is bound only after `node`."""
    run = document.run_between(node, condition)
    bound = {name for line in run[:-1] for name in written(document, line)}
    return document.value(condition) if bound.intersection(names(document, condition)) else condition


def safe_forms(site: Site) -> Iterator[Patch]:
    document = site.document
    nodes = site.nodes((cst.Call, cst.BinaryOperation))
    patches = []
    for node in nodes:
        edit = site.edit()
        if what := _make_safe(edit, node):
            patches.append(Patch(edit, f"use a form of {what} whose gradient is finite at its singular point"))
    yield from patches[:1]
    edit = site.edit()
    if len([node for node in nodes if _make_safe(edit, node)]) > 1:
        yield Patch(edit, "use forms of this line's ops whose gradients are finite at their singular points")
    yield from patches[1:]
    edit = site.edit()
    for value in filter(None, (_first(document, call) for call in site.calls(*_LOGS))):
        edit.replace(value, "{xp.clip}({0}, 1e-7, float('inf'))", value)
    if edit:
        yield Patch(edit, "keep the logarithm's input above zero", exact=False, same_loss=False)


def _make_safe(edit: Edit, node: cst.BaseExpression) -> str:
    """Rewrites one op, and returns its name; empty if it has no safe form."""
    if isinstance(node, cst.BinaryOperation):
        if isinstance(node.operator, cst.Divide) and number(node.right) is None:
            edit.replace(node, "{gradmend}.surrogates.safe_divide({0}, {1})", node.left, node.right)
            return "the division"
        return _safe_power(edit, node, node.left, node.right) if isinstance(node.operator, cst.Power) else ""
    assert isinstance(node, cst.Call)
    name, operands = callee(node), edit.document.operands(node)
    if not operands or edit.document.package(node) in ("numpy", "math", "gradmend"):
        return ""
    if name == "sqrt":
        edit.replace(node, "{gradmend}.surrogates.safe_sqrt({0})", operands[0])
    elif name in _NORMS:
        return _safe_norm(edit, node, operands)
    elif name in ("reduce_std", "std"):
        variance = {"std": "var", "reduce_std": "reduce_variance"}[name]
        edit.change(node, lambda call: call.with_changes(func=_renamed(call.func, variance)))
        edit.replace(node, "{gradmend}.surrogates.safe_sqrt({0})", node)
    elif name in _ARCS:
        edit.replace(node, "{0}({1})", edit.helper(node, _SAFE_ARC.replace("NAME", _ARCS[name])), operands[0])
    elif name in _LOGS:
        edit.replace(operands[0], "{0}({1})", edit.helper(node, _SAFE_LOG), operands[0])
    elif name in ("pow", "power") and len(operands) == 2:
        return _safe_power(edit, node, *operands)
    elif name in ("divide", "truediv", "div") and len(operands) == 2:
        edit.replace(node, "{gradmend}.surrogates.safe_divide({0}, {1})", *operands)
    elif name in ("atan2", "arctan2") and len(operands) == 2:
        edit.replace(node, "{0}({1}, {2})", edit.helper(node, _SAFE_ANGLE), *operands)
    else:
        return ""
    return name


def _renamed(function: cst.BaseExpression, name: str) -> cst.BaseExpression:
    return function.with_changes(attr=cst.Name(name)) if isinstance(function, cst.Attribute) else function


def _safe_power(edit: Edit, node: cst.BaseExpression, base: cst.BaseExpression, exponent: cst.BaseExpression) -> str:
    if _is_whole(exponent) or not any(find(base, cst.Name)):
        return ""
    if number(exponent) == 0.5:
        edit.replace(node, "{gradmend}.surrogates.safe_sqrt({0})", base)
    else:
        edit.replace(node, "{0}({1}, {2})", edit.helper(node, _SAFE_POWER), base, exponent)
    return "the power"


def _safe_norm(edit: Edit, call: cst.Call, operands: list[cst.BaseExpression]) -> str:
    rest: list[cst.BaseExpression | None] = [*operands[1:], None, None]
    order = None if callee(call) == "reduce_euclidean_norm" else rest.pop(0) or argument(call, None, "ord", "p")
    if order is not None and edit.document.code(order).strip("'\"") not in ("2", "2.0", "euclidean", "fro", "None"):
        return ""
    given = {
        "axis": rest[0] or argument(call, None, "axis", "dim"),
        "keepdims": argument(call, None, "keepdims", "keepdim"),
    }
    options = "".join(f", {name}={edit.document.code(value)}" for name, value in given.items() if value)
    edit.replace(call, "{gradmend}.surrogates.safe_norm({0}{1})", operands[0], options)
    return "the norm"
