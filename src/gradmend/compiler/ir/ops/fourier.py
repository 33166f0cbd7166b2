"""What the `fft` primitive means. A complex array is two operands, or two results: its real and imaginary parts.

Along the last axis, two operands give their transform, and one gives the first `n // 2 + 1` frequencies of its own.
With `real_size`, it is the transpose of the latter: from those frequencies to that many real numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmend.compiler.ir.sizes import Dim

# Before NumPy 2, a transform always makes a new array.
_TAKES_OUT = np.lib.NumpyVersion(np.__version__) >= "2.0.0"


def spectrum_size(size: Dim, parts: int, real_size: Dim | None) -> Dim:
    return real_size if real_size is not None else size if parts == 2 else size // 2 + 1


def transform(x: np.ndarray, out: np.ndarray, is_transposed: bool) -> None:
    """Which of the two arrays are complex says which transform it is. A complex `x` may be overwritten."""
    options: dict[str, Any] = {"out": out} if _TAKES_OUT else {}
    found: np.ndarray
    if x.dtype.kind == "f":
        found = np.fft.rfft(x, **options)
    elif out.dtype.kind == "f":
        # NumPy counts each frequency but 0 and the highest for its mirror image too.
        x[..., 1 : (out.shape[-1] + 1) // 2] *= 0.5
        found = np.fft.irfft(x, out.shape[-1], norm="forward", **options)
    else:
        found = np.fft.ifft(x, norm="forward", **options) if is_transposed else np.fft.fft(x, **options)
    if found is not out:
        out[...] = found


def on_parts(parts: Sequence[np.ndarray], size: int, is_real: bool, is_transposed: bool) -> tuple[np.ndarray, ...]:
    x, complex_type = parts[0], np.result_type(*parts, np.complex64)
    if len(parts) == 2:
        x = np.empty(x.shape, complex_type)
        x.real, x.imag = parts
    out = np.empty((*x.shape[:-1], size), parts[0].dtype if is_real else complex_type)
    transform(x, out, is_transposed)
    return (out,) if is_real else (out.real, out.imag)


def fft(*parts: np.ndarray, real_size: int | None = None) -> tuple[np.ndarray, ...]:
    size = int(spectrum_size(parts[0].shape[-1], len(parts), real_size))
    return on_parts(parts, size, real_size is not None, is_transposed=False)
