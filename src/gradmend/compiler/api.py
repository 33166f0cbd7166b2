"""The `differentiable` decorator."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gradmend import frameworks
from gradmend.compiler.backend import backend_for
from gradmend.compiler.frontend.engine import running_engine
from gradmend.compiler.frontend.evidence import TOLD
from gradmend.compiler.frontend.reading import NUMPY, TENSORS, told
from gradmend.compiler.pickling import picklable
from gradmend.compiler.routing.call import Call
from gradmend.compiler.routing.memory import Memory, Options
from gradmend.compiler.routing.plan import NATIVE, RECORDED, TENSOR, Choice

_ROUTES = (TENSOR, NATIVE, RECORDED)
_FRAMEWORKS = frameworks.names()
_REWRITERS = (*_FRAMEWORKS, "torch._dynamo")
# By the modules that were loaded. `torch.compile` would warn of a `functools.cache`.
_hidden_runs: dict[tuple[str, ...], Callable[..., Any]] = {}


def differentiable(
    fn: Callable[..., Any] | None = None,
    *,
    output_shape: Any = None,
    route: str | None = None,
    precision: str | None = None,
    arrays: str | None = None,
) -> Any:
    """`fn`, written in plain Python and NumPy, as an op on any framework's tensors with an exact gradient.

    It decorates functions and methods, such as a layer's `call`; the helpers that they call need nothing.
    `op.explain(*args)` says how each loop is compiled for those arguments, and why.

    `output_shape` is needed only where a staged graph runs the function as Python and cannot work out the shape of
    its result: give the shape, a list of shapes, or a function of the arguments' shapes. `route` insists on
    "tensor", "native" or "recorded", and raises if the function cannot take it. `precision="single"` lets
    compiled code use float32 where Python and NumPy use float64. `arrays` says whether the function was written for
    "numpy" arrays or for "tensors", where the two differ and its code does not show which.
    """
    if route is not None and route not in _ROUTES:
        raise ValueError(f"route must be one of {', '.join(map(repr, _ROUTES))}, not {route!r}")
    if precision not in (None, "single"):
        raise ValueError(f"precision must be 'single' or None, not {precision!r}")
    if arrays not in (None, NUMPY, TENSORS):
        raise ValueError(f"arrays must be {NUMPY!r}, {TENSORS!r} or None, not {arrays!r}")
    again = functools.partial(
        differentiable, output_shape=output_shape, route=route, precision=precision, arrays=arrays
    )
    if fn is None:
        return again
    if isinstance(fn, (staticmethod, classmethod)):
        return type(fn)(again(fn.__func__))
    if not callable(fn) or isinstance(fn, type):
        hint = ". Decorate the method that computes, such as `call`" if isinstance(fn, type) else ""
        raise TypeError(f"differentiable needs a function, not {fn!r}{hint}")
    options = Options(told(fn, arrays), output_shape, route, precision, Memory())

    @functools.wraps(fn, updated=())
    def op(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from gradmend.frameworks.torch import fullgraph

            if fullgraph.is_asked_for():
                return fullgraph.call(options, args, kwargs)
        return _hidden_run()(options, args, kwargs)

    def explain(*args: Any, **kwargs: Any) -> str:
        """The route that each loop takes for these arguments, and why. A method needs its object as the first."""
        return "\n".join(map(_line, Call(options, args, kwargs).explain()))

    # `autograph_info__` is AutoGraph's mark for a function that it must not rewrite.
    op.__dict__.update(explain=explain, autograph_info__=None, **{TOLD: arrays})
    with suppress(TypeError, ValueError):
        # Keras 2 reads a `call` with `getfullargspec`, which does not follow `__wrapped__`.
        op.__dict__["__signature__"] = inspect.signature(fn)
    made = op.__dict__["_differentiable"] = picklable(op, fn, again)
    return made


def _run(options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (engine := running_engine()) is not None:
        args, kwargs = engine.reading.as_told(options.function, (args, kwargs))
        return engine.call(options.function, *args, **kwargs)
    return Call(options, args, kwargs).run()


def _hidden_run() -> Callable[..., Any]:
    """The tensors may be anywhere, in a closure or an attribute, so every framework in use is told."""
    in_use = tuple([name for name in _REWRITERS if name in sys.modules])
    if in_use not in _hidden_runs:
        run: Callable[..., Any] = _run
        for name in (name for name in in_use if name in _FRAMEWORKS):
            run = backend_for(name).untraced(run)
        _hidden_runs[in_use] = run
    return _hidden_runs[in_use]


def _line(choice: Choice) -> str:
    subject = f"{choice.what} at {choice.site.quoted()}" if choice.site else choice.what
    return f"{choice.route}: {subject}\n  {choice.reason}"
