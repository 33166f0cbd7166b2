"""Values, ops and regions.

Every op gives fresh, immutable values, except `alloc`, which gives a *buffer*. A buffer is read only
by `load` and `gather`, and changed only by `store` and `scatter`. Nothing leaves a loop or a branch
except through a buffer made before it, so a Python variable that a loop carries is a 0-d buffer.

Every index that is reached is in range and not negative: capture puts a `require` in front wherever
it cannot prove that. So a route that also runs branches not taken must clamp their indices.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from gradmend.compiler.errors import Site
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, values_in
from gradmend.compiler.ir.sizes import Value as Value


class Span(NamedTuple):
    """`size` elements of an axis, `step` apart. The step is a non-zero constant."""

    start: Dim
    step: int
    size: Dim


# One entry for each axis of the array: a position drops the axis, a span keeps it.
Index: TypeAlias = "tuple[Dim | Span, ...]"


def whole(shape: Shape) -> Index:
    return tuple(Span(0, 1, dim) for dim in shape)


@dataclass(eq=False)
class Op:
    """One use of a primitive. `ops/structural.py` gives each one's operands and parameters."""

    name: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    params: dict[str, Any]
    site: Site | None = None

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only


@dataclass(eq=False)
class Loop:
    """Runs `body` for `index` = 0, 1, ... `count` - 1. The count is never negative.

    `running` is a 0-d bool buffer that is tested before each iteration: it makes `break` and `while`.
    A `while` has no count.
    """

    index: Value
    count: Dim | None
    body: Block
    running: Value | None = None
    site: Site | None = None
    # Reverse mode saves only what each iteration starts from, and runs it again.
    is_checkpointed: bool = False


@dataclass(eq=False)
class Branch:
    condition: Value
    then: Block
    otherwise: Block
    site: Site | None = None


Node: TypeAlias = "Op | Loop | Branch"
Block: TypeAlias = "list[Node]"


@dataclass(eq=False)
class Graph:
    """A captured function.

    `sizes` are the integer scalars that the inputs' shapes are written in. A route is given them as
    arguments, apart from the inputs. `constant` holds the inputs that need no gradient. No output is a buffer.
    """

    sizes: list[Value] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    body: Block = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    constant: set[Value] = field(default_factory=set)
    # Set by `text.seal`, once the graph will not change again.
    text: str | None = field(default=None, init=False)


def blocks_of(node: Node) -> tuple[Block, ...]:
    if isinstance(node, Op):
        return ()
    return (node.body,) if isinstance(node, Loop) else (node.then, node.otherwise)


def walk(block: Block) -> Iterator[Node]:
    """Every node of `block`, at any depth, in program order."""
    for node in block:
        yield node
        for inner in blocks_of(node):
            yield from walk(inner)


def ops_in(block: Block) -> Iterator[Op]:
    return (node for node in walk(block) if isinstance(node, Op))


def dims_in(parameter: Any) -> Iterator[Sym]:
    if isinstance(parameter, Sym):
        yield parameter
    elif isinstance(parameter, tuple):
        for part in parameter:
            yield from dims_in(part)


def reads(node: Node) -> Iterator[Value]:
    """The values that `node` itself needs, those inside sizes and indices too, but not its blocks'."""
    if isinstance(node, Branch):
        yield node.condition
        return
    if isinstance(node, Loop):
        yield from () if node.running is None else (node.running,)
        yield from () if node.count is None else values_in(node.count)
        return
    yield from node.operands
    for dim in dims_in((*node.params.values(), *(result.shape for result in node.results))):
        yield from (value for value in values_in(dim) if value not in node.results)


def written_by(op: Op) -> Value | None:
    return op.operands[0] if op.name in ("store", "scatter") else None


def free_values(block: Block) -> list[Value]:
    """The values that `block` uses and does not define, in order of first use."""
    defined: set[Value] = set()
    used: dict[Value, None] = {}
    for node in walk(block):
        used.update(dict.fromkeys(reads(node)))
        defined.update(node.results if isinstance(node, Op) else (node.index,) if isinstance(node, Loop) else ())
    return [value for value in used if value not in defined]
