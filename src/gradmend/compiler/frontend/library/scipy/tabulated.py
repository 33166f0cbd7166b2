"""The special functions that no primitive spells. SciPy gives their values, and a table their slopes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.arithmetic import isfinite, maximum
from gradmend.compiler.frontend.library.axes import as_dim
from gradmend.compiler.frontend.library.implicit import at_root, callback
from gradmend.compiler.frontend.library.perturbation import first_order
from gradmend.compiler.frontend.library.registry import Namespace
from gradmend.compiler.frontend.library.scipy import incomplete_prelude
from gradmend.compiler.frontend.library.shapes import broadcast_arrays
from gradmend.compiler.frontend.library.transcendental import exp, log, log1p, sqrt
from gradmend.compiler.frontend.library.values import (
    Traced,
    as_python_int,
    asarray,
    called,
    common_dtype,
    detached,
    doubles,
    floats,
    in_precision,
    known,
    operand,
    primitive,
    sampled,
    select,
)
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.ops import terms
from gradmend.compiler.ir.ops.calls import Arrays, Pullback, Routine
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.types import FLOAT64

MODULE = "scipy.special"


def _neighbours(m: Any, name: str, order: Any, x: Any, sign: int) -> Any:
    return (getattr(m, name)(order - 1.0, x) + sign * getattr(m, name)(order + 1.0, x)) / 2.0


def _beta_density(m: Any, a: Any, b: Any, x: Any) -> Any:
    scale = m.gammaln(a + b) - m.gammaln(a) - m.gammaln(b)
    return m.exp(m.strong_multiply(a - 1.0, m.log(x)) + m.strong_multiply(b - 1.0, m.log1p(-x)) + scale)


def _gamma_density(m: Any, a: Any, x: Any) -> Any:
    return m.exp(m.strong_multiply(a - 1.0, m.log(x)) - x - m.gammaln(a))


def _t_density(m: Any, df: Any, t: Any) -> Any:
    scale = m.gammaln((df + 1.0) / 2.0) - m.gammaln(df / 2.0)
    return m.exp(scale - (df + 1.0) / 2.0 * m.log1p(t * t / df)) / m.sqrt(df * math.pi)


# The slope in the last argument, given the value `y`. `m` has the primitives and the functions of this table.
_SLOPES: dict[str, Callable[..., Any]] = {
    "j0": lambda m, y, x: -m.j1(x),
    "j1": lambda m, y, x: _neighbours(m, "jv", 1.0, x, -1),
    "y0": lambda m, y, x: -m.y1(x),
    "y1": lambda m, y, x: m.y0(x) - y / x,
    "i0": lambda m, y, x: m.i1(x),
    "i1": lambda m, y, x: _neighbours(m, "iv", 1.0, x, 1),
    "k0": lambda m, y, x: -m.k1(x),
    "k1": lambda m, y, x: -m.k0(x) - y / x,
    "i0e": lambda m, y, x: m.i1e(x) - m.sign(x) * y,
    "i1e": lambda m, y, x: _neighbours(m, "ive", 1.0, x, 1) - m.sign(x) * y,
    "k0e": lambda m, y, x: y - m.k1e(x),
    "k1e": lambda m, y, x: y - m.k0e(x) - y / x,
    "jv": lambda m, y, v, x: _neighbours(m, "jv", v, x, -1),
    "yv": lambda m, y, v, x: _neighbours(m, "yv", v, x, -1),
    "iv": lambda m, y, v, x: _neighbours(m, "iv", v, x, 1),
    "kv": lambda m, y, v, x: -_neighbours(m, "kv", v, x, 1),
    "ive": lambda m, y, v, x: _neighbours(m, "ive", v, x, 1) - m.sign(x) * y,
    "kve": lambda m, y, v, x: y - _neighbours(m, "kve", v, x, 1),
    "spherical_jn": lambda m, y, n, x: (
        (n * m.spherical_jn(m.absolute(n - 1.0), x) - (n + 1.0) * m.spherical_jn(n + 1.0, x)) / (2.0 * n + 1.0)
    ),
    "gammainc": lambda m, y, a, x: _gamma_density(m, a, x),
    "gammaincc": lambda m, y, a, x: -_gamma_density(m, a, x),
    "gammaincinv": lambda m, y, a, p: 1.0 / _gamma_density(m, a, y),
    "betainc": lambda m, y, a, b, x: _beta_density(m, a, b, x),
    "betaincinv": lambda m, y, a, b, p: 1.0 / _beta_density(m, a, b, y),
    "stdtr": lambda m, y, df, t: _t_density(m, df, t),
    "stdtrit": lambda m, y, df, p: 1.0 / _t_density(m, df, y),
    "polygamma": lambda m, y, n, x: m.polygamma(n + 1.0, x),
    "expi": lambda m, y, x: m.exp(x) / x,
    "exp1": lambda m, y, x: -m.exp(-x) / x,
    "dawsn": lambda m, y, x: 1.0 - 2.0 * x * y,
    "erfi": lambda m, y, x: 2 / math.sqrt(math.pi) * m.exp(x * x),
    "ellipk": lambda m, y, x: math.pi / 8 * m.hyp2f1(1.5, 1.5, 2.0, x),
    "ellipe": lambda m, y, x: -math.pi / 8 * m.hyp2f1(0.5, 1.5, 2.0, x),
    "hyp1f1": lambda m, y, a, b, x: a / b * m.hyp1f1(a + 1.0, b + 1.0, x),
    "hyp2f1": lambda m, y, a, b, c, x: a * b / c * m.hyp2f1(a + 1.0, b + 1.0, c + 1.0, x),
}
# The same for the functions whose values are complex, in NumPy.
_COMPLEX_SLOPES: dict[str, Callable[..., Any]] = {
    "wofz": lambda y, z: 2j / math.sqrt(math.pi) - 2 * z * y,
    "lambertw": lambda y, z: np.exp(-y) / (1 + y),
}


def _computed(name: str, *args: Any) -> Any:
    if name in ELEMENTWISE:
        return ELEMENTWISE[name].numpy(*args)
    whole = (np.asarray(args[0]).astype(int), args[1]) if name == "spherical_jn" else args
    return getattr(import_module(MODULE), name)(*whole)


def _slope(name: str, y: Any, *args: Any) -> Any:
    with np.errstate(all="ignore"):
        return terms.Namespace(_computed, lambda number: number).evaluate(_SLOPES[name], y, *args)


class _Special(Routine):
    is_differentiable = True

    def __repr__(self) -> str:
        return self.name

    def __call__(self, operands: Arrays) -> tuple[Arrays, Pullback]:
        y = np.asarray(_computed(self.name, *operands), float)

        def pullback(cotangents: Arrays) -> list[np.ndarray | None]:
            with np.errstate(invalid="ignore"):
                gradient = _computed("strong_multiply", cotangents[0], _slope(self.name, y, *operands))
            return [*[None] * (len(operands) - 1), gradient]

        return [y], pullback

    def tangents(self, emit: Any, operands: Sequence[Value], results: Sequence[Value], tangents: Any) -> list[Value]:
        types = ((results[0].shape, FLOAT64),)

        def apply(name: str, *args: Value) -> Any:
            return emit("call", *args, routine=_Special(name), types=types) if name in _SLOPES else emit(name, *args)

        space = terms.Namespace(apply, lambda number: emit.number(number, FLOAT64))
        return [emit("strong_multiply", tangents[-1], space.evaluate(_SLOPES[self.name], *results, *operands))]


def _depth(*shapes: Traced) -> Any:
    largest = detached(sum(shapes))
    return as_dim(
        as_python_int(50 + 9 * sqrt(select(isfinite(largest) & (largest > 0), largest, 0.0).max(initial=0.0)))
    )


def _incomplete_gamma(a: Traced, x: Traced, is_upper: bool) -> Traced:
    inside, is_near = (x > 0) & (x < np.inf), x < a + 3
    near, far, safe = select(inside & is_near, x, 1.0), select(inside & ~is_near, x, a + 4), select(inside, x, 1.0)
    series = engine().call(incomplete_prelude.gamma_series, a, near, _depth(a))
    fraction = engine().call(incomplete_prelude.gamma_fraction, a, far, _depth(a))
    tail = select(inside, exp(a * log(safe) - safe - primitive("gammaln", a)) * select(is_near, series, fraction), 0.0)
    return select((x >= 0) & (a > 0), select(is_near != is_upper, tail, 1 - tail), np.nan)


def _incomplete_beta(a: Traced, b: Traced, x: Traced) -> Traced:
    is_mirrored = x * (a + b + 2) > a + 1
    a, b, z = select(is_mirrored, b, a), select(is_mirrored, a, b), select(is_mirrored, 1 - x, x)
    safe = select(z > 0, z, 1e-3 / maximum(a + b, 1.0))
    scale = primitive("gammaln", a + b) - primitive("gammaln", a) - primitive("gammaln", b)
    fraction = engine().call(incomplete_prelude.beta_fraction, a, b, safe, _depth(a, b))
    tail = select(z > 0, exp(a * log(safe) + b * log1p(-safe) + scale) * fraction, 0.0)
    return select((z >= 0) & (a > 0) & (b > 0), select(is_mirrored, 1 - tail, tail), np.nan)


def _student(df: Traced, t: Traced) -> Traced:
    # Near zero, 1 - x would lose the digits and the slope.
    is_central = abs(t) < 1e-5
    far = select(is_central, 1.0, t)
    tail = _incomplete_beta(df / 2, 0.5 + 0 * df, df / (df + far * far)) / 2
    peak = exp(primitive("gammaln", (df + 1) / 2) - primitive("gammaln", df / 2)) / sqrt(df * math.pi)
    return select(is_central, 0.5 + peak * t, select(t > 0, 1 - tail, tail))


def _inverted(name: str, forward: str, *args: Traced) -> Traced:
    *shapes, level = args
    found = called(_Special(name), list(map(detached, args)), (level.shape, FLOAT64))[0]
    inside = (level > 0) & (level < 1)
    start = select(inside, found, 0.5)
    residual = callback(lambda x: _IN_ALL_ARGUMENTS[forward](*shapes, x) - level, start)
    return select(inside, at_root(residual, start, residual.slopes(start))[0], detached(found))


# For where more than the last argument has a gradient.
_IN_ALL_ARGUMENTS: dict[str, Callable[..., Traced]] = {
    "gammainc": partial(_incomplete_gamma, is_upper=False),
    "gammaincc": partial(_incomplete_gamma, is_upper=True),
    "betainc": _incomplete_beta,
    "stdtr": _student,
    "gammaincinv": partial(_inverted, "gammaincinv", "gammainc"),
    "betaincinv": partial(_inverted, "betaincinv", "betainc"),
    "stdtrit": partial(_inverted, "stdtrit", "stdtr"),
}


def _result_dtype(name: str, *args: Traced) -> Any:
    """SciPy's own, which follows no one rule."""
    ones = (x.dtype.type(1).item() if x.weak else np.ones((1,) * bool(x.shape), x.dtype) for x in args)
    with np.errstate(all="ignore"):
        return np.asarray(getattr(import_module(MODULE), name)(*ones)).dtype


def tabulated(name: str, *args: Any) -> Traced:
    if len(args) != _SLOPES[name].__code__.co_argcount - 2:
        raise Unsupported(f"this form of {name} is not supported")
    if common_dtype(*map(operand, args)).kind == "c":
        return _by_values(name, partial(_slope, name), *args)
    dtype = _result_dtype(name, *map(asarray, args))
    arrays = [each.copy() for each in broadcast_arrays(*map(doubles, args))]
    if all(known(each) is not None or asarray(each).kind != "float" for each in args[:-1]):
        return in_precision(called(_Special(name), arrays, (arrays[0].shape, FLOAT64))[0], dtype)
    if name not in _IN_ALL_ARGUMENTS:
        raise Unsupported(f"{name} has a derivative in its last argument only")
    return in_precision(_IN_ALL_ARGUMENTS[name](*arrays), dtype)


def _by_values(name: str, slope: Callable[..., Any], *args: Any) -> Traced:
    """With complex numbers, on the recorded route."""
    values = [sampled(each, f"scipy.special.{name}") for each in args]
    if any(known(each) is None for each in args[:-1]) or (name in _COMPLEX_SLOPES and len(args) > 1):
        raise Unsupported(f"{name} has a derivative in its last argument only")
    value = _computed(name, *values)
    with np.errstate(all="ignore"):
        return first_order(value, floats(args[-1]) * slope(value, *values))


_special = Namespace(MODULE)
_special.update({name: partial(tabulated, name) for name in _SLOPES if name != "polygamma"})
_special.update({name: partial(_by_values, name, slope) for name, slope in _COMPLEX_SLOPES.items()})
