"""Conditions: a bool where capture can tell, else a traced one that knows what it implies about integers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library.scalar_math import scalar
from gradmend.compiler.frontend.library.values import as_kind, weakly
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.branches import Truth, choose
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import Unusable
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.objects import by_method
from gradmend.compiler.frontend.tracing.values import Maybe, present, settled
from gradmend.compiler.ir.sizes import Dim, Sym


def _traced(name: str, *operands: Any) -> Truth:
    b = builder()
    return settled(weakly(b.apply(name, tuple(map(b.lift, operands)), {})[0]))


def _implying(truth: Truth, when_true: tuple[Dim, ...], when_false: tuple[Dim, ...], is_exact: bool = False) -> Truth:
    if isinstance(truth, StagedArray):
        truth = weakly(truth._copied())
        truth.implies, truth.is_exact = (when_true, when_false), is_exact
    return truth


def truth_of(value: Any) -> Truth:
    if isinstance(value, Maybe):
        return both(value.tag, lambda: truth_of(value.value))
    if isinstance(value, Listed):
        return at_most(1, value.length)
    if isinstance(value, Sym):
        return negated(equal(value, 0))
    if isinstance(value, Unusable):
        return truth_of(present(value))
    if not isinstance(value, Surface):
        for name in ("__bool__", "__len__"):
            if (result := by_method(name, value)) is not NotImplemented:
                return truth_of(result)
            if hasattr(type(value), name):
                break
        return bool(value)
    if isinstance(value, StagedArray) and value.kind == "bool" and not value.shape and value._known() is None:
        return value
    found = settled(as_kind(scalar(value), "b"))
    return bool(found) if isinstance(found, (bool, np.bool_)) else found


def python_bool(value: Any = False) -> Any:
    """Python's own, which adds up as an integer does. NumPy's does not."""
    truth = truth_of(value)
    return truth if isinstance(truth, bool) or truth.weak else weakly(truth._copied())


def numpy_bool(truth: Truth) -> Truth:
    return np.bool_(truth) if isinstance(truth, bool) else weakly(_implying(truth, *truth.implies), False)


def at_most(a: Dim, b: Dim) -> Truth:
    proves = builder().proves
    if proves(a, b) or proves(b + 1, a):
        return proves(a, b)
    return _implying(_traced("less_equal", a, b), (b - a,), (a - b - 1,), is_exact=True)


def equal(a: Dim, b: Dim) -> Truth:
    proves = builder().proves
    if proves(a + 1, b) or proves(b + 1, a):
        return False
    at_least, at_top = proves(b, a), proves(a, b)
    if at_least and at_top:
        return True
    otherwise = (a - b - 1,) if at_least else (b - a - 1,) if at_top else ()
    return _implying(_traced("equal", a, b), (a - b, b - a), otherwise)


def negated(truth: Truth) -> Truth:
    if isinstance(truth, bool):
        return not truth
    return _implying(_traced("logical_not", truth), truth.implies[1], truth.implies[0], truth.is_exact)


def _noting(condition: Callable[[], Truth], found: list[Truth]) -> Callable[[], Truth]:
    def run() -> Truth:
        found.append(condition())
        # The other arm gives Python's bool, and a mix of the two kinds would count as a widening.
        return python_bool(found[0])

    return run


def both(first: Truth, second: Callable[[], Truth]) -> Truth:
    """`first and second()`."""
    if isinstance(first, bool):
        return second() if first else False
    found: list[Truth] = []
    result = choose(first, _noting(second, found), lambda: False)
    if isinstance(found[0], bool):
        return first if found[0] else False
    b = builder()
    visible = tuple(given for given in found[0].implies[0] if b.can_name(given))
    return _implying(result, first.implies[0] + visible, ())


def or_else(first: Truth, second: Callable[[], Truth]) -> Truth:
    """`first or second()`."""
    if isinstance(first, bool):
        return True if first else second()
    found: list[Truth] = []
    result = choose(first, lambda: True, _noting(second, found))
    if isinstance(found[0], bool):
        return True if found[0] else first
    b = builder()
    visible = tuple(given for given in found[0].implies[1] if b.can_name(given))
    return _implying(result, (), first.implies[1] + visible)


def either(a: Truth, b: Truth) -> Truth:
    if isinstance(a, bool) or isinstance(b, bool):
        return True if a is True or b is True else b if a is False else a
    return _traced("logical_or", a, b)
