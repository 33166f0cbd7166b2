"""JAX's spelling and its own repairs."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.dialect import Dialect
from gradmend.fix.repairs.returns import (
    corrected,
    fill,
    is_complete,
    is_none,
    or_inexact,
    padded,
    returned,
    without_rule,
)
from gradmend.fix.repairs.site import Patch, Repair, Site, Target
from gradmend.fix.repairs.updates import RATES
from gradmend.fix.syntax import find, positional, receiver
from gradmend.fix.syntax.flow import names, targets
from gradmend.fix.syntax.nodes import items, last_name, only, parameters

DIALECT = Dialect(
    package="jax",
    module="jnp",
    modules={"jax": ("jax",), "jnp": ("jax.numpy",)},
    names={
        **{
            name: f"{{jax}}.nn.{name}"
            for name in ("softmax", "log_softmax", "sigmoid", "log_sigmoid", "softplus", "one_hot", "leaky_relu")
        },
        "cast": "asarray",
        "eq": "equal",
        "int64": "int32",
        "stop_gradient": "{jax}.lax.stop_gradient",
        "tensor": "asarray",
    },
    cross_entropies=(
        "-{jnp}.mean({jnp}.take_along_axis({jax}.nn.log_softmax({0}), {1:p}.astype(int)[..., None], axis=-1))",
    ),
)

_WHILE_LOOP = '''
@{gradmend}.differentiable
def while_loop(cond_fun, body_fun, init_val):
    """jax.lax.while_loop, with a gradient in reverse mode."""
    state = init_val
    while cond_fun(state):
        state = body_fun(state)
    return state
'''


def _unroll_while(site: Site) -> Iterator[Patch]:
    for call in site.calls("while_loop"):
        edit = site.edit()
        yield Patch(
            edit.replace(call.func, edit.helper(call, _WHILE_LOOP)), "run the loop in a form that has a gradient"
        )


def _complete_rule(site: Site) -> Iterator[Patch]:
    document = site.document
    for call in document.calls(document.module, "defvjp"):
        named = [receiver(call) or call, *positional(call)[:2]]
        functions = list(filter(None, map(document.definition, named)))
        if len(functions) != 3 or not any(
            document.contains(part, site.statement or call) for part in (*functions, call)
        ):
            continue
        primal, forward, backward = functions
        inputs, values = parameters(primal), returned(document, backward)
        yield from padded(site, backward, inputs)
        yield from corrected(site, backward, parameters(backward)[-1:])
        if is_complete(document, backward, inputs) and not any(
            is_none(item) for value in values for item in items(value)
        ):
            edit = site.edit().remove(forward).remove(backward).remove(document.statement(call))
            for decorator in (decorator for decorator in primal.decorators if "custom_vjp" in document.code(decorator)):
                yield without_rule(edit.remove(decorator))
        pairs = [items(value) for value in returned(document, forward)]
        if len(values) != 1 or len(items(values[0])) != len(inputs) or len(pairs) != 1 or len(pairs[0]) != 2:
            continue
        # The rule is handed the inputs too, so that it can differentiate the function's own formula.
        edit, (saved, upstream) = site.edit(), parameters(backward)[-2:]
        edit.replace(pairs[0][1], "({0:p}, [{1}])", pairs[0][1], ", ".join(parameters(forward)))
        template = "{0}, inputs = {0}\nexact = {jax}.vjp({1}.fun, *inputs)[1]({2})"
        edit.insert_before(backward.body.body[bool(backward.get_docstring())], template, saved, primal.name, upstream)
        given = [place for place, item in enumerate(items(values[0])) if not is_none(item)]
        fill(edit, values[0], given, [f"exact[{place}]" for place in range(len(inputs))])
        patch = Patch(edit, "add the missing gradient, taken from the function's own formula")
        yield from or_inexact(patch)


def _correct_tangent(site: Site) -> Iterator[Patch]:
    """A `defjvp` rule returns its value and then its tangent."""
    document = site.document
    for rule in document.functions():
        if any(last_name(decorator.decorator) == "defjvp" for decorator in rule.decorators):
            tangents = parameters(rule)[-1]
            unpacked = [line for line in document.statements(rule) if tangents in names(document, line)]
            given = [document.code(target) for line in unpacked for target in targets(line)]
            yield from corrected(site, rule, given or [f"{tangents}[0]"], skipped=1)


def _add_descent(site: Site) -> Iterator[Patch]:
    """For a loop that takes gradients and has no update at all."""
    document = site.document
    if document.calls(document.module, "apply_updates", "apply_gradients", "tree_map", "map"):
        return
    for line in (line for loop in find(document.module, cst.For) for line in find(loop, cst.SimpleStatementLine)):
        call, bound = getattr(only(line), "value", None), targets(line)
        made = document.value(call.func) if isinstance(call, cst.Call) and bound else None
        transforms = document.calls(made, "grad", "value_and_grad") if made else []
        if isinstance(call, cst.Call) and transforms and len(transforms[0].args) == 1 and call.args:
            for rate in RATES:
                template = "{0} = {jax}.tree.map(lambda value, gradient: value - {2} * gradient, {0}, {1})"
                edit = site.edit().insert_after(line, template, call.args[0].value, bound[-1], str(rate))
                why = f"add a step of gradient descent, at a rate of {rate}"
                yield Patch(edit, why, exact=False, target=Target.UPDATE)


REPAIRS: dict[str, list[Repair]] = {
    "no-gradient-op": [_unroll_while],
    "bad-custom-gradient": [_complete_rule, _correct_tangent],
}
LAST_RESORTS: dict[str, list[Repair]] = {"not-updated": [_add_descent]}
