"""unused: slips of the pen that leave a value out of the loss."""

from collections.abc import Iterator
from itertools import pairwise

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import argument, find
from gradmend.fix.syntax.flow import Downstream, names
from gradmend.fix.syntax.nodes import only, parameters


def chain_layers(site: Site) -> Iterator[Patch]:
    """`out = first(x)` and then `out = second(x)`: the first result is dropped, so the second call is to take it."""
    document = site.document
    for function in document.functions():
        edit, lines = site.edit(), [only(line) for line in function.body.body]
        for earlier, later in pairwise(lines):
            if not (isinstance(earlier, cst.Assign) and isinstance(later, cst.Assign)):
                continue
            result, inputs = earlier.targets[0].target, [_input(small.value) for small in (earlier, later)]
            is_dropped = isinstance(result, cst.Name) and not Downstream(document, earlier.value).statements[1:]
            if is_dropped and inputs[0] and inputs[1] and inputs[0].value == inputs[1].value:
                edit.replace(inputs[1], "{0}", document.code(result))
        if edit:
            yield Patch(
                edit, "hand each layer the result of the one before, which is dropped", exact=False, same_loss=False
            )


def _input(node: cst.BaseExpression) -> cst.Name | None:
    """`x` for `f(g(x))`."""
    while isinstance(node, cst.Call) and (inner := argument(node, 0)):
        if isinstance(inner, cst.Name):
            return inner
        node = inner
    return None


def read_own_parameter(site: Site) -> Iterator[Patch]:
    """A function that is differentiated ignores its parameter, and reads the outer variable that is passed for it."""
    document = site.document
    for transform in document.calls(document.module, "grad", "value_and_grad"):
        function = document.definition(argument(transform, 0) or transform)
        if function is None or not parameters(function) or parameters(function)[0] in names(document, function.body):
            continue
        wrapped = [transform, *filter(None, [document.consumer(transform)])]
        uses = (document.parent(use) for node in wrapped for use in document.uses(node))
        passed = {document.code(use.args[0].value) for use in uses if isinstance(use, cst.Call) and use.args}
        edit, own = site.edit(), parameters(function)[0]
        for name in find(function.body, cst.Name):
            if name.value in passed and document.is_variable(name):
                edit.replace(name, "{0}", own)
        if edit:
            yield Patch(edit, f"read the parameter {own}, and not the outer variable")
