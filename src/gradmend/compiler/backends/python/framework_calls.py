"""Framework functions and sub-layers with no translation. The framework runs and differentiates them itself."""

import sys
from collections.abc import Callable, Sequence
from contextvars import Context
from types import FunctionType
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend.compiler import trees
from gradmend.compiler.backend import Backend, backend_for
from gradmend.compiler.backends.python import hooks
from gradmend.compiler.backends.python.array import Recorded
from gradmend.compiler.backends.python.recorder import Recorder
from gradmend.compiler.backends.python.surroundings import bindings
from gradmend.compiler.backends.python.text import PARSED, Spelt
from gradmend.compiler.frontend import library, origins
from gradmend.compiler.frontend.dialect import dialect_of

_OBSERVERS = ("print", "assert", "Assert", "check_")
_PARSERS = ("to_number", "string_to_number", "decode_csv", "decode_csv_v2")
_OUTSIDE = "Call it outside the differentiable function, and pass its result in."


def weights_of(value: Any) -> list[Any]:
    """The variables of a layer or module of any framework."""
    if isinstance(value, type) or frameworks.owner(value) or not origins.framework_of(value):
        return []
    held = value.parameters() if _is_torch_module(value) else getattr(value, "variables", ())
    return [] if callable(held) else [weight for weight in held if frameworks.owner(weight)]


def _is_torch_module(value: Any) -> bool:
    return hasattr(value, "named_parameters") and not frameworks.is_keras_layer(value)


def tensors_in(tree: Any) -> list[Any]:
    """The tensors in a tree, and those of the layers in it."""
    candidates = (leaf for leaf in trees.leaves(tree) if not isinstance(leaf, (int, float, str, np.ndarray)))
    return [each for leaf in candidates for each in ([leaf] if frameworks.owner(leaf) else weights_of(leaf))]


def call(recorder: Recorder, function: Any, framework: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, receiver = origins.name_of(function), origins.receiver_of(function)
    holder = function if receiver is None else receiver
    if name == "get_weights" and frameworks.is_keras_layer(receiver, or_legacy=True):
        return [recorder.tensor(weight)._copied() for weight in receiver.weights]
    if name in ("parameters", "named_parameters", "children") and _is_torch_module(receiver):
        return function(*args, **kwargs)
    if origins.is_no_grad(function) and not args and not kwargs:
        return recorder.detaching()
    if origins.is_query(function) and not args and not kwargs:
        return function()
    given = hooks.see_all((args, kwargs))
    _check_visible(recorder, function, given)
    backend = backend_for(framework)
    if frameworks.is_keras_layer(holder, or_legacy=True) and not holder.built and holder is function:
        _Call(recorder, backend, function, given, []).run(lambda weights, *args, **kwargs: function(*args, **kwargs))
    weights = weights_of(holder)
    if not weights:
        return _Call(recorder, backend, function, given, []).run(lambda _, *args, **kwargs: function(*args, **kwargs))
    return _Call(recorder, backend, function, given, weights).run(_with_weights(recorder, function, holder, weights))


def _check_visible(recorder: Recorder, function: Any, given: Any) -> None:
    """Refuses a call through which a gradient could flow to something other than its arguments and weights."""
    name, packages = origins.name_of(function), recorder.surroundings.packages
    if name in origins.RECORD_CONTROLS:
        raise recorder.refuse(f"`{name}` cannot be used inside a differentiable function. Use it around the call.")
    for leaf in trees.leaves(given):
        if isinstance(leaf, Spelt) and name in _PARSERS:
            raise recorder.refuse(f"{PARSED}.")
        if origins.is_users(leaf, packages) or type(leaf) is library.Complex or weights_of(leaf):
            raise recorder.refuse(f"gradmend cannot follow the {type(leaf).__name__} given to `{name}`. {_OUTSIDE}")
    wrapped = getattr(function, "__wrapped__", None)
    if isinstance(wrapped, FunctionType) and origins.is_users(wrapped, packages) and tensors_in(bindings(wrapped)):
        raise recorder.refuse(f"`{name}` reads tensors that are not its arguments. Pass them to it as arguments.")


def _with_weights(recorder: Recorder, function: Any, holder: Any, weights: list[Any]) -> Callable[..., Any]:
    """`function` with its holder's weights as a first argument, so that the framework's pullback covers them."""
    name = origins.name_of(function)

    def of_keras(values: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        scope = sys.modules["keras"].StatelessScope(list(zip(weights, values, strict=True)), collect_losses=True)
        before = [scope.get_current_value(weight) for weight in weights]
        with scope:
            result = function(*args, **kwargs)
        if scope.losses or any(scope.get_current_value(w) is not old for w, old in zip(weights, before, strict=True)):
            raise recorder.refuse(f"`{name}` updates its state or adds a loss, which would be lost here. {_OUTSIDE}")
        return result

    def of_torch(values: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        named = dict(zip((name for name, _ in holder.named_parameters()), values, strict=True))
        return sys.modules["torch"].func.functional_call(holder, named, args, kwargs)

    if frameworks.is_keras_layer(holder):
        return of_keras
    if _is_torch_module(holder) and (function is holder or name == "forward"):
        return of_torch
    raise recorder.refuse(f"the variables that `{name}` holds would get no gradient. {_OUTSIDE}")


def _is_traced(value: Any) -> bool:
    return type(value) is Recorded


def _is_tensor(value: Any) -> bool:
    return frameworks.owner(value) is not None


class _Call:
    def __init__(self, recorder: Recorder, backend: Backend, function: Any, given: Any, weights: list[Any]) -> None:
        self.recorder = recorder
        self.backend = backend
        self.name = origins.name_of(function)
        self.given = given
        self.arguments = [leaf for leaf in trees.leaves(given) if _is_traced(leaf)]
        self.weights = [recorder.tensor(weight) for weight in weights]
        self.weight_dtypes = [backend.spec(weight).dtype for weight in weights]
        # A layer's buffers are where its weights are. Any other call runs where the function's tensors came from.
        met = (entry[0] for entry in recorder.tensors.values())
        self.beside = weights or [each for each in met if backend_for(frameworks.owner(each) or "") is backend]

    def run(self, function: Callable[..., Any]) -> Any:
        returned = []

        def of_tensors(*tensors: Any) -> list[Any]:
            args, kwargs = trees.refilled(self.given, _is_traced, tensors[len(self.weights) :])
            returned.append(function(tensors[: len(self.weights)], *args, **kwargs))
            return list(filter(_is_tensor, trees.leaves(returned[-1])))

        operands = self.weights + self.arguments
        dtypes = self.weight_dtypes + [argument.dtype for argument in self.arguments]
        inputs = [np.array(operand._values(), dtype) for operand, dtype in zip(operands, dtypes, strict=True)]
        # In a context of its own, an op of gradmend's that the call reaches works as it does outside.
        values, pullback = Context().run(self.backend.pullback, of_tensors, inputs, self.beside)
        if any(argument._differentiated for argument in self.arguments):
            self._check_nothing_escapes(returned[-1], values)
        results = self.recorder.custom(operands, values, pullback)
        for result, tensor in zip(results, filter(_is_tensor, trees.leaves(returned[-1])), strict=True):
            result.dialect = dialect_of(frameworks.owner(tensor) or "")
        return trees.refilled(returned[-1], _is_tensor, results)

    def _check_nothing_escapes(self, result: Any, values: list[np.ndarray]) -> None:
        if result is None and self.name.startswith(_OBSERVERS):
            return
        described = (int, str, np.integer, np.bool_, type(None))
        others = [leaf for leaf in trees.leaves(result) if not _is_tensor(leaf) and not isinstance(leaf, described)]
        if result is None or others or any(value.dtype.kind not in "biuf" for value in values):
            raise self.recorder.refuse(
                f"`{self.name}` takes a differentiated value and returns no real tensor that could carry its "
                f"gradient. {_OUTSIDE}"
            )
