"""The tensor route's ops in JAX."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.scipy import special

from gradmend.compiler.backends.framework.ops import Fused, Size, Step, Tensor
from gradmend.compiler.backends.framework.reductions import WIDEST_INT
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.types import INT, DType
from gradmend.frameworks.jax import assertions, wide
from gradmend.frameworks.jax.backend import looked_at

_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "round_float16": lambda x: lax.optimization_barrier(x.astype(np.float16)).astype(x.dtype),
    "round_bfloat16": lambda x: lax.reduce_precision(x, 8, 7),
    "trigamma": partial(special.polygamma, 1),
    **{name: getattr(special, name) for name in ("erf", "erfc", "ndtri", "gammaln", "digamma")},
}
_canonical = jax.dtypes.canonicalize_dtype


def _fft(real: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor]:
    spectrum = jnp.fft.fft(lax.complex(real, imaginary))
    return spectrum.real, spectrum.imag


_MATRICES: dict[str, Callable[..., Any]] = {"svd": partial(jnp.linalg.svd, full_matrices=False), "fft": _fft}


def _scale(tangent: Tensor, slope: Tensor) -> Tensor:
    return jnp.where(tangent == 0, 0, tangent * slope)


def _scale_batched(operands: Sequence[Tensor], axes: Sequence[int | None]) -> tuple[Tensor, int]:
    moved = (x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True))
    return _scaled.bind(*jnp.broadcast_arrays(*moved)), 0


# `tangent * slope`, but zero wherever the tangent is. As a primitive it is its own transpose, so that
# forward mode, reverse mode and their mixtures all keep that rule.
_scaled = Primitive("gradmend_scaled")
_scaled.def_impl(jax.jit(_scale))
_scaled.def_abstract_eval(lambda tangent, slope: tangent)
mlir.register_lowering(_scaled, mlir.lower_fun(_scale, multiple_results=False))
ad.defjvp(_scaled, lambda d, tangent, slope: _scaled.bind(d, slope), lambda d, tangent, slope: _scaled.bind(tangent, d))
ad.primitive_transposes[_scaled] = lambda cotangent, tangent, slope: (
    [None, None]
    if type(cotangent) is ad.Zero
    else [_scaled.bind(cotangent, slope), None]
    if ad.is_undefined_primal(tangent)
    else [None, _scaled.bind(tangent, cotangent)]
)
batching.primitive_batchers[_scaled] = _scale_batched


class TensorOps:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.size_terms = {"floor_divide": operator.floordiv, "remainder": operator.mod}
        self.size_terms |= {"minimum": jax.core.min_dim, "maximum": jax.core.max_dim}
        self.chunk: int | None = 2**18 if jax.default_backend() == "cpu" else 2**25

    def constant(self, array: np.ndarray, dtype: DType) -> Tensor:
        held = _canonical(dtype)
        if dtype == INT != held:
            # The identities of `min` and `max`. Any other large integer brings 64 bits.
            array = np.where(abs(array) == WIDEST_INT, np.sign(array) * np.iinfo(held).max, array)
        with np.errstate(over="ignore"):
            return jnp.asarray(np.asarray(array, held))

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return lax.convert_element_type(x, _canonical(dtype))

    def dtype(self, x: Tensor) -> DType:
        return np.dtype(x.dtype)

    def shape(self, x: Tensor) -> list[Size]:
        return list(x.shape)

    def to_size(self, x: Tensor) -> Size:
        if jax.export.is_symbolic_dim(x):
            return x
        known = looked_at(x)
        if known is None:
            raise Unsupported("an array's length depends on values, which JAX cannot stage")
        return int(known)

    def from_size(self, size: Size) -> Tensor:
        return jnp.asarray(size, _canonical(INT))

    def iota(self, size: Size) -> Tensor:
        return lax.iota(_canonical(INT), size)

    def broadcast(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return jnp.broadcast_to(x, tuple(shape))

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return jnp.reshape(x, tuple(shape))

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return jnp.transpose(x, tuple(axes))

    def flip(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return lax.rev(x, tuple(axes))

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return jnp.concatenate(list(parts), axis)

    def slice(self, x: Tensor, slices: Sequence[slice]) -> Tensor:
        return x[tuple(slices)]

    def settled(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return x

    def handed_over(self, x: Tensor, is_shared: bool) -> Tensor:
        return x

    def take(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        if not index.ndim:
            return lax.dynamic_index_in_dim(x, index, axis, keepdims=False)
        return jnp.take(x, index, axis, mode="clip")

    def put(self, x: Tensor, values: Tensor, index: Tensor, axis: int, add: bool) -> Tensor:
        if not add and index.shape == (1,):
            return lax.dynamic_update_slice_in_dim(x, values, index[0], axis)
        place = x.at[(*[slice(None)] * axis, index)]
        return place.add(values, mode="clip") if add else place.set(values, mode="clip", unique_indices=True)

    def claims(self, index: Tensor, size: Size) -> Tensor:
        return jnp.full(size, -1, index.dtype).at[index].max(self.iota(index.shape[0]))

    def reduce(self, x: Tensor, how: str, axes: Sequence[int]) -> Tensor:
        return getattr(jnp, how)(x, tuple(axes))

    def argreduce(self, x: Tensor, how: str) -> Tensor:
        return getattr(jnp, f"arg{how}")(x, -1)

    def cumsum(self, x: Tensor, axis: int) -> Tensor:
        return jnp.cumsum(x, axis)

    def argsort(self, x: Tensor) -> Tensor:
        return jnp.argsort(x, -1, stable=True)

    def matmul(self, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
        batch = tuple(range(a.ndim - 2))
        inner = (a.ndim - 1 - transpose_a,), (b.ndim - 2 + transpose_b,)
        return lax.dot_general(a, b, (inner, (batch, batch)))

    def stop_gradient(self, x: Tensor) -> Tensor:
        return lax.stop_gradient(x)

    def elementwise(self, name: str, *operands: Tensor) -> Tensor:
        return (_ELEMENTWISE.get(name) or getattr(jnp, name))(*operands)

    def with_slopes(
        self, value: Callable[..., Tensor], slopes: Sequence[Callable[..., Tensor] | None], *operands: Tensor
    ) -> Tensor:
        def pushed(primals: Sequence[Tensor], tangents: Sequence[Any]) -> tuple[Tensor, Tensor]:
            y: Tensor = function(*primals)
            terms = [
                _scaled.bind(jnp.broadcast_to(tangent, y.shape), jnp.broadcast_to(slope(y, *primals), y.shape))
                for slope, tangent in zip(slopes, tangents, strict=True)
                if slope and not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
            ]
            return y, reduce(operator.add, terms) if terms else jnp.zeros_like(y)

        function = jax.custom_jvp(lambda *tensors: value(*tensors))
        function.defjvp(pushed, symbolic_zeros=True)
        return function(*operands)

    def matrices(self, name: str, *operands: Tensor) -> Sequence[Tensor]:
        results = (_MATRICES.get(name) or getattr(jnp.linalg, name))(*operands)
        return list(results) if isinstance(results, tuple) else [results]

    def loop(
        self,
        step: Step,
        carried: list[Tensor],
        rows: list[Tensor],
        count: Size | None,
        stops: bool,
        stacks: Sequence[DType],
    ) -> tuple[list[Tensor], list[Tensor]]:
        if count is None:
            return self._open_ended(step, carried), []

        def body(state: list[Tensor], given: tuple[Tensor, list[Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
            if stops:
                return lax.cond(state[0], lambda: step(given[0], state, [])[0], lambda: state), []
            return step(given[0], state, given[1])

        state, made = lax.scan(body, carried, (self.iota(count), rows))
        return state, made

    def _open_ended(self, step: Step, state: list[Tensor]) -> list[Tensor]:
        number = 0
        while (goes_on := looked_at(state[0])) is not None:
            if not goes_on:
                return state
            state, number = step(self.from_size(number), state, [])[0], number + 1
        if any(x.dtype.kind == "f" for x in state):
            raise Unsupported("JAX can differentiate a staged loop only if its iterations are counted against a limit")
        start = self.from_size(number), state
        return list(
            lax.while_loop(lambda now: now[1][0], lambda now: (now[0] + 1, step(now[0], now[1], [])[0]), start)[1]
        )

    def shortcut(
        self, holds: Tensor, quick: Callable[..., Tensor], general: Callable[..., Tensor], *operands: Tensor
    ) -> Tensor:
        return lax.cond(holds, quick, general, *operands)

    def recomputed(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        again: Callable[..., Tensor] = jax.checkpoint(function, prevent_cse=False)
        return again

    def kernel(self, fused: Fused, operands: Sequence[Tensor]) -> None:
        return None

    def compiled(self, function: Callable[..., Any], cache: dict[Hashable, Any]) -> Callable[..., Any]:
        staged: Callable[..., Any] = cache.setdefault(("jax", _canonical(INT)), jax.jit(function))
        return staged

    def with_64_bits(self, function: Callable[..., Any], cache: dict[Hashable, Any]) -> Callable[..., Any]:
        sealed: Callable[..., Any] = cache.setdefault("wide", wide.sealed(function))
        return sealed

    def asserted(self, checks: Sequence[tuple[Tensor, str]], outputs: list[Tensor]) -> list[Tensor]:
        return assertions.behind(checks, outputs)
