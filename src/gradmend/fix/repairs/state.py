"""state-write: computes the loss from the value that was written, not from the variable that it was written to."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import Document, Edit, argument, callee, find, receiver
from gradmend.fix.syntax.flow import asks_for_gradients, targets
from gradmend.fix.syntax.nodes import last_name, only

_WRITES = {"assign": "{1}", "assign_add": "{0} + {1:p}", "assign_sub": "{0} - {1:p}"}
_WRAPPERS = ("Variable", "variable", "Parameter")
_ALSO_LOSSES = {
    "BinaryCrossentropy",
    "CategoricalCrossentropy",
    "CategoricalHinge",
    "Hinge",
    "KLDivergence",
    "MeanAbsoluteError",
    "MeanAbsolutePercentageError",
    "MeanSquaredError",
    "MeanSquaredLogarithmicError",
    "Poisson",
    "RootMeanSquaredError",
    "SparseCategoricalCrossentropy",
    "SquaredHinge",
}
_ROOT_MEAN_SQUARE = '''
def root_mean_squared_error(y_true, y_pred):
    """The batch's RMSE, which unlike the metric's has a gradient."""
    return {xp.sqrt}({xp.mean}({keras}.losses.mean_squared_error(y_true, y_pred)))
'''
_WITH_ITEM = '''
def with_item(tensor, index, value):
    """A copy of `tensor` in which `tensor[index]` is `value`, with the gradients of both."""
    places = {tf}.reshape({tf}.range({tf}.size(tensor)), {tf}.shape(tensor))[index]
    values = {tf}.broadcast_to({tf}.cast(value, tensor.dtype), {tf}.shape(places))
    flat = {tf}.reshape(tensor, [-1])
    flat = {tf}.tensor_scatter_nd_update(flat, {tf}.reshape(places, [-1, 1]), {tf}.reshape(values, [-1]))
    return {tf}.reshape(flat, {tf}.shape(tensor))
'''


def _written(document: Document, call: cst.Call) -> tuple[cst.BaseExpression, cst.BaseExpression] | None:
    """What `v.assign(x)` or `assign(v, x)` writes to, and the value."""
    operands = [*document.operands(call), *filter(None, [argument(call, None, "value", "delta")])]
    return (operands[0], operands[1]) if callee(call) in _WRITES and len(operands) == 2 else None


def _variable(target: cst.BaseExpression) -> cst.BaseExpression:
    return target.value if isinstance(target, cst.Subscript) else target


def drop_wrapper(site: Site) -> Iterator[Patch]:
    for call in site.calls(*_WRAPPERS):
        if value := argument(call, 0, "initial_value", "initializer", "value", "data"):
            is_list = isinstance(site.document.value(value), (cst.List, cst.Tuple, cst.ListComp))
            edit = site.edit().replace(call, "{xp.stack}({0})" if is_list else "{0}", value)
            yield Patch(edit, f"drop {site.document.code(call.func)}(), which keeps the value and forgets its origin")


def use_written_value(site: Site) -> Iterator[Patch]:
    document = site.document
    for call in site.calls(*_WRITES):
        if written := _written(document, call):
            variable = _variable(written[0])
            if edit := _shadowed(site, call, variable):
                why = f"go on with the value that is written to {document.code(variable)}, and not with the variable"
                yield Patch(edit, why)


def _shadowed(site: Site, first: cst.Call, variable: cst.BaseExpression) -> Edit | None:
    """Keeps a plain tensor in step with the variable, and reads that."""
    document, edit, code = site.document, site.edit(), site.document.code(variable)
    mentions = [node for node in find(document.scope(first), type(variable)) if document.code(node) == code]
    mentions = [node for node in mentions if not isinstance(node, cst.Name) or document.is_variable(node)]
    end = _next_request(document, first)
    mentions = [node for node in mentions if document.line(first) <= document.line(node) < end]
    writes = {
        call: written
        for call in document.calls(document.scope(first), *_WRITES)
        if (written := _written(document, call)) and _variable(written[0]) in mentions
    }
    reads = [node for node in mentions if all(_variable(target) is not node for target, _ in writes.values())]
    reads = [node for node in reads if not document.is_target(node)]
    is_used = not isinstance(document.parent(first), cst.Expr)
    outside = [node for node in reads if not document.contains(first, node)]
    if not outside and not is_used:
        return None
    start = document.alongside(first, (outside or [first])[-1])
    name = document.fresh_name(f"new_{last_name(variable).lstrip('_') or 'value'}")
    is_plain = start is document.statement(first) and writes[first][0] is variable
    if not is_plain:
        edit.insert_before(start, "{0} = {xp.tensor}({1})", name, code)
    for node in outside if is_plain else reads:
        edit.replace(node, name)
    for call, (target, value) in writes.items():
        _write_through(edit, call, target, value, name, code if is_plain and call is first else name)
    return edit


def _write_through(
    edit: Edit, call: cst.Call, target: cst.BaseExpression, value: cst.BaseExpression, name: str, old: str
) -> None:
    document, update = edit.document, _WRITES[callee(call)]
    statement, variable = document.statement(call), document.code(_variable(target))
    if isinstance(target, cst.Subscript):
        index = document.code(target).removeprefix(variable)
        update = f"{edit.helper(call, _WITH_ITEM)}({{2}}, {{np}}.s_{{3}}, {update})"
        edit.insert_before(statement, "{2} = " + update, old + index, value, name, index)
    else:
        edit.insert_before(statement, "{2} = " + update, old, value, name)
    if isinstance(document.parent(call), cst.Expr):
        edit.replace(call, "{0}.assign({1})", variable, name)
    else:
        edit.insert_before(statement, "{0}.assign({1})", variable, name).replace(call, name)


def _next_request(document: Document, node: cst.CSTNode) -> float:
    lines = (line for line in document.statements(document.scope(node)) if isinstance(line, cst.SimpleStatementLine))
    later = (line for line in lines if document.line(line) > document.line(node))
    return next((document.line(line) for line in later if asks_for_gradients(document, line)), float("inf"))


def lend_to_layer(site: Site) -> Iterator[Patch]:
    """For weights that are written into a Keras layer, which is then called."""
    document = site.document
    for call in site.calls(*_WRITES, "set_weights"):
        statement, owner, value = document.statement(call), receiver(call), argument(call, 0, "value", "weights")
        if owner is None or value is None or not isinstance(only(statement), cst.Expr):
            continue
        homes = [owner, *(loop.iter for loop in document.ancestors(call, cst.For))]
        later = [
            line for line in document.statements(document.scope(call)) if isinstance(line, cst.SimpleStatementLine)
        ]
        later = [line for line in later if document.line(call) < document.line(line) < _next_request(document, call)]
        users = [line for line in later if _calls_owner(document, line, homes)]
        if not users:
            continue
        edit, pairs = site.edit(), document.fresh_name("written")
        edit.insert_before(document.alongside(call, users[-1]), "{0} = []", pairs)
        alike = document.calls(document.scope(call), callee(call))
        for write in (
            write for write in alike if document.line(call) <= document.line(write) < document.line(users[0])
        ):
            _note_write(edit, write, pairs)
        edit.enclose(document.run_between(users[0], users[-1]), "with {keras}.StatelessScope({0}):", pairs)
        yield Patch(edit, "call the layer on the values that are written to its weights, and not on the weights")


def _note_write(edit: Edit, call: cst.Call, pairs: str) -> None:
    """Appends the variables and their new values to the list `pairs`."""
    document, statement = edit.document, edit.document.statement(call)
    owner, value = document.code(receiver(call) or call), argument(call, 0, "value", "weights")
    if value is None:
        return
    if callee(call) == "set_weights":
        name = document.fresh_name("new_weights")
        edit.insert_before(
            statement, "{0} = {1}\n{2} += zip({3}.weights, {0})", name, document.code(value), pairs, owner
        )
        edit.replace(value, name)
    else:
        edit.insert_before(statement, f"{{2}}.append(({{0}}, {_WRITES[callee(call)]}))", owner, value, pairs)
        edit.replace(call, "{0}.assign({1}[-1][1])", owner, pairs)


def _calls_owner(document: Document, statement: cst.BaseStatement, homes: list[cst.BaseExpression]) -> bool:
    """Whether the statement calls something of which one of `homes` names a part."""
    parts = [f"{document.code(node)}." for home in homes for node in find(home, (cst.Name, cst.Attribute))]
    called = (
        call for call in find(statement, cst.Call) if callee(call) not in ("zip", "range", "len", "enumerate", "list")
    )
    return any(f"{document.code(call.func)}." in parts for call in called if not document.package(call))


def loss_for_metric(site: Site) -> Iterator[Patch]:
    """A Keras metric keeps its result in variables, and so is no loss."""
    document = site.document
    made = [
        call for call in document.calls(document.module, *_ALSO_LOSSES) if ".metrics." in document.qualified(call.func)
    ]
    for call in (call for call in made if _is_on_line(site, call)):
        edit = site.edit()
        if callee(call) == "RootMeanSquaredError":
            edit.replace(call, edit.helper(call, _ROOT_MEAN_SQUARE))
        else:
            edit.replace(call.func, "{keras}.losses.{0}", callee(call))
        _call_once(edit, call)
        yield Patch(edit, f"compute {callee(call)} as a loss, since the metric has no gradient")
    for call in site.calls("update_state") or site.nodes(cst.Call):
        metric = receiver(call) if callee(call) == "update_state" else call.func
        if metric and callee(document.value(metric)) == "Mean" and (value := argument(call, 0, "values")):
            edit, end = site.edit(), _next_request(document, call)
            results = [call] if metric is call.func else _method_calls(document, call, metric, "result")
            for result in (result for result in results if document.line(call) <= document.line(result) <= end):
                edit.replace(result, "{xp.mean}({0})", document.code(value))
            if metric is call.func:
                edit.insert_before(document.statement(call), "{0}.update_state({1})", metric, document.code(value))
            yield Patch(edit, "train on this batch's mean, and not on the metric's running mean", exact=False)


def _is_on_line(site: Site, made: cst.Call) -> bool:
    """Whether the line makes or uses the metric, or hands it to `compile` as the loss."""
    document = site.document
    names = {document.code(target) for target in targets(document.statement(made))}
    used = {document.code(node) for node in site.nodes((cst.Name, cst.Attribute))}
    losses = filter(None, (argument(call, 1, "loss") for call in document.calls(document.module, "compile")))
    if any(document.value(loss) is made for loss in losses):
        return True
    return not site.calls("compile", "fit") and (made in site.nodes(cst.Call) or bool(names & used))


def _method_calls(document: Document, near: cst.CSTNode, owner: cst.CSTNode, *methods: str) -> list[cst.Call]:
    calls = document.calls(document.scope(near), *methods)
    return [call for call in calls if document.code(receiver(call) or call) == document.code(owner)]


def _call_once(edit: Edit, made: cst.Call) -> None:
    """`m.update_state(a, b)` and then `m.result()` become `m(a, b)`."""
    document = edit.document
    names = {document.code(target) for target in targets(document.statement(made))}
    for update in document.calls(document.module, "update_state"):
        if (metric := receiver(update)) is not None and document.code(metric) in names:
            for call in [update, *_method_calls(document, update, metric, "reset_state", "reset_states")]:
                edit.remove(document.statement(call))
            for result in _method_calls(document, update, metric, "result"):
                edit.replace(result, "{0}", document.code(update.with_changes(func=metric)))
