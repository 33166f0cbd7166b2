"""The tensor route's ops in TensorFlow."""

from collections.abc import Callable, Hashable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import tensorflow as tf

from gradmend.compiler.backends.framework.ops import Fused, Size, Step, Tensor
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.types import INT, DType
from gradmend.frameworks.tensorflow import linalg
from gradmend.frameworks.tensorflow.backend import under_xla
from gradmend.frameworks.tensorflow.gradients import in_a_body, in_a_saved_body, probed, with_gradient
from gradmend.frameworks.tensorflow.host_calls import has_accelerator

# The kernels broadcast no more runs of axes than this.
_MOST_GROUPS = 5


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """TensorFlow floors the rounded quotient, so that its `1 // 0.1` is 10 and not 9."""
    if not a.dtype.is_floating:
        return tf.math.floordiv(a, b)
    exact = tf.math.rint((a - tf.math.floormod(a, b)) / b)
    return tf.where(tf.math.is_nan(exact), tf.floor(a / b), exact)


_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "divide": tf.realdiv,
    "power": tf.pow,
    "floor_divide": _floor_divide,
    "remainder": tf.math.floormod,
    "absolute": tf.abs,
    "gammaln": tf.math.lgamma,
    "trigamma": lambda x: tf.math.polygamma(tf.ones_like(x), x),
    "where": tf.where,
    "round_float16": lambda x: tf.cast(tf.cast(x, tf.float16), x.dtype),
    "round_bfloat16": lambda x: tf.cast(tf.cast(x, tf.bfloat16), x.dtype),
    **{f"arc{name}": getattr(tf.math, f"a{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{
        name: getattr(tf.bitwise, name)
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift")
    },
}


def _must_be_constant(sizes: Sequence[Size]) -> bool:
    """Whether a gradient that reads these sizes would get them from a loop's stack, where XLA needs constants."""
    return any(map(tf.is_tensor, sizes)) and under_xla() and in_a_body()


def _crowded(operands: Sequence[Tensor]) -> bool:
    rank = max(x.shape.rank for x in operands)
    if rank <= _MOST_GROUPS:
        return False
    columns = zip(*([True] * (rank - x.shape.rank) + [dim == 1 for dim in x.shape] for x in operands), strict=True)
    return len(list(groupby(column for column in columns if not all(column)))) > _MOST_GROUPS


class TensorOps:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.size_terms = {"floor_divide": tf.math.floordiv, "remainder": tf.math.floormod}
        self.size_terms |= {"minimum": tf.minimum, "maximum": tf.maximum}
        self.chunk = None if under_xla() else 2**24 if has_accelerator() else 2**20

    def constant(self, array: np.ndarray, dtype: DType) -> Tensor:
        return tf.constant(np.asarray(array, dtype))

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype == dtype else tf.cast(x, dtype)

    def dtype(self, x: Tensor) -> DType:
        return np.dtype(x.dtype.as_numpy_dtype)

    def shape(self, x: Tensor) -> list[Size]:
        return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]

    def to_size(self, x: Tensor) -> Size:
        known = tf.get_static_value(x)
        # 32-bit integers stay on the host, where shapes are needed.
        return tf.cast(x, tf.int32) if known is None else int(known)

    def from_size(self, size: Size) -> Tensor:
        return tf.cast(size, tf.int64)

    def iota(self, size: Size) -> Tensor:
        return tf.range(self.from_size(size)) if not isinstance(size, int) else self.constant(np.arange(size), INT)

    def broadcast(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        if x.dtype.is_floating and _must_be_constant(shape):
            return self.elementwise("multiply", x, tf.ones(list(shape), x.dtype))
        if len(shape) > _MOST_GROUPS and x.shape.rank:
            # One axis at a time, because of the limit on runs of axes.
            own = [1] * (len(shape) - x.shape.rank) + self.shape(x)
            x = self.reshape(x, own)
            for axis in [axis for axis, size in enumerate(x.shape) if size == 1]:
                own[axis] = shape[axis]
                x = tf.broadcast_to(x, own)
            return x
        return tf.broadcast_to(x, list(shape))

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return tf.reshape(x, list(shape))

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return tf.transpose(x, list(axes))

    def flip(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return tf.reverse(x, list(axes))

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return tf.concat(list(parts), axis)

    def slice(self, x: Tensor, slices: Sequence[slice]) -> Tensor:
        slices = list(slices)
        for axis, each in enumerate(slices):
            if x.dtype.is_floating and each.step and _must_be_constant((each.start, each.stop)):
                x, slices[axis] = self.take(x, tf.range(each.start, each.stop, each.step), axis), slice(None)
        return x[tuple(slices)]

    def settled(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        if not x.shape.is_fully_defined():
            x.set_shape(shape)
        return x

    def handed_over(self, x: Tensor, is_shared: bool) -> Tensor:
        return x

    def take(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        # The reshape makes the gradient dense.
        return tf.gather(x if axis else tf.reshape(x, self.shape(x)), index, axis=axis)

    def put(self, x: Tensor, values: Tensor, index: Tensor, axis: int, add: bool) -> Tensor:
        order = [axis, *(each for each in range(x.shape.rank) if each != axis)]
        x, values = (tf.transpose(each, order) if axis else each for each in (x, values))
        x = (tf.tensor_scatter_nd_add if add else tf.tensor_scatter_nd_update)(x, index[:, None], values)
        return tf.transpose(x, np.argsort(order)) if axis else x

    def claims(self, index: Tensor, size: Size) -> Tensor:
        return tf.maximum(tf.math.unsorted_segment_max(self.iota(self.shape(index)[0]), index, size), -1)

    def reduce(self, x: Tensor, how: str, axes: Sequence[int]) -> Tensor:
        return getattr(tf, f"reduce_{how}")(x, list(axes))

    def argreduce(self, x: Tensor, how: str) -> Tensor:
        # Only XLA and some kernels give a tie to the first.
        best = getattr(tf, f"reduce_{how}")(x, -1, keepdims=True)
        found = tf.equal(x, best)
        if x.dtype.is_floating:
            is_nan = tf.math.is_nan(x)
            found = tf.where(tf.reduce_any(is_nan, -1, keepdims=True), is_nan, found)
        length = self.shape(x)[-1]
        return tf.cast(tf.reduce_min(tf.where(found, tf.range(length), length), -1), tf.int64)

    def cumsum(self, x: Tensor, axis: int) -> Tensor:
        return tf.cumsum(x, axis)

    def argsort(self, x: Tensor) -> Tensor:
        if not x.dtype.is_floating:
            return tf.cast(tf.math.top_k(tf.bitwise.invert(x), self.shape(x)[-1]).indices, tf.int64)
        # As integers that sort alike, with NaN last and the two zeros equal.
        integer = tf.int64 if x.dtype == tf.float64 else tf.int32
        bits = tf.bitcast(tf.abs(x), integer)
        return self.argsort(
            tf.where(tf.math.is_nan(x), tf.constant(integer.max, integer), tf.where(x < 0, -bits, bits))
        )

    def matmul(self, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
        return tf.matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)

    def stop_gradient(self, x: Tensor) -> Tensor:
        return tf.stop_gradient(x) if x.dtype.is_floating else x

    def elementwise(self, name: str, *operands: Tensor) -> Tensor:
        if len(operands) > 1 and _crowded(operands):
            full = self._common_shape(operands)
            operands = tuple(self.broadcast(x, full) for x in operands)
        return (_ELEMENTWISE.get(name) or getattr(tf.math, name))(*operands)

    def _common_shape(self, operands: Sequence[Tensor]) -> list[Size]:
        rank = max(x.shape.rank for x in operands)
        shapes = [[1] * (rank - x.shape.rank) + self.shape(x) for x in operands]
        return [next((n for n in column if tf.is_tensor(n) or n != 1), 1) for column in zip(*shapes, strict=True)]

    def with_slopes(
        self, value: Callable[..., Tensor], slopes: Sequence[Callable[..., Tensor] | None], *operands: Tensor
    ) -> Tensor:
        if in_a_saved_body():
            full = self._common_shape(operands)
            *stretched, zeros = probed(*(self.broadcast(x, full) if len(operands) > 1 else x for x in operands))
            return value(*stretched) - zeros

        def backward(cotangent: Tensor, result: Tensor, *given: Tensor) -> list[Tensor]:
            products = (slope and tf.math.multiply_no_nan(slope(result, *given), cotangent) for slope in slopes)
            return [None if g is None else self._unbroadcast(g, x) for g, x in zip(products, given, strict=True)]

        return with_gradient(value, backward, operands)

    def _unbroadcast(self, gradient: Tensor, x: Tensor) -> Tensor:
        extra = gradient.shape.rank - x.shape.rank
        stretched = [extra + n for n, size in enumerate(x.shape) if size == 1 and gradient.shape[extra + n] != 1]
        gradient = tf.reduce_sum(gradient, stretched, keepdims=True) if stretched else gradient
        return tf.reduce_sum(gradient, list(range(extra))) if extra else gradient

    def matrices(self, name: str, *operands: Tensor) -> Sequence[Tensor]:
        return linalg.compute(name, *operands)

    def loop(
        self,
        step: Step,
        carried: list[Tensor],
        rows: list[Tensor],
        count: Size | None,
        stops: bool,
        stacks: Sequence[DType],
    ) -> tuple[list[Tensor], list[Tensor]]:
        if count is None and under_xla() and any(x.dtype.is_floating for x in carried):
            raise Unsupported("XLA can differentiate a loop only if its iterations are counted against a limit")
        # XLA compiles the body even for no steps, and cannot index an empty stack.
        has_spare = tf.is_tensor(count) and under_xla()
        room = count + 1 if has_spare else count  # type: ignore[operator]
        if has_spare:
            rows = [tf.concat([x, tf.zeros([1, *self.shape(x)[1:]], x.dtype)], 0) for x in rows]
        arrays = [tf.TensorArray(x.dtype, room, element_shape=x.shape[1:]).unstack(x) for x in rows]
        outputs = [tf.TensorArray(tf.as_dtype(dtype), room) for dtype in stacks]

        def body(number: Tensor, state: list[Tensor], outputs: list[Any]) -> tuple[Any, ...]:
            after, made = step(self.from_size(number), state, [array.read(number) for array in arrays])
            after = [tf.ensure_shape(x, start.shape) for x, start in zip(after, carried, strict=True)]
            return number + 1, after, [array.write(number, x) for array, x in zip(outputs, made, strict=True)]

        def goes_on(number: Tensor, state: list[Tensor], _: list[Any]) -> Tensor:
            return state[0] if count is None else (number < count) & state[0] if stops else number < count

        _, state, outputs = tf.while_loop(goes_on, body, (tf.constant(0), carried, outputs), maximum_iterations=room)
        stacked = [array.stack() for array in outputs]
        return list(state), [self.slice(x, [slice(0, count, 1)]) for x in stacked] if has_spare else stacked

    def shortcut(
        self, holds: Tensor, quick: Callable[..., Tensor], general: Callable[..., Tensor], *operands: Tensor
    ) -> Tensor:
        return tf.cond(holds, lambda: quick(*operands), lambda: general(*operands))

    def recomputed(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def backward(cotangent: Tensor, _: Tensor, *operands: Tensor) -> list[Tensor]:
            # The dependency keeps the optimiser from merging this run with the first.
            with tf.control_dependencies([cotangent]):
                copies = [tf.identity(x) for x in operands]
            floats = [x for x in copies if x.dtype.is_floating]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(floats)
                result = function(*copies)
            found = iter(tape.gradient(result, floats, cotangent, unconnected_gradients="zero"))
            return [tf.convert_to_tensor(next(found)) if x.dtype.is_floating else None for x in copies]

        return lambda *operands: with_gradient(function, backward, operands)

    def kernel(self, fused: Fused, operands: Sequence[Tensor]) -> None:
        return None

    def compiled(self, function: Callable[..., Any], cache: dict[Hashable, Any]) -> Callable[..., Any]:
        return function

    def asserted(self, checks: Sequence[tuple[Tensor, str]], outputs: list[Tensor]) -> list[Tensor] | None:
        if under_xla():
            return None
        with tf.control_dependencies([tf.debugging.Assert(holds, [message]) for holds, message in checks]):
            return [tf.identity(x) for x in outputs]
