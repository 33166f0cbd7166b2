"""Arrays seen by the axes that they run along, whatever transpositions and broadcasts spell that."""

from collections.abc import Sequence
from typing import NamedTuple

from gradmend.compiler.backends.framework.builder import DialectBuilder
from gradmend.compiler.ir.graph import Value


class Factor(NamedTuple):
    """An array, and for each of its axes the axis of the whole product that it runs along, or None for size 1."""

    value: Value
    axes: tuple[int | None, ...]

    @property
    def spans(self) -> frozenset[int]:
        return frozenset(axis for axis in self.axes if axis is not None)


def factor(value: Value, axes: Sequence[int | None]) -> Factor:
    """`value` as an operand that is broadcast to something with these axes."""
    trailing = axes[len(axes) - len(value.shape) :]
    return Factor(value, tuple(None if dim == 1 else axis for dim, axis in zip(value.shape, trailing, strict=True)))


def underlying(builder: DialectBuilder, x: Factor) -> Factor:
    """`x` before any transposition, broadcast or added axis of size 1."""
    x = Factor(builder.gathered(x.value), x.axes)
    while op := builder.made.get(x.value):
        inner = op.operands[0] if op.operands else x.value
        if op.name == "broadcast":
            x = factor(inner, x.axes)
        elif op.name == "transpose":
            x = Factor(inner, tuple(x.axes[op.params["axes"].index(axis)] for axis in range(len(x.axes))))
        elif op.name == "reshape" and [d for d in inner.shape if d != 1] == [d for d in x.value.shape if d != 1]:
            long = (axis for axis in x.axes if axis is not None)
            x = Factor(inner, tuple(None if dim == 1 else next(long) for dim in inner.shape))
        else:
            break
    return x


def arranged(builder: DialectBuilder, x: Factor, axes: Sequence[int]) -> Value:
    """`x` with the given axes, in that order, of size 1 where it does not run along one."""
    own = [axis for axis in x.axes if axis is not None]
    dims = dict(zip(x.axes, x.value.shape, strict=True))
    value = builder.reshape(x.value, tuple(dims[axis] for axis in own))
    value = builder.transpose(value, [own.index(axis) for axis in axes if axis in own])
    return builder.reshape(value, tuple(dims.get(axis, 1) for axis in axes))
