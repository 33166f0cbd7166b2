"""Sizes of gradients, as cheaply as they can be had."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradmend.frameworks.tensorflow.recording import variables


def of_array(array: Any) -> float:
    """The Euclidean norm: zero only if every element is, and finite whenever every element is."""
    flat = np.asarray(array).reshape(-1)
    if flat.dtype.char not in "fd":
        flat = np.abs(flat).astype(np.float64)
    total = float(np.einsum("i,i", flat, flat))  # `dot` would wake the BLAS threads
    if 0.0 < total < math.inf or not flat.size:
        return math.sqrt(total)
    return float(np.abs(flat).max())


def of_any(value: Any) -> float | None:
    tensor = variables.tensor_of(value)
    if tensor is None or not tensor.dtype.is_numeric:
        return None if value is None else 1.0
    return 1.0 if tf.is_symbolic_tensor(tensor) else of_array(tensor._numpy_internal())


def mean(loss: Any) -> float | None:
    array = loss._numpy_internal() if loss.dtype.is_floating else None
    return None if array is None or not array.size else float(array.mean(dtype=np.float64) if array.ndim else array)


def of_eager(gradients: Sequence[Any]) -> list[float | None]:
    tensors = [variables.tensor_of(gradient) for gradient in gradients]
    present = [tensor for tensor in tensors if tensor is not None]
    if not present or "CPU" in present[0].device:
        return [of_any(tensor) for tensor in tensors]
    found = iter(np.sqrt(2 * tf.stack(half_squares(present)).numpy()).tolist())  # one transfer
    return [None if tensor is None else next(found) for tensor in tensors]


def half_squares(tensors: Sequence[Any]) -> list[Any]:
    """Half of each squared norm in float32, which is one op."""
    sizes = (tf.abs(tensor) if tensor.dtype.is_complex else tensor for tensor in tensors)
    return [tf.nn.l2_loss(tf.cast(size, tf.float32)) for size in sizes]
