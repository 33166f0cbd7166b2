"""integer-dtype: makes the source a float where it is created."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import Document, Edit, argument, callee, find
from gradmend.fix.syntax.nodes import is_literal, items, last_name, with_argument
from gradmend.frameworks.tensorflow.mending.tapes import REQUESTS
from gradmend.frameworks.tensorflow.mending.watching import asked, sources

_MAKERS = ("Variable", "constant", "convert_to_tensor", "range", "placeholder", "get_variable", "cast", "uniform")


def make_floats(site: Site) -> Iterator[Patch]:
    """Integers and floats do not mix, so the sources' fellow integers may have to follow."""
    document = site.document
    requests = site.calls(*REQUESTS, "gradients") or document.calls(document.module, *REQUESTS, "gradients")
    asked_for = (item for call in requests for source in filter(None, [sources(call)]) for item in items(source))
    own = [*map(document.value, asked_for), *site.calls(*_MAKERS)[:1]]
    targets = filter(None, (argument(call, 0, "target", "ys") for call in requests))
    fellows = [call for target in targets for call in _makers_behind(document, target, set())]
    for makers in (own, [*own, *fellows]):
        edit = site.edit()
        for maker in dict.fromkeys(makers):
            if isinstance(maker, cst.Call) and callee(maker) in _MAKERS:
                _as_float(edit, maker)
        if edit:
            yield Patch(edit, "make the source a float, since integers have no gradient")
    for frame, call, tape in asked(site):
        edit = frame.edit()
        for source in items(sources(call) or call):
            if isinstance(source, cst.Name):
                edit.insert_before(tape.block, "{0} = {tf}.cast({0}, {tf}.float32)", source.value)
        if edit:
            yield Patch(edit, "cast the source to a float before the tape, since integers have no gradient")


def _makers_behind(document: Document, node: cst.CSTNode, seen: set[cst.CSTNode]) -> Iterator[cst.Call]:
    yield from document.calls(node, "Variable", "constant", "placeholder")
    for name in find(node, cst.Name):
        if document.is_variable(name) and (value := document.value(name)) not in seen and value is not name:
            seen.add(value)
            yield from _makers_behind(document, value, seen)


def _as_float(edit: Edit, call: cst.Call) -> None:
    document = edit.document
    named = [arg.value for arg in call.args if isinstance(arg.value, cst.Attribute) and "int" in last_name(arg.value)]
    dtypes = [dtype for dtype in (*named, argument(call, None, "dtype")) if dtype is not None]
    value = argument(call, 0, "value", "initial_value")
    if dtypes:
        if "int" in document.code(dtypes[0]):
            edit.replace(dtypes[0], "{tf}.float32")
    elif value is not None and is_literal(value) and callee(call) != "range":
        for literal in () if any(find(value, cst.Float)) else find(value, cst.Integer):
            edit.replace(literal, "{0}.0", literal.evaluated_value)
    elif isinstance(value, cst.Call) and document.package(value) == "tensorflow":
        edit.replace(value, "{tf}.cast({0}, {tf}.float32)", value)
    else:
        dtype = edit.expression("{tf}.float32")
        edit.change(call, lambda made: with_argument(made, "dtype", dtype))
