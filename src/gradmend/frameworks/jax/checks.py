"""JAX's side of `gradmend.checks`, and of checking values inside a jitted step."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.config import enable_x64
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype)


def shape(tensor: Any) -> tuple[int | None, ...]:
    return tuple(tensor.shape)


def to_numpy(tensor: Any) -> np.ndarray:
    return np.array(tensor, dtype=np.float64)


def to_tensor(value: Any, like: Any = None) -> Any:
    return jnp.asarray(value if like is None else np.asarray(value).astype(like.dtype))


def as_weight(value: Any) -> Any:
    return jnp.asarray(value)


def own_weights(layer: Any) -> None:
    """JAX has no layers of its own: weights are arguments."""


def vjp(fn: Callable[[Sequence[Any]], list[Any]], tensors: Sequence[Any], upstreams: Sequence[Any]) -> list[Any]:
    _, pullback = jax.vjp(fn, list(tensors))
    return list(pullback(list(upstreams))[0])


def cast(tensor: Any, like: Any) -> Any:
    return tensor.astype(like.dtype)


def as_real(tensor: Any) -> Any:
    return jnp.stack([tensor.real, tensor.imag], -1)


def as_complex(tensor: Any) -> Any:
    return jax.lax.complex(tensor[..., 0], tensor[..., 1])


def full_precision() -> AbstractContextManager[Any]:
    return jax.default_matmul_precision("highest")


def float64_allowed() -> AbstractContextManager[Any]:
    return enable_x64(True)


def as_float64(tensor: Any) -> Any:
    return tensor.astype(np.float64)


def shield(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn


def require(holds: Any, message: str, value: Any) -> Any:
    """Raises unless `holds`. A jitted step calls the host only when it fails."""

    def one(holds: Any) -> np.ndarray:
        if not np.all(holds):
            raise ValueError(message)
        return np.ones((), value.dtype)

    if not isinstance(holds, jax.core.Tracer):
        return value * one(holds)
    scalar = jax.ShapeDtypeStruct((), value.dtype)
    ask_host = partial(jax.pure_callback, one, scalar, vmap_method="sequential")
    return value * jax.lax.cond(holds, lambda _: jnp.ones((), value.dtype), ask_host, holds)


def attach(call: Any) -> list[Any]:
    hidden = _captured_tracers(call)
    captured = list({id(value): value for value in (*call.named, *filter(_is_float, hidden))}.values())
    count = len(call.inputs)

    def with_rule(*inputs: Any) -> tuple[list[Any], Partial]:
        outputs, pullback = call.run(inputs)
        return outputs, _as_pytree(lambda upstreams: pullback(upstreams, captured), outputs)

    if hidden:
        # A custom rule may not close over what is differentiated, so the captures become arguments.
        staged, layout = jax.make_jaxpr(with_rule, return_shape=True)(*call.inputs)
        extras = list({id(value): value for value in (*captured, *filter(_is_traced, staged.consts))}.values())

        def forward(*sources: Any) -> tuple[list[Any], Partial]:
            swap = {id(old): new for old, new in zip(extras, sources[count:], strict=True)}
            consts = [swap.get(id(value), value) for value in staged.consts]
            flat = jax.core.eval_jaxpr(staged.jaxpr, consts, *sources[:count])
            return jax.tree.unflatten(jax.tree.structure(layout), flat)

        def value(*sources: Any) -> list[Any]:
            return forward(*sources)[0]
    else:
        extras = captured

        def forward(*sources: Any) -> tuple[list[Any], Partial]:
            return with_rule(*sources[:count])

        def value(*sources: Any) -> list[Any]:
            return call.run(sources[:count])[0]

    def remember(*primals: Any) -> tuple[list[Any], Partial]:
        sources = [primal.value for primal in primals]
        outputs, rule = forward(*sources)
        outputs = _following(partial(call.left_out, captured=captured))(outputs, rule, sources)
        wanted = [primal.perturbed for primal in primals]
        return outputs, Partial(partial(_gradients, partial(call.left_out, captured=captured), wanted), rule)

    op = jax.custom_vjp(value)
    op.defvjp(remember, lambda backward, upstreams: backward(upstreams), symbolic_zeros=True)
    return list(op(*call.inputs, *extras))


def _following(left_out: Callable[[int], Exception]) -> Callable[..., list[Any]]:
    """A second derivative differentiates the outputs again. That must go through the rule too, not through the body."""

    def identity(outputs: list[Any], rule: Partial, sources: list[Any]) -> list[Any]:
        return outputs

    def push(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
        outputs, rule, _ = primals
        moved = {i: tangent for i, tangent in enumerate(tangents[2]) if not isinstance(tangent, SymbolicZero)}

        def pulled(upstreams: list[Any]) -> dict[int, Any]:
            gradients = _gradients(left_out, [i in moved for i in range(len(tangents[2]))], rule, upstreams)
            return {i: gradients[i] for i in moved if gradients[i] is not None}

        given, transposed = jax.vjp(pulled, list(map(_zeros, outputs)))
        return op(*primals), transposed({i: moved[i] for i in given})[0]

    op = jax.custom_jvp(identity)
    op.defjvp(push, symbolic_zeros=True)
    return op


def _gradients(left_out: Callable[[int], Exception], wanted: list[bool], rule: Partial, upstreams: Any) -> tuple:
    gradients = rule([_zeros(upstream) if isinstance(upstream, SymbolicZero) else upstream for upstream in upstreams])
    for position, gradient in enumerate(gradients):
        if gradient is None and wanted[position]:
            raise left_out(position)
    return (*gradients, *[None] * (len(wanted) - len(gradients)))


def _captured_tracers(call: Any) -> list[Any]:
    """The traced values that the body uses without being passed them."""
    try:
        traced = jax.make_jaxpr(lambda *inputs: call.run(inputs)[0])(*call.inputs)
    except _NEEDS_VALUES:
        return []
    return list(filter(_is_traced, traced.consts))


def _as_pytree(pullback: Callable[[list[Any]], list[Any]], outputs: list[Any]) -> Partial:
    """The rule as a residual, so that jit, vmap and scan can carry what it closes over."""
    floats = [_is_float(output) for output in outputs]
    blanks = [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs]

    def on_floats(upstreams: list[Any]) -> list[Any]:
        given = iter(upstreams)
        return pullback([next(given) if real else _zeros(blank) for real, blank in zip(floats, blanks, strict=True)])

    def only_floats(values: list[Any]) -> list[Any]:
        return [value for value, real in zip(values, floats, strict=True) if real]

    try:
        staged, layout = jax.make_jaxpr(on_floats, return_shape=True)(only_floats(outputs))
    except _NEEDS_VALUES:  # A rule in NumPy, which works outside jit.
        return Partial(lambda upstreams: on_floats(only_floats(upstreams)))
    jaxpr = staged.jaxpr

    def replay(consts: list[Any], upstreams: list[Any]) -> list[Any]:
        flat = jax.core.eval_jaxpr(jaxpr, consts, *only_floats(upstreams))
        return jax.tree.unflatten(jax.tree.structure(layout), flat)

    return Partial(replay, staged.consts)


def _zeros(like: Any) -> Any:
    return np.zeros(like.shape, like.dtype) if like.dtype == jax.dtypes.float0 else jnp.zeros(like.shape, like.dtype)


def _is_float(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)
