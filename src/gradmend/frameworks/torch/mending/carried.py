"""stale-graph: detaches what one step carries into the next, and computes again what has to train."""

from collections.abc import Iterator
from itertools import pairwise

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site, Target
from gradmend.fix.syntax import Document, Edit, argument, callee, find, receiver
from gradmend.fix.syntax.flow import feeding, free_names, names, targets, written
from gradmend.fix.syntax.nodes import is_literal, last_name, only, with_argument, without_argument
from gradmend.frameworks.torch.mending import loops

_DETACHED = ("{0} = {0}.detach()", "{0} = tuple(part.detach() for part in {0})")
_CHANGES_WEIGHTS = ("step", "add_", "sub_", "copy_", "first_step", "load_state_dict")


def _rounds(site: Site) -> Iterator[tuple[cst.Call, cst.For | cst.While]]:
    """Each backward pass, with the loop that repeats it."""
    for backward in loops.nearest_backwards(site):
        loop = next(site.document.ancestors(backward, loops.LOOPS), None)
        if isinstance(loop, loops.LOOPS) and site.document.scope(loop) is site.document.scope(backward):
            yield backward, loop


def _body(document: Document, loop: cst.For | cst.While) -> list[cst.BaseStatement]:
    return [line for line in loop.body.body if isinstance(line, cst.BaseStatement)]


def _without_retaining(edit: Edit, backward: cst.Call) -> Edit:
    """`retain_graph=True` is the usual first try at this fault, and is needless for a loop's only backward pass."""
    document = edit.document
    if argument(backward, None, "retain_graph") and len(loops.backwards(document, document.scope(backward))) == 1:
        edit.change(backward, lambda call: without_argument(call, "retain_graph"))
    return edit


def _carried_variables(document: Document, backward: cst.Call, loop: cst.For | cst.While) -> list[str]:
    body = _body(document, loop)
    lines = feeding(document, list(find(loop.body, cst.SimpleStatementLine)), backward, is_ordered=False)
    computed = [
        line
        for line in lines
        if not isinstance(small := only(line), cst.Expr)
        and not is_literal(getattr(small, "value", small))
        and not document.calls(line, "item", "detach", "numpy", "reset", "step")
    ]
    bound = [target.value for line in computed for target in targets(line) if isinstance(target, cst.Name)]
    return [name for name in free_names(document, body) if name in bound]


def _carried_attributes(document: Document) -> Iterator[tuple[cst.Attribute, cst.ClassDef]]:
    """Each first read of a `self.state` that the same method goes on to compute anew."""
    for owner in find(document.module, cst.ClassDef):
        for method in (method for method in find(owner, cst.FunctionDef) if method.name.value != "__init__"):
            lines = [line for line in document.statements(method) if not document.calls(line, "detach", "item")]
            stored = {document.code(target): (target, line) for line in lines for target in targets(line)}
            for code, (target, line) in stored.items():
                reads = [node for node in find(method, cst.Attribute) if document.code(node) == code]
                reads = [node for node in reads if node not in targets(document.statement(node))]
                is_computed = not is_literal(getattr(only(line), "value", line))
                if (
                    code.startswith("self.")
                    and is_computed
                    and reads
                    and document.line(reads[0]) <= document.line(target)
                ):
                    yield reads[0], owner


def _instances(document: Document, owner: cst.ClassDef, backward: cst.Call) -> list[str]:
    """What the function of the backward pass calls the objects of that class."""
    if document.contains(owner, backward):
        return ["self"]
    lines = map(document.statement, document.calls(document.module, owner.name.value))
    return [document.code(target) for line in lines for target in targets(line)]


def detach_carried(site: Site) -> Iterator[Patch]:
    """After the backward pass, so that a recurrence within one step keeps its gradient."""
    document = site.document
    for backward, loop in _rounds(site):
        carried = _carried_variables(document, backward, loop)
        for read, owner in _carried_attributes(document):
            carried += [f"{instance}.{read.attr.value}" for instance in _instances(document, owner, backward)]
        line = document.statement(backward)
        block = document.block(line)
        end = [line, *(other for other in block[block.index(line) :] if loops.steps(document, other))][-1]
        is_lstm = bool(document.calls(document.module, "LSTM", "LSTMCell")) and len(carried) == 1
        for template in _DETACHED[:: -1 if is_lstm else 1] if carried else ():
            edit = _without_retaining(site.edit(), backward)
            for name in carried:
                edit.insert_after(end, template, name)
            why = f"detach {' and '.join(carried)} after each step, so that the next one starts a graph of its own"
            yield Patch(edit, why, target=Target.CARRY)
    for read, _ in _carried_attributes(document):
        edit = site.edit().replace(read, "{0}.detach()", read)
        yield Patch(edit, f"detach {document.code(read)}, which an earlier step has computed", target=Target.CARRY)


def restart_total(site: Site) -> Iterator[Patch]:
    """A sum of losses that is set to zero before the loop, and differentiated in each round of it."""
    document = site.document
    for backward, loop in _rounds(site):
        block, body = document.block(loop), _body(document, loop)
        summed = {name for inner in find(loop.body, loops.LOOPS) for name in written(document, inner)}
        for line in block[: block.index(loop)]:
            small, bound = only(line), written(document, line)
            is_zero = isinstance(small, cst.Assign) and document.code(small.value) in ("0", "0.0", "0.", "[]")
            if is_zero and bound[0] in summed and line in feeding(document, [line, *body], backward):
                edit = _without_retaining(site.edit(), backward).move([line], body[0])
                yield Patch(edit, f"start {bound[0]} afresh in each step", same_loss=False, target=Target.CARRY)


def compute_in_loop(site: Site) -> Iterator[Patch]:
    """A value that is computed once, before the loop."""
    document = site.document
    for backward, loop in _rounds(site):
        outer = [loop, *document.ancestors(loop, loops.LOOPS)][-1]
        block, body = document.block(outer), _body(document, loop)
        earlier = block[: block.index(outer)]
        is_set_up = any(frame.position.function == "__init__" for frame in site.frames())
        on_stack = (frame.statement for frame in site.frames() if frame.document is document and not is_set_up)
        start = next((line for line in on_stack if line in earlier), None)
        if start is None or not isinstance(small := only(start), cst.Assign):
            continue
        lines = _computed_from(document, start, feeding(document, [*earlier, *body], backward))
        lines = [line for line in lines if line in earlier]
        if not lines:
            continue
        bound = {name for line in lines for name in written(document, line)}
        others = [line for line in earlier[earlier.index(start) :] if line not in lines]
        is_read_before = any(bound.intersection(names(document, line)) for line in others)
        edit = _without_retaining(site.edit(), backward)
        (edit.copy if is_read_before else edit.move)(lines, body[0])
        again = Patch(edit, "compute this in each step, from the weights as they are then", same_loss=False)
        edit = _without_retaining(site.edit(), backward).replace(small.value, "{0:p}.detach()", small.value)
        made = [document.value(node) for node in find(small.value, cst.Name)]
        optimizers = loops.optimizers(document)
        if optimizers and not any(
            loops.trains(document, name, node) for name in optimizers for node in (small.value, *made)
        ):
            yield Patch(edit, "detach this, since no optimizer trains what computes it")
        yield again


def compute_in_forward(site: Site) -> Iterator[Patch]:
    """A module computes something from its parameters once, as it is made."""
    document, statement = site.document, site.statement
    if statement is None or (methods := loops.set_up_and_forward(document, statement)) is None:
        return
    set_up, forward = methods
    if document.contains(set_up, statement) and loops.is_movable(document, statement, set_up):
        edit = site.edit().move([statement], forward.body.body[bool(forward.get_docstring())])
        yield Patch(edit, "compute this in forward(), from the weights as they are then", same_loss=False)


def _computed_from(
    document: Document, start: cst.BaseStatement, lines: list[cst.BaseStatement]
) -> list[cst.BaseStatement]:
    found: list[cst.BaseStatement] = []
    for line in lines:
        if line is start or any(set(written(document, other)).intersection(names(document, line)) for other in found):
            found.append(line)
    return found


def _pairs(site: Site) -> Iterator[tuple[cst.Call, cst.Call, list[cst.BaseStatement]]]:
    """Each two backward passes that follow one another, with the block that holds both."""
    document, passes = site.document, loops.nearest_backwards(site)
    for first, second in pairwise(passes):
        if document.scope(first) is document.scope(second):
            yield first, second, document.block(document.run_between(first, second)[0])


def _calls_model(document: Document, line: cst.BaseStatement) -> bool:
    calls = (call for call in find(line, cst.Call) if not document.qualified(call.func))
    return any(isinstance(call.func, cst.Name) or last_name(receiver(call) or call) == "self" for call in calls)


def detach_for_other_model(site: Site) -> Iterator[Patch]:
    """The first loss runs back through a model that its optimizer does not train, as a GAN's critic loss does."""
    document = site.document
    for first, second, block in _pairs(site):
        run = document.run_between(first, second)
        owners = [loops.stepped(document, call) for line in run for call in loops.steps(document, line)]
        before = block[: block.index(run[0]) + 1]
        needed = feeding(document, block[: block.index(run[-1])], second)
        shared = [line for line in feeding(document, before, first) if line in needed and _calls_model(document, line)]
        for line in shared[:1] if owners and owners[0] else ():
            small = only(line)
            if not isinstance(small, cst.Assign) or loops.trains(
                document, document.code(owners[0] or line), small.value
            ):
                continue
            uses = [use for use in document.uses(small.value) if document.line(use) <= document.last_line(run[0])]
            edit = site.edit()
            for use in (use for use in uses if document.statement(use) not in needed):
                edit.replace(use, "{0}.detach()", use)
            if edit:
                yield Patch(edit, "detach it for the first loss, whose optimizer does not train what made it")


def compute_again(site: Site) -> Iterator[Patch]:
    """The weights change between two backward passes, so the second needs a forward pass of its own."""
    document = site.document
    for first, second, block in _pairs(site):
        run = document.run_between(first, second)
        changes = [line for line in run[:-1] if document.calls(line, *_CHANGES_WEIGHTS) or any(find(line, cst.With))]
        if not changes:
            continue
        split = block.index(changes[-1]) + 1
        needed = feeding(document, block[: block.index(run[-1])], second)
        old = [line for line in needed if line in block[:split]]
        anchor = next(line for line in [*needed, run[-1]] if line in block[split:])
        for start in reversed([line for line in old if _calls_model(document, line)]):
            lines, edit = _computed_from(document, start, old), site.edit()
            others = [line for line in block[:split] if line not in lines]
            read_early = {line for other in others for line in feeding(document, block[: block.index(other)], other)}
            for line in lines:
                (edit.copy if line in read_early else edit.move)([line], anchor)
            yield Patch(
                edit, "run the forward pass again for the second loss, since the weights have changed", same_loss=False
            )


def retain_graph(site: Site) -> Iterator[Patch]:
    for first, _, _ in _pairs(site):
        if not argument(first, None, "retain_graph") and callee(first) == "backward":
            edit = site.edit().change(first, lambda call: with_argument(call, "retain_graph", cst.Name("True")))
            yield Patch(edit, "keep the graph for the second backward pass of the same forward pass")
