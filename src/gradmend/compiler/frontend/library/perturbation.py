"""Functions that no primitive spells, differentiated around the values that NumPy or SciPy gives.

They need those values, so they run on the recorded route, which has first derivatives only.
"""

from typing import Any

import numpy as np

from gradmend._usercode import user_line
from gradmend.compiler.errors import NotDifferentiableError
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.complex_pair import Complex
from gradmend.compiler.frontend.library.values import Traced, as_kind, asarray, known, primitive


def first_order(value: Any, linear: Any) -> Traced:
    """`value`, with the gradient of `linear`."""
    if not np.iscomplexobj(value):
        return primitive("straight_through", value, asarray(linear).real)
    linear = as_kind(linear, "c")
    return Complex(first_order(value.real, linear.real), first_order(value.imag, linear.imag))


def undetermined(values: np.ndarray, source: Traced, what: str) -> Traced:
    """Values that depend on `source` in no way that is defined. A gradient that reaches them is an error."""
    if known(source) is not None:
        return asarray(values)
    error = NotDifferentiableError(f"{user_line()}: {what}")

    def refuse(cotangents: list[np.ndarray]) -> list[None]:
        if cotangents[0].any():
            raise error
        return [None]

    recorder: Any = engine()
    return recorder.custom([source], [values], refuse)[0]
