"""The library's own loops and branches. They are given to `engine().call`, so capture traces them as it does users'."""

from collections.abc import Callable
from typing import Any

from gradmend.compiler.frontend.library.values import select


def each(function: Callable[[Any], Any], count: Any) -> Any:
    return [function(place) for place in range(count)]


def each_place(function: Callable[[Any], None], count: Any) -> None:
    for place in range(count):
        function(place)


def branch(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if condition:
        return then()
    return otherwise()


def counted(lower: Any, upper: Any, body: Callable[[Any, Any], Any], state: Any) -> Any:
    for step in range(lower, upper):
        state = body(step, state)
    return state


def repeated(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    while condition(state):
        state = body(state)
    return state


def one_by_one(combine: Callable[[Any, Any], Any], flat: Any, places: Any, values: Any) -> None:
    for step in range(places.shape[0]):
        flat[places[step]] = combine(flat[places[step]], values[step])


def euclid(a: Any, b: Any) -> Any:
    while (b != 0).any():
        a, b = a * (b == 0) + b, a % (b + (b == 0))
    return a


def linear_filter(b: Any, a: Any, x: Any, state: Any, y: Any) -> None:
    """Transposed direct form II. Time is the first axis of `x` and `y`. The last delay of `state` stays zero."""
    for t in range(x.shape[0]):
        out = b[0] * x[t] + state[0]
        state[:-1] = state[1:] + b[1:] * x[t] - a[1:] * out
        y[t] = out


def weighted_means(x: Any, alpha: Any, adjusts: bool, means: Any) -> None:
    """pandas' exponentially weighted mean. Older values fade through a NaN too."""
    mean, weight, share = 0.0, 0.0, 1.0 if adjusts else alpha
    for t in range(x.shape[0]):
        weight = weight * (1 - alpha)
        if x[t] == x[t]:
            mean = (weight * mean + share * x[t]) / (weight + share)
            weight = weight + share if adjusts else 1.0
        means[t] = mean


def exponential(x: Any, identity: Any, halvings: Any, most: Any) -> Any:
    """Of the small matrices `x`, by Taylor's series, and then squared as often as each was halved."""
    result = identity + 0 * x
    for order in range(18, 0, -1):
        result = identity + x @ result / order
    for done in range(most):
        result = select(halvings > done, result @ result, result)
    return result
