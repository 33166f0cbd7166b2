"""bad-custom-gradient: completes the signature and the return of a `tf.custom_gradient` rule.

A gradient that the rule lacks and a source needs is taken from the function's own formula.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from gradmend.fix.repairs.returns import (
    corrected,
    fill,
    is_complete,
    is_leading,
    is_none,
    or_inexact,
    padded,
    placements,
    returned,
    without_rule,
)
from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import Document, Edit, callee, find
from gradmend.fix.syntax.nodes import items, last_name, only, parameters

_SUM_TO_SHAPE = '''
def sum_to_shape(gradient, like):
    """Undoes broadcasting: sums `gradient` over the axes along which `like` was repeated."""
    shape = {tf}.shape(like)
    axes = {tf}.raw_ops.BroadcastGradientArgs(s0=shape, s1={tf}.shape(gradient))[0]
    return {tf}.reshape({tf}.reduce_sum(gradient, axes), shape)
'''


@dataclass(frozen=True)
class _Custom:
    function: cst.FunctionDef
    rule: cst.FunctionDef
    outputs: cst.BaseExpression
    document: Document

    @property
    def inputs(self) -> list[str]:
        return parameters(self.function)

    @property
    def upstream(self) -> list[str]:
        return [name for name in parameters(self.rule) if name != "variables"]

    @property
    def takes_variables(self) -> bool:
        declared = (*self.rule.params.params, *self.rule.params.kwonly_params)
        return any(param.name.value == "variables" for param in declared)

    @property
    def values(self) -> list[cst.BaseExpression]:
        return returned(self.document, self.rule)

    def retrace(self, edit: Edit, watched: list[str], part: str = "", upstream: str = "") -> str:
        """Repeats the function's formula on a tape inside the rule. Returns the call for a gradient, with `%s` open."""
        document = self.document
        tape, output = document.fresh_name("inner_tape"), document.fresh_name("output")
        steps = [line for line in self.function.body.body if not isinstance(only(line), (cst.Return, cst.FunctionDef))]
        steps = steps[bool(self.function.get_docstring()) :]
        lines = [f"{tape}.watch({name})" for name in watched]
        lines += [row for line in steps for row in document.code(line).splitlines() if row.strip()]
        lines.append(f"{output} = {document.code(self.outputs)}")
        header = f"with {{tf}}.GradientTape({'persistent=True' * (len(watched) > 1)}) as {tape}:\n{{0}}"
        first = self.rule.body.body[bool(self.rule.get_docstring())]
        edit.insert_before(first, header, "\n".join(f"    {line}" for line in lines))
        declared = self.upstream[0] if len(self.upstream) == 1 else f"({', '.join(self.upstream)})"
        return f"{tape}.gradient({output}{part}, %s, {upstream or declared})"


def _customs(site: Site) -> Iterator[_Custom]:
    """The custom gradient that the line is in or calls."""
    document, statement = site.document, site.statement
    called = {document.definition(call.func) for call in site.nodes(cst.Call)}
    for function in document.functions():
        if not any(last_name(decorator.decorator) == "custom_gradient" for decorator in function.decorators):
            continue
        pairs = [items(value) for value in returned(document, function) if len(items(value)) == 2]
        if statement and pairs and (document.contains(function, statement) or function in called):
            outputs, rule = pairs[-1]
            if (defined := document.definition(rule)) and isinstance(defined.body, cst.IndentedBlock):
                yield _Custom(function, defined, outputs, document)


def complete(site: Site) -> Iterator[Patch]:
    for custom in _customs(site):
        repairs = [_upstream, _count, _formula, _shapes, _missing, _pass_through]
        repairs.insert(0 if _may_read_variables(custom) else len(repairs), _variables)
        for repair in (*repairs, _drop_rule):
            yield from repair(site, custom)


def _may_read_variables(custom: _Custom) -> bool:
    document = custom.document
    read = [name for name in find(custom.function, cst.Name) if document.is_variable(name)]
    return any(name.value == "self" or callee(document.value(name)) == "Variable" for name in read)


def _formula(site: Site, custom: _Custom) -> Iterator[Patch]:
    is_whole = all(len(items(value)) == len(custom.inputs) for value in custom.values)
    return corrected(site, custom.rule, custom.upstream) if is_whole and not custom.takes_variables else iter(())


def _count(site: Site, custom: _Custom) -> Iterator[Patch]:
    return padded(site, custom.rule, custom.inputs) if not custom.takes_variables else iter(())


def _missing(site: Site, custom: _Custom) -> Iterator[Patch]:
    if len(custom.values) != 1 or custom.takes_variables:
        yield from _forgotten_return(site, custom)
        return
    value, inputs = custom.values[0], custom.inputs
    given = tuple(place for place, item in enumerate(items(value)) if not is_none(item))
    for places in [given] if len(items(value)) == len(inputs) else placements(len(given), len(inputs)):
        lacking = [name for place, name in enumerate(inputs) if place not in places]
        if lacking:
            edit = site.edit()
            gradient = custom.retrace(edit, lacking)
            fill(edit, value, places, [gradient % name for name in inputs])
            why = f"add the gradient of {' and '.join(lacking)}, taken from the function's own formula"
            yield from or_inexact(Patch(edit, why), is_certain=places is given or is_leading(places))


def _pass_through(site: Site, custom: _Custom) -> Iterator[Patch]:
    """For a rule that returns None because the function is a step, whose own formula has no slope either."""
    if len(custom.inputs) == len(custom.upstream) == len(custom.values) == 1 and is_none(custom.values[0]):
        edit = site.edit().replace(custom.values[0], "{0}", custom.upstream[0])
        yield Patch(edit, "pass the upstream gradient straight through", exact=False)


def _forgotten_return(site: Site, custom: _Custom) -> Iterator[Patch]:
    last = only(custom.rule.body.body[-1])
    if not custom.values and isinstance(last, cst.Expr):
        yield from or_inexact(
            Patch(site.edit().change(last, lambda node: cst.Return(node.value)), "return the gradient")
        )
    elif not custom.values and isinstance(last, cst.Assign):
        edit = site.edit().insert_after(custom.rule.body.body[-1], "return {0}", last.targets[0].target)
        yield from or_inexact(Patch(edit, "return the gradient"))


def _variables(site: Site, custom: _Custom) -> Iterator[Patch]:
    edit = site.edit()
    gradient = custom.retrace(edit, []) % "variables"
    if not custom.takes_variables:
        tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
        extra = cst.Param(cst.Name("variables"), equal=tight, default=cst.Name("None"))
        place = "kwonly_params" if isinstance(custom.rule.params.star_arg, cst.Param) else "params"
        edit.change(custom.rule.params, lambda old: old.with_changes(**{place: [*getattr(old, place), extra]}))
    for value in custom.values:
        is_pair = custom.takes_variables and len(items(value)) == 2 and len(custom.inputs) != 2
        edit.replace(value, f"{{0:p}}, {gradient}", items(value)[0] if is_pair else value)
    yield from or_inexact(
        Patch(edit, "take `variables`, and return their gradients, taken from the function's own formula")
    )


def _upstream(site: Site, custom: _Custom) -> Iterator[Patch]:
    """The rule covers the first outputs only, so the others' share comes from the function's own formula."""
    covered, rest = len(custom.upstream), site.document.fresh_name("others")
    if covered >= len(items(custom.outputs)) or isinstance(custom.rule.params.star_arg, cst.Param):
        return
    edit = site.edit().change(
        custom.rule.params, lambda old: old.with_changes(star_arg=cst.Param(cst.Name(rest), star="*"))
    )
    gradient = custom.retrace(edit, custom.inputs, f"[{covered}:]", f'{rest}, unconnected_gradients="zero"')
    for value in custom.values:
        for item, name in zip(items(value), custom.inputs, strict=False):
            edit.replace(item, gradient % name if is_none(item) else f"{{0}} + {gradient % name}", item)
    yield from or_inexact(Patch(edit, "take an upstream gradient for each output, and add the share of the others"))


def _drop_rule(site: Site, custom: _Custom) -> Iterator[Patch]:
    if is_complete(site.document, custom.rule, custom.inputs):
        edit = site.edit().remove(custom.rule)
        for value in returned(site.document, custom.function):
            edit.replace(value, "{0}", items(value)[0])
        for decorator in custom.function.decorators:
            if last_name(decorator.decorator) == "custom_gradient":
                edit.remove(decorator)
        yield without_rule(edit)


def _shapes(site: Site, custom: _Custom) -> Iterator[Patch]:
    whole = [value for value in custom.values if len(items(value)) == len(custom.inputs)]
    if not whole or custom.takes_variables:
        return
    pairs = [pair for value in whole for pair in zip(items(value), custom.inputs, strict=True) if not is_none(pair[0])]
    summed, reshaped, transposed, spread = (site.edit() for _ in range(4))
    for item, name in pairs:
        summed.replace(item, "{0}({1}, {2})", summed.helper(item, _SUM_TO_SHAPE), item, name)
        reshaped.replace(item, "{tf}.reshape({0}, {tf}.shape({1}))", item, name)
        transposed.replace(item, "{tf}.transpose({0})", item)
        spread.replace(item, "{tf}.broadcast_to({0}, {tf}.shape({1}))", item, name)
    if pairs:
        yield from or_inexact(Patch(summed, "sum each gradient over the axes along which its input was broadcast"))
        yield Patch(reshaped, "give each gradient the shape of its input")
        yield Patch(spread, "give each gradient the shape of its input")
    if len(pairs) == 1:
        yield Patch(transposed, "transpose the gradient, to the shape of its input")
