"""The gradient shrinks by many orders of magnitude through the layers."""

import math
from collections import defaultdict
from itertools import accumulate, pairwise

from gradmend.diagnose.causes._cause import Cause
from gradmend.diagnose.flow import Cut, Flow, Node, Role, Stack, ancestors, leaf
from gradmend.diagnose.history import Blame, History, Watcher
from gradmend.diagnose.recorder import Request

_FAINT = 1e-5  # of the largest gradient, or of the loss
_WEAK = 0.03
_STILL = 1e-3  # of the weights' size, and of how far the others move
_PATIENCE = 100
_SATURATING = (Role.SATURATE, Role.SOFTMAX)


class _Fading(Watcher):
    """Finds the line at the first step, and holds it back until the faint weights are seen to stay where they are."""

    def __init__(self) -> None:
        self._suspect: Blame | None = None

    def see(self, history: History, request: Request) -> Blame | None:
        faint = _matrices_below(history, request, _FAINT) if len(history.points) <= 2 or self._suspect else []
        if len(history.points) <= 2 and faint and self._suspect is None and (flow := request.measure()):
            node = min(filter(None, (flow.sources[index] for index in faint)), key=_gradient, default=None)
            strong = {flow.sources[index] for index in _matrices_below(history, request, math.inf)}
            strong -= {flow.sources[index] for index in _matrices_below(history, request, _WEAK)}
            if node is not None and (cut := _where_it_fades(flow, node, strong)) is not None:
                self._suspect = Blame(cut, [request.sources[index].name for index in faint])
        elif self._suspect and not faint:
            self._suspect = None
        return self.conclude(history) if history.steps >= _PATIENCE else None

    def conclude(self, history: History) -> Blame | None:
        if self._suspect is None:
            return None
        furthest = max((motion.distance for motion in history.fed if motion.first.any()), default=0.0)
        limit = _STILL * (min(furthest, 1.0) if len(self._suspect.names) < _matrices(history) else 0.01)
        names = [name for name in self._suspect.names if history.motions[name].distance <= limit]
        return Blame(self._suspect.cut, names) if names else None


def _matrices(history: History) -> int:
    return sum(len(motion.shape) > 1 for motion in history.fed)


def _matrices_below(history: History, request: Request, share: float) -> list[int]:
    """Biases are left out: before a normalisation or a softmax, theirs is only rounding noise."""
    scale = max([abs(request.loss or 0.0) / 100, *(norm or 0.0 for norm in request.norms)])
    pairs = enumerate(zip(request.sources, request.norms, strict=True))
    faint = ((index, source) for index, (source, norm) in pairs if source.key and norm and norm < share * scale)
    motions = history.motions if math.isfinite(scale) else {}
    return [index for index, source in faint if source.name in motions and len(motions[source.name].shape) > 1]


def _gradient(node: Node) -> float:
    return node.gradient or 0.0


def _has_bypass(flow: Flow, node: Node, strong: set[Node | None]) -> bool:
    """Whether anything before `node` has another way to the loss, or a sound gradient."""
    before = ancestors([node], uncut=True)
    if not before.isdisjoint(strong):
        return True
    computed = {each for each in before - {node} if leaf(each).inputs and each.shape}
    after = ancestors(flow.losses, uncut=True) - before
    return any(edge.origin in computed and edge.cut is None for each in after for edge in each.inputs)


def _where_it_fades(flow: Flow, source: Node, strong: set[Node | None]) -> Cut | None:
    """Follows the strongest gradient from `source` to the loss, and adds up the decades lost at each line."""
    onward: dict[Node, Node] = {}
    for node in flow.nodes:
        for edge in node.inputs if node.gradient else ():
            if edge.cut is None and _gradient(node) > _gradient(onward.get(edge.origin, Node("", node.place))):
                onward[edge.origin] = node
    path = [source]
    while path[-1] in onward:
        path.append(onward.pop(path[-1]))
    path = [node for node in path if leaf(node) is not source and math.isfinite(_gradient(node))]
    lost = {after: math.log10(_gradient(after) / _gradient(before)) for before, after in pairwise(path)}
    total = sum(lost.values())
    if total < -math.log10(_FAINT):
        return None
    worst = max(lost, key=lost.__getitem__)
    if lost[worst] > total / 2 and worst.role not in _SATURATING:
        return None  # one small factor, such as a layer scale or the weight of a term, is a choice
    halfway = next(node for node, sofar in zip(lost, accumulate(lost.values()), strict=True) if sofar > total / 2)
    if _has_bypass(flow, halfway, strong):
        return None  # a side branch, such as the queries of attention, may well start faint
    by_line: defaultdict[Stack, float] = defaultdict(float)
    guilty = [node for node in lost if node.role in _SATURATING and lost[node] > 0]
    guilty = guilty if sum(map(lost.__getitem__, guilty)) > total / 3 else list(lost)
    for node in guilty:
        by_line[node.place.blame[:1]] += lost[node]
    node = max(guilty, key=lambda node: (by_line[node.place.blame[:1]], lost[node]))
    advice = ""
    if lost[worst] > total / 2:
        advice = "scale the inputs or the first weights down, so that it is not saturated"
    elif node.role not in _SATURATING:
        advice = "start the weights larger, with the He or Glorot scale, or add skip connections or normalisation"
    what, label = f"the gradient shrinks by a factor of 1e{total:.0f}", f"most of it is lost in {node.op}"
    return Cut("vanishing", node.op, node.place.blame, what, label, advice, facts={"decades": total})


CAUSE = Cause(
    name="vanishing",
    summary="the gradient shrinks by many orders of magnitude through the layers",
    what="the gradient shrinks",
    label="most of it is lost here",
    help="use ReLU or GELU with a matching initialisation, and add skip connections or normalisation",
    explanation="""\
Each layer multiplies the gradient by its slope, and a sigmoid's is at most 1/4. After a dozen of them, or after one
that is deep in saturation, the first layers get too little to move. This is reported only if they do stay still: an
optimizer such as Adam can make up for a small gradient.""",
    errors=(),
    broken="""\
import torch

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
layers = [layer for _ in range(12) for layer in (torch.nn.Linear(4, 4), torch.nn.Sigmoid())]
net = torch.nn.Sequential(*layers, torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for step in range(30):
    optimizer.zero_grad()
    (net(x) - y).square().mean().backward()
    optimizer.step()
""",
    mended="""\
import torch

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(12))
optimizer = torch.optim.SGD(layers.parameters(), lr=0.001)
for step in range(30):
    hidden = x
    for layer in layers:
        hidden = hidden + layer(hidden).tanh()
    optimizer.zero_grad()
    (hidden[:, :1] - y).square().mean().backward()
    optimizer.step()
""",
    headline="{what} on its way to {whom}",
    watcher=_Fading,
)
