"""The library's own loops and branches. They are given to `engine().call`, so capture traces them as it does users'."""

from collections.abc import Callable
from typing import Any


def each(function: Callable[[Any], Any], count: Any) -> Any:
    return [function(place) for place in range(count)]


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
