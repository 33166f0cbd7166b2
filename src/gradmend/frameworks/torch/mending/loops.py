"""Finds the parts of a PyTorch training loop in a file: its optimizers, backward passes, steps and clearings."""

import re

import libcst as cst

from gradmend.fix.repairs.site import Site
from gradmend.fix.syntax import Document, callee, find, positional, receiver
from gradmend.fix.syntax.flow import free_names, names, targets, written
from gradmend.fix.syntax.nodes import last_name, parameters

LOOPS = (cst.For, cst.While)


def constructions(document: Document, root: cst.CSTNode | None = None) -> list[cst.Call]:
    """The calls that make an optimizer."""
    made = ((call, document.qualified(call.func)) for call in find(root or document.module, cst.Call))
    return [call for call, name in made if re.search(r"\.optim\.[A-Z]\w+$|^transformers\..*Ada\w+$", name)]


def optimizers(document: Document) -> dict[str, cst.Call]:
    """Each optimizer's name, with the call that makes it."""
    made = ((target, call) for call in constructions(document) for target in targets(document.statement(call)))
    return {document.code(target): call for target, call in made}


def is_optimizer(document: Document, node: cst.BaseExpression | None) -> bool:
    if node is None or is_scheduler(document, node):
        return False
    known = {name.rpartition(".")[2] for name in optimizers(document)}
    # One that was handed in shows only by its name.
    return last_name(node) in known or "opt" in (last_name(node) or callee(node)).lower()


def is_scheduler(document: Document, node: cst.BaseExpression) -> bool:
    made = document.value(node)
    return "schedule" in (document.qualified(made.func) if isinstance(made, cst.Call) else last_name(node))


def stepped(document: Document, call: cst.Call) -> cst.BaseExpression | None:
    """The optimizer of `optimizer.step()` or of a gradient scaler's `scaler.step(optimizer)`."""
    owners = (receiver(call), *positional(call)[:1]) if callee(call) == "step" else ()
    return next((owner for owner in owners if is_optimizer(document, owner)), None)


def steps(document: Document, root: cst.CSTNode) -> list[cst.Call]:
    return [call for call in document.calls(root, "step") if stepped(document, call)]


def backwards(document: Document, root: cst.CSTNode) -> list[cst.Call]:
    return document.calls(root, "backward", "manual_backward")


def clearings(document: Document, root: cst.CSTNode) -> list[cst.Call]:
    return document.calls(root, "zero_grad")


def nearest_backwards(site: Site) -> list[cst.Call]:
    """Those of the innermost function on the finding's stack that has any, or else all in the file."""
    document = site.document
    every = backwards(document, document.module)
    for frame in (frame for frame in site.frames() if frame.document is document):
        if own := [call for call in every if document.scope(call) is (frame.function or document.module)]:
            return own
    return every


def trains(document: Document, optimizer: str, expression: cst.CSTNode) -> bool:
    """Whether `expression` names something that the optimizer was given. True if its making is out of sight."""
    if (made := optimizers(document).get(optimizer)) is None:
        return True
    given = [document.value(arg.value) for arg in made.args if arg.keyword is None or arg.keyword.value == "params"]
    return any(set(names(document, node)) & set(names(document, expression)) for node in given)


def set_up_and_forward(document: Document, node: cst.CSTNode) -> tuple[cst.FunctionDef, cst.FunctionDef] | None:
    """The `__init__` and the `forward` of the class around `node`."""
    owner = next(document.ancestors(node, cst.ClassDef), None)
    methods = {method.name.value: method for method in find(owner, cst.FunctionDef)} if owner else {}
    return (methods["__init__"], methods["forward"]) if {"__init__", "forward"} <= methods.keys() else None


def is_movable(document: Document, statement: cst.BaseStatement, method: cst.FunctionDef) -> bool:
    """Whether it reads no local variable of its method, but for `self`."""
    local = {*parameters(method), *written(document, method)} - {"self"}
    return local.isdisjoint(free_names(document, [statement]))
