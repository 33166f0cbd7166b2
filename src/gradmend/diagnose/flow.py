"""The framework-neutral picture of one step: values, the edges between them, and the cuts on those edges."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple


class Position(NamedTuple):
    """A place in the user's code. Lines count from 1; columns count UTF-8 bytes from 0, as in `ast`."""

    file: str
    line: int
    function: str = ""
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None


Stack = tuple[Position, ...]
"""The user's own frames, innermost first."""


def level_with(stack: Stack, other: Stack) -> Stack:
    """The frames from the innermost one that runs in a function which `other` also runs in."""
    functions = {(position.file, position.function) for position in other}
    return stack[next((depth for depth, at in enumerate(stack) if (at.file, at.function) in functions), 0) :]


Fact = str | float | Position
Shape = tuple[int | None, ...]


class Place(NamedTuple):
    """Where something ran. `stacks.here()` makes one."""

    stack: Stack = ()
    layer: str = ""
    """The path of the layer that was running, which is also its box in the picture."""
    maker: Stack = ()
    """Where that layer was made, if it is library code and so has no line of the user's inside it."""
    direct: bool = True
    """Whether the innermost line of the user's called that layer itself, not through a container."""

    @property
    def blame(self) -> Stack:
        """The frames to show: `model.fit(...)` says less than the line that made the guilty layer."""
        return self.stack if (self.direct and self.stack) or not self.maker else self.maker


@dataclass(frozen=True, slots=True)
class Cut:
    """Why no gradient passes an edge. Wording left empty comes from the cause's own file."""

    cause: str
    op: str
    stack: Stack
    what: str = ""
    """The subject of the headline, such as "the integer cast"."""
    label: str = ""
    """The words under the source line, such as "float32 becomes int32 here"."""
    help: str = ""
    certain: bool = True
    doubt: int = 0
    """Added to the cause's cost. Of a source's paths to the loss, the cheapest is blamed."""
    minor: bool = False
    """Left out when it only repeats an earlier cut, as a comparison or a cast of a rounded value does."""
    may_be_meant: bool = False
    """People make this cut on purpose, though not every cut of its cause."""
    fault: bool = False
    """Reported whenever it lies between a source and the loss, even if some gradient arrives."""
    facts: Mapping[str, Fact] = field(default_factory=dict, compare=False)
    """What a repair needs to know, by name. `docs/internals/diagnosis.md` lists them."""


class Role(Enum):
    """What the search needs to know about an op."""

    OTHER = auto()
    CONSTANT = auto()  # came in from the host, so it may hold a value that left the framework
    VARIABLE = auto()
    MOVE = auto()  # identity, reshape, float cast, variable read
    ADD = auto()  # add, subtract
    SCALE = auto()  # multiply, divide, negate, matmul
    REDUCE = auto()  # sum, mean
    SATURATE = auto()  # relu, clip, maximum, sigmoid, tanh, select
    SOFTMAX = auto()
    FROM_LOGITS = auto()  # applies a softmax to its first input
    SINGULAR = auto()  # sqrt, log, pow, acos: not finite somewhere
    STATIONARY = auto()  # square, abs: slope zero at a minimum


@dataclass(slots=True, eq=False)
class Edge:
    origin: "Node"
    cut: Cut | None = None
    gradient: float | None = None
    """In a measured flow: the largest magnitude passed back along this edge (NaN or inf if any is)."""


@dataclass(slots=True, eq=False)
class Node:
    """One value. Leave out edges that carry only a shape. Only the edge into an integer region is a cut."""

    op: str
    place: Place
    inputs: list[Edge] = field(default_factory=list)
    role: Role = Role.OTHER
    dtype: str = "float32"
    name: str = ""
    digest: int | None = None
    """For a constant: `host.digest` of its value."""
    noisy: bool = False
    """Whether the op's slope is zero everywhere, though the framework may pass rounding noise back through it."""
    finite: bool = True
    """In a measured flow: whether the value is finite."""
    zero: bool = False
    """In a measured flow: whether the value is all zeros."""
    steep: bool = False
    """In a measured flow: whether the op's own slope is not finite, though a NaN from further on hides that."""
    gradient: float | None = None
    """In a measured flow: the largest magnitude in the loss's gradient with respect to this value."""
    shape: Shape | None = None
    siblings: Sequence["Node"] = ()
    """All the results of its op, if there are several."""
    coarse: bool = False
    """For a constant: whether it takes only a few distinct values, as a mask or a label does."""


def leaf(node: Node) -> Node:
    """The value of which `node` is a mere copy."""
    while node.role is Role.MOVE and node.inputs:
        node = node.inputs[0].origin
    return node


@dataclass(slots=True, eq=False)
class Exit:
    """A value leaving the framework. The search works out which later constant, if any, it became."""

    node: Node
    place: Place
    time: int
    """`len(flow.nodes)` at that moment."""
    cut: Cut | None
    """None if the value was already an integer."""
    digest: int | None = None


@dataclass(slots=True)
class Flow:
    nodes: list[Node] = field(default_factory=list)
    """Every node, in the order of execution. Loops may add back edges."""
    exits: list[Exit] = field(default_factory=list)
    losses: list[Node] = field(default_factory=list)
    sources: list[Node | None] = field(default_factory=list)
    """One per source of the request; None for one that the step never touched."""
    barred: dict[int, Cut] = field(default_factory=dict)
    """Sources, by index, that can get no gradient whatever the path: `not-watched` and `integer-dtype`."""
    loss: float | None = None
    """In a measured flow: the largest magnitude in the loss."""
    begins: int = 0
    """How many of the nodes were made before this step."""
    untrained: set[Node] = field(default_factory=set)
    """The variables that nothing is known to train."""

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node


def ancestors(starts: Iterable[Node], uncut: bool = False) -> set[Node]:
    """These values and those that they were computed from; with `uncut`, only those that their gradient reaches."""
    found = set(starts)
    pending = list(found)
    while pending:
        for edge in pending.pop().inputs:
            if edge.origin not in found and not (uncut and edge.cut):
                found.add(edge.origin)
                pending.append(edge.origin)
    return found


def descendants(flow: Flow, starts: Iterable[Node | None], uncut: bool = False) -> set[Node]:
    """These values and those computed from them; with `uncut`, only those whose gradient reaches them."""
    consumers: dict[Node, list[Node]] = {}
    for node in flow.nodes:
        for edge in node.inputs:
            if not (uncut and edge.cut):
                consumers.setdefault(edge.origin, []).append(node)
    found = set(filter(None, starts))
    pending = list(found)
    while pending:
        fresh = set(consumers.get(pending.pop(), ())) - found
        found |= fresh
        pending += fresh
    return found
