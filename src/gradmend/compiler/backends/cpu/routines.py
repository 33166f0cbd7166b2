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


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """NumPy's SIMD sorts are not stable, so they serve only where no two keys are equal."""
    if keys.dtype == np.float32 and keys.shape[-1] < 2**32 and not np.isnan(keys).any():
        # Adding zero turns -0.0 into 0.0. The position in the low half breaks ties.
        bits = (keys + np.float32(0)).view(np.int32)
        packed = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(keys.shape[-1])
        packed.sort()
        return packed & 0xFFFFFFFF
    order = np.argsort(keys)
    ranked = np.take_along_axis(keys, order, -1)
    return order if (ranked[..., :-1] < ranked[..., 1:]).all() else np.argsort(keys, kind="stable")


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
