"""Random draws whose parameters are differentiated: a standard draw, shifted and scaled as NumPy does it."""

from typing import Any

from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.axes import as_shape
from gradmend.compiler.frontend.library.registry import Namespace
from gradmend.compiler.frontend.library.transcendental import exp
from gradmend.compiler.frontend.library.values import Traced, broadcast_shapes, check_fits, floats, require


def _drawn(draw: Any, shift: Any, scale: Any, size: Any) -> Traced:
    shift, scale = floats(shift), floats(scale)
    shape = broadcast_shapes(shift.shape, scale.shape)
    if size is not None:
        check_fits(shape, shape := as_shape(size))
    return shift + scale * engine().call(draw, shape)


def normal(source: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Traced:
    require(~(floats(scale) < 0), ValueError, "scale < 0")
    return _drawn(source.standard_normal, loc, scale, size)


def lognormal(source: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Traced:
    return exp(normal(source, mean, sigma, size))


def uniform(source: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Traced:
    return _drawn(source.random, low, floats(high) - low, size)


def exponential(source: Any, scale: Any = 1.0, size: Any = None) -> Traced:
    require(~(floats(scale) < 0), ValueError, "scale < 0")
    return _drawn(source.standard_exponential, 0.0, scale, size)


for _draw in (normal, lognormal, uniform, exponential):
    Namespace("numpy.random").update({f"Generator.{_draw.__name__} RandomState.{_draw.__name__}": _draw})
