"""A solver's callback on the recorded route. It runs as Python at each evaluation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmend.compiler.backends.python.array import Recorded
from gradmend.compiler.backends.python.tape import Tape
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.callback import Callback, HostCallback
from gradmend.compiler.frontend.library.values import asarray, detached


class RecordedCallback(Callback):
    def __init__(self, tape: Tape, function: Callable[..., Any], examples: Sequence[Any]) -> None:
        self._tape, self._function, self._examples, self.operands = tape, function, examples, []

    def __getattr__(self, name: str) -> Any:
        """The shape takes an evaluation, which the function may count or may not survive, so it is found on demand."""
        if name != "shape":
            raise AttributeError(name)
        self.shape = self(*self._examples).shape
        return self.shape

    def __call__(self, *args: Any) -> Any:
        return asarray(self._function(*(asarray(arg)._copied() for arg in args)))

    def on_host(self) -> HostCallback:
        return lambda _: lambda *args: np.array(self(*(np.asarray(arg, float) for arg in args))._values())[()]

    def _pullback(self, x: Any, *rest: Any) -> tuple[Recorded, Callable[[np.ndarray], np.ndarray | None]]:
        tape = self._tape
        source = Recorded._fresh(tape, np.array(asarray(x)._values()), True)
        start, result = len(tape.steps), self(source, *rest)
        home = result._home()
        return result, lambda seed: tape.reverse([(home, seed)], [source._home()], start=start)[0] if home else None

    def jacobian(self, *args: Any, differentiable: bool = False) -> Any:
        if differentiable:
            raise Unsupported("a minimum needs second derivatives, which a function that runs as Python does not have")
        result, pullback = self._pullback(*args)
        rows = [pullback(seed.reshape(result.shape)) for seed in np.eye(result.size)]
        found = np.array([np.zeros(args[0].shape) if row is None else row for row in rows])
        return asarray(found.reshape(result.shape + args[0].shape))

    def slopes(self, *args: Any) -> Any | None:
        result, pullback = self._pullback(*args)
        found = pullback(np.ones(result.shape))
        return None if found is None else asarray(found)

    def probed(self, tangent: Any, *args: Any) -> tuple[Any, Any]:
        """The operands are unknown here. A difference will do, since the probe only steers the step size."""
        result, x, size = self(*args), asarray(args[0])._values(), np.max(abs(asarray(tangent)._values()))
        if not size > 0:
            return result, asarray(np.zeros(result.shape))
        step = 1e-5 * (np.max(abs(x)) or 1.0) / size
        return result, detached((self(detached(args[0] + step * tangent), *args[1:]) - result) / step)

    def nudged(self, step: float, *args: Any) -> Any | None:
        return None

    def may_jump(self) -> bool:
        return True
