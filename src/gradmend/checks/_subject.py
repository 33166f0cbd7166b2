"""The function or layer under test, seen as a map between lists of NumPy arrays."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend.checks import _framework
from gradmend.checks._framework import FlatFunction, Framework, is_float, unwrap
from gradmend.checks._nests import argument_names, leaves, replace

_EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


class BackwardFailed(Exception):
    """The function has a value here, but differentiating it raised."""


@dataclass
class Subject:
    """Points and gradients are lists of float64 arrays; all outputs are joined in one flat array."""

    framework: Framework
    fn: FlatFunction
    labels: list[str]
    tensors: list[Any]

    def __post_init__(self) -> None:
        self.point = [self.framework.to_numpy(tensor) for tensor in self.tensors]
        self.outputs = self.fn(self._tensors_at(self.point))
        self.value = self._joined(self.outputs)
        # Set once a comparison has passed without being sharp.
        self.is_rough = False
        dtypes = {self.framework.dtype_name(tensor) for tensor in (*self.tensors, *self.outputs)}
        self.epsilon = max(_EPSILONS.get(dtype, 2.0**-3) for dtype in dtypes)

    def evaluate(self, point: Sequence[np.ndarray]) -> np.ndarray:
        return self._joined(self.fn(self._tensors_at(point)))

    def gradients(self, point: Sequence[np.ndarray], upstream: np.ndarray) -> list[np.ndarray | None]:
        tensors, upstreams = self._tensors_at(point), self.upstream_tensors(upstream)
        try:
            gradients = self.framework.vjp(self.fn, tensors, upstreams)
        except Exception as error:
            raise BackwardFailed(f"{type(error).__name__}: {error}") from error
        return [None if gradient is None else self.framework.to_numpy(gradient) for gradient in gradients]

    def rounded(self, position: int, value: np.ndarray) -> np.ndarray:
        """`value` as the dtype of that argument holds it."""
        return self.framework.to_numpy(self.framework.to_tensor(value, like=self.tensors[position]))

    def upstream_tensors(self, upstream: np.ndarray) -> list[Any]:
        shapes = [tuple(output.shape) for output in self.outputs]
        parts = np.split(upstream, np.cumsum([int(np.prod(shape)) for shape in shapes])[:-1])
        return [
            self.framework.to_tensor(part.reshape(shape), like=output)
            for part, shape, output in zip(parts, shapes, self.outputs, strict=True)
        ]

    def differentiated(self, upstream: np.ndarray) -> "Subject":
        """The gradient itself as a subject, with the upstream gradient as one more argument."""
        count = len(self.tensors)

        def gradient(tensors: Sequence[Any]) -> list[Any]:
            gradients = self.framework.vjp(self.fn, tensors[:count], tensors[count:])
            return [gradient for gradient in gradients if gradient is not None]

        upstreams = self.upstream_tensors(upstream)
        labels = ["upstream"] if len(upstreams) == 1 else [f"upstream[{i}]" for i in range(len(upstreams))]
        return Subject(self.framework, gradient, [*self.labels, *labels], [*self.tensors, *upstreams])

    def in_float64(self) -> "Subject | None":
        """The same function at the same point in float64, if it has less and computes in what it is given."""
        if self.epsilon == _EPSILONS["float64"]:
            return None
        try:
            wide = Subject(self.framework, self.fn, self.labels, list(map(self.framework.as_float64, self.tensors)))
        except Exception:  # Its own constants are float32.
            return None
        return wide if wide.epsilon == _EPSILONS["float64"] and wide.value.shape == self.value.shape else None

    def _tensors_at(self, point: Sequence[np.ndarray]) -> list[Any]:
        return [self.framework.to_tensor(value, like) for value, like in zip(point, self.tensors, strict=True)]

    def _joined(self, outputs: list[Any]) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(self.framework.to_numpy(output).ravel() for output in outputs)])


@contextmanager
def subject_of(fn: Callable[..., Any], args: tuple[Any, ...]) -> Iterator[Subject]:
    candidates = _candidate_frameworks(fn, args)
    if not candidates:
        raise TypeError("check_gradient needs TensorFlow, PyTorch or JAX: import one, or pass its tensors")
    with ExitStack() as stack:
        for name in candidates:
            stack.enter_context(_framework.load(name).full_precision())
        yield _first_subject(candidates, fn, args)


def _first_subject(candidates: list[str], fn: Callable[..., Any], args: tuple[Any, ...]) -> Subject:
    """NumPy arguments do not say which framework `fn` is for, so each imported one is tried."""
    errors = []
    for name in candidates:
        try:
            return _subject_on(name, fn, args, guessed=len(candidates) > 1)
        except Exception as error:
            errors.append(error)
    if len(errors) > 1:
        errors[0].add_note(f"check_gradient tried {', '.join(candidates)}; pass tensors to choose the framework")
    raise errors[0]


def _candidate_frameworks(fn: Any, args: tuple[Any, ...]) -> list[str]:
    if owner := frameworks.first_owner(leaf for _, leaf in leaves(args)):
        return [owner]
    backend = sys.modules["keras"].backend.backend() if "keras" in sys.modules else None
    if frameworks.is_keras_layer(fn):
        return [str(backend)]
    return sorted((name for name in frameworks.names() if name in sys.modules), key=lambda name: name != backend)


def _subject_on(name: str, fn: Any, args: tuple[Any, ...], guessed: bool) -> Subject:
    framework = _framework.load(name)
    body = fn.call if frameworks.is_keras_layer(fn) else getattr(fn, "forward", fn)
    arguments = dict(zip(argument_names(body, len(args)), args, strict=True))
    arrays = {
        label: framework.to_tensor(unwrap(leaf))
        for argument, value in arguments.items()
        for label, leaf in leaves(value, argument)
        if frameworks.owner(leaf) or isinstance(leaf, (np.ndarray, np.inexact))
    }

    def filled(values: dict[str, Any]) -> list[Any]:
        return [replace(value, arrays | values, argument) for argument, value in arguments.items()]

    weights, call = _weights(framework, fn, filled({}))
    weight_labels = {(f"weights.{key}" if key in arrays else key): key for key in weights}
    sources = {label: tensor for label, tensor in arrays.items() if is_float(tensor)}
    sources |= {label: weights[key] for label, key in weight_labels.items()}
    if not sources:
        raise TypeError("check_gradient has nothing to differentiate: pass at least one tensor or array of floats")

    def is_complex(tensor: Any) -> bool:
        return "complex" in framework.dtype_name(tensor)

    def real(tensor: Any) -> Any:
        return framework.as_real(tensor) if is_complex(tensor) else tensor

    def flat(tensors: Sequence[Any]) -> list[Any]:
        values = {
            label: framework.as_complex(tensor) if is_complex(source) else tensor
            for (label, source), tensor in zip(sources.items(), tensors, strict=True)
        }
        returned = call({key: values[label] for label, key in weight_labels.items()}, *filled(values))
        outputs = [unwrap(leaf) for _, leaf in leaves(returned)]
        if (guessed or frameworks.first_owner(outputs)) and frameworks.first_owner(outputs) != name:
            raise TypeError(f"the function under test does not return {name} tensors")
        numbers = [leaf for leaf in outputs if frameworks.owner(leaf) or isinstance(leaf, _HOST_NUMBERS)]
        return list(map(real, filter(is_float, map(framework.to_tensor, numbers))))

    return Subject(framework, flat, list(sources), list(map(real, sources.values())))


_HOST_NUMBERS = (np.ndarray, np.inexact, float, complex)


def _weights(framework: Framework, fn: Any, args: list[Any]) -> tuple[dict[str, Any], Callable[..., Any]]:
    """Copies of the trainable weights of `fn`, and a way to call it on other values for them."""
    if not frameworks.is_keras_layer(fn):
        return framework.own_weights(fn) or ({}, lambda _, *args: fn(*args))
    if not fn.built:
        fn(*args)
    weights: dict[str, Any] = {}
    for position, variable in enumerate(fn.trainable_variables):
        label = f"{variable.path}#{position}" if variable.path in weights else variable.path
        weights[label] = framework.as_weight(variable.value)

    def call(values: dict[str, Any], *args: Any) -> Any:
        state = [variable.value for variable in fn.non_trainable_variables]
        return fn.stateless_call(list(values.values()), state, *args)[0]

    return weights, call
