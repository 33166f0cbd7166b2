"""The primitives of linear algebra in TensorFlow, brought into line with NumPy's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradmend.compiler.backend import Pullback
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.ops import pullbacks, structural
from gradmend.frameworks.tensorflow.backend import BACKEND
from gradmend.frameworks.tensorflow.host_calls import has_accelerator


def _svd(x: Any) -> list[Any]:
    s, u, v = tf.linalg.svd(x)
    signs = _numpys_signs("svd", x, u, 0)
    return [u * signs, s, tf.linalg.matrix_transpose(v * signs)]


def _eigh(x: Any) -> list[Any]:
    values, vectors = tf.linalg.eigh(x)
    return [values, vectors * _numpys_signs("eigh", x, vectors, 1)]


def _numpys_signs(name: str, x: Any, vectors: Any, which: int) -> Any:
    """What turns each column into NumPy's choice of sign. Unless the vectors are used, a graph never runs this."""
    if BACKEND.host_barrier([x]) or has_accelerator():
        return tf.ones((), x.dtype)

    def numpys(matrix: np.ndarray) -> np.ndarray:
        return structural.compute(name, [np.where(np.isfinite(matrix), matrix, 0)], {})[which]

    theirs = tf.numpy_function(numpys, [tf.stop_gradient(x)], x.dtype, stateful=False)
    theirs.set_shape(vectors.shape)
    return 1 - 2 * tf.cast(tf.reduce_sum(theirs * vectors, -2, keepdims=True) < 0, x.dtype)


def _fft(real: Any, imaginary: Any) -> list[Any]:
    spectrum = tf.signal.fft(tf.complex(real, imaginary))
    return [tf.math.real(spectrum), tf.math.imag(spectrum)]


def _slogdet(x: Any) -> list[Any]:
    sign, logarithm = tf.linalg.slogdet(x)
    return [tf.stop_gradient(sign), logarithm]


_SPECIAL: dict[str, Callable[..., Any]] = {"svd": _svd, "eigh": _eigh, "fft": _fft, "slogdet": _slogdet}


def _in_numpy(name: str, inputs: Sequence[np.ndarray]) -> tuple[Sequence[np.ndarray], Pullback]:
    results = structural.compute(name, list(inputs), {})

    def pull(cotangents: Sequence[np.ndarray]) -> Sequence[np.ndarray | None]:
        with np.errstate(all="ignore"):
            return pullbacks.PULLBACKS[name](cotangents, results, *inputs)

    return results, pull


def compute(name: str, *operands: Any) -> list[Any]:
    x = operands[0]
    if name in ("svd", "qr") and not x.shape[-2:].is_fully_defined():
        if BACKEND.host_barrier([x]):
            raise Unsupported(f"TensorFlow cannot differentiate `{name}` of a matrix whose size is not fixed")
        ranks = [x.shape.rank - (name == "svd" and n == 1) for n in range(3 if name == "svd" else 2)]
        types = [([None] * rank, np.dtype(x.dtype.as_numpy_dtype)) for rank in ranks]
        return BACKEND.host_call(partial(_in_numpy, name), [x], types)
    results: list[Any] = tf.nest.flatten((_SPECIAL.get(name) or getattr(tf.linalg, name))(*operands))
    return results
