"""Finds the cuts between sources and the loss. Every walk is iterative and linear in the flow."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gradmend.diagnose import causes
from gradmend.diagnose.flow import Cut, Edge, Flow, Node, Role, descendants
from gradmend.diagnose.roles import usual_name

_MOST_TERMS = 12
_PATH_ENDS = 3


@dataclass
class Verdict:
    """One cut, and the sources, by index, that it starves."""

    cut: Cut
    sources: list[int]
    layer: str = ""
    path: list[str] = field(default_factory=list)


def cost(edge: Edge) -> int:
    return 0 if edge.cut is None else causes.named(edge.cut.cause).cost + edge.cut.doubt


class Routes:
    """The cheapest ways from every value to `targets`, where an uncut edge is free."""

    def __init__(self, targets: Iterable[Node]) -> None:
        self.distance: dict[Node, int] = {}
        self._next: dict[Node, list[tuple[Edge, Node]]] = defaultdict(list)
        # Costs are small integers, so buckets do the work of a heap.
        buckets: dict[int, deque[tuple[Node, Edge | None, Node]]] = defaultdict(deque)
        buckets[0].extend((target, None, target) for target in targets)
        while buckets:
            distance = min(buckets)
            bucket = buckets[distance]
            while bucket:
                node, edge, consumer = bucket.popleft()
                if node not in self.distance:
                    self.distance[node] = distance
                    for inward in node.inputs:
                        buckets[distance + cost(inward)].append((inward.origin, inward, node))
                if edge is not None and self.distance[node] == distance:
                    self._next[node].append((edge, consumer))
            del buckets[distance]

    def verdicts(self, sources: dict[int, Node], order: list[Node]) -> list[Verdict]:
        """Every cut on a cheapest route from any of `sources`."""
        masks, parents = self._spread(sources, order)
        found: dict[Cut, tuple[int, Node, Node]] = {}
        behind: dict[Node, set[str]] = {}  # the causes that every route to a node has already met
        for node in order:
            for edge, consumer in self._next.get(node, ()) if node in masks else ():
                met = behind.get(node, set())
                passed = met if edge.cut is None else met | {edge.cut.cause}
                behind[consumer] = behind.get(consumer, passed) & passed
                if edge.cut is not None and not _repeats(edge.cut, met, consumer):
                    mask, *first = found.get(edge.cut, (0, node, consumer))
                    found[edge.cut] = (mask | masks[node], first[0], first[1])
        return [
            Verdict(cut, list(_bits(mask)), consumer.place.layer, self._path(cut, node, consumer, parents))
            for cut, (mask, node, consumer) in found.items()
        ]

    def _spread(self, sources: dict[int, Node], order: list[Node]) -> tuple[dict[Node, int], dict[Node, Node]]:
        """For each node short of its last cut, the set of sources whose cheapest routes pass it, as bits."""
        masks: dict[Node, int] = {}
        parents: dict[Node, Node] = {}
        for index, node in sources.items():
            masks[node] = masks.get(node, 0) | 1 << index
        starts = set(masks)
        stale = set(masks)
        while stale:  # one sweep, and another for each back edge that carries news
            for node in order:
                if node not in stale:
                    continue
                stale.discard(node)
                for _, consumer in self._next.get(node, ()) if self.distance.get(node) else ():
                    if masks[node] & ~masks.get(consumer, 0):
                        masks[consumer] = masks.get(consumer, 0) | masks[node]
                        stale.add(consumer)
                        if consumer not in starts:
                            parents.setdefault(consumer, node)
            stale.intersection_update(order)
        return masks, parents

    def _path(self, cut: Cut, before: Node, after: Node, parents: dict[Node, Node]) -> list[str]:
        upstream, downstream = [before], [after]
        while upstream[-1] in parents:
            upstream.append(parents[upstream[-1]])
        seen = {after}
        while (onward := self._next.get(downstream[-1])) and onward[0][1] not in seen:
            downstream.append(onward[0][1])
            seen.add(downstream[-1])
        head = _shorten(_boxes(reversed(upstream[:-1])))
        tail = _shorten([name for name in _boxes(downstream) if name != "loss"])
        tail = tail[1:] if tail[:1] == head[-1:] else tail
        return [causes.short_name(upstream[-1].name) or upstream[-1].op, *head, f"{_name(cut)} (cut)", *tail, "loss"]


def _name(cut: Cut) -> str:
    return cut.what if cut.op == "numpy" and cut.what else cut.op


def _repeats(cut: Cut, met: set[str], consumer: Node) -> bool:
    """A library layer that casts its input, as an embedding does, is no news after any cut."""
    return cut.minor and (cut.cause in met or bool(met and consumer.place.maker))


def _bits(mask: int) -> Iterator[int]:
    while mask:
        low = mask & -mask
        yield low.bit_length() - 1
        mask ^= low


def box_of(node: Node) -> str:
    """The layer, else the user's function, in which a value was computed."""
    place = node.place
    function = place.stack[0].function if place.stack else ""
    return place.layer or ("" if function.startswith("<") else function)


def _boxes(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(name.rpartition("/")[2] for node in nodes if (name := box_of(node))))


def _shorten(names: list[str]) -> list[str]:
    return names if len(names) <= _PATH_ENDS else [names[0], "...", names[-1]]


def faults(flow: Flow) -> list[Verdict]:
    """The cuts marked `fault` that lie between a source and the loss."""
    routes = Routes(flow.losses)
    masks: dict[Node, int] = defaultdict(int)
    for index, source in enumerate(flow.sources):
        if source is not None:
            masks[source] |= 1 << index
    found: dict[Cut, Verdict] = {}
    for node in flow.nodes:
        for edge in node.inputs if node in routes.distance else ():
            mask = masks.get(edge.origin, 0)
            if mask and edge.cut is not None and edge.cut.fault and _passes(routes, node):
                verdict = found.setdefault(edge.cut, Verdict(edge.cut, [], node.place.layer))
                verdict.sources = sorted({*verdict.sources, *_bits(mask)})
            if mask and (edge.cut is None or edge.cut.fault):
                masks[node] |= mask
    return list(found.values())


def _passes(routes: Routes, node: Node) -> bool:
    """Whether a gradient gets from the loss to `node`, or would but for other faults."""
    while routes.distance[node]:
        edge, node = routes._next[node][0]
        if edge.cut is not None and not edge.cut.fault:
            return False
    return True


def terms(flow: Flow, variables: Iterable[Node | None]) -> tuple[set[Node], list[Node]]:
    """Every value that the loss is linear in, and the terms: those of them that are no weighted sum of others."""
    found: list[Node] = []
    pending, seen = list(flow.losses), set(flow.losses)
    fed = descendants(flow, variables)
    while pending:
        node = pending.pop()
        parts = [edge.origin for edge in node.inputs if edge.origin in fed]
        is_sum = node.role is Role.ADD or usual_name(node.op) == "concat"
        if node.role in (Role.MOVE, Role.REDUCE) and node.inputs:  # the other inputs are indices and axes
            is_sum, parts = node.inputs[0].origin in fed, parts[:1]
        elif is_sum:
            parts = [part for part in parts if "float" in part.dtype or part.role is not Role.CONSTANT]
        linear = is_sum or (node.role is Role.SCALE and len(parts) == 1)
        if not linear or any(edge.cut for edge in node.inputs if edge.origin in fed):
            found.append(node)
            continue
        pending.extend(part for part in dict.fromkeys(parts) if part not in seen)
        seen.update(parts)
    return seen, found


def cuts_by_term(flow: Flow) -> list[Verdict]:
    """The cuts by which a whole term of the loss depends on the sources and gives none of them a gradient."""
    sources = {index: node for index, node in enumerate(flow.sources) if node is not None}
    parts = terms(flow, flow.sources)[1]
    found: list[Verdict] = []
    for term in parts if 1 < len(parts) <= _MOST_TERMS else ():
        routes = Routes([term])
        if all(routes.distance.get(node) != 0 for node in sources.values()):
            verdicts = routes.verdicts(sources, flow.nodes)
            if all(causes.named(v.cut.cause).spoils_terms and v.cut.doubt <= 1 for v in verdicts):
                found += verdicts
    return found
