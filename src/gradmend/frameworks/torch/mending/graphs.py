"""Repairs for what keeps PyTorch from recording: `.data`, a shared `detach`, `no_grad` and a short `backward`."""

from collections.abc import Iterator

import libcst as cst

from gradmend.frameworks.torch.mending import loops
from gradmend.mend.repairs.returns import corrected, padded
from gradmend.mend.repairs.site import Patch, Site, Target
from gradmend.mend.syntax import Document, Edit, argument, callee, find, receiver
from gradmend.mend.syntax.flow import targets
from gradmend.mend.syntax.nodes import items, last_name, only, parameters, with_argument, without_argument

_PAUSES = ("no_grad", "inference_mode")


def drop_data(site: Site) -> Iterator[Patch]:
    document, edit = site.document, site.edit()
    for node in site.nodes(cst.Attribute):
        if node.attr.value == "data" and document.code(node.value) != "self" and not document.is_target(node):
            edit.replace(node, "{0}", node.value)
    if edit:
        yield Patch(edit, "drop .data, which gives the tensor without its history")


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
    """The statements that train, in a function that the line calls and that is called from elsewhere too."""
    for frame in site.frames():
        document = frame.document
        for function in filter(
            None, [frame.function, *(document.definition(call.func) for call in frame.nodes(cst.Call))]
        ):
            parts = [*loops.backwards(document, function), *loops.steps(document, function)]
            callers = document.calls(document.module, function.name.value)
            if parts and len(callers) > 1 and not any(map(_is_pause, find(function, cst.With))):
                parts = sorted([*parts, *loops.clearings(document, function)], key=document.line)
                run = document.run_between(parts[0], parts[-1])
                is_mixed = any(targets(line) for line in run)
                yield (
                    frame,
                    document.run_between(loops.backwards(document, function)[0], parts[-1]) if is_mixed else run,
                )


def _is_pause(block: cst.CSTNode) -> bool:
    return isinstance(block, cst.With) and len(block.items) == 1 and _pauses(block.items[0].item)


def _pauses(call: cst.BaseExpression) -> bool:
    is_off = callee(call) == "set_grad_enabled" and last_name(argument(call, 0, "mode") or call) == "False"  # type: ignore[arg-type]
    return is_off or callee(call) in _PAUSES


def record_again(site: Site) -> Iterator[Patch]:
    for frame, run in _shared_training_step(site):  # Without the pause, validation would train on its data.
        edit = frame.edit().enclose(run, "if {torch}.is_grad_enabled():")
        yield Patch(edit, "train only where gradients are on, since evaluation calls this too", target=Target.CARRY)
        return
    why = "drop {}(), since the optimiser has been given what runs under it"
    for frame in site.frames():
        document, statement = frame.document, frame.statement
        if statement is None:
            continue
        if isinstance(small := only(statement), cst.Expr) and _pauses(small.value):
            yield Patch(frame.edit().remove(statement), why.format(callee(small.value)))
        for block in [statement, *document.ancestors(statement, cst.With)]:
            if isinstance(block, cst.With) and _is_pause(block):
                yield Patch(frame.edit().dissolve(block), why.format(callee(block.items[0].item)))
        for decorator in frame.function.decorators if frame.function else ():
            if (name := callee(decorator.decorator) or last_name(decorator.decorator)) in _PAUSES:
                yield Patch(frame.edit().remove(decorator), why.format(name))


def create_graph(site: Site) -> Iterator[Patch]:
    """A gradient that goes into a loss, as in a gradient penalty, needs a graph of its own."""
    document, edit = site.document, site.edit()
    requests = [call for call in document.calls(document.module, "grad") if document.package(call) == "torch"]
    on_line = [call for call in requests if call in site.calls("grad")]
    for call in requests:
        is_near = call in on_line or (site.statement and document.scope(call) is document.scope(site.statement))
        if is_near and last_name(argument(call, None, "create_graph") or call) != "True":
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


def drop_pasted_flags(site: Site, edit: Edit) -> None:
    """A loss that has a history again needs no `requires_grad`, which at best hid the error and now raises one."""
    document = edit.document
    for step in document.calls(document.module, "backward"):
        loss = receiver(step)
        if loss is None or not _is_near(site, document, step):
            continue
        for line in document.statements(document.scope(step)):
            small = only(line)
            if (
                isinstance(small, cst.Assign)
                and document.code(small.targets[0].target) == f"{document.code(loss)}.requires_grad"
            ) or (isinstance(small, cst.Expr) and _flagged(document, small.value) == document.code(loss)):
                edit.remove(line)
        made = document.value(loss)
        if isinstance(made, cst.Call) and _flagged(document, made) and not edit.changes(made):
            edit.replace(made, "{0}", document.operands(made)[0])
        is_copy = callee(made) in ("tensor", "Variable") and argument(made, None, "requires_grad")  # type: ignore[arg-type]
        if is_copy and not edit.changes(made):
            edit.replace(made, "{0}", document.operands(made)[0])  # type: ignore[arg-type]


def _flagged(document: Document, node: cst.BaseExpression) -> str:
    """`x` for `x.requires_grad_()`."""
    is_flag = isinstance(node, cst.Call) and callee(node) == "requires_grad_"
    return document.code(document.operands(node)[0]) if is_flag else ""  # type: ignore[arg-type]


def _is_near(site: Site, document: Document, step: cst.Call) -> bool:
    frames = (frame for frame in site.frames() if frame.document is document and frame.statement)
    return any((frame.function or document.module) is document.scope(step) for frame in frames)
