"""The matrix product of quantised operands through a table: on the host if possible, else in framework ops."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial, reduce
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from gradmend.compiler.backend import Pullback, backend_for
from gradmend.compiler.backends.cpu.availability import obstacle, thread_count
from gradmend.layers._low_rank import integer_factors

# Beyond this many matmuls, the gain over looking each product up no longer repays their memory.
_MOST_TERMS = 16
# Fewer lookups than this take less time than waking a thread.
_LOOKUPS_PER_THREAD = 1 << 22
# The running sums of this many rows stay in the second cache.
_BLOCK_ROWS = 4096


class Grid(NamedTuple):
    """A float is `step * (position - zero)`."""

    step: Any
    zero: Any


class TableProducts:
    """Operands go by position, from 0 to 255. A signed one is moved up by 128, which is then its zero point."""

    def __init__(self, table: np.ndarray, signed: bool) -> None:
        self._least_position = int(signed)
        self._offset = 128 * signed
        self._table = np.roll(table, self._offset, (0, 1))

    @cached_property
    def _sums(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        from gradmend.layers._table_kernel import TableSums  # This loads LLVM, which may be absent.

        return TableSums(self._table)

    def matmul(self, inputs: Any, kernel: Any, input_grid: Grid, kernel_grid: Grid) -> Any:
        """The value alone, with no gradient."""
        backend, operands = backend_for(keras.backend.backend()), [ops.stop_gradient(inputs), ops.stop_gradient(kernel)]
        if backend.host_barrier(operands) or backend.on_accelerator(operands) or obstacle():
            return self._in_framework(operands[0], operands[1], input_grid, kernel_grid)
        result = ((backend.shape(inputs)[0], kernel.shape[1]), backend.spec(inputs).dtype)
        inputs = [*operands, ops.stack([*input_grid, *kernel_grid])]
        return backend.untraced(backend.host_call)(self._on_host, inputs, [result])[0]

    def _positions(self, values: Any, grid: Grid) -> Any:
        return ops.clip(ops.round(values / grid.step) + grid.zero, self._least_position, 255)

    def _positions_on_host(self, values: np.ndarray, grid: Grid) -> np.ndarray:
        """In place, because fresh memory costs more than the arithmetic."""
        positions: np.ndarray = values / grid.step
        np.rint(positions, out=positions)
        positions += grid.zero
        return np.clip(positions, self._least_position, 255, out=positions)

    def _on_host(self, inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], Pullback]:
        """Each thread quantises and sums its own share: of the rows if there are many, else of the terms."""
        x, w, (step_a, zero_a, step_b, zero_b) = inputs
        sums_of = partial(self._exact_sums, Grid(step_a, zero_a), Grid(step_b, zero_b))
        threads = min(thread_count(), 1 + len(x) * w.size // _LOOKUPS_PER_THREAD)
        if len(x) > max(len(w), _BLOCK_ROWS // 2):
            blocks = np.array_split(x, threads * -(-len(x) // (threads * _BLOCK_ROWS)))
            sums = np.concatenate(_in_threads(sums_of, [(block, w) for block in blocks], threads))
        else:
            shares = zip(np.array_split(x, threads, axis=1), np.array_split(w, threads), strict=True)
            sums = reduce(np.add, _in_threads(sums_of, list(shares), threads))
        with np.errstate(all="ignore"):
            sums *= float(step_a) * float(step_b)
            return [sums.astype(x.dtype)], lambda _: [None] * len(inputs)

    @np.errstate(all="ignore")
    def _exact_sums(self, input_grid: Grid, kernel_grid: Grid, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        """Whole numbers in float64, in units of the product of the two steps."""
        a, b = self._positions_on_host(x, input_grid), self._positions_on_host(w, kernel_grid)
        sums = self._sums(a.astype(np.uint8), b.astype(np.uint8)).astype(float)
        # The table gave sums of x * w, and the layer needs those of (x - zx) * (w - zw). NaN comes in here too.
        shift_a, shift_b = float(input_grid.zero) - self._offset, float(kernel_grid.zero) - self._offset
        sums -= shift_b * (_totals(a) - len(b) * self._offset)[:, None]
        sums -= shift_a * (_totals(b.T) - len(b) * (self._offset + shift_b))
        return sums

    @cached_property
    def _errors(self) -> np.ndarray:
        """What the table adds to a true product. It is small, so sums of floats lose little, and often of low rank."""
        values = np.arange(256) - self._offset
        return np.asarray(self._table - np.outer(values, values))

    @cached_property
    def _factors(self) -> tuple[np.ndarray, np.ndarray] | None:
        return integer_factors(self._errors, _MOST_TERMS)

    def _in_framework(self, inputs: Any, kernel: Any, input_grid: Grid, kernel_grid: Grid) -> Any:
        a, b = self._positions(inputs, input_grid), self._positions(kernel, kernel_grid)
        sums = ops.matmul(a - input_grid.zero, b - kernel_grid.zero) + self._summed_errors(a, b)
        return sums * (input_grid.step * kernel_grid.step)

    def _summed_errors(self, a: Any, b: Any) -> Any:
        dtype = keras.backend.standardize_dtype(a.dtype)
        # A NaN has no position. It reaches the result through the true product.
        a, b = (ops.clip(ops.cast(positions, "int32"), 0, 255) for positions in (a, b))
        if self._factors is None:
            return _looked_up(a, b, ops.convert_to_tensor(self._errors.astype(dtype).ravel()))
        left, right = (ops.convert_to_tensor(factor.astype(dtype)) for factor in self._factors)
        if not left.shape[1]:
            return 0.0
        terms = b.shape[0] * left.shape[1]
        rows = ops.reshape(ops.take(left, a, axis=0), (-1, terms))
        columns = ops.reshape(ops.take(right, ops.transpose(b), axis=0), (-1, terms))
        return ops.matmul(rows, ops.transpose(columns))


def _in_threads(function: Callable[..., np.ndarray], jobs: list[tuple[Any, ...]], threads: int) -> list[np.ndarray]:
    """The caller works too, and takes over whatever no worker has begun."""
    futures = [_workers(os.getpid()).submit(function, *job) for job in jobs] if threads > 1 else []
    done = {i: function(*jobs[i]) for i in reversed(range(len(jobs))) if not futures or futures[i].cancel()}
    return [done[i] if i in done else futures[i].result() for i in range(len(jobs))]


@cache
def _workers(process: int) -> ThreadPoolExecutor:
    """By process, because a fork copies no threads."""
    return ThreadPoolExecutor(max(thread_count() - 1, 1), "gradmend")


def _totals(positions: np.ndarray) -> np.ndarray:
    """Of each row. float32 holds a sum of up to 65,536 bytes exactly."""
    return np.asarray(np.einsum("ik->i", positions, dtype=float if positions.shape[1] > 1 << 16 else None), float)


def _looked_up(a: Any, b: Any, errors: Any) -> Any:
    """Term by term, because all at once would take memory for rows x terms x columns."""
    starts = 256 * ops.transpose(a)

    def add(term: Any, sums: Any) -> Any:
        return sums + ops.take(errors, starts[term][:, None] + b[term], axis=0)

    return ops.fori_loop(0, b.shape[0], add, ops.zeros((ops.shape(a)[0], b.shape[1]), errors.dtype))
