"""overwritten: makes a new tensor in place of the write, or holds an optimizer's step back."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import Document, Edit, argument, callee, find, receiver
from gradmend.fix.syntax.flow import targets
from gradmend.fix.syntax.nodes import last_name, only, with_argument, without_argument
from gradmend.frameworks.torch.mending import loops

_WHY = "make a new tensor, since the backward pass needs the old one"
_WITHOUT_TWIN = {"zero_": "{torch}.zeros_like({0})", "fill_": "{torch}.full_like({0}, {1})", "copy_": "{1:p}.clone()"}


def out_of_place(site: Site) -> Iterator[Patch]:
    document, statement = site.document, site.statement
    small = only(statement) if statement else None
    if statement and isinstance(small, cst.AugAssign) and not isinstance(small.target, cst.Subscript):
        yield Patch(_spelled_out(site.edit(), small), _WHY)
    for call in site.nodes(cst.Call):
        name, owner = callee(call), receiver(call)
        if owner is None or not name.endswith("_") or name.endswith("__") or name == "requires_grad_":
            continue
        edit, operands = site.edit(), document.operands(call)
        if name in _WITHOUT_TWIN:
            edit.replace(call, _WITHOUT_TWIN[name], *operands)
        else:
            edit.change(call.func, lambda old: old.with_changes(attr=cst.Name(old.attr.value[:-1])))
        if isinstance(small, cst.Expr) and small.value is call:
            if not isinstance(operands[0], (cst.Name, cst.Attribute)):
                continue
            edit.change(small, lambda old, to=operands[0]: cst.Assign([cst.AssignTarget(to)], old.value))  # type: ignore[misc]
        yield Patch(edit, _WHY)


def _spelled_out(edit: Edit, small: cst.AugAssign) -> Edit:
    operator = edit.document.code(small.operator).strip().removesuffix("=")
    value = edit.expression(f"{{0}} {operator} {{1:p}}", small.target, small.value)
    is_tighter = isinstance(small.value, cst.BinaryOperation) and isinstance(small.value.operator, _PRODUCTS)
    if operator in "+-" and is_tighter:
        value = edit.expression(f"{{0}} {operator} {{1}}", small.target, small.value)
    return edit.change(small, lambda old: cst.Assign([cst.AssignTarget(old.target)], value))


_PRODUCTS = (cst.Multiply, cst.Divide, cst.MatrixMultiply, cst.Power)


def clone_around_item(site: Site) -> Iterator[Patch]:
    """A write to part of a tensor spoils the whole of it, and every view of it that an op has kept."""
    document, statement = site.document, site.statement
    written = [target for target in targets(statement) if isinstance(target, cst.Subscript)] if statement else []
    for target in written[:1]:
        assert statement is not None
        whole: cst.BaseExpression = target
        while isinstance(whole, cst.Subscript):
            whole = whole.value
        small, name = only(statement), document.code(whole)
        region = next(document.ancestors(statement, loops.LOOPS), statement)
        region = region if document.scope(region) is document.scope(statement) else statement
        reads = [
            node
            for node in find(statement if loops.backwards(document, region) else region, cst.Subscript)
            if document.code(node.value) == name and node not in targets(document.statement(node))
        ]
        of_parts = site.edit()
        for node in reads:
            of_parts.replace(node, "{0}.clone()", node)
        if of_parts:
            yield Patch(of_parts, f"read copies of the parts of {name}, which the write cannot spoil")
        yield Patch(site.edit().insert_before(statement, "{0} = {0}.clone()", name), f"write to a copy of {name}")
        if isinstance(small, cst.AugAssign):
            operator, edit = document.code(small.operator).strip().removesuffix("="), site.edit()
            edit.insert_after(
                statement, f"{{0}} = {{0}}.clone() {operator} {{1:p}}", document.code(target), small.value
            )
            yield Patch(edit.remove(statement), f"read a copy of the part of {name} that is written")


def drop_inplace_flag(site: Site) -> Iterator[Patch]:
    """Those on the line, or of the layers that it calls; failing that, each one in the file, and then all."""
    document = site.document
    flagged = [call for call in find(document.module, cst.Call) if _is_inplace(call)]
    called = [*site.nodes(cst.Call), *(document.value(call.func) for call in site.nodes(cst.Call))]
    near = [call for call in flagged if any(document.contains(outer, call) for outer in called)]
    for calls in (*([call] for call in (near or flagged)[:3]), flagged):
        edit = site.edit()
        for call in calls:
            edit.change(call, lambda old: without_argument(old, "inplace") if old.args[-1].keyword else _bare(old))
        if edit:
            yield Patch(edit, "drop inplace=True, since the backward pass needs the layer's input")


def _is_inplace(call: cst.Call) -> bool:
    flag = argument(call, {"ReLU": 0, "LeakyReLU": 1, "Dropout": 1}.get(callee(call)), "inplace")
    return flag is not None and last_name(flag) == "True"


def _bare(call: cst.Call) -> cst.Call:
    kept = [arg.with_changes(comma=cst.MaybeSentinel.DEFAULT) for arg in call.args[:-1]]
    return call.with_changes(args=kept)


def step_last(site: Site) -> Iterator[Patch]:
    """Several losses of one forward pass, each with its optimizer: every backward pass has to precede every step."""
    document, statement = site.document, site.statement
    if statement is None or not loops.steps(document, statement):
        return
    block = document.block(statement)
    passes = [line for line in block if loops.backwards(document, line)]
    steps = [line for line in block if loops.steps(document, line)]
    owners = [document.code(loops.stepped(document, loops.steps(document, line)[0]) or line) for line in steps]
    if len(passes) < 2 or len(set(owners)) != len(passes) or len(steps) != len(passes):
        return
    edit = site.edit().move(steps[:-1], steps[-1])
    for line, owner in zip(passes, owners, strict=True):
        given = edit.expression("{0}", _parameters(document, owner))
        edit.change(loops.backwards(document, line)[0], lambda old, given=given: with_argument(old, "inputs", given))  # type: ignore[misc]
    seen: set[str] = set()
    for line in (line for line in block[: block.index(passes[-1])] if loops.clearings(document, line)):
        if (code := document.code(only(line))) in seen:
            edit.remove(line)
        seen.add(code)
    yield Patch(edit, "give each optimizer the gradient of its own loss, and step them after the last backward pass")


def _parameters(document: Document, optimizer: str) -> str:
    made = loops.optimizers(document).get(optimizer)
    given = argument(made, 0, "params") if made and isinstance(document.parent(made), cst.Assign) else None
    if given is not None and callee(given) == "parameters":
        return f"list({document.code(given)})"
    return f'{optimizer}.param_groups[0]["params"]'
