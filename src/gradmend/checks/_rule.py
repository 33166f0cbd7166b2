"""One call of a function with a hand-written gradient: its inputs, its outputs and its rule."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend._usercode import user_line
from gradmend.checks import _framework, _rule_errors
from gradmend.checks._captured import captured_tensors
from gradmend.checks._framework import is_float, unwrap
from gradmend.checks._nests import argument_names, leaves, replace

# Takes an upstream gradient per output and the captured tensors; gives a gradient or None per input and capture.
Pullback = Callable[[Sequence[Any], Sequence[Any]], list[Any]]

_HALVES = ("float16", "bfloat16")


class RuleCall:
    """A framework's `attach` reads `inputs` and `named`, and calls `run` and `left_out`."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.name = getattr(fn, "__name__", type(fn).__name__)
        self._fn = fn
        self._line = user_line()
        self._positional = argument_names(fn, len(args))
        self._arguments = dict(zip(self._positional, args, strict=True)) | _in_signature_order(fn, kwargs)
        self._leaves = {label: leaf for name, value in self._arguments.items() for label, leaf in leaves(value, name)}
        self._refuse_symbolic_inputs()
        self._labels = [label for label, leaf in self._leaves.items() if frameworks.owner(leaf)]
        self.inputs = [unwrap(self._leaves[label]) for label in self._labels]
        self._names = self.named_now()
        self.named = list(self._names.values())
        self._owner = frameworks.first_owner([*self.inputs, *self.named])
        # Set under autocast, where the framework and not the rule picks each dtype.
        self.casts_gradients = False
        self._value: Any = None
        self._output_labels: list[str] = []
        self._rule: Callable[..., Any] = fn

    def named_now(self) -> dict[str, Any]:
        """The tensor that each name in the body stands for at this moment."""
        return {
            name: _stored(value)
            for name, value in captured_tensors(self._fn, self._arguments).items()
            if name not in self._labels and name.partition(".")[2] not in self._labels
        }

    def result(self) -> Any:
        if self._owner is None:
            value, _ = self._call([])
            self._owner = frameworks.first_owner(leaf for _, leaf in leaves(value))
            if self._owner is None:
                return value
        outputs = self._framework.attach(self)
        value, self._value = self._value, None
        return replace(value, dict(zip(self._output_labels, outputs, strict=True)))

    def run(self, tensors: Sequence[Any]) -> tuple[list[Any], Pullback]:
        """Runs the body on stand-ins for `inputs`."""
        value, rule = self._call(tensors)
        outputs = {
            label: self._framework.to_tensor(unwrap(leaf))
            for label, leaf in leaves(value)
            if frameworks.owner(leaf) or isinstance(leaf, (np.ndarray, np.generic, float))
        }
        self._value, self._output_labels, self._rule = value, list(outputs), rule

        def pullback(upstreams: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
            upstream = replace(value, dict(zip(outputs, upstreams, strict=True)))
            return self._pull(rule, upstream, tensors, captured)

        return list(outputs.values()), pullback

    def left_out(self, position: int, captured: Sequence[Any]) -> ValueError:
        """The error for a request of a gradient that the rule does not give."""
        label = [*self._labels, *self._captured_labels(captured)][position]
        nameless = position >= len(self._labels) and label not in self._names
        return _rule_errors.left_out(self.name, self._rule, label, nameless, self._line)

    @property
    def _framework(self) -> _framework.Framework:
        assert self._owner is not None
        return _framework.load(self._owner)

    def _refuse_symbolic_inputs(self) -> None:
        """These would run through the body and be differentiated without the rule."""
        keras_tensor = getattr(sys.modules.get("keras"), "KerasTensor", ())
        for label, leaf in self._leaves.items():
            if isinstance(leaf, keras_tensor):
                remedy = "call it inside a layer, such as keras.layers.Lambda"
            elif type(leaf).__module__.startswith("gradmend.compiler"):
                remedy = "inside a differentiable function, use gradmend.opaque(fn, gradient=...)"
            else:
                continue
            raise TypeError(f"{self._line}: `{label}` is symbolic, so `{self.name}` would lose its rule; {remedy}")

    def _call(self, tensors: Sequence[Any]) -> tuple[Any, Callable[..., Any]]:
        new = dict(zip(self._labels, tensors, strict=True))
        arguments = {name: replace(value, new, name) for name, value in self._arguments.items()}
        returned = self._fn(*[arguments.pop(name) for name in self._positional], **arguments)
        if not (isinstance(returned, (tuple, list)) and len(returned) == 2 and callable(returned[1])):
            raise _rule_errors.no_rule(self.name, self._fn)
        return returned[0], returned[1]

    def _captured_labels(self, captured: Sequence[Any]) -> list[str]:
        names = {id(value): name for name, value in self._names.items()}
        return [
            names.get(id(value)) or f"variables[{position}] of shape {self._framework.shape(value)}"
            for position, value in enumerate(captured)
        ]

    def _pull(self, rule: Callable[..., Any], upstream: Any, tensors: Sequence[Any], captured: Sequence[Any]) -> list:
        labels = self._captured_labels(captured)
        targets = dict(zip([*self._labels, *labels], [*tensors, *captured], strict=True))
        wants_variables = "variables" in _parameters(rule)
        returned = self._invoke(rule, upstream, {"variables": list(captured)} if wants_variables else {})
        given: dict[str, Any] = {}
        if wants_variables and captured and not isinstance(returned, Mapping):
            if not _is_sequence(returned, 2) or not _is_sequence(returned[1], len(captured)):
                raise _rule_errors.variable_count(self.name, rule, labels)
            returned, given = returned[0], dict(zip(labels, returned[1], strict=True))
        elif wants_variables and _is_sequence(returned, 2) and _is_sequence(returned[1], 0):
            returned = returned[0]
        given |= self._by_label(rule, returned, targets)
        return [self._checked(rule, label, given.get(label), targets) for label in targets]

    def _invoke(self, rule: Callable[..., Any], upstream: Any, extra: dict[str, Any]) -> Any:
        """Several outputs arrive as several arguments, or as one tuple if the rule takes just one."""
        spread = tuple(upstream) if isinstance(upstream, (tuple, list)) else (upstream,)
        for args in (spread, (upstream,)):
            if _accepts(rule, args, extra):
                return rule(*args, **extra)
        raise _rule_errors.signature(self.name, rule, len(spread))

    def _by_label(self, rule: Callable[..., Any], returned: Any, targets: dict[str, Any]) -> dict[str, Any]:
        """Reads each of the forms that a rule may return."""
        known = {*self._arguments, *self._leaves, *self._names, *targets}
        floats = self._arguments_with(is_float)
        if isinstance(returned, Mapping) and all(_starts_one(key, known) for key in returned):
            by_name = dict(returned)
        elif len(floats) == 1 and self._mirrors(returned, floats[0]):
            by_name = {floats[0]: returned}
        elif isinstance(returned, Mapping):
            unknown = [key for key in returned if not _starts_one(key, known)]
            raise _rule_errors.unknown_names(self.name, rule, unknown, list(targets))
        else:
            by_name = self._by_position(rule, returned, targets)
        given = {}
        for name, gradient in by_name.items():
            for label, leaf in leaves(gradient, name):
                if leaf is not None and label not in targets and label not in self._leaves | self._names:
                    expected = [target for target in targets if _starts_one(name, {target})]
                    if expected:
                        raise _rule_errors.structure(self.name, rule, name, expected)
                given[label] = leaf
        return given

    def _by_position(self, rule: Callable[..., Any], returned: Any, targets: dict[str, Any]) -> dict[str, Any]:
        gradients = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        floats = self._arguments_with(is_float)
        readings = (
            floats,
            self._arguments_with(frameworks.owner),
            self._arguments_with(lambda leaf: frameworks.owner(leaf) or isinstance(leaf, np.ndarray)),
            list(self._arguments),
            [*self._arguments, *(name for name in _defaulted(self._fn) if name not in self._arguments)],
            self._labels,
        )
        for names in readings:
            if len(names) == len(gradients):
                return dict(zip(names, gradients, strict=True))
        shapes = {name: self._shape(targets.get(name)) for name in floats}
        raise _rule_errors.count(self.name, rule, shapes, [self._shape(gradient) for gradient in gradients])

    def _arguments_with(self, test: Callable[[Any], Any]) -> list[str]:
        return [name for name, value in self._arguments.items() if any(test(leaf) for _, leaf in leaves(value))]

    def _mirrors(self, returned: Any, name: str) -> bool:
        labels = {label for label, _ in leaves(returned, name)}
        return bool(labels) and labels <= {label for label, _ in leaves(self._arguments[name], name)}

    def _shape(self, value: Any) -> tuple[int | None, ...] | None:
        return self._framework.shape(value) if frameworks.owner(value) else getattr(value, "shape", None)

    def _checked(self, rule: Callable[..., Any], label: str, gradient: Any, targets: dict[str, Any]) -> Any:
        framework, target = self._framework, targets[label]
        if gradient is None or not is_float(target):
            return None
        if frameworks.owner(gradient):
            gradient = framework.to_tensor(unwrap(gradient))
        elif isinstance(gradient, (np.ndarray, np.generic, float, int)):
            gradient = framework.to_tensor(framework.to_tensor(gradient, like=target))
        else:
            raise _rule_errors.not_a_tensor(self.name, rule, label, gradient)
        shapes = {name: framework.shape(value) for name, value in targets.items() if is_float(value)}
        if not _rule_errors.fits(framework.shape(gradient), shapes[label]):
            raise _rule_errors.shape(self.name, rule, label, framework.shape(gradient), shapes)
        dtypes = framework.dtype_name(gradient), framework.dtype_name(target)
        if dtypes[0] == dtypes[1]:
            return gradient
        is_mixed = self.casts_gradients or any(framework.dtype_name(each) in _HALVES for each in targets.values())
        if not (is_mixed and is_float(gradient)):
            raise _rule_errors.dtype(self.name, rule, label, *dtypes)
        return framework.cast(gradient, target)


def _stored(value: Any) -> Any:
    """Under mixed precision a Keras variable reads as a new, rounded tensor each time. This is the one behind it."""
    if not frameworks.is_keras_variable(value):
        return value
    from keras.src.backend.common.stateless_scope import get_stateless_scope

    scope = get_stateless_scope()
    current = None if scope is None else scope.get_current_value(value)
    return next(each for each in (current, value._value, value.value) if each is not None)


def _parameters(fn: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fn).parameters
    except (TypeError, ValueError):
        return {}


def _defaulted(fn: Callable[..., Any]) -> list[str]:
    return [name for name, parameter in _parameters(fn).items() if parameter.default is not parameter.empty]


def _in_signature_order(fn: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs[name] for name in _parameters(fn) if name in kwargs} | kwargs


def _accepts(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(fn).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # A built-in without a signature.
        pass
    return True


def _is_sequence(value: Any, length: int) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == length


def _starts_one(name: Any, labels: set[str]) -> bool:
    return isinstance(name, str) and any(label == name or label.startswith(name + "[") for label in labels)
