"""A host op as three JAX primitives, so that every transform has a rule for it.

`call` gives a ticket if its op has varied inputs, and then the outputs. Its derivative is `linear`, which forward
mode runs, and which reverse mode transposes into `backward`.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import effects, util
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from gradmend import frameworks
from gradmend.compiler.backend import Spec
from gradmend.compiler.host import HostOp, floats_in, mapped_in

NEEDS_X64 = "needs 64 bits, which JAX has only with `jax_enable_x64`"
Tensors = Sequence[Any]
Axes = Sequence[int | None]


class _Impure(effects.Effect):
    """JAX neither drops nor shares an op that has an effect, and `jax.checkpoint` saves its results."""


_IMPURE = _Impure()
for _allowed in ("lowerable", "control_flow_allowed", "remat_allowed", "custom_derivatives_allowed"):
    getattr(effects, f"{_allowed}_effects").add_type(_Impure)
# Else JAX's own caches would keep each op, and with it a tape.
getattr(util, "weakref_cache_key_types", set[type]()).add(HostOp)

_call, _linear, _backward = (Primitive(f"gradmend_{name}") for name in ("call", "linear", "backward"))


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def host_call(op: HostOp, tensors: Tensors) -> list[Any]:
    if getattr(jax.sharding.get_abstract_mesh(), "manual_axes", ()):
        # Under `shard_map`, the operands of a primitive must vary along the same axes of the mesh.
        never = sum(jnp.zeros_like(tensor, bool, shape=()) | jnp.any(tensor != tensor) & False for tensor in tensors)
        tensors = [jnp.where(never, jnp.zeros_like(tensor), tensor) for tensor in tensors]
    return list(_call.bind(*tensors, op=op))


def _dtype(spec: Spec) -> np.dtype[Any]:
    return np.dtype(jax.dtypes.canonicalize_dtype(spec.dtype))


def _no_ticket(op: HostOp) -> Any:
    return jnp.zeros(op.ticket.shape, op.ticket.dtype)


def _results_of(op: HostOp) -> list[Spec]:
    if not op.has_static_shapes:
        raise ValueError(
            f"the shape that the op called at {op.line} returns depends on values, which JAX cannot stage; "
            "call it outside `jax.jit` and `jax.vmap`, or return a padded array"
        )
    return [*[op.ticket] * bool(op.varied), *op.outputs]


def _gradients_of(op: HostOp) -> list[Spec]:
    return [op.inputs[place] for place in op.varied]


def _like(operands: Tensors, specs: Sequence[Spec]) -> list[Any]:
    """Abstract values that vary over a mesh as the last operand does."""
    model = operands[-1] if operands else jax.core.ShapedArray((), np.float32)
    whole = jax.sharding.NamedSharding(model.sharding.mesh, jax.sharding.PartitionSpec())
    return [model.update(shape=spec.shape, dtype=_dtype(spec), weak_type=False, sharding=whole) for spec in specs]


def _forward_pass(op: HostOp, has_64_bits: bool, *inputs: np.ndarray) -> list[np.ndarray]:
    # XLA uses the operands' memory again afterwards. Machine code makes its own copies.
    ticket, outputs = op.forward(inputs if op.compiled else list(map(np.array, inputs)))
    for array in (each for each in outputs if each.dtype.kind in "iu" and not has_64_bits):
        if not np.array_equal(array, array.astype(f"{array.dtype.kind}4")):
            raise OverflowError(f"the op called at {op.line} returns an integer that {NEEDS_X64}")
    return [*[ticket] * bool(op.varied), *outputs]


def _backward_pass(op: HostOp, ticket: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
    return op.backward(ticket, arrays[: len(op.inputs)], arrays[len(op.inputs) :])


def has_64_bits() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(np.float64) == np.float64)


def _run_call(*operands: Any, op: HostOp) -> list[Any]:
    return list(map(jnp.array, _forward_pass(op, has_64_bits(), *map(np.asarray, operands))))


def _run_backward(*operands: Any, op: HostOp) -> list[Any]:
    return list(map(jnp.array, _backward_pass(op, *map(np.asarray, operands))))


def _callback(function: Callable[..., list[np.ndarray]], specs: list[Spec], has_effects: bool, *operands: Any) -> Any:
    types = [jax.ShapeDtypeStruct(spec.shape, _dtype(spec)) for spec in specs]

    def run(*tensors: Any) -> list[np.ndarray]:
        results = function(*map(np.asarray, tensors))
        return [np.asarray(result, type_.dtype) for result, type_ in zip(results, types, strict=True)]

    def run_in_place(_: Any, buffers: list[Any], *tensors: Any) -> None:
        for buffer, result in zip(buffers, run(*tensors), strict=True):
            np.asarray(buffer)[...] = result

    # This one does not wrap each operand as a JAX array, which costs more than a small kernel does.
    if _is_on_one_cpu():
        return buffer_callback(run_in_place, types, has_side_effect=has_effects)(*operands)
    return (io_callback if has_effects else jax.pure_callback)(run, types, *operands)


def _is_on_one_cpu() -> bool:
    return bool(jax.default_backend() == "cpu" and jax.device_count() == 1)


def _ffi_for(op: HostOp) -> Any:
    """The module that calls `op` as a C function, if it can. Importing it loads LLVM."""
    ffi = op.compiled and _is_on_one_cpu() and frameworks.load("jax", "ffi")
    return ffi if ffi and ffi.serves(op, has_64_bits()) else None


def _lower_call(context: Any, *operands: Any, op: HostOp) -> Any:
    if ffi := _ffi_for(op):
        return ffi.lowered(context, operands, op, is_backward=False)
    staged = partial(_callback, partial(_forward_pass, op, has_64_bits()), _results_of(op), not op.is_pure)
    return mlir.lower_fun(staged)(context, *operands)


def _lower_backward(context: Any, *operands: Any, op: HostOp) -> Any:
    if ffi := _ffi_for(op):
        return ffi.lowered(context, operands, op, is_backward=True)
    staged = partial(_callback, partial(_backward_pass, op), _gradients_of(op), False)
    return mlir.lower_fun(staged)(context, *operands)


def _given(tangents: Tensors) -> dict[int, Any]:
    """By place, the tangents that are not known to be zero."""
    pairs = enumerate(tangents)
    return {n: each for n, each in pairs if type(each) is not ad.Zero and jnp.issubdtype(each.dtype, jnp.floating)}


def _spread(outputs: Tensors, tangents: Tensors) -> list[Any]:
    """A tangent for every output, from those of the floats."""
    remaining, types = iter(tangents), map(jax.typeof, outputs)
    return [next(remaining) if each.dtype.kind == "f" else ad.Zero(each.to_tangent_aval()) for each in types]


def _call_jvp(primals: Tensors, tangents: Tensors, *, op: HostOp) -> tuple[list[Any], list[Any]]:
    given = _given(tangents)
    # A function with effects runs once, whichever gradients are asked for later.
    varied = sorted(given) if op.is_pure else floats_in(op.inputs)
    taping = op if set(varied) <= set(op.varied) else op.wrt(varied, copies_tickets=True)
    if not taping.varied:
        results = _call.bind(*primals, op=op)
        return results, [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]
    ticket, *outputs = _call.bind(*primals, op=taping)
    if not taping.has_static_shapes:
        taping.fix_shapes(outputs)
    found = _linear.bind(ticket, *primals, *given.values(), op=taping, varied=tuple(given))
    # A ticket names a tape for certain inputs, so that of another op is of no use to the caller.
    results = [*[ticket if taping is op else _no_ticket(op)] * bool(op.varied), *outputs]
    return results, _spread(results, found)


def _run_linear(ticket: Any, *operands: Any, op: HostOp, varied: tuple[int, ...]) -> list[Any]:
    return list(_call.bind(*operands, op=op.tangent(varied)))


def _linear_jvp(primals: Tensors, tangents: Tensors, *, op: HostOp, varied: tuple[int, ...]) -> Any:
    return _call_jvp(primals[1:], tangents[1:], op=op.tangent(varied))


def _transpose(cotangents: Tensors, ticket: Any, *operands: Any, op: HostOp, varied: tuple[int, ...]) -> list[Any]:
    inputs, tangents = operands[: len(op.inputs)], operands[len(op.inputs) :]
    given = [*inputs, *map(ad.instantiate_zeros, cotangents)]
    pulled = _backward.bind(ticket, *given, op=op) if op.has_pullback else _call.bind(*given, op=op.adjoint(op.varied))
    gradients = dict(zip(op.varied, pulled, strict=True))
    found = (gradients[n] if ad.is_undefined_primal(each) else None for n, each in zip(varied, tangents, strict=True))
    return [None, *[None] * len(inputs), *found]


def _backward_jvp(primals: Tensors, tangents: Tensors, *, op: HostOp) -> tuple[list[Any], list[Any]]:
    given = _given(tangents[1:])
    adjoint = op.adjoint(op.varied).wrt(given)
    found = _linear.bind(_no_ticket(adjoint), *primals[1:], *given.values(), op=adjoint, varied=tuple(given))
    return _backward.bind(*primals, op=op), found


def _size(operands: Tensors, axes: Axes) -> int:
    return int(next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None))


def _in_rows(x: Any, axis: int | None, size: int) -> Any:
    return jnp.broadcast_to(x, (size, *jnp.shape(x))) if axis is None else jnp.moveaxis(x, axis, 0)


def _batched(op: HostOp, operands: Tensors, axes: Axes, size: int) -> tuple[HostOp, list[Any]]:
    batched, with_rows = op.batched(mapped_in(axes), size)
    return batched, [_in_rows(x, axes[n], size) if n in with_rows else x for n, x in enumerate(operands)]


def _call_vmap(operands: Tensors, axes: Axes, *, op: HostOp) -> tuple[list[Any], Axes]:
    batched, rows = _batched(op, operands, axes, _size(operands, axes))
    results = list(_call.bind(*rows, op=batched))
    lost = [_no_ticket(op)] * bool(op.varied and not batched.varied)
    return [*lost, *results], [*[None] * len(lost), *[0] * len(results)]


def _linear_vmap(operands: Tensors, axes: Axes, *, op: HostOp, varied: tuple[int, ...]) -> tuple[list[Any], Axes]:
    size, places = _size(operands, axes), [*range(len(op.inputs)), *varied]
    # An input has rows if its tangent has, so that the result can still be transposed.
    batched, with_rows = op.batched(sorted({places[n] for n in mapped_in(axes[1:])}) or places[:1], size)
    rows = [
        _in_rows(x, axis, size) if n in with_rows else x
        for n, x, axis in zip(places, operands[1:], axes[1:], strict=True)
    ]
    if batched.depth:
        ticket = _in_rows(operands[0], axes[0], size)
    else:
        ticket, batched = _no_ticket(batched), batched.wrt(varied)
    results = list(_linear.bind(ticket, *rows, op=batched, varied=varied))
    return results, [0] * len(results)


def _backward_vmap(operands: Tensors, axes: Axes, *, op: HostOp) -> tuple[list[Any], Axes]:
    size, count = _size(operands, axes), len(op.inputs)
    if op.is_one_kernel(mapped_in(axes[1 : 1 + count])) and mapped_in(axes[1:]):
        return _call_vmap(operands[1:], axes[1:], op=op.adjoint(op.varied))
    rows = [_in_rows(x, axis, size) for x, axis in zip(operands, axes, strict=True)]
    results = list(_backward.bind(*rows, op=op.row_by_row(size)))
    return results, [0] * len(results)


def _without_tape(is_used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation = rest[-1]  # From JAX 0.12, the live inputs come before it.
    op = equation.params["op"]
    if op.is_pure and not any(is_used):
        return [False] * len(equation.invars), None
    if op.varied and not is_used[0]:
        equation = equation.replace(params={"op": op.wrt(())}, outvars=equation.outvars[1:])
    return [True] * len(equation.invars), equation


def _partially_evaluate(trace: Any, *tracers: Any, op: HostOp) -> Any:
    """`scan` moves what does not depend on its state out of the loop, even if that has effects."""
    frames = traceback.walk_stack(sys._getframe())
    if not op.is_pure and any(frame.f_code.co_name == "_scan_known_hoisting" for frame, _ in frames):
        tracers = tuple(trace.instantiate_const(trace.to_jaxpr_tracer(each)) for each in tracers)
    return trace.default_process_primitive(_call, tracers, {"op": op})


def _define(primitive: Primitive, run: Any, lower: Any, jvp: Any, vmap: Any) -> None:
    primitive.multiple_results = True
    primitive.def_impl(run)
    mlir.register_lowering(primitive, lower)
    ad.primitive_jvps[primitive], batching.primitive_batchers[primitive] = jvp, vmap


_define(_call, _run_call, _lower_call, _call_jvp, _call_vmap)
_define(_linear, _run_linear, mlir.lower_fun(_run_linear), _linear_jvp, _linear_vmap)
_define(_backward, _run_backward, _lower_backward, _backward_jvp, _backward_vmap)
_call.def_effectful_abstract_eval(lambda *xs, op: (_like(xs, _results_of(op)), set() if op.is_pure else {_IMPURE}))
_linear.def_abstract_eval(lambda *xs, op, varied: _like(xs, [op.outputs[n] for n in floats_in(op.outputs)]))
_backward.def_abstract_eval(lambda *xs, op: _like(xs, _gradients_of(op)))
ad.primitive_transposes[_linear] = _transpose
pe.dce_rules[_call] = _without_tape
pe.custom_partial_eval_rules[_call] = _partially_evaluate
