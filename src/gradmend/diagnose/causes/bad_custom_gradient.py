"""A hand-written gradient has the wrong values, count, shape or signature, or is None."""

import ast
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradmend.diagnose import source
from gradmend.diagnose.causes._cause import Cause
from gradmend.diagnose.flow import Cut, Fact, Stack

CAUSE = Cause(
    name="bad-custom-gradient",
    summary="a hand-written gradient has the wrong values, count, shape or signature, or is None",
    what="the hand-written gradient",
    label="this rule is at fault",
    help="return one gradient per input, each in that input's shape; gradmend.custom_gradient checks this for you",
    explanation="""\
A rule under `tf.custom_gradient` takes one upstream gradient per output, and returns one gradient per input, in
order and in that input's shape. If the function reads variables, the rule must also take `variables=None` and
return their gradients as a second list. TensorFlow accepts a wrong shape silently, and None ends the path.
Each of your own rules is also compared with finite differences, on the values that it met. A stand-in is no finding:
a slope where the function has none, as in a straight-through estimator, or a reversed, scaled or clipped gradient.""",
    errors=(
        "ValueError: custom_gradient function expected to return 2 gradients, but returned 1 instead",
        'ValueError: Num gradients 2 generated for op name: "IdentityN" do not match num inputs 3',
        "TypeError: @tf.custom_gradient grad_fn must accept keyword argument 'variables'",
    ),
    broken="""\
import tensorflow as tf


@tf.custom_gradient
def scale(a, b):
    def backward(upstream):
        return upstream * b

    return a * b, backward


w = tf.Variable([0.3, 1.6])
with tf.GradientTape() as tape:
    loss = tf.reduce_sum(scale(w * 1.0, w * 2.0))
print(tape.gradient(loss, w))
""",
    mended="""\
import tensorflow as tf


@tf.custom_gradient
def scale(a, b):
    def backward(upstream):
        return upstream * b, upstream * a

    return a * b, backward


w = tf.Variable([0.3, 1.6])
with tf.GradientTape() as tape:
    loss = tf.reduce_sum(scale(w * 1.0, w * 2.0))
print(tape.gradient(loss, w))
""",
    headline="{what}, which spoils the gradient of {whom}",
    leads_to=("exploding",),
)

Arrays = Sequence[NDArray[Any]]
_TOLERANCE = 0.05
_DIRECTIONS = 4
_ROUNDING = re.compile(
    "round|rint|floor|ceil|trunc|sign|sgn|argmax|argmin|top_?k|(arg)?sort|bernoulli|multinomial|long|int\\d*|bucketize"
    "|searchsorted|heaviside|one_hot"
)


@dataclass
class Rule:
    """One call of a function that has a hand-written gradient. Only its float arguments and results are listed."""

    name: str
    definitions: Stack
    """The `def` lines of the backward rule, and then of the function."""
    inputs: Arrays
    upstream: Arrays
    forward: Callable[[Arrays], Arrays]
    backward: Callable[[Arrays, Arrays], Sequence[NDArray[Any] | None]]
    """The rule's gradients, given the inputs and the upstream gradients. None for an input that needs none."""

    @property
    def stack(self) -> Stack:
        return self.definitions[:1]


class Agreement(Enum):
    UNKNOWN = auto()
    RIGHT = auto()
    STAND_IN = auto()
    WRONG = auto()


def compare(rule: Rule) -> tuple[Agreement, Cut | None]:
    """In double precision if the function takes it, and else in its own."""
    inputs, upstream = ([array.astype(np.float64) for array in arrays] for arrays in (rule.inputs, rule.upstream))
    for attempt in (replace(rule, inputs=inputs, upstream=upstream), rule):
        with suppress(Exception):  # the user's code may refuse a second call, or values next to those that it met
            if (result := _compare(attempt))[0] is not Agreement.UNKNOWN:
                return result
    return Agreement.UNKNOWN, None


def _compare(rule: Rule) -> tuple[Agreement, Cut | None]:
    outputs, gradients = rule.forward(rule.inputs), rule.backward(rule.inputs, rule.upstream)
    if not all(map(np.array_equal, outputs, rule.forward(rule.inputs))):
        return Agreement.UNKNOWN, None
    found = Agreement.UNKNOWN
    for index, gradient in enumerate(gradients):
        if gradient is None or gradient.shape != rule.inputs[index].shape or not gradient.any():
            continue
        slopes = _slopes(rule, index, gradient, outputs)
        if slopes is None:
            continue
        size, error = np.linalg.norm(slopes[0]), np.linalg.norm(slopes[0] - slopes[1])
        if size and error <= _TOLERANCE * size:
            found = Agreement.RIGHT
        elif not size or _is_stand_in(rule, index, outputs):
            return Agreement.STAND_IN, None
        else:
            return Agreement.WRONG, _wrong(rule, index, gradient, *slopes)
    return found, None


def _difference(rule: Rule, index: int, direction: NDArray[Any], scale: float = 1.0) -> list[NDArray[Any]]:
    """The central difference of each output along `direction`."""
    value = rule.inputs[index]
    step = scale * float(np.finfo(value.dtype).eps) ** (1 / 3)
    moved = [(value + sign * step * direction).astype(value.dtype) for sign in (1, -1)]
    ends = [rule.forward([*rule.inputs[:index], each, *rule.inputs[index + 1 :]]) for each in moved]
    return [(up.astype(np.float64) - down) / (2 * step) for up, down in zip(*ends, strict=True)]


def _direction(value: NDArray[Any], generator: np.random.Generator) -> NDArray[Any]:
    """In proportion to each element, so that none crosses zero, where kinks and poles are."""
    return np.asarray(
        np.abs(value) * generator.choice([-1.0, 1.0], value.shape) * generator.uniform(0.5, 1, value.shape)
    )


def _slopes(rule: Rule, index: int, gradient: NDArray[Any], outputs: Arrays) -> NDArray[Any] | None:
    """The true slopes along some directions, above the rule's. None if steps of two sizes disagree on them."""
    value, generator, rows = rule.inputs[index], np.random.default_rng(0), []
    sloped = np.ones(value.shape, bool)
    if [output.shape for output in outputs] == [value.shape]:  # where the function is flat, any slope is a stand-in
        sloped = _difference(rule, index, _direction(value, generator))[0] != 0
    for _ in range(_DIRECTIONS):
        direction = _direction(value, generator) * sloped
        pairs = (zip(_difference(rule, index, direction, scale), rule.upstream, strict=True) for scale in (1.0, 0.4))
        rows.append([*(sum(np.sum(d * u) for d, u in each) for each in pairs), np.sum(gradient * direction)])
    wide, narrow, claimed = np.array(rows, np.float64).T
    is_steady = np.linalg.norm(wide - narrow) <= _TOLERANCE / 4 * np.linalg.norm(wide)
    return np.stack([narrow, claimed]) if is_steady and np.isfinite(claimed).all() and value.any() else None


def _is_stand_in(rule: Rule, index: int, outputs: Arrays) -> bool:
    value, generator = rule.inputs[index], np.random.default_rng(1)
    if any(np.array_equal(output.ravel(), value.ravel()) for output in outputs):
        return True  # a function that does nothing is there for its gradient
    function = source.function_at(rule.definitions[-1])
    rule_itself = source.function_at(rule.definitions[0])
    nodes = set(ast.walk(function or ast.Pass())) - set(ast.walk(rule_itself or ast.Pass()))
    if any(_ROUNDING.fullmatch(node.attr) for node in nodes if isinstance(node, ast.Attribute)):
        return True
    if value.size >= 16 and outputs[0].size == value.size and len(np.unique(outputs[0])) * 4 <= len(np.unique(value)):
        return True
    others = (other for other in range(len(rule.inputs)) if other != index and rule.inputs[other].size > 1)
    for other in (other for other in others if rule.inputs[other].any()):
        if not any(part.any() for part in _difference(rule, other, _direction(rule.inputs[other], generator))):
            return True  # an argument that only the rule reads, such as a matrix of random feedback
    at_zero, once, reversed_twice = (
        rule.backward(rule.inputs, [f * u for u in rule.upstream])[index] for f in (0.0, 1.0, -2.0)
    )
    if at_zero is None or once is None or reversed_twice is None or np.nan_to_num(at_zero).any():
        return False
    # No true gradient is clipped, normalised or masked by its own sign.
    return bool(np.linalg.norm(reversed_twice + 2 * once) > 1e-3 * np.linalg.norm(once))


def _wrong(rule: Rule, index: int, gradient: NDArray[Any], true: NDArray[Any], claimed: NDArray[Any]) -> Cut:
    factor = float(claimed @ true / (true @ true))
    doubled = rule.backward(rule.inputs, [2 * upstream for upstream in rule.upstream])[index]
    if doubled is not None and np.array_equal(doubled, gradient):
        kind, label = "ignores-upstream", "its result does not depend on the upstream gradient"
    elif np.linalg.norm(claimed - factor * true) <= _TOLERANCE / 5 * np.linalg.norm(claimed):
        kind, label = "factor", f"its result is {factor:.3g} times the true gradient"
    else:
        error = np.linalg.norm(claimed - true) / np.linalg.norm(true)
        kind, label = "values", f"its result is {error:.0%} away from finite differences"
    advice = "return the upstream gradient times the derivative; or delete the rule, and let the framework derive it"
    what = f"the gradient of {rule.name} is wrong for its float argument {index + 1}"
    facts: dict[str, Fact] = {"kind": kind, "argument": index, "factor": factor, "function": rule.definitions[-1]}
    return Cut(CAUSE.name, rule.name, rule.stack, what, label, advice, facts=facts)
