"""The ops that machine code leaves to NumPy: calls, long sorts, FFTs and all but the smallest factorisations."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gradmend.compiler.ir.graph import Op
from gradmend.compiler.ir.ops.calls import Pure, Routine, routine_of
from gradmend.compiler.ir.ops.pullbacks import PULLBACKS
from gradmend.compiler.ir.ops.structural import STRUCTURAL
from gradmend.compiler.ir.sizes import at_most

# Up to these sizes, plain loops finish before LAPACK could be reached through Python.
_INLINED = {"solve": 160, "det": 24, "slogdet": 24, "cholesky": 24}
_KEYS_IN_CACHE = 2**15


def _sort_rows(keys: np.ndarray, order: np.ndarray) -> None:
    """NumPy's SIMD sort is quick for integers, but not stable. So each key's last bits give way to its position."""
    last_bits = (1 << keys.shape[-1].bit_length()) - 1
    # Adding zero turns -0.0 into 0.0.
    wide = np.add(keys, 0, out=order.view(np.float64), dtype=np.float64)
    wide[np.isnan(wide)] = np.nan
    order ^= order >> 63 & 2**63 - 1
    order &= ~last_bits
    order |= np.arange(keys.shape[-1])
    order.sort()
    is_exact = keys.dtype == np.float32 and last_bits < 2**29
    ties = None if is_exact else (order[:, 1:] ^ order[:, :-1]).view(np.uint64) <= last_bits
    order &= last_bits
    if ties is not None and ties.any():
        rows, places = np.nonzero(np.pad(ties, ((0, 0), (0, 1))) | np.pad(ties, ((0, 0), (1, 0))))
        tied = keys[rows, positions := order[rows, places]]
        if not ((tied[:-1] <= tied[1:]) | (rows[:-1] < rows[1:])).all():
            order[rows, places] = positions[np.lexsort((tied, rows))]


def _stable_order(keys: np.ndarray) -> np.ndarray:
    rows = keys.reshape(-1, keys.shape[-1])
    order, step = np.empty(rows.shape, np.int64), max(_KEYS_IN_CACHE // keys.shape[-1], 1)
    for start in range(0, len(rows), step):
        _sort_rows(rows[start : start + step], order[start : start + step])
    return order.reshape(keys.shape)


def _pulled_back(name: str, *arrays: Sequence[np.ndarray], **params: Any) -> Sequence[np.ndarray]:
    with np.errstate(all="ignore"):
        return PULLBACKS[name](*arrays, **params)


def library_routine(name: str, **params: Any) -> Routine:
    """A primitive as NumPy computes it."""
    return Pure(name, STRUCTURAL[name].numpy, partial(_pulled_back, name), **params)


_LIBRARY = {name: library_routine(name) for name in (*_INLINED, "eigh", "svd", "qr", "fft")}
_LIBRARY["argsort"] = Pure("argsort", _stable_order)


def routine_for(op: Op) -> Routine | None:
    if op.name in _INLINED and at_most(op.operands[0].shape[-1], _INLINED[op.name]):
        return None
    return _LIBRARY.get(op.name) or routine_of(op)
