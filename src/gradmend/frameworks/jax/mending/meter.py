"""Measures JAX's gradient requests: `grad` and `value_and_grad`, with `jit` switched off."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax._src import api, xla_bridge

from gradmend.fix.trials import meter


def _concrete(value: Any) -> np.ndarray | None:
    """The value under the tracers of differentiation; None under `vmap` and the like."""
    value = value.to_concrete_value() if isinstance(value, jax.core.Tracer) else value
    return None if value is None else np.asarray(value)


def _widened(leaf: Any) -> Any:
    is_float = isinstance(leaf, (jax.Array, np.ndarray)) and jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating)
    return jax.numpy.asarray(leaf, "float64") if is_float else leaf


class Meter(meter.Meter):
    """A source is an argument of the differentiated function, so it is nudged on its way in."""

    can_double = True

    @staticmethod
    def has_started() -> bool:
        return bool(xla_bridge.backends_are_initialized())

    @staticmethod
    def seed() -> None:
        """JAX has no random state of its own."""

    @staticmethod
    def tensor(array: np.ndarray, like: Any) -> Any:
        return jax.numpy.asarray(array, like.dtype)

    @staticmethod
    def array(tensor: Any) -> np.ndarray | None:
        return _concrete(tensor)

    def install(self) -> None:
        jax.config.update("jax_disable_jit", True)
        value_and_grad = api.value_and_grad

        @wraps(value_and_grad)
        def measured(fun: Any, argnums: Any = 0, has_aux: bool = False, *args: Any, **kwargs: Any) -> Any:
            return self._measuring(value_and_grad(fun, argnums, has_aux, *args, **kwargs), argnums, has_aux)

        # `grad` looks this name up in its own module at each call.
        for owner in (api, jax):
            self.hooks.replace(owner, "value_and_grad", measured)
        self.hooks.wrap("jax.lax:stop_gradient", self._on_stop, "stops")

    def _on_stop(self, original: Any, tree: Any) -> Any:
        return jax.tree.map(self._held_value, original(tree))

    def _held_value(self, leaf: Any) -> Any:
        value = _concrete(leaf) if isinstance(leaf, jax.Array) and leaf.dtype.name.startswith("float") else None
        before = None if value is None else self.hold(value)
        return leaf if before is None else jax.numpy.asarray(before, leaf.dtype)

    def _measuring(self, function: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool) -> Any:
        places = [argnums] if isinstance(argnums, int) else list(argnums)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self.busy or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves([args, kwargs])):
                return function(*args, **kwargs)
            is_nudged = self.nudge is not None and self.nudge.request == len(self.requests)
            if self.nudge and is_nudged and self.nudge.is_double:
                jax.config.update("jax_enable_x64", True)  # The run ends with this request.
                args, kwargs = jax.tree.map(_widened, (args, kwargs))
            leaves, structure = jax.tree.flatten([args[place] for place in places])
            if self.nudge and is_nudged:
                for place, step in self.nudge.steps.items():
                    leaves[place] = (leaves[place] + step).astype(jax.numpy.result_type(leaves[place]))
            moved = dict(zip(places, jax.tree.unflatten(structure, leaves), strict=True))
            with self.paused():
                value, gradients = function(*(moved.get(place, arg) for place, arg in enumerate(args)), **kwargs)
            slopes = [
                None if slope.dtype == jax.dtypes.float0 else np.asarray(slope) for slope in jax.tree.leaves(gradients)
            ]
            sources = dict(enumerate(zip(map(np.asarray, leaves), slopes, strict=True)))
            self.record([value[0] if has_aux else value], sources)
            return value, gradients

        return call
