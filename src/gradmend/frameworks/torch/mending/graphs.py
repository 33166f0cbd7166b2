"""Repairs for what keeps PyTorch from recording: `.data`, a shared `detach`, `no_grad` and a short `backward`."""

import re
from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.returns import corrected, is_complete, padded, without_rule
from gradmend.fix.repairs.site import Patch, Site, Target
from gradmend.fix.syntax import argument, callee, find
from gradmend.fix.syntax.flow import names, targets
from gradmend.fix.syntax.nodes import items, last_name, parameters, with_argument, without_argument
from gradmend.frameworks.torch.mending import loops

_PAUSES = ("no_grad", "inference_mode")


def drop_data(site: Site) -> Iterator[Patch]:
    document, edit = site.document, site.edit()
    for node in site.nodes(cst.Attribute):
        if node.attr.value == "data" and document.code(node.value) != "self" and not document.is_target(node):
            edit.replace(node, "{0}", node.value)
    if edit:
        yield Patch(edit, "drop .data, which gives the tensor without its history")
    for call in (call for call in site.calls("Variable", "tensor") if call.args):
        edit = site.edit().replace(call, "{0}", call.args[0].value)
        yield Patch(edit, f"drop {callee(call)}(), which gives the tensor without its history")


def detach_for_first_loss(site: Site) -> Iterator[Patch]:
    """One detached tensor serves two losses, as a generator's batch does in a GAN, and only the first wants that."""
    document = site.document
    for call in site.calls("detach"):
        steps = [
            step
            for step in document.calls(document.scope(call), "backward")
            if document.line(step) > document.line(call)
        ]
        uses = [use for use in document.uses(call) if use is not call]
        early = [use for use in uses if len(steps) > 1 and document.line(use) <= document.line(steps[0])]
        if early and len(early) < len(uses):
            edit = site.edit().replace(call, "{0}", document.operands(call)[0])
            for use in early:
                edit.replace(use, "{0}.detach()", use)
            yield Patch(edit, "detach it for the first loss only, since the next one has to train what made it")


def _shared_training_step(site: Site) -> Iterator[tuple[Site, list[cst.BaseStatement]]]:
    """The statements that train, in a function that runs under the pause and is called from elsewhere too."""
    for frame in site.frames():
        document = frame.document
        functions = [frame.function] if frame.function else []
        for root in (callers := [frame.statement] if frame.statement else []):
            called = filter(None, (document.definition(call.func) for call in find(root, cst.Call)))
            callers += [function for function in called if function not in callers]
        for function in (*functions, *(node for node in callers if isinstance(node, cst.FunctionDef))):
            passes = loops.backwards(document, function)
            is_shared = len(document.calls(document.module, function.name.value)) > 1
            if passes and is_shared and not any(map(_is_pause, find(function, cst.With))):
                parts = [*passes, *loops.steps(document, function), *loops.clearings(document, function)]
                first, last = min(parts, key=document.line), max(parts, key=document.line)
                is_mixed = any(map(targets, document.run_between(first, last)))
                yield frame, document.run_between(passes[0] if is_mixed else first, last)


def _is_pause(block: cst.CSTNode) -> bool:
    return isinstance(block, cst.With) and len(block.items) == 1 and _pauses(block.items[0].item)


def _pauses(call: cst.BaseExpression) -> bool:
    is_off = callee(call) == "set_grad_enabled" and last_name(argument(call, 0, "mode") or call) == "False"  # type: ignore[arg-type]
    return is_off or callee(call) in _PAUSES


def record_again(site: Site) -> Iterator[Patch]:
    for frame, run in _shared_training_step(site):  # Without the pause, validation would train on its data.
        edit = frame.edit().enclose(run, "if {torch}.is_grad_enabled():")
        why = "train only where gradients are on, since evaluation calls this too"
        yield Patch(edit, why, same_loss=False, target=Target.CARRY)  # evaluation's loss is differentiated no more
        return
    why = "drop {}(), since the optimiser has been given what runs under it"
    for frame in site.frames():
        document, statement = frame.document, frame.statement
        if statement is None:
            continue
        for block in [statement, *document.ancestors(statement, cst.With)]:
            if isinstance(block, cst.With) and _is_pause(block):
                yield Patch(frame.edit().dissolve(block), why.format(callee(block.items[0].item)))
        for decorator in frame.function.decorators if frame.function else ():
            if (name := callee(decorator.decorator) or last_name(decorator.decorator)) in _PAUSES:
                yield Patch(frame.edit().remove(decorator), why.format(name))
    for switch in (switch for switch in find(site.document.module, cst.Expr) if _pauses(switch.value)):
        yield Patch(site.edit().remove(site.document.statement(switch)), why.format(callee(switch.value)))


def create_graph(site: Site) -> Iterator[Patch]:
    """A gradient that goes into a loss, as in a gradient penalty, needs a graph of its own."""
    document, edit = site.document, site.edit()
    nearby = document.calls(site.function or document.module, "grad")
    requests = [call for call in nearby if document.package(call) == "torch"]
    if site.finding.cause != "stale-graph" and not site.calls("grad"):
        return
    for call in requests:
        if last_name(argument(call, None, "create_graph") or call) != "True":
            edit.change(
                call, lambda old: with_argument(without_argument(old, "create_graph"), "create_graph", cst.Name("True"))
            )
    if edit:
        yield Patch(edit, "pass create_graph=True, so that this gradient can be differentiated in turn")


def require_gradient(site: Site) -> Iterator[Patch]:
    """A tensor whose gradient is asked for, by `autograd.grad` or by reading `.grad`."""
    document = site.document
    requests = (call for call in site.calls("grad") if document.package(call) == "torch")
    asked = [item for call in requests for item in items(argument(call, 1, "inputs") or call)]
    asked += [node.value for node in find(document.module, cst.Attribute) if node.attr.value == "grad"]
    for name in {document.code(node): node for node in asked if isinstance(node, cst.Name)}.values():
        made = document.assignment(name)
        if made is None or document.scope(made) is not document.scope(name) or "requires_grad" in document.code(made):
            continue
        for method in (
            ("requires_grad_", "retain_grad") if site.starves_everything() else ("retain_grad", "requires_grad_")
        ):
            edit = site.edit().insert_after(document.statement(made), f"{{0}}.{method}()", name.value)
            yield Patch(edit, f"call {name.value}.{method}(), since its gradient is asked for")


def complete_backward(site: Site) -> Iterator[Patch]:
    document = site.document
    for owner in document.ancestors(site.statement or document.module, cst.ClassDef):
        methods = {function.name.value: function for function in find(owner, cst.FunctionDef)}
        if "forward" in methods and "backward" in methods:
            inputs = parameters(methods["forward"])["setup_context" not in methods :]
            yield from padded(site, methods["backward"], inputs)
            yield from corrected(site, methods["backward"], parameters(methods["backward"])[1:])
            if "setup_context" not in methods and is_complete(document, methods["backward"], inputs):
                yield from _as_plain_function(site, owner, methods["forward"])


def _as_plain_function(site: Site, owner: cst.ClassDef, forward: cst.FunctionDef) -> Iterator[Patch]:
    document, context = site.document, parameters(forward)[0]
    body = [line for line in forward.body.body if context not in names(document, line)]
    name = cst.Name(document.fresh_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", owner.name.value).lower()))
    plain = forward.with_changes(
        name=name,
        decorators=[],
        params=forward.params.with_changes(params=forward.params.params[1:]),
        body=forward.body.with_changes(body=body),
        leading_lines=owner.leading_lines,
    )
    edit = site.edit().change(owner, lambda _: plain)
    for use in find(document.module, cst.Attribute):
        if use.attr.value == "apply" and last_name(use.value) == owner.name.value:
            edit.replace(use, "{0}", name)
    yield without_rule(edit)
