"""A derivative that is asked for while another function is being traced. It becomes part of that graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from gradmend.compiler import trees
from gradmend.compiler.backends.cpu import Program
from gradmend.compiler.backends.cpu.bound import BoundProgram
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.library import asarray
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.objects import up_to_date
from gradmend.compiler.frontend.tracing.values import present
from gradmend.compiler.gradients.problem import Problem, Solution, is_numeric, numbers_in
from gradmend.compiler.ir.graph import Op, Span, Value, free_values
from gradmend.compiler.ir.sizes import Dim, Shape, at_most, product, symbol
from gradmend.compiler.ir.types import CASTS
from gradmend.compiler.routing.segments import Segment, part_of, wiring
from gradmend.compiler.transforms.forward import add_tangents
from gradmend.compiler.transforms.simplify import simplify, written_in
from gradmend.compiler.transforms.writer import Copier, Writer

# Up to this many, forward mode costs less than a call out of machine code.
_MOST_DIRECTIONS = 64


def plain(tree: Any) -> Any:
    """In the containers that `trees` knows."""

    def changed(leaf: Any) -> Any:
        leaf = present(leaf)
        return list(map(plain, leaf)) if isinstance(leaf, Listed) else leaf

    return trees.mapped(changed, up_to_date(tree))


def _listed(tree: Any) -> Any:
    if type(tree) is dict:
        return {key: _listed(item) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return (Listed if type(tree) is list else tuple)(map(_listed, tree))
    return tree


def solve(problem: Problem, args: Sequence[Any], kwargs: dict[str, Any]) -> Solution:
    b, sources = builder(), list[Value]()

    def marked(leaf: Any) -> StagedArray:
        """A value of its own, so that other uses of the same array do not count."""
        array = asarray(leaf)
        problem.require_float(leaf, array.dtype)
        value = b.read(array)
        sources.append(b.emit("straight_through", value, value))
        fresh = b.from_value(sources[-1])
        fresh.dtype, fresh.is_boxed = array.dtype, not array.shape
        return fresh

    given = problem.with_varied(args, marked)
    block, start = b.region.block, len(b.region.block)
    result = plain(b.call(problem.function, *map(_listed, given), **kwargs))
    value = problem.value_in(result)
    outputs = [b.read(asarray(leaf)) for leaf in trees.leaves(value) if is_numeric(leaf)]
    problem.check(value, outputs)

    emit = Writer(b.site)
    emit.block = block[start:]
    blocks = _nested(emit, sources, outputs, problem.order)
    block[start:] = emit.block
    b.homes.update((made, b.region) for op in emit.block if isinstance(op, Op) for made in op.results)
    return Solution(result, trees.mapped(b.from_value, blocks))


def _nested(emit: Writer, sources: Sequence[Value], outputs: Sequence[Value], order: int) -> list[list[Any]]:
    blocks = _gradient(emit, sources, outputs) or _jacobian(emit, sources, outputs)
    if order == 1:
        return blocks
    return list(trees.refilled(blocks, is_numeric, _nested(emit, sources, numbers_in(blocks), order - 1)))


def _gradient(emit: Writer, sources: Sequence[Value], outputs: Sequence[Value]) -> list[list[Value]] | None:
    """By a call to machine code that reverses `emit.block`, where one number depends on many."""
    b, block, total = builder(), emit.block, sum(product(x.shape) for x in sources)
    if (
        [(y.shape, y.kind) for y in outputs] != [((), "float")]
        or at_most(total, _MOST_DIRECTIONS)
        or not b.can_call_host
    ):
        return None
    free = list(dict.fromkeys([*sources, *free_values([*block, Op("return", tuple(outputs), (), {})])]))
    if not written_in(block).isdisjoint(free):
        return None
    constants = {x: op for x in free if (op := b.definitions.get(x)) and op.name == "const"}
    part, loads = part_of(block, free, constants)
    part.outputs = list(outputs)
    operands, arguments = wiring(part)
    own = Copier().graph(part)
    # The bounds that tracing has for a size may speak of values that the part does not have.
    for size, original in zip(own.sizes, part.sizes, strict=True):
        size.low, size.high = 0 if at_most(0, symbol(original)) else None, None
    simplify(own)
    try:
        gradient = BoundProgram.of(Program(own), arguments).repeatable().adjoint(range(len(sources)))
    except Unsupported:
        return None
    emit.block += loads
    types, one = tuple((x.shape, x.dtype) for x in sources), emit.number(1, outputs[0].dtype)
    return [list(emit.op("call", *operands, one, routine=Segment(gradient), types=types))]


def _jacobian(emit: Writer, sources: Sequence[Value], outputs: Sequence[Value]) -> list[list[Value]]:
    """By forward mode through `emit.block`, with one direction for each element of the sources."""
    *starts, total = itertools.accumulate((product(x.shape) for x in sources), initial=0)
    directions: Shape = () if total == 1 else (total,)
    opening = Writer(emit.site)
    seeds = {x: _units(opening, x, start, directions) for x, start in zip(sources, starts, strict=True)}
    tangents = iter(add_tangents(emit.block, seeds, [y for y in outputs if y.kind == "float"], directions))
    emit.block[:0] = opening.block

    def cut(y: Value) -> Callable[[Value, Dim], Value]:
        if y.kind != "float":
            return lambda x, _: emit.zeros(y.shape + x.shape, x.dtype)
        rows = emit.reshape(next(tangents), (*y.shape, total))
        return lambda x, start: emit(
            CASTS[x.dtype], emit.reshape(emit.load(rows, -1, Span(start, 1, product(x.shape))), y.shape + x.shape)
        )

    return [list(map(cut(y), sources, starts)) for y in outputs]


def _units(emit: Writer, x: Value, start: Dim, directions: Shape) -> Value:
    """The rows of the identity matrix from `start` on, one for each element of `x`."""
    size = product(x.shape)
    rows = emit("add", emit.reshape(emit("iota", size=size), (size, 1)), emit("size", dim=start))
    units = emit(CASTS[x.dtype], emit("equal", rows, emit("iota", size=product(directions))))
    return emit.reshape(units, x.shape + directions)
