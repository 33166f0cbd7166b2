"""not-watched: has the tape watch its source, and keeps a variable a variable."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import Document, Edit, argument, callee, find, positional, receiver
from gradmend.fix.syntax.flow import targets, written
from gradmend.fix.syntax.nodes import items, last_name, only, without_argument
from gradmend.frameworks.tensorflow.mending.tapes import REQUESTS, TapeBlock, requests

_MOST_REQUESTS = 3
_KERAS_VARIABLES = ("trainable_variables", "trainable_weights", "kernel", "bias")


def asked(site: Site) -> Iterator[tuple[Site, cst.Call, TapeBlock]]:
    """The requests that the finding may be about: those on its stack, or else the nearest that follow it."""
    on_stack = [
        (frame, call, tape)
        for frame in site.frames()
        for call, tape in requests(frame.document, frame.document.module)
        if call in frame.calls(*REQUESTS)
    ]
    document = site.document
    everywhere = [(site, call, tape) for call, tape in requests(document, document.module)]
    everywhere.sort(key=lambda found: document.line(found[1]) < site.position.line)
    yield from on_stack[:1] or everywhere[:_MOST_REQUESTS]


def sources(call: cst.Call) -> cst.BaseExpression | None:
    return argument(call, 1, "sources", "source", "xs")


def watch(site: Site) -> Iterator[Patch]:
    for frame, call, tape in asked(site):
        document, source = frame.document, sources(call)
        if source is None:
            continue
        edit = frame.edit()
        for item in items(source):
            _watch(edit, tape, item)
        if edit:
            yield Patch(edit, f"have `{tape.name}` watch {document.code(source)} before it is used")
        if isinstance(tape.made, cst.Call) and argument(tape.made, None, "watch_accessed_variables"):
            edit = frame.edit().change(tape.made, lambda made: without_argument(made, "watch_accessed_variables"))
            yield Patch(edit, "let the tape watch the variables that it meets")


def _watch(edit: Edit, tape: TapeBlock, source: cst.BaseExpression) -> None:
    document, code = edit.document, edit.document.code(source)
    made = document.value(source)
    calls = [call for call in document.calls(tape.block, "watch") if last_name(receiver(call) or call) == tape.name]
    earlier = [call for call in calls if call.args and document.code(call.args[0].value) == code]
    is_keras = isinstance(source, cst.Attribute) and last_name(source) in _KERAS_VARIABLES
    if is_keras or (callee(made) == "Variable" and argument(made, None, "trainable") is None):  # type: ignore[arg-type]
        for call in earlier if is_keras else ():  # The tape follows these by itself, and `watch` rejects them.
            edit.remove(document.statement(call))
        if is_keras or not _is_rebound(document, source):
            return
    for call in earlier:
        edit.remove(document.statement(call))
    if isinstance(source, cst.Name) and any(document.package(call) == "numpy" for call in find(_root(made), cst.Call)):
        edit.insert_before(tape.block, "{0} = {tf}.convert_to_tensor({0})", code)
    assignment = document.assignment(source)
    if assignment is not None and document.contains(tape.block, assignment):
        edit.insert_after(document.statement(assignment), "{0}.watch({1})", tape.name, code)
    else:
        edit.insert_before(tape.body[0], "{0}.watch({1})", tape.name, code)


def _root(value: cst.BaseExpression) -> cst.CSTNode:
    """What a chain such as `np.ones(3).astype(t)[None]` starts with; a framework call hides its arguments."""
    while isinstance(value, cst.Subscript) or (isinstance(value, cst.Call) and isinstance(receiver(value), cst.Call)):
        value = value.value if isinstance(value, cst.Subscript) else receiver(value)  # type: ignore[assignment]
    return value.with_changes(args=()) if isinstance(value, cst.Call) else value


def _is_rebound(document: Document, source: cst.BaseExpression) -> bool:
    lines = document.statements(document.scope(source))
    return sum(document.code(source) in written(document, line) for line in lines if only(line) is not line) > 1


def update_in_place(site: Site) -> Iterator[Patch]:
    """`w = w - step` turns a variable into a plain tensor."""
    document, edit = site.document, site.edit()
    assignments = [(target, node) for node in find(document.module, cst.Assign) for target in targets(node)]
    variables = {document.code(target) for target, node in assignments if callee(node.value) == "Variable"}
    for target, node in assignments:
        name, value = document.code(target), node.value
        reads = (document.code(inner) for inner in find(value, (cst.Name, cst.Attribute)))
        if name not in variables or name not in reads or len(targets(node)) != 1 or callee(value) == "Variable":
            continue
        method, change = "assign", value
        if isinstance(value, cst.BinaryOperation) and document.code(value.left) == name:
            method = {cst.Subtract: "assign_sub", cst.Add: "assign_add"}.get(type(value.operator), method)
            change = value if method == "assign" else value.right
        call = edit.expression("{0}.{1}({2})", name, method, change.with_changes(lpar=(), rpar=()))
        edit.change(node, lambda old, call=call: cst.Expr(call, semicolon=old.semicolon))  # type: ignore[misc]
    if edit:
        yield Patch(edit, "update the variable in place, since `=` puts a plain tensor in its stead")


def slice_gradient(site: Site) -> Iterator[Patch]:
    """The gradient for a slice of a tensor is that slice of the tensor's gradient."""
    document = site.document
    for call in site.calls("gradient", "gradients") or document.calls(document.module, "gradient"):
        source = sources(call)
        sliced = document.value(source) if source else None
        if source is None or not isinstance(sliced, cst.Subscript):
            continue
        if call not in site.calls(callee(call)) and document.statement(sliced) is not site.statement:
            continue
        index = document.code(sliced.with_changes(value=cst.Name("x")))[1:]
        edit = site.edit().replace(source, "{0}", document.code(sliced.value))
        edit.replace(call, "{0}{1}" if callee(call) == "gradient" else "[{0}[0]{1}]", call, index)
        yield Patch(edit, "differentiate with respect to the whole tensor, and slice the gradient")


def track_in_keras(site: Site) -> Iterator[Patch]:
    """Keras 3 trains only its own kind of variable."""
    document = site.document
    for owner in document.ancestors(site.statement or document.module, cst.ClassDef):
        edit = site.edit()
        for call in document.calls(owner, "Variable"):
            if document.qualified(call.func) in ("tensorflow.Variable", "tensorflow.compat.v1.Variable"):
                edit.replace(call.func, "{keras}.Variable")
                for arg in call.args:
                    if arg.keyword is not None and arg.keyword.value == "initial_value":
                        edit.replace(arg.keyword, "initializer")
        for call in document.calls(owner, "stack") if edit else ():
            for listed in positional(call)[:1]:  # `stack` does not take Keras's variables in a list.
                edit.replace(listed, "[{tf}.convert_to_tensor(item) for item in {0}]", listed)
        if edit:
            yield Patch(edit, "make it a keras.Variable, since Keras does not track a tf.Variable")
    for call in site.calls("add_weight"):
        if argument(call, None, "trainable") is not None and site.starves_everything():
            edit = site.edit().change(call, lambda made: without_argument(made, "trainable"))
            yield Patch(edit, "make the weight trainable, since the model has nothing else to train")
