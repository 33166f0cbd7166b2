"""Fourier transforms, all built on the one primitive for the last axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gradmend.compiler.frontend.engine import bind
from gradmend.compiler.frontend.library.arithmetic import conjugate
from gradmend.compiler.frontend.library.axes import as_dim, as_dims, as_ints, require_order, some_axes
from gradmend.compiler.frontend.library.complex_pair import Complex
from gradmend.compiler.frontend.library.creation import iota
from gradmend.compiler.frontend.library.joining import roll
from gradmend.compiler.frontend.library.padding import extended
from gradmend.compiler.frontend.library.registry import Namespace
from gradmend.compiler.frontend.library.shapes import moveaxis
from gradmend.compiler.frontend.library.values import (
    Traced,
    as_kind,
    asarray,
    copy,
    floats,
    in_precision,
    inexact,
)
from gradmend.compiler.ir.sizes import Dim, maximum

_transforms = Namespace("numpy.fft", "scipy.fft")
# The power of the length that the forward transform divides by. The inverse divides by the rest.
_NORMS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def _fitted(x: Traced, size: Dim) -> Traced:
    """The last axis cut or filled with zeros to `size`."""
    return x if x.shape[-1] == size else extended(x, -1, 0, maximum(size - x.shape[-1], 0))[..., :size]


def _forward(x: Traced, size: Dim) -> Complex:
    z = as_kind(_fitted(x, size), "c")
    return Complex(*bind("fft", z.real, z.imag))


def _backward(x: Traced, size: Dim) -> Traced:
    return conjugate(_forward(conjugate(x), size))


def _of_real(x: Traced, size: Dim) -> Traced:
    if isinstance(x, Complex):
        raise TypeError("a real transform needs real input")
    return Complex(*bind("fft", _fitted(x, size)))


def _to_real(x: Traced, size: Dim) -> Traced:
    """Each frequency but 0 and the highest stands for its mirror image too."""
    places = iota(size // 2 + 1)
    z = as_kind(_fitted(x, size // 2 + 1), "c")
    counts = in_precision(1 + ((places > 0) & (2 * places < size)), z.real.dtype)
    return bind("fft", z.real * counts, z.imag * counts, real_size=size)


def _transform(core: Callable[[Traced, Dim], Traced], inverse: bool, halved: bool = False) -> Callable[..., Traced]:
    def function(a: Any = None, n: Any = None, axis: Any = -1, norm: Any = None, *, x: Any = None) -> Traced:
        if norm not in _NORMS:
            raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
        signal = moveaxis(floats(a if x is None else x), axis, -1)
        size = as_dim(n) if n is not None else 2 * (signal.shape[-1] - 1) if halved else signal.shape[-1]
        require_order(1, size, "Invalid number of FFT data points specified.")
        result, power = core(signal, size), 1 - _NORMS[norm] if inverse else _NORMS[norm]
        return moveaxis(result / inexact(size) ** power if power else result, -1, axis)

    return function


fft, ifft = _transform(_forward, False), _transform(_backward, True)
rfft, irfft = _transform(_of_real, False), _transform(_to_real, True, halved=True)


def _over_axes(last: Callable[..., Traced], others: Callable[..., Traced], default: Any) -> Callable[..., Traced]:
    def function(a: Any, s: Any = None, axes: Any = default, norm: Any = None) -> Traced:
        x = asarray(a)
        axes = as_ints(axes) if axes is not None else range(-(x.ndim if s is None else len(s)), 0)
        sizes = [None] * len(axes) if s is None else as_dims(s)
        steps = [(others, x.shape[axis] if n == -1 else n, axis) for n, axis in zip(sizes, axes, strict=True)]
        steps[-1] = (last, *steps[-1][1:])
        for transform, size, axis in steps if last is irfft else reversed(steps):
            x = transform(x, size, axis, norm)
        return x

    return function


def _shift(sign: int, x: Any, axes: Any = None) -> Traced:
    x = asarray(x)
    axes = some_axes(axes, x.ndim)
    return roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes) if axes else copy(x)


def _frequencies(n: Any, d: Any = 1.0) -> Traced:
    size = as_dim(n)
    return ((iota(size) + size // 2) % size - size // 2) / (floats(d) * size)


_PAIRS = {"fft": (fft, fft), "ifft": (ifft, ifft), "rfft": (rfft, fft), "irfft": (irfft, ifft)}
for _name, (_last, _others) in _PAIRS.items():
    _transforms.update(
        {_name: _last, f"{_name}2": _over_axes(_last, _others, (-2, -1)), f"{_name}n": _over_axes(_last, _others, None)}
    )
fftn, ifftn, rfftn, irfftn = (_over_axes(*pair, None) for pair in _PAIRS.values())
_transforms.update(
    {
        "hfft": _transform(lambda x, size: _to_real(conjugate(x), size), False, halved=True),
        "ihfft": _transform(lambda x, size: conjugate(_of_real(x, size)), True),
        "fftshift": partial(_shift, 1),
        "ifftshift": partial(_shift, -1),
        "fftfreq": _frequencies,
        "rfftfreq": lambda n, d=1.0: iota(as_dim(n) // 2 + 1) / (floats(d) * n),
    }
)
Namespace("scipy.fftpack").update(
    {
        "fft": lambda x, n=None, axis=-1: fft(x, n, axis),
        "ifft": lambda x, n=None, axis=-1: ifft(x, n, axis),
        "fft2": lambda x, shape=None, axes=(-2, -1): _over_axes(fft, fft, None)(x, shape, axes),
        "ifft2": lambda x, shape=None, axes=(-2, -1): _over_axes(ifft, ifft, None)(x, shape, axes),
    }
)
