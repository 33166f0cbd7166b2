"""Floats with an unknown derivative, and the inputs whose gradient they would spoil.

Whether an input is differentiated at all is known only to the framework, and only later: the labels of a loss are
float tensors too. So a foreign call is an error for just those inputs that reach the result through it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradmend.compiler.backends.python.array import Recorded
from gradmend.compiler.backends.python.tape import Adjoints, Home, Tape, accumulate, made_up, untouched
from gradmend.compiler.frontend import library


@dataclass(eq=False)
class Blind:
    """One foreign call on differentiated values."""

    error: Exception
    # While set, a reverse pass sends a made-up gradient into its operands.
    accused: bool = False
    # It spoils the gradient of its operands whatever becomes of its results.
    is_certain: bool = False


class Blame:
    def __init__(self, tape: Tape) -> None:
        self.calls: list[Blind] = []
        self._tape = tape
        self._accusing = False

    def call(self, error: Exception, operands: Sequence[Home]) -> Blind:
        self.calls.append(Blind(error))
        self._tape.steps.append((_reverse_call, self.calls[-1], operands))
        return self.calls[-1]

    def cut(self, values: Any, calls: Sequence[Blind]) -> Any:
        """Floats that come from `calls`. They can be compared or printed freely."""
        if np.iscomplexobj(values):
            return library.Complex(self.cut(np.real(values), calls), self.cut(np.imag(values), calls))
        result = Recorded._fresh(self._tape, np.array(values), True)
        self._tape.steps.append((self._reverse_cut, result._home(), list(calls)))
        return result

    def _reverse_cut(self, adjoints: Adjoints, result: Any, calls: Sequence[Blind]) -> None:
        if self._accusing and not untouched(adjoints, result) and (type(result) is int or adjoints[result.slot].any()):
            for call in calls:
                call.accused = True

    def spoilt(self, outputs: Sequence[Home], inputs: Sequence[Home]) -> dict[int, Exception]:
        """The position of each input whose gradient passes through a foreign call, with that call's error."""
        if not self.calls:
            return {}
        self._accusing = True
        self._tape.reverse([(home, made_up(home)) for home in outputs if home], [])
        self._accusing = False
        guilty = [call for call in self.calls if call.accused or call.is_certain]
        errors: dict[int, Exception] = {}
        # The calls on one line are tried together, so that a loop of them costs one pass.
        for line, error in {str(call.error): call.error for call in guilty}.items():
            for call in guilty:
                call.accused = str(call.error) == line
            for place, gradient in enumerate(self._tape.reverse([], inputs)):
                if gradient is not None and gradient.any():
                    errors.setdefault(place, error)
        for call in guilty:
            call.accused = False
        return errors


def _reverse_call(adjoints: Adjoints, call: Blind, operands: Sequence[Home]) -> None:
    for home in filter(None, operands) if call.accused else ():
        accumulate(adjoints, home, made_up(home))
