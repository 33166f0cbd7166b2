"""Tells rounding noise from a gradient, behind an op whose slope is zero on paper alone."""

from collections.abc import Sequence

from gradmend.diagnose.flow import Flow, Node

# Noise varies from batch to batch, but a real gradient is millions of times its size.
_MARGIN = 1000.0


def floors(flow: Flow, norms: Sequence[float | None]) -> dict[int, float]:
    """For each source, by index, that gets nothing but noise in this step: the norm below which it still does."""
    if not any(node.noisy for node in flow.nodes):
        return {}
    drowned = _reached(flow, through_noise=True) - _reached(flow, through_noise=False)
    pairs = enumerate(zip(flow.sources, norms, strict=True))
    return {index: _MARGIN * norm for index, (source, norm) in pairs if source in drowned and norm}


def _reached(flow: Flow, through_noise: bool) -> set[Node]:
    pending, seen = list(flow.losses), set(flow.losses)
    while pending:
        node = pending.pop()
        if through_noise or not node.noisy:
            fresh = {edge.origin for edge in node.inputs if edge.cut is None} - seen
            seen |= fresh
            pending += fresh
    return seen
