"""A function that a solver calls, such as a residual or a right-hand side. Each engine has a subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmend.compiler.frontend.models import Model

# From the values of a callback's operands to the callback as a function of NumPy arrays.
HostCallback = Callable[[Sequence[np.ndarray]], Callable[..., Any]]


class Callback(Model, ABC):
    """From float arrays of fixed shapes to one float array. Derivatives are by the first argument."""

    shape: tuple[int, ...]
    # The traced values that it closes over, where the engine knows them.
    operands: list[Any]

    @abstractmethod
    def __call__(self, *args: Any) -> Any: ...

    @abstractmethod
    def on_host(self) -> HostCallback:
        """It holds on to nothing that belongs to one trace."""

    @abstractmethod
    def jacobian(self, *args: Any, differentiable: bool = False) -> Any:
        """It has the shape of the result, then of the first argument."""

    @abstractmethod
    def slopes(self, *args: Any) -> Any | None:
        """The diagonal of the Jacobian, if each element depends on its own alone. None if none depends smoothly."""

    @abstractmethod
    def probed(self, tangent: Any, *args: Any) -> tuple[Any, Any]:
        """The result, and its derivative along `tangent` and an arbitrary but fixed change of all the operands.

        A solver that controls the error of this derivative resolves the gradient, even where the value is trivial.
        """

    @abstractmethod
    def nudged(self, step: float, *args: Any) -> Any | None:
        """The result when the operands have made that change, times `step`. None if they cannot be changed."""

    @abstractmethod
    def may_jump(self) -> bool:
        """Whether it may be discontinuous in its first argument or its operands."""
