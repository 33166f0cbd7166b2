"""outside-tape: moves a computation into the block of the tape that is asked for its gradient."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import Document, Edit, argument, callee, find, receiver
from gradmend.fix.syntax.flow import Downstream, free_names, written
from gradmend.fix.syntax.nodes import last_name, parameters, positional, with_argument, without_argument

REQUESTS = ("gradient", "jacobian", "batch_jacobian")


@dataclass(frozen=True)
class TapeBlock:
    block: cst.With
    name: str
    made: cst.BaseExpression

    @property
    def body(self) -> list[cst.BaseStatement]:
        return [line for line in self.block.body.body if isinstance(line, cst.BaseStatement)]


def tapes(document: Document, root: cst.CSTNode) -> Iterator[TapeBlock]:
    for block in find(root, cst.With):
        for item in block.items:
            made = document.value(item.item)
            if callee(made) == "GradientTape" and isinstance(block.body, cst.IndentedBlock):
                yield TapeBlock(block, last_name(item.asname.name if item.asname else item.item), made)


def requests(document: Document, root: cst.CSTNode) -> Iterator[tuple[cst.Call, TapeBlock]]:
    """Each request for gradients, with the first block of its tape."""
    for call in document.calls(root, *REQUESTS):
        name = last_name(receiver(call) or call)
        named = [tape for tape in tapes(document, document.scope(call)) if tape.name == name]
        earlier = [tape for tape in named if document.line(tape.block) <= document.line(call)]
        opened = [tape for tape in earlier if any(item.asname for item in tape.block.items)]
        for tape in opened[-1:] or earlier[:1]:
            yield call, tape


def move_inside(site: Site) -> Iterator[Patch]:
    for frame in site.frames():
        document, statement = frame.document, frame.statement
        if statement is None:
            continue
        asked = list(requests(document, document.scope(statement)))
        later = [pair for pair in asked if document.last_line(document.statement(pair[0])) >= document.line(statement)]
        for request, tape in later[:2]:
            if document.contains(tape.block, statement):
                continue
            if document.line(statement) < document.line(tape.block):
                yield from _from_before(frame, statement, tape)
            else:
                yield from _from_after(frame, statement, tape, request)
    yield from _from_elsewhere(site)
    for frame in site.frames():
        yield from _from_caller(frame)


def _patch(edit: Edit, tape: TapeBlock) -> Patch:
    return Patch(edit, f"compute this inside the block of `{tape.name}`, which records only what runs there")


def _from_before(site: Site, statement: cst.BaseStatement, tape: TapeBlock) -> Iterator[Patch]:
    document = site.document
    start = document.alongside(statement, tape.block)
    ahead = document.run_between(start, tape.block)[:-1]
    flow = Downstream(document, statement).statements
    needed = set(free_names(document, [tape.block, *ahead[1:]]))
    moved = [line for line in ahead if any(document.contains(line, step) for step in flow)]
    moved = [line for line in moved if line is start or needed.intersection(written(document, line))]
    anchor = next((line for line in tape.body if not document.calls(line, "watch")), tape.body[0])
    others = [line for line in ahead if line not in moved]
    results = {name for line in moved for name in written(document, line)}
    if others and results.intersection(free_names(document, others)):
        if document.parent(start) is document.parent(tape.block):
            yield _patch(site.edit().move(ahead, anchor), tape)
        else:  # The lines in between still need their first value.
            yield _patch(site.edit().copy(moved, anchor), tape)
    elif moved:
        yield _patch(site.edit().move(moved, anchor), tape)


def _from_after(site: Site, statement: cst.BaseStatement, tape: TapeBlock, request: cst.Call) -> Iterator[Patch]:
    document, edit = site.document, site.edit()
    asking = document.statement(request)
    flow = [line for line in Downstream(document, statement).statements if line is not asking]
    run = document.run_between(flow[0], flow[-1]) if flow else []
    run = [statement] if any(document.contains(line, request) for line in run) else run
    is_adjoining = document.parent(run[0] if run else asking) is document.parent(tape.block)
    between = document.run_between(tape.block, run[-1] if run else asking)[1 : None if run else -1]
    is_adjoining = is_adjoining and not any(document.calls(line, *REQUESTS) for line in between)
    if is_adjoining and between:
        edit.move(between, tape.body[-1], after=True)
    elif run:
        edit.enclose(run, "with {0}:", tape.name)
    target = argument(request, 0, "target")
    if target is not None and not isinstance(target, (cst.Name, cst.List, cst.Tuple)):
        name, code = document.fresh_name("target"), document.code(target)
        if is_adjoining:
            edit.insert_after(tape.body[-1], "{0} = {1}", name, code)
        else:
            edit.insert_before(asking, "with {2}:\n    {0} = {1}", name, code, tape.name)
        edit.replace(target, name)
    if edit:
        yield _patch(edit, tape)


def _from_elsewhere(site: Site) -> Iterator[Patch]:
    """A global that is computed once, and read by a tape in some function."""
    document, statement = site.document, site.statement
    if statement is None or site.function is not None:
        return
    results = set(written(document, statement))
    for _, tape in requests(document, document.module):
        if document.scope(tape.block) is not document.module and results & set(free_names(document, [tape.block])):
            yield _patch(site.edit().copy([statement], tape.body[0]), tape)


def _from_caller(site: Site) -> Iterator[Patch]:
    """A result that is handed to the function which holds the tape: it is handed the computation instead."""
    document = site.document
    for result in site.nodes(cst.Call)[:1]:
        uses = document.uses(result)
        call = document.consumer(uses[0]) if len(uses) == 1 else None
        function = document.definition(call.func) if call else None
        if call is None or function is None or len(document.calls(document.module, callee(call))) != 1:
            continue
        for name, given in zip(parameters(function), positional(call), strict=False):
            for _, tape in list(requests(document, function))[:1] if given is uses[0] else ():
                edit = site.edit().replace(given, "lambda: {0}", document.code(result))
                if given is not result:
                    edit.remove(document.statement(result))
                yield _patch(edit.insert_before(tape.body[0], "{0} = {0}()", name), tape)


def allow_back_prop(site: Site) -> Iterator[Patch]:
    """`back_prop=False` is copied from loops that only predict."""
    for call in site.nodes(cst.Call):
        if argument(call, None, "back_prop") is not None:
            edit = site.edit().change(call, lambda loop: without_argument(loop, "back_prop"))
            yield Patch(edit, "drop back_prop=False, since what feeds this loop is being trained")


def make_persistent(site: Site) -> Iterator[Patch]:
    document = site.document
    owners = {document.code(document.operands(call)[0]) for call in site.calls("gradient", "jacobian")}
    for item in reversed(list(find(document.scope(site.statement or document.module.body[0]), cst.WithItem))):
        is_named = item.asname is not None and document.code(item.asname.name) in owners
        if is_named and document.line(item) < site.position.line and not getattr(item.item, "args", True):
            edit = site.edit().change(item.item, lambda call: with_argument(call, "persistent", cst.Name("True")))
            yield Patch(edit, "make the tape persistent, since it is asked for gradients more than once")
