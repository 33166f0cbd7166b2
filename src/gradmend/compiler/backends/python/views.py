"""NumPy's views that no slice or transpose spells. NumPy makes them itself, on the traced array's own memory."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib import stride_tricks

from gradmend.compiler.backends.python.array import Recorded, offset_in
from gradmend.compiler.backends.python.tape import may_overlap
from gradmend.compiler.errors import Unsupported

Function = Callable[..., Any]


def _strided(array: Recorded, shape: Any = None, strides: Any = None, **options: Any) -> np.ndarray:
    """The user counts bytes in the dtype that the array reports, which may be narrower than its memory."""
    memory, size = array._block.memory, array._view.itemsize
    if strides is not None:
        if any(step % array.dtype.itemsize for step in strides):
            raise ValueError(f"as_strided: the strides {tuple(strides)} do not step over whole elements")
        strides = [int(step) // array.dtype.itemsize * size for step in strides]
    view = stride_tricks.as_strided(array._view, shape, strides, **options)
    reach = [step * (length - 1) for step, length in zip(view.strides, view.shape, strict=True)]
    start = offset_in(memory, view) * size
    low, high = (start + sum(side(0, each) for each in reach) for side in (min, max))
    if view.size and (low < 0 or high >= memory.nbytes):
        raise IndexError("as_strided: the view reaches outside the array's memory")
    return view


def _by_numpy(function: Function) -> Function:
    return lambda array, *args, **kwargs: function(array._view, *args, **kwargs)


_VIEWS: dict[int, Function] = {
    id(stride_tricks.as_strided): _strided,
    **{id(each): _by_numpy(each) for each in (np.broadcast_to, np.diagonal, stride_tricks.sliding_window_view)},
}


def with_aliasing(function: Any, general: Function) -> Function:
    """`general`, except that where `function` gives a view of a differentiated array, so does the result."""
    if function is np.diag:
        of_a_matrix = with_aliasing(np.diagonal, general)
        return lambda v, k=0: (of_a_matrix if getattr(v, "ndim", None) == 2 else general)(v, k)
    if function is np.einsum:
        return lambda *args, **kwargs: _einsum(general, args, kwargs)
    if function is np.nditer:
        return lambda op, *args, **kwargs: (_Elements if _are_traced(op) else general)(op, *args, **kwargs)
    if id(function) not in _VIEWS:
        return general

    def call(*args: Any, **kwargs: Any) -> Any:
        if not args or type(args[0]) is not Recorded or not args[0].shape:
            return general(*args, **kwargs)
        return _on_same_memory(args[0], _VIEWS[id(function)](*args, **kwargs))

    return call


def _are_traced(op: Any) -> bool:
    return all(type(each) is Recorded for each in (op if isinstance(op, (list, tuple)) else [op]))


class _Elements:
    """`np.nditer`. NumPy's own walks the memory, and each view that it gives is made a traced one."""

    def __init__(self, op: Any, flags: Any = None, op_flags: Any = None, *, order: Any = "K") -> None:
        if "buffered" in (flags or ()) or "copy" in str(op_flags):
            raise Unsupported("np.nditer cannot buffer or copy differentiated arrays")
        self._arrays = list(op) if isinstance(op, (list, tuple)) else [op]
        self._walk: Any = np.nditer([array._in_memory() for array in self._arrays], flags, op_flags, order=order)

    def __getattr__(self, name: str) -> Any:
        if name not in ("finished", "multi_index", "index", "iternext", "itersize", "reset", "close"):
            raise Unsupported(f"np.nditer's `.{name}` is not supported on differentiated arrays")
        return getattr(self._walk, name)

    def __getitem__(self, place: int) -> Recorded:
        element = self._arrays[place]._viewed(self._walk[place])
        element._is_ndarray = True
        return element

    def __setitem__(self, place: int, value: Any) -> None:
        self[place][...] = value

    def __iter__(self) -> Iterator[Any]:
        for _ in self._walk:
            yield self[0] if len(self._arrays) == 1 else tuple(self[place] for place in range(len(self._arrays)))

    def __enter__(self) -> "_Elements":
        return self

    def __exit__(self, *_: Any) -> None:
        self._walk.close()


def _einsum(general: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) == 2 and isinstance(args[0], str) and type(args[1]) is Recorded and args[1].shape and not kwargs:
        result = np.einsum(args[0], args[1]._view)
        if np.may_share_memory(result, args[1]._view):
            return _on_same_memory(args[1], result)
    return general(*args, **kwargs)


def _on_same_memory(array: Recorded, view: np.ndarray) -> Recorded:
    array._block.overlaps = array._block.overlaps or may_overlap(view)
    return array._viewed(view)
