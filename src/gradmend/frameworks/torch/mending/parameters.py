"""Repairs that get parameters to the optimiser, and computed weights into a module."""

import re
from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site, Target
from gradmend.fix.syntax import Document, argument, callee, find, receiver
from gradmend.fix.syntax.flow import names, targets, written
from gradmend.fix.syntax.nodes import last_name, only, without_argument
from gradmend.frameworks.torch.mending import loops

_CONTAINERS = {cst.List: "List", cst.ListComp: "List", cst.Dict: "Dict", cst.DictComp: "Dict"}
_ADDS_PARAMETERS = ("add_adapter", "load_adapter", "add_module", "append", "resize_token_embeddings")
_MOVES = ("to", "cuda", "float", "double", "view", "reshape")


def _is_attribute(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Attribute) and last_name(node.value) == "self"


def _makes_modules(document: Document, node: cst.CSTNode) -> bool:
    classes = {owner.name.value for owner in find(document.module, cst.ClassDef)}
    calls = find(node, cst.Call)
    return any(document.qualified(call.func).startswith("torch.nn") or callee(call) in classes for call in calls)


def register(site: Site) -> Iterator[Patch]:
    """`parameters()` sees neither into a plain list or dict, nor a plain tensor."""
    document, edit = site.document, site.edit()
    for node in find(document.module, cst.Assign):
        target, value = node.targets[0].target, node.value
        if not _is_attribute(target):
            continue
        grown = document.calls(document.scope(node), "append", "extend")
        filled = [value, *(call for call in grown if document.code(receiver(call) or call) == document.code(target))]
        if type(value) in _CONTAINERS and any(_makes_modules(document, part) for part in filled):
            kind = "Parameter" if any(document.calls(part, "Parameter") for part in filled) else "Module"
            edit.replace(value, f"{{nn}}.{kind}{_CONTAINERS[type(value)]}({{0}})", value)
        elif isinstance(value, cst.Call) and callee(value) != "Parameter" and argument(value, None, "requires_grad"):
            edit.change(value, lambda call: without_argument(call, "requires_grad"))
            edit.replace(value, "{nn}.Parameter({0})", value)
    if edit:
        yield Patch(
            edit,
            "register these with the module, so that parameters() hands them to the optimiser",
            target=Target.UPDATE,
        )


def make_optimizer_later(site: Site) -> Iterator[Patch]:
    """An optimiser holds the parameters that existed when it was made."""
    document = site.document
    for call in loops.constructions(document):
        made, models = document.statement(call), document.calls(call, "parameters", "named_parameters")
        owners = [document.code(receiver(model) or model) for model in models]
        block = document.block(made)
        changes = [line for line in block[block.index(made) + 1 :] if _changes_model(document, line, owners)]
        if changes:
            between = block[block.index(made) + 1 : block.index(changes[-1])]
            users = [line for line in between if set(written(document, made)).intersection(names(document, line))]
            edit = site.edit().move([made, *users], changes[-1], after=True)
            why = "make the optimiser after the model's last change, so that it gets the new parameters"
            yield Patch(edit, why, target=Target.UPDATE)


def _changes_model(document: Document, line: cst.BaseStatement, models: list[str]) -> bool:
    parts = tuple(model + mark for model in models for mark in ".[")
    small = only(line)
    if isinstance(small, cst.Expr):
        return callee(small.value) in _ADDS_PARAMETERS and document.code(small.value).startswith(parts)
    bound = [document.code(target) for target in targets(line)] if isinstance(small, cst.Assign) else []
    return any(target in models or target.startswith(parts) for target in bound)


def hand_to_optimizer(site: Site) -> Iterator[Patch]:
    """The finding names each parameter by its path from a variable of the script, such as `net.head.weight`."""
    document = site.document
    roots = list(dict.fromkeys(re.split(r"[.\[]", name)[0] for name in site.finding.variables))
    given = [node for made in loops.constructions(document) if (node := argument(made, 0, "params"))]
    if not given or not roots or not set(roots) <= set(names(document, document.module)):
        return
    wanted = [root if root in site.finding.variables else f"*{root}.parameters()" for root in roots]
    alone = wanted[0][1:] if len(wanted) == 1 and wanted[0].startswith("*") else f"[{', '.join(wanted)}]"
    last, why = given[-1], f"hand {' and '.join(roots)} to the optimiser"
    is_repeat = any(last.deep_equals(other) for other in given[:-1])
    if is_repeat or (callee(last) == "parameters" and set(names(document, last)) == set(roots)):
        yield Patch(site.edit().replace(last, "{0}", alone), why, target=Target.UPDATE, is_guess=not is_repeat)
    elif len(given) == 1 and callee(last) == "parameters":
        edit = site.edit().replace(last, "[*{0}, {1}]", last, ", ".join(wanted))
        yield Patch(edit, f"{why} too", target=Target.UPDATE, is_guess=True)


def make_layer_once(site: Site) -> Iterator[Patch]:
    """A layer that `forward` makes has new weights at every call, and the optimizer has none of them."""
    document, edit = site.document, site.edit()
    for made in find(document.module, cst.Assign):
        line, name = document.statement(made), made.targets[0].target
        is_layer = re.match(r"torch\.nn\.(?!Parameter)[A-Z]", document.qualified(getattr(made.value, "func", None)))
        if not is_layer or (methods := loops.set_up_and_forward(document, made)) is None:
            continue
        set_up, forward = methods
        if line in forward.body.body and loops.is_movable(document, line, forward):
            edit.remove(line).insert_after(set_up.body.body[-1], "self.{0} = {1}", last_name(name), made.value)
            for use in document.uses(made.value) if isinstance(name, cst.Name) else ():
                edit.replace(use, "self.{0}", last_name(name))
    if edit:
        yield Patch(edit, "make the layer once, in __init__, so that it is trained", target=Target.UPDATE)


def unfreeze(site: Site) -> Iterator[Patch]:
    """Only where nothing at all is left to train."""
    document, line = site.document, site.statement
    if line is None or not re.search(r"requires_grad( = |_\()False", document.code(only(line))):
        return
    loop = next(document.ancestors(line, cst.For), None)
    if only(line) is not line and site.starves_everything():
        edit = site.edit().remove(loop if loop and len(loop.body.body) == 1 else line)
        yield Patch(edit, "do not freeze these weights, since nothing else trains", is_guess=True)


def flag_last(site: Site) -> Iterator[Patch]:
    """`randn(n, requires_grad=True) * 0.01` is no leaf, and so gets no `.grad`."""
    document = site.document
    flagged = [call for call in find(document.module, cst.Call) if _is_true(argument(call, None, "requires_grad"))]
    edit = site.edit()
    for call in flagged:
        small = only(document.statement(call))
        if (
            not isinstance(small, cst.Assign)
            or small.value is call
            or (document.consumer(call) is small.value and callee(small.value) == "Parameter")
        ):
            continue
        name = document.code(small.targets[0].target)
        is_source = f"{name}.grad" in document.text or any(
            name in names(document, made) for made in loops.constructions(document)
        )
        if is_source:
            edit.change(call, lambda old: without_argument(old, "requires_grad"))
            edit.replace(small.value, "{0:p}.requires_grad_()", small.value)
    if edit:
        yield Patch(edit, "ask for the gradient of the finished tensor, so that it is a leaf")


def _is_true(node: cst.BaseExpression | None) -> bool:
    return node is not None and last_name(node) == "True"


def keep_leaf(site: Site) -> Iterator[Patch]:
    """`Parameter(x).to(t)` is no parameter any more."""
    for call in site.document.calls(site.document.module, *_MOVES):
        made = receiver(call)
        if isinstance(made, cst.Call) and callee(made) == "Parameter" and made.args:
            moved = site.document.code(call.with_changes(func=call.func.with_changes(value=cst.Name("x"))))[1:]
            edit = site.edit().replace(call, "{0}({1:p}{2})", made.func, made.args[0].value, moved)
            yield Patch(edit, f"call {callee(call)}() before the parameter is made, not after")


def lend_tensor(site: Site) -> Iterator[Patch]:
    """A module's weight can be a computed tensor, once the parameter of that name is gone."""
    document, statement = site.document, site.statement
    small = only(statement) if statement else None
    target: cst.BaseExpression
    if isinstance(small, cst.Assign):
        target, value = small.targets[0].target, small.value
    elif isinstance(small, cst.Expr) and isinstance(small.value, cst.Call) and callee(small.value) == "copy_":
        target, value = document.operands(small.value)[:2]
    else:
        return
    target = target.value if isinstance(target, cst.Attribute) and target.attr.value == "data" else target
    value = document.operands(value)[0] if isinstance(value, cst.Call) and callee(value) == "Parameter" else value
    if statement and isinstance(target, cst.Attribute):
        edit = site.edit().insert_after(statement, "del {0}\n{0} = {1}", document.code(target), document.code(value))
        yield Patch(edit.remove(statement), f"make {document.code(target)} the computed tensor itself, not a copy")
