"""The small functions of neural networks, which SciPy and the frameworks share."""

import math
from typing import Any

from gradmend.compiler.frontend.library.arithmetic import maximum, minimum
from gradmend.compiler.frontend.library.axes import as_dim
from gradmend.compiler.frontend.library.creation import iota
from gradmend.compiler.frontend.library.reductions import finite_peak
from gradmend.compiler.frontend.library.shapes import moveaxis
from gradmend.compiler.frontend.library.transcendental import exp, expm1, log, logaddexp, tanh
from gradmend.compiler.frontend.library.values import Traced, asarray, floats, primitive, select


def sigmoid(x: Any) -> Traced:
    x = floats(x)
    decay = exp(select(x < 0, x, -x))
    return select(x < 0, decay, 1.0) / (1 + decay)


def softplus(x: Any) -> Traced:
    return logaddexp(x, 0.0)


def log_sigmoid(x: Any) -> Traced:
    return -softplus(-floats(x))


def softmax(x: Any, axis: Any) -> Traced:
    x = floats(x)
    weights = exp(x - finite_peak(x, axis))
    return weights / weights.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: Any) -> Traced:
    x = floats(x)
    shifted = x - finite_peak(x, axis)
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


def relu(x: Any) -> Traced:
    """With the zero first, the slope at 0 is 0, as in every framework."""
    return maximum(0, x)


def relu6(x: Any) -> Traced:
    return minimum(6, relu(x))


def leaky_relu(x: Any, slope: Any) -> Traced:
    x = floats(x)
    return select(x > 0, x, x * slope)


def elu(x: Any, alpha: Any = 1.0) -> Traced:
    x = floats(x)
    return select(x > 0, x, expm1(select(x > 0, 0.0, x)) * alpha)


def selu(x: Any) -> Traced:
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def silu(x: Any) -> Traced:
    return sigmoid(x) * x


def softsign(x: Any) -> Traced:
    x = floats(x)
    return x / (1 + abs(x))


def normal_cdf(x: Any) -> Traced:
    return 0.5 * primitive("erfc", floats(x) * -math.sqrt(0.5))


def gelu(x: Any, approximate: bool) -> Traced:
    x = floats(x)
    if not approximate:
        return x * normal_cdf(x)
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def one_hot(indices: Any, depth: Any, axis: Any = -1) -> Traced:
    """As bools. An index out of range gives a row of none."""
    return moveaxis(asarray(indices)[..., None] == iota(as_dim(depth)), -1, axis)


def binary_cross_entropy(labels: Any, logits: Any) -> Traced:
    return softplus(logits) - floats(logits) * labels
