"""The primitives for which machine code calls back into Python. Each has one operand and no gradient."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradmend.compiler.backends.cpu.failures import CALLOUT_FAILED
from gradmend.compiler.ir.ops.structural import HOST_ONLY, STRUCTURAL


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


_FUNCTIONS: dict[str, Callable[..., Any]] = {name: STRUCTURAL[name].numpy for name in HOST_ONLY}
_FUNCTIONS["argsort"] = _stable_order


class Callout(NamedTuple):
    name: str
    params: dict[str, Any]
    # The dtype and the number of axes of the operand, then of each result.
    types: list[tuple[np.dtype[Any], int]]

    def run(self, words: Any) -> None:
        """`words` holds each array's address and then its sizes."""
        arrays, place = [], 0
        for dtype, rank in self.types:
            address, *shape = words[place : place + 1 + rank]
            size = math.prod(shape) * dtype.itemsize
            room: Any = (ctypes.c_char * size).from_address(address) if size else None
            arrays.append(np.ndarray(shape, dtype, room))
            place += 1 + rank
        results = _FUNCTIONS[self.name](arrays[0], **self.params)
        for room, result in zip(arrays[1:], results if isinstance(results, tuple) else (results,), strict=True):
            room[...] = result


def _dispatch(callouts: Sequence[Callout], number: int, words: Any) -> int:
    try:
        callouts[number].run(words)
    except BaseException:
        # No exception can pass through machine code. The recorded route will meet it again.
        return CALLOUT_FAILED - number
    return 0


def entry_point(callouts: Sequence[Callout]) -> Any:
    """What machine code calls with a callout's number and words. It must outlive the code."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
    return prototype(partial(_dispatch, callouts))
