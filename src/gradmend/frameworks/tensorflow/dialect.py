"""Where TensorFlow's tensors differ from NumPy's arrays. They have none of NumPy's methods."""

import sys
from typing import Any

from gradmend.compiler.frontend.dialect import Dialect, Indexing
from gradmend.compiler.frontend.dtypes import name_of
from gradmend.compiler.frontend.library.values import Traced, asarray
from gradmend.compiler.ir.types import FLOAT32, FLOAT64, DType


def _is_position(item: Any) -> bool:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return True
    return not isinstance(item, (list, tuple)) and not asarray(item).shape and asarray(item).kind == "int"


class TensorFlow(Dialect):
    framework = "tensorflow"
    python_float = FLOAT32
    converts_to_numpy = True

    def tensor_class(self) -> type:
        kind: type = sys.modules["tensorflow"].Tensor
        return kind

    def has(self, name: str) -> bool:
        return name in ("numpy", "read_value", "assign", "assign_add", "assign_sub") or super().has(name)

    def specimen(self) -> Any:
        return sys.modules["tensorflow"].constant([])

    def own_dtype(self, dtype: DType) -> Any:
        return sys.modules["tensorflow"].as_dtype(name_of(dtype))

    def default_float(self, in_operator: bool = False) -> DType:
        # The quotient of two integers is of double precision.
        return FLOAT64 if in_operator else FLOAT32

    def indexing(self, array: Traced, key: Any) -> Indexing:
        is_short_list = isinstance(key, list) and not getattr(key, "is_staged", False) and 0 < len(key) <= array.ndim
        if is_short_list and all(map(_is_position, key)):
            return Indexing(array, tuple(key), "a list as an index picks rows in NumPy and one place in TensorFlow")
        return Indexing(array, key)
