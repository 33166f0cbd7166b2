"""What `bisections` puts into a hand-written bisection, so that its result has the derivative of the root."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmend.compiler.frontend.engine import engine, running_engine
from gradmend.compiler.frontend.library.implicit import at_root, with_gradient_of, without_gradient
from gradmend.compiler.frontend.library.values import asarray, broadcast_shapes, cast, detached, expanded, select
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.types import held_as

_UNIDENTIFIED = (
    "this loop narrows a bracket by comparisons, so its result has no derivative of its own, and gradmend cannot tell "
    "which smooth function is zero there. Call scipy.optimize.brentq or minimize_scalar, or test the sign of one "
    "expression of the midpoint: `if f(mid) > 0`."
)


def _is_float(x: Any) -> bool:
    """Searches among integers, and of anything but numbers, need no derivative."""
    return isinstance(x, float) or (isinstance(x, (Surface, np.ndarray, np.generic)) and x.dtype.kind == "f")


def _in_numpy(x: Any) -> Any:
    return asarray(x)._in_dialect(None)


def opening(*ends: Any) -> tuple[Any, ...]:
    """The first bracket, safe from writes in place."""
    return tuple(detached(end) if isinstance(end, Surface) else np.copy(end) if _is_float(end) else end for end in ends)


def unidentified(end: Any, through: Sequence[Any] = ()) -> Any:
    if not _is_float(end) or running_engine() is None:
        return end
    return without_gradient(asarray(end), f"{engine().place()}: {_UNIDENTIFIED}", through)


def midpoint(function: Callable[[Any], Any], point: Any, start: Any, low: Any, other: Any, is_step: bool) -> Any:
    """`other` is the bracket's other end, or with `is_step`, how far `point` lies from `low`."""
    if not _is_float(point) or running_engine() is None:
        return point
    dialect, x = asarray(point).dialect, _in_numpy(point)
    low, other, start = _in_numpy(low), _in_numpy(other), list(map(_in_numpy, start))

    def gap(at: Any) -> Any:
        at.weak = x.weak
        return cast(_in_numpy(engine().call(function, at._in_dialect(dialect))), x.dtype)

    residual = engine().callback(gap, [x])
    slopes = residual.slopes(detached(x)) if residual.shape == tuple(map(int, x.shape)) else None
    if slopes is None:
        return unidentified(point, residual.operands)
    root, step = at_root(residual, x, slopes)
    width, first = (abs(detached(b if is_step else b - a)) for a, b in ((low, other), start))
    has_closed = low != start[0]
    has_closed = has_closed & (abs(x - start[0]) + 2 * width < first if is_step else other != start[1])
    # While one end has never moved, the root may lie outside, and the result then follows that end.
    is_near = abs(step) <= 8 * width + np.finfo(held_as(x.dtype)).eps ** 0.5 * (abs(x) + first)
    # A bracket that closes on a jump has a derivative that nothing here can tell.
    is_jump = has_closed & ~is_near & (width < 1e-4 * first) & (slopes != 0)
    shape = broadcast_shapes(x.shape, is_near.shape)
    found = select(is_near | has_closed, root * select(is_jump, np.nan, 1.0), expanded(x, shape))
    result = cast(with_gradient_of(x, found), x.dtype)
    result.weak = x.weak
    return result._in_dialect(dialect)
