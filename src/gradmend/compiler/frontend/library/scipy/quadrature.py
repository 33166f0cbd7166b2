"""`quad` and its kin. SciPy gives the value, and a compiled quadrature over the same integrand the derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.arithmetic import clip, isinf, maximum, minimum
from gradmend.compiler.frontend.library.implicit import callback, on_host, with_gradient_of
from gradmend.compiler.frontend.library.joining import concatenate, stack
from gradmend.compiler.frontend.library.registry import only
from gradmend.compiler.frontend.library.scipy import integration_prelude
from gradmend.compiler.frontend.library.scipy.odes import MODULE
from gradmend.compiler.frontend.library.scipy.roots import Options, closed, extra_arguments, scipy, solver
from gradmend.compiler.frontend.library.sorting import sort
from gradmend.compiler.frontend.library.transcendental import cos, sin
from gradmend.compiler.frontend.library.values import Traced, detached, doubles, require, select
from gradmend.compiler.ir.types import FLOAT64

Integrand = Callable[[Traced], Traced]


def _over(integrand: Integrand, low: Traced, high: Traced) -> Traced:
    """A vector. The substitution takes the limits along, and tames a root's or a logarithm's singularity at each."""
    is_open_below, is_open_above = isinf(detached(low)), isinf(detached(high))
    a, b = select(is_open_below, 0.0, low), select(is_open_above, 0.0, high)
    down, up = (
        select(flag, select(detached(end) > 0, 1.0, -1.0), 0.0)
        for flag, end in ((is_open_below, low), (is_open_above, high))
    )
    a, b = select(is_open_below, b, a), select(is_open_above, a, b)

    def substituted(_: Traced, u: Traced) -> Traced:
        near, far = u * u * (3 - 2 * u), (1 - u) * (1 - u) * (1 + 2 * u)
        x = select(u < 0.5, a + (b - a) * near, b - (b - a) * far) + up * near / far + down * far / near
        return (integrand(x) * (6 * u * (1 - u) * (b - a + up / (far * far) - down / (near * near)))).reshape(-1)

    function = callback(substituted, 0.0, 0.5)
    return engine().call(integration_prelude.integral, function, function.may_jump())


def _integral(integrand: Integrand, low: Any, high: Any, points: Any = None) -> Traced:
    low, high = doubles(low), doubles(high)
    if points is None:
        return _over(integrand, low, high)
    inner = sort(clip(doubles(points).reshape(-1), minimum(low, high), maximum(low, high)))
    edges = concatenate([low[None], select(low <= high, inner, inner[::-1]), high[None]])
    return sum(_over(integrand, edges[piece], edges[piece + 1]) for piece in range(len(edges) - 1))


def _agreed(name: str, value: Traced, error: Traced, integral: Traced) -> tuple[Traced, Traced]:
    integral = integral.reshape(value.shape)
    require(
        abs(integral - value) <= 1e-4 * abs(value).max() + 10 * minimum(error, 1e-3 * (1 + abs(value))) + 1e-10,
        RuntimeError,
        f"`{name}` did not converge, so its result has no derivative. Name the difficult places in `points`, narrow "
        "the limits, or remove the singularity by a substitution",
    )
    return with_gradient_of(value, integral), error


@solver("quad quad_vec", MODULE)
def _quad(name: str, function: Any, options: Options) -> tuple[Traced, Traced]:
    for each in ("full_output", "complex_func"):
        only(f"{name}: {each}", options.get(each, False), False)
    only(f"{name}: weight", weight := options.get("weight"), None, "cos", "sin")
    integrand = closed(function, extra_arguments(options), 0.5)
    shape = integrand.shape if name == "quad_vec" else ()
    given = (integrand, options)
    value, error = on_host(name, lambda g: scipy(name, MODULE)(g[0], **g[1]), given, (shape, FLOAT64), ((), FLOAT64))

    def weighted(x: Traced) -> Traced:
        return integrand(x) * (cos if weight == "cos" else sin)(options["wvar"] * x) if weight else integrand(x)

    return _agreed(name, value, error, _integral(weighted, options["a"], options["b"], options.get("points")))


def _nested(name: str, function: Any, extra: tuple[Any, ...], ranges: Sequence[Any], options: Options) -> Any:
    """As `nquad` has them: the innermost variable first. Each range is a function of the variables outside it."""
    integrand = callback(lambda at: engine().call(function, *at, *extra), np.full(len(ranges), 0.5))
    limits = [
        callback(lambda at, each=each: stack(each(*at[:-1])), np.full(len(ranges) - level, 0.5))
        for level, each in enumerate(ranges)
    ]

    def run(given: Any) -> Any:
        values, ends, settings = given
        spans = [lambda *outer, each=each: each((*outer, 0.0)) for each in ends]
        return scipy("nquad", MODULE)(lambda *at: values(at), spans, opts=settings or None)

    def over(level: int, outer: tuple[Traced, ...]) -> Traced:
        if level < 0:
            return integrand(stack(outer))
        return _integral(lambda x: over(level - 1, (x, *outer)), *limits[level](stack([*outer, doubles(0.0)])))

    value, error = on_host(name, run, (integrand, limits, options), ((), FLOAT64), ((), FLOAT64))
    return _agreed(name, value, error, over(len(ranges) - 1, ()))


@solver("dblquad tplquad", MODULE)
def _iterated(name: str, function: Any, options: Options) -> Any:
    def between(*ends: Any) -> Callable[..., Any]:
        return lambda *outer: [doubles(engine().call(end, *outer[::-1]) if callable(end) else end) for end in ends]

    pairs = [("qfun", "rfun"), ("gfun", "hfun"), ("a", "b")]
    ranges = [between(options.pop(low), options.pop(high)) for low, high in pairs if low in options]
    return _nested(name, function, tuple(options.pop("args", ())), ranges, options)


@solver("nquad", MODULE)
def _nquad(name: str, function: Any, options: Options) -> Any:
    only("nquad: full_output", options.get("full_output", False), False)
    extra, settings = tuple(options.get("args") or ()), options.get("opts") or {}
    only("nquad: whether `opts` holds tolerances alone", set(settings) <= {"epsabs", "epsrel", "limit"}, True)

    def span(given: Any) -> Callable[..., Any]:
        return lambda *outer: list(map(doubles, engine().call(given, *outer, *extra) if callable(given) else given))

    return _nested(name, function, extra, list(map(span, options["ranges"])), settings)


@solver("fixed_quad", MODULE)
def _fixed_quad(name: str, function: Any, options: Options) -> tuple[Traced, None]:
    nodes, weights = np.polynomial.legendre.leggauss(options.get("n", 5))
    half = (doubles(options["b"]) - options["a"]) / 2
    values = engine().call(function, half * (nodes + 1) + options["a"], *options.get("args", ()))
    return half * (doubles(values) * weights).sum(-1), None
