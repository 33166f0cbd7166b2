"""not-updated and exploding, where the weights are values or the rate is a number in the file."""

import re
from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site, Target
from gradmend.fix.syntax import Document, argument, callee, find, positional, receiver
from gradmend.fix.syntax.flow import free_names, names, targets, written
from gradmend.fix.syntax.nodes import items, last_name, number, only, parameters

_LOOPS = (cst.For, cst.While)
_RATE_KEYWORDS = ("lr", "learning_rate", "step_size")
_OPTIMIZERS = re.compile(r"optim|^optax\.")
RATES = (0.01, 0.1)
"""For an update that the script lacks. Training each briefly decides between them."""


def _rates(site: Site) -> Iterator[cst.BaseExpression]:
    """The numbers that may be the learning rate, nearest to the finding first."""
    document, given = site.document, []
    for call in find(document.module, cst.Call):
        name = document.qualified(call.func)
        is_optimizer = bool(_OPTIMIZERS.search(name)) and "schedule" not in name.lower() and "clip" not in name
        given.append(argument(call, int(name.startswith("torch.")) if is_optimizer else None, *_RATE_KEYWORDS))
    for product in find(document.module, cst.BinaryOperation):
        outer = document.parent(product)
        is_taken_off = isinstance(getattr(outer, "operator", None), (cst.Subtract, cst.SubtractAssign))
        is_taken_off |= callee(document.consumer(product)) in ("assign_sub", "sub_")
        is_rate = last_name(product.left) in _RATE_KEYWORDS or site.statement is document.statement(product)
        if is_taken_off and is_rate and isinstance(product.operator, cst.Multiply):
            given.append(product.left)
    near = sorted(filter(None, given), key=lambda node: abs(document.line(node) - site.position.line))
    yield from (value for value in dict.fromkeys(map(document.value, near)) if number(value))


def lower_rate(site: Site) -> Iterator[Patch]:
    for node in list(_rates(site))[:1]:
        for power in range(1, 7):
            rate = f"{(number(node) or 0) / 10**power:.6g}"
            edit = site.edit().replace(node, "{0}", rate)
            yield Patch(edit, f"lower the learning rate to {rate}", exact=False, target=Target.UPDATE)


def _updated(document: Document, call: cst.Call) -> list[cst.BaseExpression | None]:
    """For each result of `call`, the argument of which it is the new value."""
    if callee(call) == "apply_updates":
        return [argument(call, 0, "params", "model")]
    if callee(call) == "apply_gradients" and argument(call, None, "grads"):
        return [receiver(call)]
    if document.qualified(call.func).endswith(("tree.map", "tree_map")):
        return [argument(call, 1)]
    made = document.value(call.func)
    inner = argument(made, 0) if isinstance(made, cst.Call) and callee(made).endswith("jit") else None
    function = document.definition(inner or call.func)
    results = [node.value for node in find(function, cst.Return) if node.value] if function else []
    if function is None or not results:
        return []
    given = dict(zip(parameters(function), positional(call), strict=False))
    return [given.get(_origin(document, item, given)) for item in items(results[-1])]


def _origin(document: Document, result: cst.BaseExpression, given: dict[str, cst.BaseExpression]) -> str:
    """The parameter that a returned value is a new version of."""
    if (name := last_name(result).removeprefix("new_").removesuffix("_new")) in given:
        return name
    value = document.value(result)
    if isinstance(value, cst.Call):
        return last_name(next(iter(_updated(document, value)), None) or value)
    return last_name(value.left) if isinstance(value, cst.BinaryOperation) else ""


def keep_update(site: Site) -> Iterator[Patch]:
    """New weights that are dropped, or bound to a name that nothing reads."""
    document = site.document
    for line in find(document.module, cst.SimpleStatementLine):
        small = only(line)
        if not isinstance(small, (cst.Expr, cst.Assign)) or not isinstance(small.value, cst.Call):
            continue
        old, bound = _updated(document, small.value), targets(line)
        if len(bound) not in (0, len(old)):
            continue
        scope = next(document.ancestors(line, (*_LOOPS, cst.FunctionDef)), document.module)
        reads = [name.value for name in find(scope, cst.Name) if name not in bound]
        new = [document.code(target) for target in bound] or ["_"] * len(old)
        kept = [
            document.code(value)
            if isinstance(value, (cst.Name, cst.Attribute)) and (name == "_" or name not in reads)
            else name
            for value, name in zip(old, new, strict=True)
        ]
        if kept != new:
            edit = site.edit()
            target = cst.AssignTarget(edit.expression("{0}", ", ".join(kept)))  # type: ignore[arg-type]
            edit.change(small, lambda node, target=target: cst.Assign([target], node.value))  # type: ignore[misc]
            yield Patch(edit, "keep the updated weights for the next step", target=Target.UPDATE)


def return_update(site: Site) -> Iterator[Patch]:
    """A step function computes new weights, and returns the ones that it was given."""
    document = site.document
    for function in document.functions():
        lines = document.statements(function)
        for line, small in ((line, only(line)) for line in lines):
            if not (isinstance(small, cst.Assign) and isinstance(small.value, cst.Call)):
                continue
            old, new = [*_updated(document, small.value), None][0], written(document, line)
            later = lines[lines.index(line) + 1 :]
            if old is None or len(new) != 1 or new[0] in free_names(document, later):
                continue
            for result in (item for node in find(function, cst.Return) if node.value for item in items(node.value)):
                if names(document, result) == names(document, old):
                    edit = site.edit().replace(result, "{0}", new[0])
                    yield Patch(edit, "return the updated weights, and not the old ones", target=Target.UPDATE)
