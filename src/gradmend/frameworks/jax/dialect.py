"""Where JAX's arrays differ from NumPy's."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gradmend.compiler.frontend.dialect import Dialect, Difference, Indexing
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library.arithmetic import clip
from gradmend.compiler.frontend.library.indexing import parsed, width_of
from gradmend.compiler.frontend.library.translating import of_numpy
from gradmend.compiler.frontend.library.values import Traced, cast, copy, typed
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.sizes import Dim, Sym, at_most, maximum, minimum
from gradmend.compiler.ir.types import FLOAT32, FLOAT64, DType

_NARROWER = {"float64": "float32", "complex128": "complex64", "int64": "int32", "uint64": "uint32"}


def _clamped(item: Any, size: Dim) -> Any:
    if isinstance(item, Surface):
        return item if item.dtype.kind == "b" else clip(cast(item, np.int64), -size, size - 1)
    if not isinstance(item, (int, Sym)) or (at_most(-size, item) and at_most(item + 1, size)):
        return item
    return minimum(maximum(item, -size), size - 1)


class Jax(Dialect):
    framework = "jax"
    methods: ClassVar[Mapping[str, Callable[..., Any]]] = {"sort": of_numpy("sort")}
    differences: ClassVar[Mapping[str, Difference]] = {"sort": Difference("works in place only in NumPy")}

    def tensor_class(self) -> type:
        kind: type = sys.modules["jax"].Array
        return kind

    def has(self, name: str) -> bool:
        return name == "block_until_ready" or super().has(name)

    def specimen(self) -> Any:
        return sys.modules["jax"].numpy.empty(0)

    def _has_64_bits(self) -> bool:
        # A callback runs on a thread that does not see `with jax.enable_x64()`.
        return bool(sys.modules["jax"].config.jax_enable_x64) or FLOAT64 in engine().reading.dtypes

    def default_float(self, in_operator: bool = False) -> DType:
        return FLOAT64 if self._has_64_bits() else FLOAT32

    def yields(self, value: Traced, other: Traced) -> bool:
        return value.dtype.name in _NARROWER and not self._has_64_bits() and super().yields(value, other)

    def narrowed(self, result: Traced) -> Traced:
        if result.weak or result.dtype.name not in _NARROWER or self._has_64_bits():
            return result
        dtype = np.dtype(_NARROWER[result.dtype.name])
        return typed(copy(result), dtype) if dtype.kind in "iu" else cast(result, dtype)

    def indexing(self, array: Traced, key: Any) -> Indexing:
        """A position out of range reads the nearest element."""
        if not self.is_certain:
            return Indexing(array, key)
        items, axis = [], 0
        for item in parsed(key, array.ndim)[0]:
            items.append(_clamped(item, array.shape[axis]) if width_of(item) else item)
            axis += width_of(item)
        return Indexing(array, tuple(items))

    def untranslated(self, name: str) -> Callable[..., Any] | None:
        function = getattr(sys.modules["jax"].numpy, name, None) if self.has(name) else None
        return function and partial(engine().call, function)
