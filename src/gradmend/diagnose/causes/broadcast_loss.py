"""A prediction and its target broadcast to a square."""

from collections.abc import Iterator

from gradmend.diagnose.causes._cause import Cause
from gradmend.diagnose.flow import Cut, Flow, Node, Role, Shape, ancestors, descendants, leaf
from gradmend.diagnose.roles import usual_name

_COMPARING = ("sub", "distance", "mul")
_ELEMENTWISE = ("add", "mul", "div", "neg", "pow", "sqrt", "sub", "where", "select", "selectn", "minimum", "maximum")


def _find(flow: Flow) -> Iterator[Cut]:
    squares = {node: pair for node in flow.nodes[flow.begins :] if (pair := _column_and_row(node))}
    if not squares:
        return
    live, useful = descendants(flow, flow.sources, uncut=True), ancestors(flow.losses, uncut=True)
    if any(_is_pairwise(node, *pair) for node, pair in squares.items()) or any(map(_meets_its_transpose, useful)):
        return
    seen: set[Node] = set()
    for node, (column, row) in squares.items():
        if node in live and node in useful and node not in seen and _is_only_averaged(flow, node, squares):
            seen |= descendants(flow, [node])
            what = f"shapes {_text(column.shape)} and {_text(row.shape)} broadcast to {_text(node.shape)}"
            is_first = node.inputs[0].origin in descendants(flow, [column]) and node.op != "rsub"
            facts = {"column": "left" if is_first else "right", "trained": "column" if column in live else "row"}
            yield Cut("broadcast-loss", node.op, node.place.blame, what, facts=facts)


def _text(shape: Shape | None) -> str:
    return str(shape).replace("None", "n")


def _column_and_row(node: Node) -> tuple[Node, Node] | None:
    """Two operands with as many elements as each other, one of which has an extra axis of length one."""
    if usual_name(node.op) not in _COMPARING:
        return None
    operands = [_as_given(edge.origin, node) for edge in node.inputs if edge.origin.shape]
    if len(operands) != 2:
        return None
    row, column = sorted(operands, key=lambda operand: len(operand.shape or ()))
    long, short = column.shape or (), row.shape or ()
    if len(long) != len(short) + 1 or not short or long[1] != 1 or short[0] == 1:
        return None
    is_alike = all(a == b or None in (a, b) for a, b in zip((long[0], *long[2:]), short, strict=True))
    is_spread = usual_name(node.op) == "distance" or (
        len(node.shape or ()) == len(long) and (node.shape or long)[1] != 1
    )
    return (column, row) if is_alike and is_spread else None


def _as_given(operand: Node, consumer: Node) -> Node:
    """JAX spells a broadcast out in ops of its own."""
    while operand.role is Role.MOVE and operand.inputs and operand.place.stack == consumer.place.stack:
        if not operand.inputs[0].origin.shape or not consumer.place.stack or usual_name(consumer.op) == "distance":
            break
        operand = operand.inputs[0].origin
    return operand


def _is_pairwise(node: Node, column: Node, row: Node) -> bool:
    """Whether a value is compared with itself, or is given its extra axis in the very expression that compares it."""
    if leaf(column) is leaf(row):
        return True
    if column.role is not Role.MOVE and usual_name(column.op) != "stridedslice":
        return False
    origin = column.inputs[0].origin if column.inputs else column
    is_added = len(origin.shape or ()) < len(column.shape or ())
    lines = [[position[:2] for position in each.place.stack] for each in (node, column)]
    return is_added and lines[0] == lines[1] and usual_name(node.op) != "distance"


def _meets_its_transpose(node: Node) -> bool:
    operands = [edge.origin for edge in node.inputs]
    if usual_name(node.op) != "sub" or len(operands) != 2 or leaf(operands[0]) is not leaf(operands[1]):
        return False
    return node.shape != leaf(operands[0]).shape


def _is_only_averaged(flow: Flow, square: Node, squares: dict[Node, tuple[Node, Node]]) -> bool:
    """A pairwise loss picks, masks or weighs the pairs. An accident treats them all alike."""
    spread = {square}
    others = descendants(flow, squares)
    for node in flow.nodes:
        if not any(edge.origin in spread and edge.cut is None for edge in node.inputs) or node.role is Role.REDUCE:
            continue
        is_alike = node.role in (Role.STATIONARY, Role.MOVE) or usual_name(node.op) in _ELEMENTWISE
        is_weighed = any(edge.origin not in others and _is_full(edge.origin, square) for edge in node.inputs)
        if not is_alike or is_weighed:
            return False
        spread.add(node)
    return True


def _is_full(node: Node, square: Node) -> bool:
    return leaf(node).shape == square.shape


CAUSE = Cause(
    name="broadcast-loss",
    summary="a prediction and its target broadcast to a square",
    what="a column and a row",
    label="every row meets every other row here",
    help="give both the same shape, with squeeze(-1) on the column or [:, None] on the row",
    explanation="""\
A model with one output gives the shape `(n, 1)`, and targets often have the shape `(n,)`. Their difference has the
shape `(n, n)`: each prediction is compared with every target, and the best that the model can do is to predict their
mean. The loss falls a little and then stalls. Pairwise losses make such a square on purpose, and are not reported.""",
    errors=(
        "UserWarning: Using a target size (torch.Size([32])) that is different to the input size (torch.Size([32, 1]))",
    ),
    broken="""\
import torch

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(30):
    optimizer.zero_grad()
    (net(x) - y).square().mean().backward()
    optimizer.step()
""",
    mended="""\
import torch

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(30):
    optimizer.zero_grad()
    (net(x).squeeze(-1) - y).square().mean().backward()
    optimizer.step()
""",
    headline="{what} on the way to the loss",
    in_flow=_find,
)
