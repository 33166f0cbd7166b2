"""Where PyTorch's tensors differ from NumPy's arrays."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gradmend.compiler.frontend.dialect import Dialect, Difference, Indexing
from gradmend.compiler.frontend.dtypes import name_of
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.axes import as_int, rank_of
from gradmend.compiler.frontend.library.indexing import parsed
from gradmend.compiler.frontend.library.values import Traced, as_dtype, as_view, cast
from gradmend.compiler.frontend.surface import Surface, mapped_arrays
from gradmend.compiler.ir.sizes import Sym
from gradmend.compiler.ir.types import DType
from gradmend.frameworks.torch.methods import SHARED, in_place, keeps

_OWN_KEYWORDS = frozenset(
    {"dim", "keepdim", "unbiased", "correction", "descending", "start_dim", "end_dim", "dim0", "dim1", "as_tuple"}
)
_NUMPY_KEYWORDS = frozenset({"ddof", "where", "initial", "order", "kind", "axis1", "axis2"})
_VIEWS = {"adjoint", "as_strided", "dsplit", "hsplit", "split_with_sizes", "tensor_split", "unfold", "vsplit"}
_CHANGE_THE_LAYOUT = {"as_strided_", "resize_", "resize_as_", "squeeze_", "swapaxes_", "swapdims_", "t_"} | {
    *("transpose_", "unsqueeze_")
}


def _either_takes(x: Traced, *args: Any, **kwargs: Any) -> bool:
    return len(args) < 2 and kwargs.keys() <= {"axis", "keepdims"}


def _has_axis(x: Traced, *args: Any, **kwargs: Any) -> bool:
    axis = args[0] if args else kwargs.get("axis")
    return _either_takes(x, *args, **kwargs) and axis is not None and not isinstance(axis, tuple) and not rank_of(axis)


def _either_repeats(x: Traced, *counts: Any, **kwargs: Any) -> bool:
    if kwargs or len(counts) not in (1, 2):
        return False
    if len(counts) == 2:
        return x.ndim == 2 and not rank_of(counts[0]) and as_int(counts[1]) < 2
    return x.ndim == 1 if not rank_of(counts[0]) else len(counts[0]) >= x.ndim and len(counts[0]) in (1, x.size)


def _picked_axis(items: list[Any], counts_positions: bool) -> int:
    """Where the axes that the arrays of an index pick stand in the result."""
    kept = [item for item in items if counts_positions or not isinstance(item, (int, Sym))]
    places = [place for place, item in enumerate(kept) if item is not None and not isinstance(item, slice)]
    return places[0] if places[-1] - places[0] == len(places) - 1 else 0


def _is_sequence(item: Any) -> bool:
    is_array = isinstance(item, Surface) and (bool(item.shape) or item.dialect is not None)
    return is_array or item is None or isinstance(item, (list, tuple, slice, np.ndarray, type(Ellipsis)))


class Torch(Dialect):
    framework = "torch"
    is_immutable = False
    methods: ClassVar[Mapping[str, Callable[..., Any]]] = SHARED
    differences: ClassVar[Mapping[str, Difference]] = {
        **dict.fromkeys(("std", "var"), Difference("divides by n in NumPy and by n - 1 in PyTorch", _either_takes)),
        **dict.fromkeys(("max", "min"), Difference("along an axis also gives the indices in PyTorch", _has_axis)),
        "sort": Difference("works in place only in NumPy", _either_takes),
        "put": Difference("works in place only in NumPy"),
        "nonzero": Difference("gives a tuple in NumPy and a matrix in PyTorch", _either_takes),
        "repeat": Difference("repeats each element in NumPy and the whole in PyTorch", _either_repeats),
        "size": Difference("is a count in NumPy and a method in PyTorch"),
        "transpose": Difference("(0, 1) swaps the axes only in PyTorch", lambda x, *axes, **_: keeps(x, axes)),
    }
    views = frozenset({"flatten"})
    own_keywords, numpy_keywords = _OWN_KEYWORDS, _NUMPY_KEYWORDS

    def tensor_class(self) -> type:
        kind: type = sys.modules["torch"].Tensor
        return kind

    def specimen(self) -> Any:
        return sys.modules["torch"].empty(0)

    def own_dtype(self, dtype: DType) -> Any:
        return getattr(sys.modules["torch"], name_of(dtype))

    def default_float(self, in_operator: bool = False) -> DType:
        return as_dtype(sys.modules["torch"].get_default_dtype())

    def yields(self, value: Traced, other: Traced) -> bool:
        return not value.shape and (bool(other.shape) or super().yields(value, other))

    def indexing(self, array: Traced, key: Any) -> Indexing:
        """Positions are applied before the arrays are, and a list of sequences is a tuple."""
        if isinstance(key, list) and not getattr(key, "is_staged", False) and any(map(_is_sequence, key)):
            meaning = "a list of sequences as an index is one array in NumPy and a tuple in PyTorch"
            return self.indexing(array, tuple(key))._replace(difference=meaning)
        items, has_arrays = parsed(key, array.ndim)
        if not has_arrays:
            return Indexing(array, tuple(items))
        if any(isinstance(item, Surface) and item.dtype == np.uint8 for item in items):
            masks = (cast(item, bool) if getattr(item, "dtype", None) == np.uint8 else item for item in items)
            return Indexing(array, tuple(masks), "an index of uint8 holds positions in NumPy and is a mask in PyTorch")
        if _picked_axis(items, counts_positions=True) == _picked_axis(items, counts_positions=False):
            return Indexing(array, tuple(items))
        widths = [
            item.ndim if isinstance(item, Surface) and item.kind == "bool" else item is not None for item in items
        ]
        positions = (item if isinstance(item, (int, Sym)) else slice(None) for item in items)
        view = array[tuple(item for item, width in zip(positions, widths, strict=True) for _ in range(width))]
        rest = tuple(item for item in items if not isinstance(item, (int, Sym)))
        return Indexing(view, rest, "an integer and an array in one index give NumPy and PyTorch different axes")

    def untranslated(self, name: str) -> Callable[..., Any] | None:
        if name in _CHANGE_THE_LAYOUT or not callable(function := getattr(self.tensor_class(), name, None)):
            return None
        if name.endswith("_"):
            return (plain := self.untranslated(name[:-1])) and in_place(plain)
        run = partial(engine().call, function)
        if name in _VIEWS:
            return lambda x, *args, **kwargs: mapped_arrays(partial(as_view, base=x), run(x, *args, **kwargs))
        return run
