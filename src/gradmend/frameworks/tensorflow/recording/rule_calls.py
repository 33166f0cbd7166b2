"""One call of a function under `tf.custom_gradient`, in a form that the session can repeat on other values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from gradmend.diagnose.causes.bad_custom_gradient import Arrays, Rule
from gradmend.diagnose.flow import Stack
from gradmend.frameworks.tensorflow.recording.replay import aside
from gradmend.frameworks.tensorflow.recording.scene import Scene


@dataclass
class RuleCall:
    definitions: Stack
    function: Callable[..., Any]
    args: Sequence[Any]
    upstream: Sequence[Any]
    variables: dict[str, Any]
    """The keywords that the rule was given."""
    tries: int = 2

    def check(self, scene: Scene, value_of: Callable[[Any], Any] = lambda tensor: None) -> None:
        """`value_of` gives the value of a symbolic tensor."""
        self.tries -= 1
        with aside(scene):
            args, upstream = ([_known(item, value_of) for item in items] for items in (self.args, self.upstream))
            if any(item is None for item in (*args, *upstream)) or not all(map(_is_float, upstream)):
                return
            inputs, seeds = ([item.numpy() for item in items if _is_float(item)] for items in (args, upstream))
            forward, backward = partial(self._forward, scene, args), partial(self._backward, scene, args)
            name = getattr(self.function, "__name__", "the function")
            scene.session.check_rule(Rule(name, self.definitions, inputs, seeds, forward, backward))

    def _apply(self, args: list[Any], inputs: Arrays) -> Any:
        fresh = iter(inputs)
        return self.function(*(tf.constant(next(fresh)) if _is_float(arg) else arg for arg in args))

    def _forward(self, scene: Scene, args: list[Any], inputs: Arrays) -> Arrays:
        with aside(scene):
            return [tf.convert_to_tensor(each).numpy() for each in tf.nest.flatten(self._apply(args, inputs)[0])]

    def _backward(self, scene: Scene, args: list[Any], inputs: Arrays, upstream: Arrays) -> list[Any]:
        with aside(scene):
            returned = self._apply(args, inputs)[1](*map(tf.constant, upstream), **self.variables)
            gradients = tf.nest.flatten(returned[0] if self.variables.get("variables") else returned)
            pairs = zip(gradients, args, strict=True)
            return [g if g is None else tf.convert_to_tensor(g).numpy() for g, arg in pairs if _is_float(arg)]


def _known(item: Any, value_of: Callable[[Any], Any]) -> Any:
    """None for anything but a tensor or a number, since another object could keep a mark of a second call."""
    if tf.is_symbolic_tensor(item):
        return value_of(item)
    if isinstance(item, tf.Variable):
        return item.read_value()
    return item if isinstance(item, (tf.Tensor, bool, int, float, str)) else None


def _is_float(item: Any) -> bool:
    return isinstance(item, tf.Tensor) and item.dtype in (tf.float32, tf.float64)
