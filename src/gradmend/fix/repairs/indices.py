"""discrete-op: surrogates for ops that return positions, such as argmax, argsort and sampling."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from gradmend.fix.repairs.floats import Floats, cast_type
from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import Document, Edit, argument, callee, find
from gradmend.fix.syntax.nodes import items, last_name

_S = "{gradmend}.surrogates"
_ROOM_FOR_PICKS = "[..., None, :]"
_SHAPING = {"squeeze", "reshape", "flatten", "view"}
_POSITION = '''
def soft_position(weights, axis):
    """Where the 1 is in a one-hot tensor, as a float that has the tensor's gradient."""
    return {xp.sum}(weights * ({xp.cumsum}({xp.ones_like}(weights), axis) - 1), axis)
'''
_LOOKUP = '''
def soft_lookup(look_up, position, weights):
    """What `look_up` gives for each possible position, summed under `weights`, which have a gradient."""
    options = [look_up({xp.zeros_like}(position) + index) for index in range(weights.shape[-1])]
    weights = {xp.reshape}(weights, [-1, *options[0].shape[1:], len(options)])
    return {xp.sum}({xp.stack}(options, -1) * weights, -1)
'''


def _axis(document: Document, call: cst.Call, default: str) -> str:
    axis = argument(call, None, "axis", "dim") or [*document.operands(call), None][1]
    return document.code(axis) if axis else default


def ranks(site: Site) -> Iterator[Patch]:
    """`argsort(argsort(x))` is the rank of each element."""
    document = site.document
    for inner in site.calls("argsort"):
        outers = (call for call in map(document.consumer, document.uses(inner)) if callee(call) == "argsort")
        for outer in filter(None, outers):
            order = argument(inner, None, "direction", "descending")
            sign = "-" if order and document.code(order).strip("'\"") in ("DESCENDING", "True") else ""
            template, axis = f"{_S}.rank({sign}{{0:p}}, axis={{1}})", _axis(document, inner, "-1")
            edit = site.edit().replace(outer, template, document.code(document.operands(inner)[0]), axis)
            Floats(site, edit, [outer])
            yield Patch(edit, "keep the ranks, and give them a surrogate gradient", exact=False)


@dataclass(frozen=True)
class _Choice:
    """An op that picks positions along an axis."""

    call: cst.Call
    scores: cst.BaseExpression
    axis: str
    weights: str
    """A template for the weight of each position, with `{1}` for the scores and `{2}` for the axis."""
    is_soft: bool = False
    """The weights are chances, so the value has to come from the op itself."""
    adds_axis: bool = False
    """Its result has a last axis for several picks."""


@dataclass(frozen=True)
class _Use:
    node: cst.BaseExpression
    weights: str


def _choice(document: Document, call: cst.Call) -> _Choice | None:
    name, operands, package = callee(call), document.operands(call), document.package(call)
    if not operands:
        return None
    if name in ("argmax", "argmin"):
        counts_down_rows = package == "tensorflow" and "keras" not in document.qualified(call.func)
        weights = f"{_S}.one_hot_argmax({'{1}' if name == 'argmax' else '-{1:p}'}, axis={{2}})"
        return _Choice(call, operands[0], _axis(document, call, "0" if counts_down_rows else "-1"), weights)
    if name in ("categorical", "stateless_categorical", "multinomial", "top_k", "topk"):
        is_keyed = package == "jax" and name == "categorical"
        scores = argument(call, None, "logits") or operands[min(is_keyed, len(operands) - 1)]
        weights = "{1:p}" if name == "multinomial" and package != "tensorflow" else "{xp.softmax}({1}, -1)"
        return _Choice(call, scores, "-1", weights, is_soft=True, adds_axis=not is_keyed)
    return None


def choices(site: Site) -> Iterator[Patch]:
    document = site.document
    for choice in filter(None, (_choice(document, call) for call in site.nodes(cst.Call))):
        edit, results = site.edit(), _positions(document, choice.call)
        uses = [use for result in results for use in _uses(document, result, choice.weights, choice.adds_axis)]
        rewritten = [use.node for use in uses if _look_up(edit, choice, use)]
        looked_up = rewritten or [use.node for use in uses if _any_lookup(edit, choice, use)]
        if not looked_up:
            _as_numbers(site, edit, choice, results)
        elif not choice.is_soft and document.uses(choice.call) == rewritten != [choice.call]:
            edit.remove(document.statement(choice.call))
        if edit:
            yield Patch(edit, f"keep what {callee(choice.call)} picks, and give it a surrogate gradient", exact=False)


def _positions(document: Document, call: cst.Call) -> list[cst.BaseExpression]:
    """The expressions that stand for the positions: `top_k` returns them second, after the values."""
    if callee(call) not in ("top_k", "topk"):
        return [call]
    parent = document.parent(call)
    if isinstance(parent, cst.Assign) and len(targets := items(parent.targets[0].target)) == 2:
        mentions = (name for name in find(document.scope(call), cst.Name) if name.value == last_name(targets[1]))
        return [name for name in mentions if document.line(name) > document.line(call) and document.is_variable(name)]
    parts = map(document.parent, document.uses(call))
    return [
        part
        for part in parts
        if isinstance(part, cst.BaseExpression) and document.code(part).endswith((".indices", "[1]"))
    ]


def _as_numbers(site: Site, edit: Edit, choice: _Choice, results: list[cst.BaseExpression]) -> None:
    weights = choice.weights + _ROOM_FOR_PICKS * choice.adds_axis
    for result in results:
        position = f"{edit.helper(choice.call, _POSITION)}({weights}, {{2}})"
        template = f"{_S}.straight_through({{0}}, {position})" if choice.is_soft else position
        edit.replace(result, template, result, edit.document.code(choice.scores), choice.axis)
    Floats(site, edit, results)


def _uses(document: Document, node: cst.BaseExpression, weights: str, has_picks: bool) -> Iterator[_Use]:
    """The uses of a position, beyond casts and the dropping of an axis of one pick."""
    for use in document.uses(node):
        call, parent = document.consumer(use), document.parent(use)
        if call is not None and (callee(call) in _SHAPING or "int" in cast_type(document, call)):
            yield from _uses(document, call, weights, has_picks and callee(call) not in _SHAPING)
        elif isinstance(parent, cst.Subscript):
            yield from _uses(document, parent, weights, False)
        else:
            yield _Use(use, weights + _ROOM_FOR_PICKS * has_picks)


def _look_up(edit: Edit, choice: _Choice, use: _Use) -> bool:
    """Rewrites a use that looks something up by the position. False if it is no such use."""
    for form in (_one_hot, _row, _match, _confusion):
        if found := form(edit.document, use.node, use.weights):
            node, template, *parts = found
            template = f"{_S}.straight_through({{0}}, {template})" if choice.is_soft else template
            edit.replace(node, template, node, edit.document.code(choice.scores), choice.axis, *parts)
            return True
    return False


# Each form gives the expression to replace, a template for it in terms of the weights, and its parts from `{3}` on.
_Form = tuple[cst.BaseExpression, str, *tuple[cst.BaseExpression, ...]] | None
_LABELS = "{xp.one_hot}({xp.cast}({3}, dtype={xp.int64}), {1:p}.shape[-1])"


def _one_hot(document: Document, use: cst.BaseExpression, weights: str) -> _Form:
    call = document.consumer(use)
    return (call, weights) if call is not None and callee(call) == "one_hot" else None


def _row(document: Document, use: cst.BaseExpression, weights: str) -> _Form:
    call, template = document.consumer(use), f"{{xp.tensordot}}({weights}, {{3}}, 1)"
    if isinstance(document.parent(use), cst.Index):
        subscript = next(document.ancestors(use, cst.Subscript))
        return (subscript, template, subscript.value) if len(subscript.slice) == 1 else None
    if (
        call is not None
        and callee(call) in ("gather", "take", "embedding_lookup")
        and len(document.operands(call)) == 2
    ):
        return call, template, document.operands(call)[0]
    if call is not None and isinstance(layer := document.value(call.func), cst.Call) and callee(layer) == "Embedding":
        table = "{3}.embeddings" if "keras" in document.qualified(layer.func) else "{3}.weight"
        return call, template.replace("{3}", table), call.func
    return None


def _match(document: Document, use: cst.BaseExpression, weights: str) -> _Form:
    call, parent = document.consumer(use), document.parent(use)
    parent = document.parent(parent) if isinstance(parent, cst.ComparisonTarget) else parent
    template = f"{{xp.sum}}({weights} * {_LABELS}, -1)"
    if call is not None and callee(call) in ("equal", "eq"):
        return call, template, next(side for side in document.operands(call) if side is not use)
    if isinstance(parent, cst.Comparison) and isinstance(parent.comparisons[0].operator, cst.Equal):
        return parent, template, parent.comparisons[0].comparator if parent.left is use else parent.left
    return None


def _confusion(document: Document, use: cst.BaseExpression, weights: str) -> _Form:
    call = document.consumer(use)
    if call is None or callee(call) != "confusion_matrix" or argument(call, 1, "predictions") is not use:
        return None
    labels = argument(call, 0, "labels") or use
    return call, f"{{xp.matmul}}({{xp.transpose}}({_LABELS}), {weights})", labels


def _any_lookup(edit: Edit, choice: _Choice, use: _Use) -> bool:
    """A look-up by several indices, one of which is the position, is repeated for each position that it could be."""
    document, variable = edit.document, edit.document.fresh_name("position")
    node, code = use.node, variable
    while not _is_lookup(node) and not choice.adds_axis:
        outer = next(document.ancestors(node, cst.BaseExpression), None)
        if isinstance(outer, (cst.BinaryOperation, cst.Comparison)):
            return False
        if outer is None or document.statement(outer) is not document.statement(node):
            uses = document.uses(node)
            if len(uses) != 1 or uses[0] is node:
                return False
            node = uses[0]
        else:
            node, code = outer, document.code(outer.deep_replace(node, cst.parse_expression(code)))
    if choice.adds_axis:
        return False
    template = f"{edit.helper(node, _LOOKUP)}(lambda {variable}: {{3}}, {{4}}, {use.weights})"
    template = f"{_S}.straight_through({{0}}, {template})" if choice.is_soft else template
    edit.replace(node, template, node, document.code(choice.scores), choice.axis, code, document.code(use.node))
    return True


def _is_lookup(node: cst.BaseExpression) -> bool:
    return isinstance(node, cst.Subscript) or callee(node) in (
        "gather",
        "gather_nd",
        "take_along_axis",
        "take_along_dim",
    )
