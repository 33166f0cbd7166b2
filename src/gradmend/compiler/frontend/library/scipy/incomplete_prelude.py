"""The series and continued fractions of the incomplete gamma and beta functions. They are traced as users' code is.

Each is summed from its far end, to a depth that is fixed beforehand: a fraction may end where its derivative does not.
"""

from typing import Any


def gamma_series(a: Any, x: Any, depth: Any) -> Any:
    total = 0.0 * x + 1.0
    for n in range(depth, 0, -1):
        total = 1.0 + total * x / (a + n)
    return total / a


def gamma_fraction(a: Any, x: Any, depth: Any) -> Any:
    tail = 0.0 * x
    for n in range(depth, 0, -1):
        tail = n * (a - n) / (x - a + (2 * n + 1) + tail)
    return 1.0 / (x - a + 1.0 + tail)


def beta_fraction(a: Any, b: Any, x: Any, depth: Any) -> Any:
    tail = 0.0 * x + 1.0
    for n in range(depth, 0, -1):
        tail = 1.0 + n * (b - n) * x / ((a + (2 * n - 1)) * (a + 2 * n)) / tail
        tail = 1.0 - (a + (n - 1)) * (a + b + (n - 1)) * x / ((a + (2 * n - 2)) * (a + (2 * n - 1))) / tail
    return 1.0 / (a * tail)
