"""Checks that raise from a staged program. The host is called only when one fails."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def behind(checks: Sequence[tuple[jax.Array, str]], outputs: list[jax.Array]) -> list[jax.Array]:
    """`outputs`, made to depend on the checks so that no transform drops them."""
    passed = _passed.bind(jnp.stack([jnp.all(holds) for holds, _ in checks]), messages=tuple(m for _, m in checks))
    # Only an exported program, which cannot raise, ever gives the NaN.
    return [x * jnp.where(passed, 1, np.nan if x.dtype.kind == "f" else 0).astype(x.dtype) for x in outputs]


def _raise_first(holds: Any, messages: tuple[str, ...]) -> np.bool_:
    for message, is_true in zip(messages, np.asarray(holds), strict=True):
        if not is_true:
            raise ValueError(message)
    return np.True_


def _staged(holds: jax.Array, messages: tuple[str, ...]) -> jax.Array:
    fail = partial(jax.pure_callback, partial(_raise_first, messages=messages), jax.ShapeDtypeStruct((), bool), holds)
    passed: jax.Array = lax.cond(holds.all(), lambda: jnp.asarray(True), fail)
    return passed


def _lowered(context: Any, holds: Any, messages: tuple[str, ...]) -> Any:
    is_exported = context.module_context.lowering_parameters.for_export
    function = jnp.all if is_exported else partial(_staged, messages=messages)
    return mlir.lower_fun(lambda each: function(each), multiple_results=False)(context, holds)


_passed = Primitive("gradmend_passed")
_passed.def_impl(lambda holds, messages: jnp.asarray(_raise_first(holds, messages)))
_passed.def_abstract_eval(lambda holds, messages: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(_passed, _lowered, cacheable=False)
batching.primitive_batchers[_passed] = lambda operands, axes, messages: (
    _passed.bind(operands[0].all(axes[0]), messages=messages),
    None,
)
