"""Memory that a recorded array may share with another, where NumPy and a framework disagree on that.

An element goes stale when the two would have it hold different values. Reading it then raises.
"""

from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gradmend._usercode import user_line
from gradmend.compiler.errors import NotDifferentiableError
from gradmend.compiler.frontend.dialect import ambiguity, stays_tensor
from gradmend.compiler.frontend.engine import engine


def updated(array: Any, result: Any) -> Any:
    assert array.dialect is not None
    if result.shape or result.kind != array.kind:
        return result
    if not array.dialect.is_certain:
        supersede(array, result, ambiguity("an operator such as `+=` changes a tensor with no axes but not a scalar"))
        return result
    if array._view is None and result.dtype is array.dtype:
        array._number, array._slot = result._number, result._slot
    elif any(getattr(each, "is_leaf", False) and each.requires_grad for each in _inputs_behind(array)):
        problem = "an element of a tensor that requires grad is a view of it, and is changed in place"
        raise engine().refuse(f'{problem}. Write `total = total + ...`, or pass `arrays="numpy"`.')
    else:
        array[...] = result
    return array


def _inputs_behind(array: Any) -> list[Any]:
    """The tensors that this is an element of."""
    met = getattr(engine(), "tensors", {}).values() if array._view is not None else ()
    return [tensor for tensor, whole, _ in met if whole.shape and whole._block is array._block]


def as_element(array: Any) -> Any:
    if not stays_tensor(array):
        return array._copied()
    array._taken = None if array.dialect and array.dialect.is_certain else array._view.item()
    return array


def _staleness(array: Any) -> np.ndarray:
    place, stale = array._place(), array._block.staleness()
    return as_strided(stale[place.offset :], place.shape, [step * stale.itemsize for step in place.strides])


def supersede(array: Any, result: Any, problem: str) -> None:
    array._in_memory()
    _staleness(array)[...] = NotDifferentiableError(f"{user_line()}: {problem}")


def pair(array: Any, base: Any) -> None:
    other: Any = engine().lift(base)
    if array.shape and other.shape:
        stand_ins = other._block.stand_ins = array._block.stand_ins = other._block.stand_ins or WeakSet()
        stand_ins |= {array._block, other._block}


def spoil_twins(array: Any) -> None:
    problem = "an array is changed in place whose memory another one shares, as after `flatten`, `expand` or "
    error = NotDifferentiableError(
        f"{user_line()}: {problem}`diagonal`. Change a copy, or for `flatten` pass `arrays=`."
    )
    inputs = [each._block for _, each, _ in getattr(engine(), "tensors", {}).values() if each.shape]
    for stand_in in set(array._block.stand_ins or ()) - {array._block}:
        if stand_in in inputs:
            raise array._tape.refuse(error)
        stand_in.staleness()[:] = error


def check(array: Any, index: tuple[Any, ...] = ()) -> None:
    """Raises if what `array[index]` holds would differ between NumPy and the framework, or from both."""
    if array._block.stale is not None and not array._tape.finished:
        for error in filter(None, _staleness(array)[(*index, ...)].flat):
            raise array._tape.refuse(error)
    if array._taken is not None and repr(array._taken) != repr(array._view.item()) and not array._tape.finished:
        raise engine().refuse(ambiguity("an element of a tensor sees later writes to it, where NumPy's is a copy"))
