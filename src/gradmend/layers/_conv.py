"""A convolution with the user's own product, over unrolled patches."""

import math
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from gradmend.layers._arithmetic import Arithmetic, loaded, refuse_quantized
from gradmend.layers._loops import Function

# The patches of one band of output rows hold about this many elements.
_BAND_ELEMENTS = 1 << 23
_USUAL_BATCH = 32
_MOST_BANDS = 32


@keras.saving.register_keras_serializable("gradmend.layers")
class Conv2D(keras.layers.Conv2D):
    """`keras.layers.Conv2D`, with the same arguments and weights, and with your own product of patches and kernel.

    `matmul`, `multiply` and `backward` are as for `Dense`. Each row of the first matrix is one zero-padded patch of
    one group, in the order (row, column, channel).
    """

    def __init__(
        self, *args: Any, matmul: Any = None, multiply: Any = None, backward: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        refuse_quantized(self)
        self._arithmetic = Arithmetic(matmul, multiply, backward)

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        if self._arithmetic.is_true_product(math.prod(kernel.shape[:3]), self.filters // self.groups):
            return super().convolution_op(inputs, kernel)
        return self._arithmetic.apply(self._over_patches, super().convolution_op, inputs, kernel)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._arithmetic.config(self.name)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return super().from_config(loaded(config))

    def _over_patches(self, product: Function, images: Any, kernel: Any) -> Any:
        channels_first = self.data_format == "channels_first"
        images = self._padded(ops.transpose(images, (0, 2, 3, 1)) if channels_first else images)
        convolve, bands = partial(self._convolve, product), self._bands(images)
        outputs = convolve(images, kernel) if len(bands) == 1 else _in_turn(convolve, images, kernel, bands)
        return ops.transpose(outputs, (0, 3, 1, 2)) if channels_first else outputs

    def _span(self, axis: int) -> int:
        return int((self.kernel_size[axis] - 1) * self.dilation_rate[axis] + 1)

    def _positions(self, images: Any) -> list[Any]:
        """The height and width of the output, for padded images."""
        return [(ops.shape(images)[1 + axis] - self._span(axis)) // self.strides[axis] + 1 for axis in (0, 1)]

    def _padded(self, images: Any) -> Any:
        if self.padding == "valid":
            return images
        widths = []
        for axis, size in enumerate(ops.shape(images)[1:3]):
            total = self._span(axis) - 1 - (size - 1) % self.strides[axis]
            total = (total + abs(total)) // 2
            widths.append([total // 2, total - total // 2])
        return ops.pad(images, [[0, 0], *widths, [0, 0]])

    def _bands(self, images: Any) -> list[slice]:
        """The image rows that each band of output rows reads."""
        batch, *sizes, channels = images.shape
        if not (self._arithmetic.splits_by_rows and all(isinstance(size, int) for size in sizes)):
            return [slice(None)]
        height, width = self._positions(images)
        samples = batch if isinstance(batch, int) else _USUAL_BATCH
        per_row = samples * width * self.kernel_size[0] * self.kernel_size[1] * channels
        rows, stride = max(_BAND_ELEMENTS // max(per_row, 1), -(-height // _MOST_BANDS), 1), self.strides[0]
        return [slice(top * stride, (top + rows - 1) * stride + self._span(0)) for top in range(0, height, rows)]

    def _convolve(self, product: Function, images: Any, kernel: Any) -> Any:
        batch, rows, columns, _ = ops.shape(images)
        height, width = self._positions(images)
        taps = self._taps(0, height)[:, None, :, None] * columns + self._taps(1, width)[None, :, None, :]
        pixels = ops.reshape(images, (batch, rows * columns, self.groups * kernel.shape[2]))
        terms, groups = math.prod(kernel.shape[:3]), []
        for channels, weights in zip(self._by_group(pixels), self._by_group(kernel), strict=True):
            patches = ops.take(channels, ops.reshape(taps, (-1,)), axis=1)
            groups.append(product(ops.reshape(patches, (-1, terms)), ops.reshape(weights, (terms, -1))))
        return ops.reshape(ops.concatenate(groups, axis=1), (batch, height, width, self.filters))

    def _by_group(self, values: Any) -> list[Any]:
        return list(ops.split(values, self.groups, axis=-1)) if self.groups > 1 else [values]

    def _taps(self, axis: int, positions: Any) -> Any:
        """Along one axis: the pixel that each element of the kernel meets at each position."""
        starts = ops.arange(positions, dtype="int32")[:, None] * self.strides[axis]
        return starts + ops.arange(0, self._span(axis), self.dilation_rate[axis], dtype="int32")


def _in_turn(convolve: Function, images: Any, kernel: Any, bands: list[slice]) -> Any:
    """Holds one band's patches at a time. The backward pass unrolls each band again."""
    # Taken together, because each slice would have a gradient as large as the images.
    rows = [np.arange(images.shape[1], dtype=np.int32)[band] for band in bands]
    ends = np.cumsum([len(each) for each in rows]).tolist()
    first, *others = ops.split(ops.take(images, np.concatenate(rows), axis=1), ends[:-1], axis=1)
    parts = [keras.remat(convolve)(first, kernel)]
    for band in others:
        # A graph would unroll all bands at once, if each did not wait for a zero made from the one before.
        corner = parts[-1][:1, 0, 0, 0]
        zero = ops.sum(ops.where(corner < -math.inf, corner, ops.zeros_like(corner)))
        parts.append(keras.remat(convolve)(band + zero, kernel))
    return ops.concatenate(parts, axis=1)
