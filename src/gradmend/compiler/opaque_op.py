"""`opaque`: a gradient, asked for by name, for a function that cannot be seen into."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend._usercode import user_line, user_place
from gradmend.compiler import differences, trees
from gradmend.compiler.backend import backend_for
from gradmend.compiler.backends import python as recorded
from gradmend.compiler.backends.python import hooks
from gradmend.compiler.backends.python.array import Recorded
from gradmend.compiler.backends.python.recorder import Recorder, current, is_numeric, plain
from gradmend.compiler.backends.python.surroundings import bindings, names_in
from gradmend.compiler.errors import NotDifferentiableError, SlowRouteWarning, Unsupported
from gradmend.compiler.frontend import library, origins
from gradmend.compiler.frontend.engine import running_engine
from gradmend.compiler.frontend.tracing import outlining
from gradmend.compiler.pickling import picklable

Gradients = list[np.ndarray | None]


def opaque(fn: Callable[..., Any] | None = None, *, gradient: Any, output_shape: Any = None) -> Any:
    """`fn`, a function of NumPy arrays, as an op on tensors or for use inside a differentiable function.

    `gradient` is "finite-difference", "straight-through", "zero", or a rule `rule(upstream, *args, **kwargs)` on
    NumPy arrays that returns one gradient for each positional argument, or a dict of some by name.
    `output_shape` is the result's shape, a list of shapes, or a function of the arguments' shapes that gives one.
    Without it, staging a graph calls `fn` on made-up values to find out.
    """
    if not callable(gradient) and gradient not in _NAMED:
        raise ValueError(f"gradient must be a function or one of {', '.join(map(repr, _NAMED))}, not {gradient!r}")
    if fn is None:
        return functools.partial(opaque, gradient=gradient, output_shape=output_shape)
    if not callable(fn):
        raise TypeError(f"opaque needs a function, not {type(fn).__name__}")

    # The types that it has returned, so that a loop around it can be compiled.
    outlines: dict[Any, Any] = {}

    def under_recorder(*args: Any, **kwargs: Any) -> Any:
        if gradient != "zero" and (variable := _hidden_variable(fn)):
            raise current().refuse(
                f"the opaque function `{name}` reads `{variable}`, which would get no gradient. Pass it as an argument."
            )
        result = _Call(current(), fn, args, kwargs).recorded(gradient)
        outlines[outlining.key_for((args, kwargs))] = outlining.outline_of(result)
        return result

    @functools.cache
    def warn_once() -> None:
        message = f"the opaque function `{name}` runs on the host, so each call copies its data there and back"
        warnings.warn_explicit(message, SlowRouteWarning, *(user_place() or (__file__, 0)))

    def alone(*args: Any, **kwargs: Any) -> Any:
        owners = ((frameworks.owner(leaf), leaf) for leaf in trees.leaves((args, kwargs)))
        if any(owner and backend_for(owner).on_accelerator([leaf]) for owner, leaf in owners):
            warn_once()
        try:
            return recorded.run(under_recorder, args, kwargs, output_shape=output_shape, reads_only_arguments=True)
        except Unsupported as barrier:
            raise NotDifferentiableError(f"{user_line()}: `{name}` runs on the host, but {barrier}") from None

    def op(*args: Any, **kwargs: Any) -> Any:
        running = running_engine()
        if isinstance(running, Recorder):
            return under_recorder(*args, **kwargs)
        if running is not None:
            return outlining.opaque_call(op, outlines, args, kwargs)
        framework = frameworks.first_owner(trees.leaves((args, kwargs)))
        return (backend_for(framework).untraced(alone) if framework else fn)(*args, **kwargs)

    name = under_recorder.__name__ = op.__name__ = op.__qualname__ = origins.name_of(fn)
    op.__doc__ = fn.__doc__
    # AutoGraph's mark for a function that it must not rewrite.
    op.autograph_info__ = None  # type: ignore[attr-defined]
    return picklable(op, fn, functools.partial(opaque, gradient=gradient, output_shape=output_shape))


def _hidden_variable(fn: Any) -> str | None:
    """The name of a trainable variable that `fn` finds in its scope or on its object."""
    function, holder = getattr(fn, "__func__", fn), origins.receiver_of(fn)
    if not origins.is_users(function):
        return None
    scope = bindings(function)
    for owner in (holder, scope.get("self")):
        held = getattr(owner, "__dict__", {}) | getattr(owner, "_parameters", {})
        scope |= {name: held[name] for name in names_in(function.__code__).read if name in held}
    tensors = {name: value for name, value in scope.items() if frameworks.owner(value)}
    trainable = (
        name for name, each in tensors.items() if getattr(each, "trainable", getattr(each, "requires_grad", False))
    )
    return next(trainable, None)


def _is_traced(value: Any) -> bool:
    return type(value) is Recorded


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.number, np.bool_)) or is_numeric(value)


class _Call:
    def __init__(self, recorder: Recorder, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.recorder = recorder
        self.fn = fn
        self.line = user_line()
        self.given = hooks.see_all((args, kwargs))
        if any(type(leaf) is library.Complex for leaf in trees.leaves(self.given)):
            raise self.problem("is given a complex array. Pass its real and imaginary parts")
        self.operands = list(filter(_is_traced, trees.leaves(self.given)))
        self.inputs = [plain(operand) for operand in self.operands]
        self.wanted = [operand._differentiated for operand in self.operands]
        self.result = self.evaluate(fn, self.inputs)
        self.outputs = [np.array(leaf) for leaf in trees.leaves(self.result) if _is_number(leaf)]

    def problem(self, text: str) -> Exception:
        return NotDifferentiableError(f"{self.line}: the opaque function `{origins.name_of(self.fn)}` {text}.")

    def evaluate(self, function: Callable[..., Any], inputs: Sequence[Any], *first: Any) -> Any:
        """On copies, which it may change, and with nothing recording."""
        copies = [each.copy() if isinstance(each, np.ndarray) else each for each in inputs]
        args, kwargs = trees.refilled(self.given, _is_traced, copies)
        return Context().run(function, *first, *args, **kwargs)

    def recorded(self, gradient: Any) -> Any:
        for leaf in trees.leaves(self.result):
            if not (leaf is None or isinstance(leaf, str) or (_is_number(leaf) and not np.iscomplexobj(leaf))):
                raise self.problem(f"must return real NumPy arrays or numbers, not {type(leaf).__name__}")
        pullback = functools.partial(_by_rule, self, gradient) if callable(gradient) else _NAMED[gradient](self)
        return trees.refilled(self.result, _is_number, self.recorder.custom(self.operands, self.outputs, pullback))


def _zero(call: _Call) -> Callable[[list[np.ndarray]], Gradients]:
    return lambda cotangents: [None] * len(call.operands)


def _straight_through(call: _Call) -> Callable[[list[np.ndarray]], Gradients]:
    """Each result stands for the differentiated argument in the same position."""
    sources = [place for place, wanted in enumerate(call.wanted) if wanted]
    shapes = [call.operands[place].shape for place in sources]
    if sources and shapes != [output.shape for output in call.outputs]:
        raise call.problem(
            f'has gradient="straight-through", which needs one result of the same shape for each differentiated '
            f"argument, but it maps {shapes} to {[output.shape for output in call.outputs]}. Give it a rule instead"
        )
    if sources:
        # A quantiser may well return integers, and only floats carry a gradient.
        call.outputs = [output.astype(np.float64) for output in call.outputs]

    def pullback(cotangents: list[np.ndarray]) -> Gradients:
        passed = dict(zip(sources, cotangents, strict=True))
        return [passed.get(place) for place in range(len(call.operands))]

    return pullback


def _finite_difference(call: _Call) -> Callable[[list[np.ndarray]], Gradients]:
    def numbers(inputs: Sequence[Any]) -> list[np.ndarray]:
        return [np.array(leaf) for leaf in trees.leaves(call.evaluate(call.fn, inputs)) if _is_number(leaf)]

    def pullback(cotangents: list[np.ndarray]) -> Gradients:
        try:
            return differences.gradients(numbers, call.inputs, call.wanted, call.outputs, cotangents)
        except differences.NoSlope as reason:
            raise call.problem(str(reason)) from None

    return pullback


def _by_rule(call: _Call, rule: Callable[..., Any], cotangents: list[np.ndarray]) -> Gradients:
    pairs = zip(cotangents, call.outputs, strict=True)
    upstream = [g.astype(output.dtype if output.dtype.kind == "f" else g.dtype)[()] for g, output in pairs]
    returned = call.evaluate(rule, call.inputs, trees.refilled(call.result, _is_number, upstream))
    args, kwargs = call.given
    names = _positional_names(call.fn, len(args))
    named = dict(zip(names, args, strict=True)) | kwargs
    given = _by_name(call, returned, names, named)
    return [each for name, argument in named.items() for each in _matched(call, name, argument, given.get(name))]


def _positional_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [names[place] if place < len(names) else f"argument {place + 1}" for place in range(count)]


def _by_name(call: _Call, returned: Any, positional: list[str], named: dict[str, Any]) -> dict[str, Any]:
    if isinstance(returned, dict):
        if unknown := [name for name in returned if name not in named]:
            raise call.problem(f"has no argument {unknown[0]!r}, for which its rule returns a gradient")
        return returned
    differentiated = [name for name, each in named.items() if any(map(_carries_gradient, trees.leaves(each)))]
    is_one_tree = len(named) == 1 and not _is_traced(next(iter(named.values())))
    several = list(returned) if isinstance(returned, (tuple, list)) and not is_one_tree else [returned]
    arrays = [name for name, each in named.items() if any(map(_is_traced, trees.leaves(each)))]
    for names in (positional, arrays, differentiated) if returned is not None else ():
        if len(names) == len(several) and set(differentiated) <= set(names):
            return dict(zip(names, several, strict=True))
    raise call.problem(
        f"has a rule that returns {0 if returned is None else len(several)} gradient(s) for the arguments "
        f"({', '.join(named)}). Return one for each positional argument, with None for those that have none, "
        "or a dict by name"
    )


def _carries_gradient(leaf: Any) -> bool:
    return _is_traced(leaf) and bool(leaf._differentiated)


def _matched(call: _Call, name: str, argument: Any, gradient: Any) -> Gradients:
    """One gradient for each traced leaf of an argument."""
    leaves = trees.leaves(argument)
    if gradient is None or not any(map(_carries_gradient, leaves)):
        return [None for leaf in leaves if _is_traced(leaf)]
    parts = [gradient] if _is_traced(argument) else trees.leaves(gradient)
    if len(parts) != len(leaves):
        raise call.problem(f"has a rule that returns {len(parts)} gradient(s) for the {len(leaves)} in `{name}`")
    pairs = [(leaf, part) for leaf, part in zip(leaves, parts, strict=True) if _is_traced(leaf)]
    for leaf, part in pairs:
        if part is not None and np.shape(part) != leaf.shape:
            raise call.problem(f"has a rule whose gradient for `{name}` has shape {np.shape(part)}, not {leaf.shape}")
    return [None if part is None else np.asarray(part, np.float64) for _, part in pairs]


_NAMED = {"finite-difference": _finite_difference, "straight-through": _straight_through, "zero": _zero}
