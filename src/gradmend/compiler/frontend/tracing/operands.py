"""The arguments of a call that is made when the op runs: traced leaves become operands, and the rest is kept."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradmend.compiler import trees
from gradmend.compiler.errors import NeedsValue
from gradmend.compiler.frontend.library import Complex, asarray
from gradmend.compiler.frontend.origins import offers
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.objects import real, up_to_date
from gradmend.compiler.frontend.tracing.values import present, settled
from gradmend.compiler.ir.sizes import Sym


@dataclass(frozen=True)
class Hole:
    dtype: np.dtype[Any]
    weak: bool
    is_list: bool = False

    def filled(self, values: Iterator[Any]) -> Any:
        """From NumPy arrays, or the recorded route's."""
        value = next(values)
        value = (value + 1j * next(values) if self.dtype.kind == "c" else value).astype(self.dtype)
        return value.tolist() if self.weak or self.is_list else value if value.shape else value[()]


def _parted(value: Any, operands: list[Any]) -> Any:
    value = settled(present(value))
    is_list = isinstance(value, Listed) and value.is_staged
    if is_list or (isinstance(value, (Surface, Sym)) and asarray(value)._known() is None):
        array = asarray(value)
        operands += array.parts if isinstance(array, Complex) else [array]
        return Hole(array.dtype, array.weak, is_list)
    if isinstance(value, (list, tuple)):
        items = [_parted(item, operands) for item in value]
        return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
    if type(value) is dict:
        return {key: _parted(item, operands) for key, item in up_to_date(value).items()}
    if offers(value, "_is_lazy"):
        raise NeedsValue("an iterator or a local function is given to code that cannot be followed")
    value = real(value)
    return value.copy() if isinstance(value, np.ndarray) else value


def parted(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The operands, and what makes the tree of their values. That holds on to nothing traced."""
    operands: list[Any] = []
    template = _parted(tree, operands)

    def filled(values: Sequence[Any]) -> Any:
        remaining = iter(values)
        return trees.mapped(lambda leaf: leaf.filled(remaining) if isinstance(leaf, Hole) else leaf, template)

    return operands, filled if operands else lambda values: template
