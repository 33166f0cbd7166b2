"""A contraction as one matrix product, with as few copies as the operands' layouts allow."""

from collections.abc import Sequence
from functools import reduce
from operator import mul

import numpy as np

from gradmend.compiler.backends.framework import pointwise
from gradmend.compiler.backends.framework.ops import Ops, Size, Tensor


def size_of(sizes: Sequence[Size]) -> Size:
    known = reduce(mul, (size for size in sizes if isinstance(size, int)), 1)
    return reduce(mul, (size for size in sizes if not isinstance(size, int)), known)


def permuted(ops: Ops, x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else ops.transpose(x, order)


def contract(ops: Ops, spec: str, operands: Sequence[Tensor], shapes: Sequence[Sequence[Size]]) -> Tensor:
    """The result's letters are those of both operands, then the first one's own, then the second one's."""
    left, right, wanted = spec.replace("->", ",").split(",")
    sizes = dict(zip(left + right, (*shapes[0], *shapes[1]), strict=True))
    batch = "".join(letter for letter in wanted if letter in left and letter in right)
    inner = "".join(letter for letter in max(left, right, key=len) if letter not in wanted)
    matrices, flags = [], []
    for x, word in zip(operands, (left, right), strict=True):
        own = "".join(letter for letter in wanted if letter in word and letter not in batch)
        inner_first = word.index(inner[0]) < word.index(own[0]) if own else word is right
        groups = [batch] * bool(batch) + ([inner, own] if inner_first else [own, inner])
        x = permuted(ops, x, [word.index(letter) for letter in "".join(groups)])
        if any(len(group) != 1 for group in groups):
            x = ops.reshape(x, [size_of([sizes[letter] for letter in group]) for group in groups])
        matrices.append(x)
        flags.append(inner_first)
    result = ops.matmul(matrices[0], matrices[1], flags[0], not flags[1])
    is_in_shape = len(batch) <= 1 and len(left) == len(right) == len(batch) + len(inner) + 1
    return result if is_in_shape else ops.reshape(result, [sizes[letter] for letter in wanted])


def contract_carefully(ops: Ops, spec: str, pair: Sequence[Tensor], shapes: Sequence[Sequence[Size]]) -> Tensor:
    """As `contract`, but an infinity or a NaN reaches no gradient through results that are not used."""
    zero, one, nan = (pointwise.number_like(ops, pair[0], number) for number in (0, 1, np.nan))

    def around(*pair: Tensor) -> Tensor:
        # The gradient goes through a product of the finite elements alone, and is NaN where it meets any other.
        value = contract(ops, spec, [*map(ops.stop_gradient, pair)], shapes)
        finite = contract(
            ops, spec, [ops.elementwise("where", pointwise.is_finite(ops, x), x, zero) for x in pair], shapes
        )
        scale = ops.elementwise("where", pointwise.is_finite(ops, value), one, nan)
        carrier = pointwise.apply(ops, "multiply", "float", finite, scale)
        return pointwise.apply(ops, "straight_through", "float", value, carrier)

    totals = [ops.reduce(ops.stop_gradient(x), "sum", range(len(shape))) for x, shape in zip(pair, shapes, strict=True)]
    is_plain = pointwise.is_finite(ops, ops.elementwise("add", *totals))
    return ops.shortcut(is_plain, lambda *pair: contract(ops, spec, pair, shapes), around, *pair)
