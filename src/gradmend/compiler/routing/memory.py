"""What an op remembers between calls. All of it only saves time."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from gradmend import frameworks
from gradmend.compiler.backend import Spec

_KEPT = 64
# Code for exact sizes is faster, and one op often serves a few layers. A staged graph repays a compile more surely.
_MOST_SHAPES, _MOST_STAGED_SHAPES = 4, 12
# So few rows of such a length are the channels of one signal, not a batch.
_MOST_CHANNELS, _SHORTEST_SIGNAL = 3, 4096

Shape = tuple[int | None, ...]


class Recent:
    """A small cache that forgets what was used longest ago."""

    def __init__(self) -> None:
        self._items: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
            return self._items.get(key)

    def put(self, key: Hashable, value: Any) -> None:
        with self._lock:
            self._items[key] = value
            if len(self._items) > _KEPT:
                self._items.popitem(last=False)


class Memory:
    def __init__(self) -> None:
        self.facts = Recent()
        self.repeats = Recent()
        self.fixed_sizes = Recent()
        self.failures = Recent()
        self.plans = Recent()
        self.kernels = Recent()
        self.warned: set[str] = set()
        self._shapes = Recent()

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, ()

    def symbolic_axes(
        self, context: Hashable, arrays: Sequence[Any], specs: Sequence[Spec], is_staging: bool
    ) -> list[tuple[int, ...]]:
        """The batch axis, and once there have been many shapes, any that varies. A new size there compiles nothing."""
        shapes = _without_batch(arrays, specs)
        key = (context, *map(len, shapes))
        exact, common = self._shapes.get(key) or ((), shapes)
        common = tuple(map(_agreed, shapes, common))
        if shapes not in exact and len(exact) < (_MOST_STAGED_SHAPES if is_staging else _MOST_SHAPES):
            exact = (*exact, shapes)
        self._shapes.put(key, (exact, common))
        chosen = shapes if shapes in exact else common
        return [tuple(axis for axis, size in enumerate(shape) if size is None) for shape in chosen]


def _agreed(first: Shape, second: Shape) -> Shape:
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def _without_batch(arrays: Sequence[Any], specs: Sequence[Spec]) -> tuple[Shape, ...]:
    """The batch is the first axis of the first array of data, and of any other that has the same length."""
    data = [not frameworks.is_keras_variable(array) for array in arrays]
    batch, *row = next((spec.shape for spec, is_data in zip(specs, data, strict=True) if spec.shape and is_data), (0,))
    if batch is not None and batch <= _MOST_CHANNELS and len(row) == 1 and (row[0] or 0) >= _SHORTEST_SIGNAL:
        return tuple(spec.shape for spec in specs)
    return tuple(
        (None, *spec.shape[1:]) if is_data and spec.shape[:1] == (batch,) else spec.shape
        for spec, is_data in zip(specs, data, strict=True)
    )


@dataclass
class Options:
    function: Callable[..., Any]
    output_shape: Any
    route: str | None
    precision: str | None
    memory: Memory
