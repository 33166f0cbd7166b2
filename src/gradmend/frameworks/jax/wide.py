"""float64 and int64 inside a program that runs without `jax_enable_x64`.

Turning 64 bits on around some ops is not enough, because JAX differentiates and lowers them later. So they are
sealed in a primitive whose operands and results have 32 bits, and each rule of it turns 64 bits on.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.config import enable_x64  # public only from JAX 0.8
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Function = Callable[..., Sequence[jax.Array]]
_NARROWER = {np.dtype(np.float64): np.float32, np.dtype(np.int64): np.int32}


def sealed(function: Function) -> Function:
    """`function`, with results of 32 bits. A NumPy argument of 64 bits keeps them all."""
    bodies: dict[tuple[Any, ...], _Body] = {}

    def call(*operands: Any) -> Sequence[jax.Array]:
        dtypes = tuple(x.dtype if isinstance(x, np.ndarray) else None for x in operands)

        def unpacked(*given: jax.Array) -> list[jax.Array]:
            wide = (
                x if dtype is None else lax.bitcast_convert_type(x, dtype)
                for x, dtype in zip(given, dtypes, strict=True)
            )
            return [x.astype(_NARROWER.get(x.dtype, x.dtype)) for x in function(*wide)]

        words = (
            np.array(x[..., None], order="C").view(np.uint32) if isinstance(x, np.ndarray) else x for x in operands
        )
        return bodies.setdefault(dtypes, _Body(unpacked))(*words)

    return call


class _Body:
    def __init__(self, function: Function, primal: _Body | None = None, moving: tuple[bool, ...] = ()) -> None:
        """With a `primal`, this is its derivative by the `moving` operands, whose tangents come last."""
        self.jitted, self.primal, self.moving = jax.jit(function), primal, moving
        self._derived: dict[Hashable, _Body] = {}

    def __call__(self, *operands: Any) -> Sequence[jax.Array]:
        results: Sequence[jax.Array] = _wide.bind(*operands, body=self)
        return results

    def _of(self, moving: tuple[bool, ...], operands: Sequence[Any]) -> tuple[Function, list[Any]]:
        """The float results as a function of the moving operands, and those operands."""

        def floats(*changed: jax.Array) -> list[jax.Array]:
            results = self.jitted(*_merged(moving, changed, _picked(operands, moving, False)))
            return [x for x in results if x.dtype.kind == "f"]

        return floats, _picked(operands, moving, True)

    def jvp(self, moving: tuple[bool, ...]) -> _Body:
        def pushed(*operands: jax.Array) -> Any:
            function, primals = self._of(moving, operands[: len(moving)])
            return jax.jvp(function, primals, list(operands[len(moving) :]))[1]

        return self._derived.setdefault(("jvp", moving), _Body(pushed, self, moving))

    def vjp(self, moving: tuple[bool, ...]) -> _Body:
        def pulled(*operands: jax.Array) -> Any:
            function, primals = self._of(moving, operands[: len(moving)])
            return jax.vjp(function, *primals)[1](list(operands[len(moving) :]))

        return self._derived.setdefault(("vjp", moving), _Body(pulled))

    def vmap(self, axes: tuple[int | None, ...]) -> _Body:
        return self._derived.setdefault(("vmap", axes), _Body(jax.vmap(self.jitted, axes)))


def _picked(items: Sequence[Any], mask: Sequence[bool], wanted: bool) -> list[Any]:
    return [item for item, flag in zip(items, mask, strict=True) if flag == wanted]


def _merged(mask: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    sources = {True: iter(chosen), False: iter(others)}
    return [next(sources[flag]) for flag in mask]


def _run(*operands: Any, body: _Body) -> Any:
    with enable_x64(True):
        return body.jitted(*operands)


def _types(*operands: Any, body: _Body) -> list[Any]:
    with enable_x64(True):
        results = jax.eval_shape(body.jitted, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands))
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in results]


def _lowered(context: Any, *operands: Any, body: _Body) -> Any:
    with enable_x64(True):
        return mlir.lower_fun(lambda *each: body.jitted(*each))(context, *operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], body: _Body) -> tuple[Any, Any]:
    moving = tuple(type(tangent) is not ad.Zero for tangent in tangents)
    results = body(*primals)
    pushed = body.jvp(moving)(*primals, *_picked(tangents, moving, True))
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results if x.dtype.kind != "f"]
    return results, _merged([x.dtype.kind == "f" for x in results], pushed, zeros)


def _transposed(cotangents: Sequence[Any], *operands: Any, body: _Body) -> list[Any]:
    linear = tuple(map(ad.is_undefined_primal, operands))
    seeds = list(map(ad.instantiate_zeros, cotangents))
    if body.primal is not None and linear == (False,) * len(body.moving) + (True,) * sum(body.moving):
        gradients = body.primal.vjp(body.moving)(*_picked(operands, linear, False), *seeds)
    else:
        zeros = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in _picked(operands, linear, True)]
        gradients = body.vjp(linear)(*_merged(linear, zeros, _picked(operands, linear, False)), *seeds)
    return _merged(linear, gradients, [None] * len(linear))


def _batched(operands: Sequence[Any], axes: Sequence[int | None], body: _Body) -> tuple[Any, Any]:
    results = body.vmap(tuple(axes))(*operands)
    return results, [0] * len(results)


_wide = Primitive("gradmend_64_bits")
_wide.multiple_results = True
_wide.def_impl(_run)
_wide.def_abstract_eval(_types)
mlir.register_lowering(_wide, _lowered)
ad.primitive_jvps[_wide] = _jvp
ad.primitive_transposes[_wide] = _transposed
batching.primitive_batchers[_wide] = _batched
