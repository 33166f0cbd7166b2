"""The root finders of `scipy.optimize`. SciPy solves, on the compiled callback, and `implicit` gives the derivative."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any

import numpy as np

from gradmend.compiler.frontend.callback import Callback
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.implicit import at_root, callback, on_host
from gradmend.compiler.frontend.library.registry import Namespace, always_traced, only
from gradmend.compiler.frontend.library.values import Traced, doubles, require, select
from gradmend.compiler.frontend.models import Result
from gradmend.compiler.ir.types import BOOL, FLOAT64, INT

MODULE = "scipy.optimize"
optimize = Namespace(MODULE)
Options = dict[str, Any]


def scipy(name: str, module: str = MODULE) -> Any:
    return getattr(import_module(module), name)


def solver(names: str, module: str = MODULE) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function of the solver's name, its first argument, and the others that were given, by name."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
            bound = signature(scipy(name, module)).bind(*args, **kwargs)
            options: Options = {}
            for key, value in bound.arguments.items():
                is_rest = bound.signature.parameters[key].kind == bound.signature.parameters[key].VAR_KEYWORD
                options.update(value if is_rest else {key: value})
            only(f"{name}: callback", options.get("callback"), None)
            return function(name, options.pop(next(iter(options))), options)

        Namespace(module).update({name: always_traced(partial(call, name)) for name in names.split()})
        return function

    return register


def extra_arguments(options: Options) -> tuple[Any, ...]:
    given = options.pop("args", ())
    return given if isinstance(given, tuple) else () if given is None else (given,)


def closed(function: Any, extra: tuple[Any, ...], like: Any, part: int | None = None, **keywords: Any) -> Callback:
    """The user's function of one array like `like`, or one `part` of what it returns."""

    def call(x: Traced) -> Any:
        result = engine().call(function, x, *extra, **keywords)
        return result if part is None else result[part]

    return callback(call, like)


def with_derivatives(function: Any, options: Options, like: Any, *names: str) -> Callback:
    """The callback. Those for the derivatives that the user gave take their places in `options`."""
    extra, is_joint = extra_arguments(options), options.get(names[0]) is True
    for part, name in enumerate(names, 1):
        if options.get(name) is True:
            options[name] = closed(function, extra, like, part)
        elif callable(options.get(name)):
            options[name] = closed(options[name], extra, like)
    return closed(function, extra, like, 0 if is_joint else None)


def converged(name: str, residual: Callback, x: Traced, success: Any, elementwise: bool = False) -> Traced:
    """`x` with its derivatives. A solver may report failure where rounding alone kept it from its tolerance."""
    slopes = residual.slopes(x) if elementwise else None
    root, step = at_root(residual, x, None if slopes is None else slopes.reshape(x.shape))
    require(
        abs(step) <= select(success, 1e-2 * (1 + abs(x)), 1e-7 + 1e-6 * abs(x)),
        RuntimeError,
        f"`{name}` did not converge to an isolated solution of a smooth problem, so its result has no derivative. "
        "Give it a better start, more iterations or a tighter tolerance",
    )
    return root


def _scalar_result(name: str, residual: Callback, run: Callable[[Any], Any], given: Any) -> Result:
    def fields(filled: Any) -> tuple[Any, ...]:
        found = run(filled)
        return np.reshape(found.root, ()), found.converged, found.iterations, found.function_calls

    x, success, iterations, calls = on_host(name, fields, given, ((), FLOAT64), ((), BOOL), ((), INT), ((), INT))
    root = converged(name, residual, x, success, True)
    return Result(name, root=root, converged=success, iterations=iterations, function_calls=calls)


@solver("brentq brenth bisect ridder toms748")
def _bracketed(name: str, function: Any, options: Options) -> Any:
    residual, is_full = closed(function, extra_arguments(options), 0.0), options.pop("full_output", False)
    found = _scalar_result(
        name, residual, lambda g: scipy(name)(g[0], **g[1], full_output=True)[1], (residual, options)
    )
    return (found.root, found) if is_full else found.root


@solver("root_scalar")
def _root_scalar(name: str, function: Any, options: Options) -> Result:
    residual = with_derivatives(function, options, 0.0, "fprime", "fprime2")
    return _scalar_result(name, residual, lambda g: scipy(name)(g[0], **g[1]), (residual, options))


@solver("newton")
def _newton(name: str, function: Any, options: Options) -> Any:
    start, is_full = doubles(options["x0"]), options.pop("full_output", False)
    residual = with_derivatives(function, options, start, "fprime", "fprime2")

    def run(given: Any) -> Any:
        return scipy(name)(given[0], **given[1], full_output=True)

    if not start.shape:
        found = _scalar_result(name, residual, lambda given: run(given)[1], (residual, options))
        return (found.root, found) if is_full else found.root
    only("newton on an array: full_output", is_full, False)
    (x,) = on_host(name, lambda g: [scipy(name)(g[0], **g[1])], (residual, options), (start.shape, FLOAT64))
    return converged(name, residual, x, False, True)


@solver("fsolve")
def _fsolve(name: str, function: Any, options: Options) -> Any:
    start, is_full = doubles(options["x0"]).reshape(-1), options.pop("full_output", False)
    residual = with_derivatives(function, options, start, "fprime")

    def run(given: Any) -> tuple[Any, ...]:
        x, details, status, _ = scipy(name)(given[0], **given[1], full_output=True)
        return x, status, details["nfev"]

    x, status, calls = on_host(name, run, (residual, options), (start.shape, FLOAT64), ((), INT), ((), INT))
    root = converged(name, residual, x, status == 1)
    return (root, Result(name, nfev=calls, fvec=residual(root)), status, "The solution converged.") if is_full else root


def solved(name: str, function: Callback, options: Options, shape: Any) -> tuple[Traced, Options]:
    """The `x` of an `OptimizeResult`, and its flags and counts."""
    counts = ("status", "nfev", "nit")

    def run(given: Any) -> tuple[Any, ...]:
        found = scipy(name)(given[0], **given[1])
        return np.reshape(found.x, tuple(map(int, shape))), found.success, *(found.get(each, 0) for each in counts)

    x, *others = on_host(name, run, (function, options), (shape, FLOAT64), ((), BOOL), *[((), INT)] * len(counts))
    return x, dict(zip(("success", *counts), others, strict=True))


@solver("root")
def _root(name: str, function: Any, options: Options) -> Result:
    start = doubles(options["x0"])
    start = start.reshape(-1) if options.get("method", "hybr").lower() in ("hybr", "lm") else start
    residual = with_derivatives(function, options, start, "jac")
    only("root: the number of equations beyond the unknowns", int(np.prod(residual.shape)) - int(start.size), 0)
    x, fields = solved(name, residual, options, start.shape)
    root = converged(name, residual, x, fields["success"])
    return Result(name, x=root, fun=residual(root), **fields)


@solver("newton_krylov broyden1 broyden2 anderson")
def _quasi_newton(name: str, function: Any, options: Options) -> Traced:
    start = doubles(options["xin"])
    residual = closed(function, (), start)
    (x,) = on_host(name, lambda g: [scipy(name)(g[0], **g[1])], (residual, options), (start.shape, FLOAT64))
    return converged(name, residual, x, True)


@solver("fixed_point")
def _fixed_point(name: str, function: Any, options: Options) -> Traced:
    start = doubles(options["x0"])
    step = closed(function, extra_arguments(options), start)
    (x,) = on_host(name, lambda g: [scipy(name)(g[0], **g[1])], (step, options), (step.shape, FLOAT64))
    only("fixed_point: whether the function keeps the shape", step.shape == tuple(map(int, start.shape)), True)
    return converged(name, callback(lambda at: step(at) - at, start), x, True)
