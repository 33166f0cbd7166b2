"""The minimisers of `scipy.optimize`. A minimum is the root of its Karush-Kuhn-Tucker conditions."""

from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.callback import Callback
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.creation import eye, ones
from gradmend.compiler.frontend.library.implicit import callback, inverse, on_host, with_gradient_of
from gradmend.compiler.frontend.library.joining import concatenate
from gradmend.compiler.frontend.library.linalg import inv
from gradmend.compiler.frontend.library.matrices import diagonal
from gradmend.compiler.frontend.library.registry import only
from gradmend.compiler.frontend.library.scipy.roots import (
    Options,
    closed,
    converged,
    extra_arguments,
    optimize,
    scipy,
    solved,
    solver,
    with_derivatives,
)
from gradmend.compiler.frontend.library.transcendental import arctan, log1p, sqrt
from gradmend.compiler.frontend.library.values import Traced, detached, doubles, expanded, select
from gradmend.compiler.frontend.models import Result
from gradmend.compiler.ir.types import FLOAT64, INT

_FREE = (-np.inf, np.inf)
_LOSSES: dict[str, Callable[[Traced], Traced]] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * (sqrt(1 + z) - 1),
    "huber": lambda z: select(z <= 1, z, 2 * sqrt(select(z <= 1, 1.0, z)) - 1),
    "cauchy": log1p,
    "arctan": arctan,
}


def _limits(bounds: Any) -> Any:
    return _FREE if bounds is None else (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds


def at_minimum(
    name: str,
    objective: Callable[[Traced], Traced],
    x: Traced,
    success: Any,
    bounds: Any = None,
    constraints: Sequence[tuple[bool, Callback]] = (),
) -> Traced:
    """`x` with its derivatives. Each constraint comes with whether it is an equality."""
    shape, x = x.shape, x.reshape(-1)
    size = int(x.size)
    low, high = (expanded(doubles(each), (size,)) for each in _limits(bounds))
    cost = callback(lambda at: objective(at.reshape(shape)).reshape(()), x)
    stationary, unknowns = callback(lambda at: cost.jacobian(at, differentiable=True), x), x
    if constraints:
        stationary, unknowns = _with_multipliers(stationary, x, constraints, low, high)
    if bounds is not None:
        inner, slope = stationary, detached(stationary(unknowns))[:size]
        # A bound holds where a Newton step along that coordinate would cross it.
        bend, near = abs(diagonal(inner.jacobian(unknowns))[:size]), 1e-3 * (1 + abs(x))
        at_low = (x - low <= near) & ((x - low) * bend <= slope)
        at_high = (high - x <= near) & ((high - x) * bend <= -slope)

        def projected(at: Traced) -> Traced:
            found = inner(at)
            held = select(at_low | at_high, at[:size] - select(at_low, low, high), found[:size])
            return concatenate([held, found[size:]]) if constraints else held

        stationary = callback(projected, unknowns)
    return converged(name, stationary, unknowns, success)[:size].reshape(shape)


def _with_multipliers(
    gradient: Callback, x: Traced, constraints: Sequence[tuple[bool, Callback]], low: Traced, high: Traced
) -> tuple[Callback, Traced]:
    size = int(x.size)
    values = callback(lambda at: concatenate([each(at).reshape(-1) for _, each in constraints]), x)
    is_equality = np.concatenate([np.full(int(np.prod(each.shape)), kind) for kind, each in constraints])
    normals = values.jacobian(x)
    holds = (values(x) <= 1e-6 * (1 + abs(normals) @ abs(x))) | is_equality
    margin = 1e-8 * (1 + abs(x))
    rows = normals * holds[:, None] * ((x - low > margin) & (high - x > margin))
    multipliers = inverse(rows @ rows.T + eye(len(is_equality)) * ~holds) @ (rows @ detached(gradient(x)))
    unknowns = concatenate([x, multipliers])

    def conditions(at: Traced) -> Traced:
        point, weights = at[:size], at[size:]
        balance = gradient(point) - weights @ values.jacobian(point, differentiable=True)
        return concatenate([balance, select(holds, values(point), weights)])

    return callback(conditions, unknowns), unknowns


def _constraint(given: Any, start: Traced) -> Options:
    if not isinstance(given, dict):
        raise Unsupported("a constraint has to be a dict with `type` and `fun`")
    options = {**given, "args": tuple(given.get("args", ()))}
    options["fun"] = with_derivatives(given["fun"], options, start, "jac")
    return options


@solver("minimize")
def _minimize(name: str, function: Any, options: Options) -> Result:
    start, bounds = doubles(options["x0"]).reshape(-1), options.get("bounds")
    only("minimize: hessp", options.get("hessp"), None)
    objective = with_derivatives(function, options, start, "jac", "hess")
    given = options.get("constraints") or []
    options["constraints"] = [_constraint(each, start) for each in ([given] if isinstance(given, dict) else given)]
    if bounds is not None and not hasattr(bounds, "lb"):
        bounds = [[free if pair[side] is None else pair[side] for pair in bounds] for side, free in enumerate(_FREE)]
    x, fields = solved(name, objective, options, start.shape)
    constraints = [(each["type"] == "eq", each["fun"]) for each in options["constraints"]]
    x = at_minimum(name, objective, x, fields["success"], bounds, constraints)
    return Result(name, x=x, fun=objective(x).reshape(()), **fields)


@solver("minimize_scalar")
def _minimize_scalar(name: str, function: Any, options: Options) -> Result:
    objective = closed(function, extra_arguments(options), 0.0)
    x, fields = solved(name, objective, options, ())
    x = at_minimum(name, objective, x, fields["success"], options.get("bounds"))
    return Result(name, x=x, fun=objective(x), **fields)


@solver("fmin fmin_bfgs fmin_cg fmin_powell fminbound brent golden")
def _older_minimiser(name: str, function: Any, options: Options) -> Traced:
    for each in ("full_output", "retall"):
        only(f"{name}: {each}", options.get(each, False), False)
    start = doubles(options["x0"]).reshape(-1) if "x0" in options else doubles(0.0)
    objective = with_derivatives(function, options, start, "fprime")
    (x,) = on_host(name, lambda g: [scipy(name)(g[0], **g[1])], (objective, options), (start.shape, FLOAT64))
    return at_minimum(name, objective, x, True, (options["x1"], options["x2"]) if name == "fminbound" else None)


def _cost(residuals: Callback, options: Options) -> Callable[[Traced], Traced]:
    loss, scale = options.get("loss", "linear"), doubles(options.get("f_scale", 1.0))
    only("least squares: loss", loss, *_LOSSES)
    return lambda x: scale * scale / 2 * _LOSSES[loss]((residuals(x) / scale) ** 2).sum()


@solver("least_squares")
def _least_squares(name: str, function: Any, options: Options) -> Result:
    start, extra = doubles(options["x0"]).reshape(-1), tuple(options.pop("args", ()))
    keywords = options.pop("kwargs", None) or {}
    residuals = closed(function, extra, start, **keywords)
    if callable(options.get("jac")):
        options["jac"] = closed(options["jac"], extra, start, **keywords)
    x, fields = solved(name, residuals, options, start.shape)
    cost = _cost(residuals, options)
    x = at_minimum(name, cost, x, fields["success"], options.get("bounds"))
    if options.get("loss", "linear") == "linear":
        fields["jac"] = residuals.jacobian(x, differentiable=True).reshape(-1, start.size)
    return Result(name, x=x, fun=residuals(x).reshape(-1), cost=cost(x), **fields)


@solver("leastsq")
def _leastsq(name: str, function: Any, options: Options) -> tuple[Traced, Traced]:
    only("leastsq: full_output", options.get("full_output", False), False)
    start = doubles(options["x0"]).reshape(-1)
    residuals = with_derivatives(function, options, start, "Dfun")
    types = (start.shape, FLOAT64), ((), INT)
    x, status = on_host(name, lambda g: scipy(name)(g[0], **g[1]), (residuals, options), *types)
    return at_minimum(name, _cost(residuals, {}), x, (status >= 1) & (status <= 4)), status


def _parameter_count(function: Any) -> int:
    node = getattr(function, "node", None)
    return (len(node.args.args) if node else len(signature(function).parameters)) - 1


@solver("curve_fit")
def _curve_fit(name: str, function: Any, options: Options) -> tuple[Traced, Traced]:
    for each, default in {"full_output": False, "nan_policy": None}.items():
        only(f"curve_fit: {each}", options.get(each, default), default)
    points, observed = doubles(options.pop("xdata")), doubles(options["ydata"])
    start = ones(_parameter_count(function)) if options.get("p0") is None else doubles(options["p0"]).reshape(-1)
    sigma = doubles(1.0 if options.get("sigma") is None else options["sigma"])
    only("curve_fit: the number of axes of sigma", sigma.ndim, 0, 1)
    model = callback(lambda at: engine().call(function, points, *at), start)
    if callable(derivative := options.get("jac")):
        options["jac"] = callback(lambda at: engine().call(derivative, points, *at), start)
    size = int(start.size)

    def run(given: Any) -> Any:
        values, settings = given
        if callable(slopes := settings.get("jac")):
            settings["jac"] = lambda _, *at: slopes(at)
        if settings.get("p0") is None:
            # SciPy's own start, which it would work out from the function's signature.
            low, high = (np.broadcast_to(each, size) for each in _limits(settings.get("bounds")))
            with np.errstate(invalid="ignore"):
                ends = np.isfinite([low, high])
                settings["p0"] = np.select([ends.all(0), *ends], [(low + high) / 2, low + 1, high - 1], 1.0)
        return scipy(name)(lambda _, *at: values(at), [0.0], **settings)

    x, spread = on_host(name, run, (model, options | {"ydata": observed}), ((size,), FLOAT64), ((size, size), FLOAT64))
    residuals = callback(lambda at: ((model(at) - observed) / sigma).reshape(-1), start)
    cost = _cost(residuals, options)
    x = at_minimum(name, cost, x, True, options.get("bounds"))
    slopes = residuals.jacobian(x, differentiable=True)
    variance = 1.0 if options.get("absolute_sigma") else 2 * cost(x) / (observed.size - size)
    return x, with_gradient_of(spread, inv(slopes.T @ slopes) * variance)


@optimize()
def nnls(A: Any, b: Any, *, maxiter: Any = None) -> tuple[Traced, Traced]:
    matrix, target = doubles(A), doubles(b)
    types = (matrix.shape[1:], FLOAT64)
    (x,) = on_host("nnls", lambda g: scipy("nnls")(g[0], g[1], maxiter=g[2])[:1], (matrix, target, maxiter), types)
    x = at_minimum("nnls", lambda at: ((matrix @ at - target) ** 2).sum(), x, True, (0.0, np.inf))
    return x, sqrt(((matrix @ x - target) ** 2).sum())
