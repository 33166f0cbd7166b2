"""The Python side of machine code's `Call` statements."""

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gradmend.compiler.backends.cpu import failures
from gradmend.compiler.backends.cpu.routines import routine_for
from gradmend.compiler.backends.cpu.workspace import view
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.graph import Op
from gradmend.compiler.ir.ops import fourier
from gradmend.compiler.ir.ops.calls import Pullback
from gradmend.compiler.ir.types import INT, DType

_TOKEN = (INT, 0)
_tokens = itertools.count(1)


class Residual:
    """What the backward pass needs of one call."""

    def __init__(self, pullback: Pullback, results: Sequence[np.ndarray]) -> None:
        self.pullback = pullback
        # The cotangents of the results that are not floats.
        self.zeros = [None if each.dtype.kind == "f" else np.zeros_like(each) for each in results]


# A pullback can be called from any thread, for as long as the run that made it keeps it.
_residuals: WeakValueDictionary[int, Residual] = WeakValueDictionary()
_keeper: ContextVar[list[Residual] | None] = ContextVar("gradmend_residuals", default=None)


@contextmanager
def kept_residuals() -> Iterator[list[Residual]]:
    """Around a forward pass. Its backward pass can run while the list lives."""
    kept: list[Residual] = []
    reset = _keeper.set(kept)
    try:
        yield kept
    finally:
        _keeper.reset(reset)


def _arrays(words: Any, types: Sequence[tuple[DType, int]]) -> list[np.ndarray]:
    """`words` holds each array's address and then its sizes. One with no axes is given one."""
    arrays, place = [], 0
    for dtype, rank in types:
        arrays.append(view(words[place], words[place + 1 : place + 1 + rank], dtype))
        place += 1 + (rank or 1)
    return arrays


class _Callout:
    def __init__(self, op: Op) -> None:
        routine = routine_for(op)
        assert routine is not None
        self.routine, self.count = routine, len(op.operands)
        self.has_token = routine.is_ordered or routine.is_differentiable
        operands, results = ([(x.dtype, len(x.shape)) for x in each] for each in (op.operands, op.results))
        token = [_TOKEN] * self.has_token
        self.forward_types = [*token, *operands, *token, *results]
        self.backward_types = [_TOKEN, *(each for each in (*results, *operands) if each[0].kind == "f")]
        self.floats = [place for place, value in enumerate(op.operands) if value.kind == "float"]

    def forward(self, words: Any, kept: list[Residual] | None) -> None:
        arrays = _arrays(words, self.forward_types)[self.has_token :]
        operands, rooms = arrays[: self.count], arrays[self.count + self.has_token :]
        results, pullback = self.routine([each.copy() for each in operands] if self.has_token else operands)
        for room, result in zip(rooms, results, strict=True):
            if result.shape != room.shape:
                raise Unsupported(f"the shape that `{self.routine.name}` returns depends on the data")
            room[...] = result
        if self.has_token:
            arrays[self.count][()] = token = next(_tokens)
            if self.routine.is_differentiable and (kept := _keeper.get() if kept is None else kept) is not None:
                kept.append(_residuals.setdefault(token, Residual(pullback, rooms)))

    def backward(self, words: Any) -> None:
        token, *arrays = _arrays(words, self.backward_types)
        residual, remaining = _residuals[int(token)], iter(arrays)
        gradients = residual.pullback([next(remaining).copy() if zero is None else zero for zero in residual.zeros])
        for room, place in zip(remaining, self.floats, strict=True):
            room[...] = 0 if gradients[place] is None else gradients[place]


@lru_cache(maxsize=64)
def _signals(dtype: DType, rank: int, *words: int) -> list[np.ndarray]:
    """A last axis of two holds the parts of a complex number. A loop names the same arrays at every turn."""
    by_parts = {1: dtype, 2: np.result_type(dtype, np.complex64)}
    return [each.view(by_parts[each.shape[-1]])[..., 0] for each in _arrays(words, [(dtype, rank)] * 2)]


class _Fourier:
    """It is linear, so its pullback needs nothing kept. NumPy works in the arrays of the machine code."""

    def __init__(self, op: Op) -> None:
        self.dtype, self.rank = op.results[0].dtype, len(op.results[0].shape) + 1

    def _transform(self, words: Any, is_transposed: bool) -> None:
        x, out = _signals(self.dtype, self.rank, *words[: 2 * self.rank + 2])
        fourier.transform(x, out, is_transposed)

    def forward(self, words: Any, kept: list[Residual] | None) -> None:
        self._transform(words, is_transposed=False)

    def backward(self, words: Any) -> None:
        self._transform(words, is_transposed=True)


def entry_point(ops: Sequence[Op], kept: list[Residual] | None = None) -> Any:
    """What machine code calls with a callout's number and words. It must outlive the code.

    The residuals go to `kept`, or else to the list of `kept_residuals`.
    """
    callouts = [_Fourier(op) if op.name == "fft" else _Callout(op) for op in ops]

    def dispatch(number: int, words: Any) -> int:
        try:
            callouts[-1 - number].backward(words) if number < 0 else callouts[number].forward(words, kept)
        except BaseException as error:
            return failures.deferred(error)
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))(dispatch)
