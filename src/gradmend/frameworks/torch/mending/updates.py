"""not-updated and not-cleared: puts `zero_grad`, `backward` and `step` into the loop, in that order."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site, Target
from gradmend.fix.syntax import Document, Edit, callee, find, receiver
from gradmend.fix.syntax.flow import names, written
from gradmend.fix.syntax.nodes import last_name, only
from gradmend.frameworks.torch.mending import loops

_READS_GRADIENTS = ("clip_grad_norm_", "clip_grad_value_", "clip_gradients", "unscale_")


def _patch(edit: Edit, why: str) -> Patch:
    return Patch(edit, why, target=Target.UPDATE)


def add_parentheses(site: Site) -> Iterator[Patch]:
    """`optimizer.step` on a line of its own does nothing."""
    document, edit = site.document, site.edit()
    for line in find(document.module, cst.Expr):
        if isinstance(line.value, cst.Attribute) and last_name(line.value) in ("step", "zero_grad", "backward"):
            edit.replace(line.value, "{0}()", line.value)
    if edit:
        yield _patch(edit, "call the method, which is only named")


def _end_of_backward(document: Document, backward: cst.Call) -> cst.BaseStatement:
    """The statement of the backward pass, or the last of those after it that clip its gradients."""
    statement = document.statement(backward)
    block = document.block(statement)
    later = [line for line in block[block.index(statement) :] if document.calls(line, *_READS_GRADIENTS)]
    return later[-1] if later else statement


def reorder(site: Site) -> Iterator[Patch]:
    """A clearing between a backward pass and its step, which may be that of the next round, wipes the gradients."""
    document = site.document
    for step in loops.steps(document, document.module):
        line = document.statement(step)
        block = document.block(line)
        passes = [other for other in block if loops.backwards(document, other)]
        before = [other for other in passes if block.index(other) < block.index(line)]
        if before:
            between = block[block.index(before[-1]) + 1 : block.index(line)]
            for clearing in (other for other in between if callee(getattr(only(other), "value", None)) == "zero_grad"):
                edit = site.edit().move([clearing], line, after=True)
                yield _patch(edit, "clear the gradients after the step, and not just before it")
        elif passes and only(line) is not line:
            end = document.alongside(_end_of_backward(document, loops.backwards(document, passes[0])[-1]), line)
            yield _patch(site.edit().move([line], end, after=True), "take the step after the backward pass")


def _idle_optimizers(document: Document, backward: cst.Call) -> list[str]:
    """Those that the function of this backward pass can name, and that nothing steps."""
    scope = document.scope(backward)
    cleared = [receiver(call) for call in loops.clearings(document, scope)]
    named = [document.code(owner) for owner in cleared if owner and loops.is_optimizer(document, owner)]
    if callee(backward) == "manual_backward":
        named = named or ["self.optimizers()"]
    used = {document.code(loops.stepped(document, call) or call) for call in loops.steps(document, document.module)}
    made = [name for name in loops.optimizers(document) if not named or document.scope(backward) is document.module]
    return [name for name in dict.fromkeys([*named, *made]) if name not in used]


def add_step(site: Site) -> Iterator[Patch]:
    document = site.document
    passes = loops.nearest_backwards(site)
    for backward in sorted(passes, key=lambda call: document.line(call) != site.position.line):
        end = _end_of_backward(document, backward)
        block = document.block(end)
        own = [line for line in block[block.index(end) + 1 :][:1] if loops.steps(document, line)]
        for optimizer in _idle_optimizers(document, backward):
            if len(passes) > 1 and own:
                continue
            scaled = receiver(backward)
            scaler = receiver(scaled) if isinstance(scaled, cst.Call) and callee(scaled) == "scale" else None
            template = "{1}.step({0})\n{1}.update()" if scaler else "{0}.step()"
            edit = site.edit().insert_after((own or [end])[0], template, optimizer, scaler or "")
            yield _patch(edit, f"call {optimizer}.step(), which applies the gradients")


def add_backward(site: Site) -> Iterator[Patch]:
    document = site.document
    for step in () if loops.backwards(document, document.module) else loops.steps(document, document.module):
        line = document.statement(step)
        before = document.block(line)[: document.block(line).index(line)]
        anchor = next((other for other in before if document.calls(other, *_READS_GRADIENTS)), line)
        for loss in [name for other in before for name in written(document, other) if name.lower().endswith("loss")][
            -1:
        ]:
            yield Patch(site.edit().insert_before(anchor, "{0}.backward()", loss), f"call {loss}.backward()")


def step_schedule(site: Site) -> Iterator[Patch]:
    """A warm-up that is never stepped keeps its first rate, which is zero."""
    document = site.document
    moved = {document.code(receiver(call) or call) for call in document.calls(document.module, "step")}
    for made in find(document.module, cst.Assign):
        name, value = document.code(made.targets[0].target), made.value
        if isinstance(value, cst.Call) and "schedule" in document.qualified(value.func) and name not in moved:
            for step in loops.steps(document, document.module)[-1:]:
                edit = site.edit().insert_after(document.statement(step), "{0}.step()", name)
                yield _patch(edit, f"call {name}.step(), so that the rate leaves its start")


def step_schedule_per_epoch(site: Site) -> Iterator[Patch]:
    document = site.document
    for call in document.calls(document.module, "step"):
        around = list(document.ancestors(call, loops.LOOPS))
        line, owner = document.statement(call), receiver(call)
        if owner and loops.is_scheduler(document, owner) and len(around) > 1 and only(line) is not line:
            edit = site.edit().move([line], around[0], after=True)
            yield _patch(edit, "step the schedule once in each epoch, and not at every batch")


def add_clearing(site: Site) -> Iterator[Patch]:
    """Ahead of the step's own backward pass; after the step where several passes add up to it."""
    document = site.document
    every = loops.steps(document, document.module)
    for step in sorted(every, key=lambda call: abs(document.line(call) - site.position.line)):
        line, optimizer = document.statement(step), document.code(loops.stepped(document, step) or step)
        block, edit = document.block(line), site.edit()
        before = block[: block.index(line)]
        passes = [other for other in before if loops.backwards(document, other)]
        last_step = max((before.index(other) for other in before if loops.steps(document, other)), default=-1)
        first = next((other for other in passes if before.index(other) > last_step), None)
        edit.insert_before(first, "{0}.zero_grad()", optimizer) if first else edit.insert_after(
            line, "{0}.zero_grad()", optimizer
        )
        yield _patch(edit, f"call {optimizer}.zero_grad(), so that each step applies its own gradient only")
    if not every:
        yield from _clear_by_hand(site)


def _hand_updates(document: Document) -> list[tuple[cst.BaseStatement, cst.Attribute]]:
    """The statements that write a tensor from its own `.grad`."""
    reads = [node for node in find(document.module, cst.Attribute) if node.attr.value == "grad"]
    pairs = ((document.statement(node), node) for node in reads if not document.is_target(node))
    return [
        (line, node)
        for line, node in pairs
        if names(document, line)[:1] == names(document, node)[:1] and not document.calls(line, "zero_")
    ]


def _clear_by_hand(site: Site) -> Iterator[Patch]:
    edit = site.edit()
    for line, gradient in _hand_updates(site.document):
        edit.insert_after(line, "{0}.zero_()", site.document.code(gradient))
    if edit:
        yield _patch(edit, "clear each gradient once it has been applied")


def update_in_place(site: Site) -> Iterator[Patch]:
    """`w = w - rate * w.grad` makes a new tensor, which is no leaf and not the model's."""
    document, edit = site.document, site.edit()
    found = [(line, only(line), gradient) for line, gradient in _hand_updates(document)]
    updates = []
    for line, small, gradient in found:
        value = small.value if isinstance(small, cst.Assign) else None
        if isinstance(value, cst.BinaryOperation) and value.left.deep_equals(gradient.value):
            operator = document.code(value.operator).strip()
            clears = any(document.calls(document.scope(line), "zero_", "zero_grad"))
            code = f"{document.code(value.left)} {operator}= {document.code(value.right)}"
            updates.append((line, [code, *[f"{document.code(gradient)} = None"] * (not clears)]))
    if not updates:
        return
    first, rows = updates[0][0], [row for _, codes in updates for row in codes]
    if any(document.calls(block.items[0], "no_grad") for block in document.ancestors(first, cst.With)):
        edit.insert_before(first, "{0}", "\n".join(rows))
    else:
        edit.insert_before(first, "with {torch}.no_grad():\n    {0}", "\n    ".join(rows))
    for line, _ in updates:
        edit.remove(line)
    yield _patch(edit, "update the tensors in place, so that they stay the ones that get gradients")
