"""Recognises weights that go without a gradient by design."""

import re

from gradmend.diagnose.flow import Cut, Flow, ancestors, descendants
from gradmend.diagnose.recorder import Request, Source, Standing
from gradmend.diagnose.roles import usual_name

_ROUTERS = ("argmax", "argmin", "max", "min", "topk", "sort", "argsort", "multinomial")
_MOST_CHOICES = 8


def is_frozen(source: Source, cut: Cut) -> bool:
    """A backbone that is run without a gradient, and that was ready before this training began."""
    if cut.cause == "outside-tape":
        return source.standing() is not Standing.FRESH
    return cut.cause == "stop-gradient" and source.standing() is Standing.EVALUATING


def is_unrouted(request: Request, index: int, flow: Flow) -> bool:
    """An expert that no example was sent to: a numbered sibling trains, and runs after a choice that is learned."""
    family = _family(request.sources[index])
    pairs = zip(request.sources, request.norms, flow.sources, strict=True)
    siblings = {node for source, norm, node in pairs if norm and _family(source) == family}
    if not siblings:
        return False
    fed, chosen = descendants(flow, flow.sources), []
    for node in flow.nodes:
        if usual_name(node.op) in _ROUTERS and any(edge.cut and edge.origin in fed for edge in node.inputs):
            chosen.append(node)
    routed, answers = descendants(flow, chosen), descendants(flow, siblings, uncut=True)
    return any(not siblings <= ancestors([node]) for node in chosen[:_MOST_CHOICES]) and not routed.isdisjoint(answers)


def _family(source: Source) -> str:
    return re.sub(r"_?\d+", "", source.name)
