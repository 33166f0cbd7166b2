"""Notes where the optimizers of Keras, Optax and JAX's examples are made, and what their rates are."""

import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from gradmend.diagnose import stacks
from gradmend.diagnose.hooks import Hooks
from gradmend.diagnose.labels import Labels
from gradmend.diagnose.recorder import Optimizer, Source

_KERAS = "keras.src.optimizers.base_optimizer"
_RATE_TAKERS = {"optax._src.transform": "scale_by_learning_rate", "jax.example_libraries.optimizers": "make_schedule"}
_SEES = "learning rates"


class Optimizers:
    def __init__(self, hooks: Hooks, guard: AbstractContextManager[None]) -> None:
        self._hooks, self._guard = hooks, guard
        self._made = Labels()
        self._by_name: dict[str, Optimizer] = {}
        self._latest: Optimizer | None = None
        self._unclaimed = 0

    def install(self) -> None:
        self._hooks.on_import(_KERAS, self._hook_keras)
        for module, function in _RATE_TAKERS.items():
            self._hooks.on_import(module, partial(self._hooks.wrap, f"{module}:{function}", self._on_rate, _SEES))

    def of(self, sources: Sequence[Source]) -> Optimizer | None:
        """The optimizer that was built for these sources, or else the one made last, if it can be no other."""
        if named := next((self._by_name[source.name] for source in sources if source.name in self._by_name), None):
            return named
        is_plain = self._latest is not None and self._unclaimed == 1 and any(source.key for source in sources)
        return self._latest if is_plain else None

    def _hook_keras(self) -> None:
        self._hooks.wrap(f"{_KERAS}:BaseOptimizer.__init__", self._on_make, _SEES)
        self._hooks.wrap(f"{_KERAS}:BaseOptimizer.build", self._on_build, _SEES)

    def _on_make(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        with self._guard:
            self._made.put(optimizer, stacks.here().stack)

    def _on_build(self, original: Callable[..., None], optimizer: Any, variables: Any) -> None:
        original(optimizer, variables)
        with self._guard:
            optimizer = getattr(optimizer, "inner_optimizer", optimizer)
            made = self._made.get(optimizer) or stacks.here().stack
            known = Optimizer(made, partial(_keras_rate, weakref.ref(optimizer)))
            known.follows_loss = not callable(optimizer._learning_rate) and _has_plateau_callback()
            self._by_name.update((variable.path, known) for variable in variables if hasattr(variable, "path"))
            if not all(hasattr(variable, "path") for variable in variables):
                self._offer(known)

    def _on_rate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._guard:
            rate = next(iter(args), kwargs.get("learning_rate"))
            self._offer(Optimizer(stacks.here().stack, partial(_rate_at, rate), in_place=False))
        return original(*args, **kwargs)

    def _offer(self, optimizer: Optimizer) -> None:
        self._unclaimed += self._latest is None or self._latest.made != optimizer.made
        self._latest = optimizer


def _has_plateau_callback() -> bool:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "fit":
        frame = frame.f_back
    callbacks = frame.f_locals.get("callbacks") if frame else None
    return any("Plateau" in type(each).__name__ for each in getattr(callbacks, "callbacks", callbacks) or ())


def _keras_rate(reference: Callable[[], Any], step: int) -> float | None:
    rate = getattr(reference(), "_learning_rate", None)
    # A plain function is the user's own, and might count its calls.
    return _rate_at(rate, step) if not callable(rate) or hasattr(rate, "get_config") else None


def _rate_at(rate: Any, step: int) -> float | None:
    with suppress(Exception):  # it may be a tracer, or a variable whose value is lent to a compiled step
        value = rate(step - 1) if callable(rate) else rate
        return float(value.numpy() if hasattr(value, "path") else value)
    return None
