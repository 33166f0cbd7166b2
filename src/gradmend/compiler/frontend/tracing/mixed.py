"""A short list of mixed numbers, such as `[score, index]`, lies in one buffer of the widest kind.

The *places* of such a list say what each position truly holds, so that an item comes out as it went in.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.library.values import cast
from gradmend.compiler.frontend.tracing.array_layouts import Number
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.layouts import Layout
from gradmend.compiler.ir.types import held_as

Places = tuple[Layout, ...]

_LONGEST = 16


def places_of(items: Sequence[Layout]) -> Places:
    """Empty, unless the items are a few numbers that differ in kind."""
    numbers = [item for item in items if isinstance(item, Number) and item.is_real_scalar]
    is_mixed = len(numbers) == len(items) <= _LONGEST and len({number.dtype.kind for number in numbers}) > 1
    return tuple(items) if is_mixed else ()


def narrowed(value: Any, place: Layout) -> Any:
    assert isinstance(place, Number)
    b, held = builder(), asarray(value)
    if held.dtype.kind == "f" and place.dtype.kind in "iu":
        exact = 2 ** (np.finfo(held.dtype).nmant + 1)
        b.require(abs(held) < exact, OverflowError, "an integer is too large to share a list with floats", assumed=True)
    return place.gather(iter([cast(held, held_as(place.dtype))]))
